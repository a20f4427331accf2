"""Writes to claims, on the real API server and under the chart's account."""

import json

import pytest

from headrace.kube import claims, extended_claims
from headrace.kube.claims import ClaimError
from headrace_schemas.commands import BindPod, CommandId
from headrace_schemas.dra import AllocatedDevice, ClaimAllocation
from testbed import dra
from testbed.manifests import GPU, pod

CLAIMS = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
OPAQUE = {"opaque": {"driver": dra.GPUS, "parameters": {"z": "<1>", "a": None}}}
COMPACT, SPACED = (",", ":"), (", ", ": ")


def gpus(*numbers, request="gpu"):
    names = (f"gpu-{number}" for number in numbers)
    return [AllocatedDevice(request=request, driver=dra.GPUS, pool="n1", device=n) for n in names]


def bind(api, manifest, seq=1):
    (stored,) = api.create(manifest)
    return BindPod(
        id=CommandId(log="log", pool="default", seq=seq, index=0),
        pod=f"default/{stored['metadata']['name']}",
        uid=stored["metadata"]["uid"],
        resource_version="",
        node="n1",
        expires_ms=0,
    )


def send(plane, method, path, body, separators):
    with plane.connect() as http:
        headers = {**http.headers, "Content-Type": "application/json"}
        reply = http.request(method, path, json.dumps(body, separators=separators), headers=headers)
    assert reply.status < 300, reply.data
    return reply.json()


def wanting(claim, *numbers, **fields):
    return ClaimAllocation(
        claim="c", uid=claim["metadata"]["uid"], devices=gpus(*numbers), **fields
    )


async def abandoned():
    return True


@pytest.mark.parametrize("separators", [COMPACT, SPACED])
async def test_a_claim_is_allocated_and_undone_however_its_parameters_were_spelt(
    api, plane, client, separators
):
    claim = send(plane, "POST", CLAIMS, dra.claim("c", config=[OPAQUE]), separators)
    command, wanted = bind(api, pod("p")), wanting(claim, 0)

    for _ in range(2):
        await claims.reserve(client, command, wanted, [dra.GPUS])

    stored = api.get("ResourceClaim", "c")
    assert stored["metadata"]["finalizers"] == [dra.FINALIZER]
    assert stored["status"]["allocation"]["devices"]["config"] == [{"source": "FromClaim"} | OPAQUE]
    assert dra.consumers(stored) == [command.uid]

    await claims.mark_revoked(client, command, wanted)
    await claims.release(client, "default/c", command.uid, abandoned)

    stored = api.get("ResourceClaim", "c")
    assert (stored["status"], stored["metadata"].get("finalizers")) == ({}, None)
    assert stored["spec"] == claim["spec"]


async def test_a_pod_joins_and_leaves_an_allocation_that_was_written_with_spaces(
    api, plane, client
):
    (claim,) = api.create(dra.claim("c"))
    results = [each.model_dump(exclude_none=True) for each in gpus(0)]
    allocation = {"devices": {"results": results, "config": [{"source": "FromClass"} | OPAQUE]}}
    theirs = {"apiGroup": "example.com", "resource": "things", "name": "t", "uid": "theirs"}
    status = {"allocation": allocation, "reservedFor": [theirs]}
    send(plane, "PUT", f"{CLAIMS}/c/status", claim | {"status": status}, SPACED)
    command = bind(api, pod("p"))

    await claims.reserve(client, command, wanting(claim, 0), [dra.GPUS])
    assert dra.consumers(api.get("ResourceClaim", "c")) == ["theirs", command.uid]

    await claims.release(client, "default/c", command.uid, abandoned)
    assert api.get("ResourceClaim", "c")["status"] == status

    with pytest.raises(ClaimError, match="allocated by somebody else"):
        await claims.reserve(client, command, wanting(claim, 1, replaces=True), [dra.GPUS])


@pytest.mark.parametrize("finalizers", [[], ["example.com/kept"]])
async def test_neither_a_namesake_nor_a_terminating_claim_is_allocated(api, client, finalizers):
    manifest = dra.claim("c")
    manifest["metadata"]["finalizers"] = finalizers
    (claim,) = api.create(manifest)
    api.delete("ResourceClaim", "c")
    if not finalizers:
        api.create(manifest)

    with pytest.raises(ClaimError, match="was deleted"):
        await claims.reserve(client, bind(api, pod("p")), wanting(claim, 0), [dra.GPUS])

    assert api.get("ResourceClaim", "c")["status"] == {}


async def test_containers_divide_the_devices_of_an_extended_resource(api, client):
    def container(name, count, **fields):
        return {"name": name, "image": "none", "resources": {"limits": {GPU: count}}, **fields}

    first = [container("side", 1, restartPolicy="Always"), container("init", 2)]
    manifest = pod("p", initContainers=first, containers=[container("a", 2), container("b", 1)])
    command = bind(api, manifest)
    devices = gpus(0, 1, 2, 3, request=GPU)
    wanted = ClaimAllocation(claim="c", classes={GPU: dra.GPUS}, devices=devices)
    earlier = await extended_claims.create(client, command, wanted)
    later = command.model_copy(update={"id": command.id.model_copy(update={"seq": 2})})

    made = await extended_claims.create(client, later, wanted)
    await claims.reserve(client, later, made, [dra.GPUS])

    results = dra.results(api.get("ResourceClaim", "c"))
    mappings = api.get("Pod", "p")["status"]["extendedResourceClaimStatus"]["requestMappings"]
    given = {
        each["containerName"]: [r["device"] for r in results if r["request"] == each["requestName"]]
        for each in mappings
    }
    shared = ["gpu-1", "gpu-2"]
    assert given == {"side": ["gpu-0"], "init": shared, "a": shared, "b": ["gpu-3"]}
    assert made.uid != earlier.uid

    await extended_claims.discard(client, "default/c", command.pod, command.uid, abandoned)

    assert api.list("ResourceClaim") == []
    assert "extendedResourceClaimStatus" not in api.get("Pod", "p")["status"]
