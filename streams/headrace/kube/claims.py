"""Allocating and reserving a pod's ResourceClaims, and undoing that. Any call may be repeated.

A claim's version guards the claim, and not its devices. So a bind first stamps the claim, which
fails any undoing that read it earlier. And a bind that has failed marks the claim before its
devices are given away, which fails the write of a binder that was paused.
"""

import uuid
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from http import HTTPStatus

from headrace.clock import timestamp
from headrace.kube import protobuf
from headrace.kube.api import MERGE, STRATEGIC, Api, Json, Reply, cluster_scoped, namespaced
from headrace.kube.binding import is_open
from headrace.kube.objects.kinds import DRA_VERSION
from headrace.kube.objects.quantities import MILLI
from headrace.kube.revocation import REVOKED, REVOKED_ANNOTATION
from headrace_schemas.commands import BindPod
from headrace_schemas.dra import AllocatedDevice, ClaimAllocation
from headrace_schemas.rules import NodeSelector, Selector

FINALIZER = "resource.kubernetes.io/delete-protection"
STAMP_ANNOTATION = "headrace.io/bind"

_CHANGED = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)
_RESULT_KEY = ("request", "driver", "pool", "device")

IsAbandoned = Callable[[], Awaitable[bool]]
"""Whether no bind can be counting on what a claim showed just before it was asked."""


class ClaimError(Exception):
    """The claim will not hold what the command says."""


def claim_key(command: BindPod, wanted: ClaimAllocation) -> str:
    return f"{command.pod.partition('/')[0]}/{wanted.claim}"


def claim_path(key: str) -> str:
    return namespaced("resourceclaims", key, DRA_VERSION)


def stamp_of(command: BindPod) -> str:
    """Equal for a gang's pods, so that those which share a claim stamp it once."""
    return f"{command.id.log}/{command.id.pool}/{command.id.seq}"


def named(wanted: ClaimAllocation) -> str:
    return f'ResourceClaim "{wanted.claim}"'


async def reserve(
    api: Api, command: BindPod, wanted: ClaimAllocation, without_config: Container[str]
) -> None:
    """`without_config` are the classes that need not be read. Raises `ClaimError`."""
    path, stamp = claim_path(claim_key(command, wanted)), {STAMP_ANNOTATION: stamp_of(command)}
    own = {"resource": "pods", "name": command.pod.partition("/")[2], "uid": command.uid}
    while True:
        claim = await _annotate(api, path, wanted.uid, stamp, protect=True)
        if claim is None or "deletionTimestamp" in claim["metadata"]:
            raise ClaimError(f"{named(wanted)} was deleted")
        is_marked = REVOKED_ANNOTATION in claim["metadata"]["annotations"]
        if is_marked and not await is_open(api, command):
            raise ClaimError(REVOKED)
        status = claim.get("status", {})
        others = _other_consumers(claim, command.uid)
        if "allocation" not in status:
            allocation = await _allocation(api, claim, wanted, without_config)
            reply = await _put_status(
                api, path, claim, {"allocation": allocation, "reservedFor": [own]}
            )
        elif not _holds(status["allocation"], wanted.devices):
            if others or not wanted.replaces:
                raise ClaimError(f"{named(wanted)} was allocated by somebody else")
            # An allocation cannot be changed in place.
            await _put_status(api, path, claim, {})
            continue
        elif others == status.get("reservedFor", []):
            reply = await _put_status(api, path, claim, status | {"reservedFor": [*others, own]})
        else:
            return
        if reply.ok:
            return


async def mark_revoked(api: Api, command: BindPod, wanted: ClaimAllocation) -> None:
    """Call once the pod is marked."""
    mark = {REVOKED_ANNOTATION: f"{stamp_of(command)}/{command.id.index}"}
    await _annotate(api, claim_path(claim_key(command, wanted)), wanted.uid, mark, protect=False)


async def release(api: Api, key: str, pod_uid: str, is_abandoned: IsAbandoned) -> None:
    """Drop the pod's reservation. With the last go the allocation and the finalizer.

    The controller manager does the same, but only for a pod that is gone.
    """
    path = claim_path(key)
    while (claim := await api.find(path)) and await is_abandoned():
        status, others = claim.get("status", {}), _other_consumers(claim, pod_uid)
        if others != status.get("reservedFor", []):
            await _put_status(api, path, claim, status | {"reservedFor": others} if others else {})
        elif "allocation" in status or await unprotect(api, path, claim):
            return


async def unprotect(api: Api, path: str, claim: Json) -> bool:
    """False if it has changed meanwhile."""
    metadata = claim["metadata"]
    finalizers = [each for each in metadata.get("finalizers", ()) if each != FINALIZER]
    if finalizers == metadata.get("finalizers", []):
        return True
    changes = {"resourceVersion": metadata["resourceVersion"], "finalizers": finalizers}
    reply = await api.call("PATCH", path, {"metadata": changes}, MERGE)
    if reply.status == HTTPStatus.UNPROCESSABLE_ENTITY:
        reply = await protobuf.put_metadata(api, path, {"metadata": metadata | changes})
    return _unless_refused(reply).ok


def _other_consumers(claim: Json, pod_uid: str) -> list[Json]:
    return [
        each for each in claim.get("status", {}).get("reservedFor", ()) if each["uid"] != pod_uid
    ]


async def _annotate(
    api: Api, path: str, uid: str | None, annotations: Json, *, protect: bool
) -> Json | None:
    """Return the claim as it then is, or None if that very claim is gone."""
    added = [FINALIZER] if protect else []
    changes = {"uid": uid, "annotations": annotations} | ({"finalizers": added} if added else {})
    reply = await api.call("PATCH", path, {"metadata": changes}, STRATEGIC)
    is_refused = reply.status == HTTPStatus.UNPROCESSABLE_ENTITY
    while is_refused or reply.status == HTTPStatus.CONFLICT:
        claim = await api.find(path)
        if claim is None or (metadata := claim["metadata"])["uid"] != uid:
            return None
        if protect and "deletionTimestamp" in metadata:
            return claim
        metadata["annotations"] = metadata.get("annotations", {}) | annotations
        metadata["finalizers"] = list(dict.fromkeys([*metadata.get("finalizers", ()), *added]))
        reply, is_refused = await protobuf.put_metadata(api, path, claim), False
    return None if reply.status == HTTPStatus.NOT_FOUND else reply.json()


async def _put_status(api: Api, path: str, claim: Json, status: Json) -> Reply:
    # Without them, the server keeps the managed fields that it has.
    metadata = {key: value for key, value in claim["metadata"].items() if key != "managedFields"}
    wanted = claim | {"metadata": metadata, "status": status}
    reply = await api.call("PUT", f"{path}/status", wanted)
    keeps_allocation = "allocation" in status and "allocation" in claim.get("status", {})
    if reply.status == HTTPStatus.UNPROCESSABLE_ENTITY and keeps_allocation:
        reply = await protobuf.put_consumers(api, path, wanted)
    return _unless_refused(reply)


def _unless_refused(reply: Reply) -> Reply:
    if reply.status not in _CHANGED:
        reply.raise_for_status()
    return reply


def _holds(allocation: Json, devices: Sequence[AllocatedDevice]) -> bool:
    results = allocation.get("devices", {}).get("results") or ()
    stored = sorted([each[key] for key in _RESULT_KEY] for each in results)
    return stored == sorted([getattr(each, key) for key in _RESULT_KEY] for each in devices)


async def _allocation(
    api: Api, claim: Json, wanted: ClaimAllocation, without_config: Container[str]
) -> Json:
    spec, chosen = claim["spec"].get("devices", {}), {each.request for each in wanted.devices}
    requests = {name: request for name, request in _requests(spec) if name in chosen}
    config = []
    for name in dict.fromkeys(each["deviceClassName"] for each in requests.values()):
        if name not in without_config:
            users = [key for key, each in requests.items() if each["deviceClassName"] == name]
            for entry in await _class_config(api, name):
                config.append({"source": "FromClass", "requests": users} | entry)
    chosen |= {name.partition("/")[0] for name in chosen}
    config += [
        {"source": "FromClaim"} | entry
        for entry in spec.get("config") or ()
        if not entry.get("requests") or chosen.intersection(entry["requests"])
    ]
    results = [
        _result(device, requests[device.request], f"{claim['metadata']['uid']}/{index}")
        for index, device in enumerate(wanted.devices)
    ]
    return {
        "devices": {"results": results, "config": config},
        "nodeSelector": _node_selector(wanted.node_selector),
        # With binding conditions on, kube-scheduler cannot reserve an allocation that lacks it.
        "allocationTimestamp": timestamp(api.server_time_ns() // 10**6),
    }


def _requests(spec: Json) -> Iterator[tuple[str, Json]]:
    for request in spec.get("requests") or ():
        if "exactly" in request:
            yield request["name"], request["exactly"]
        for each in request.get("firstAvailable", ()):
            yield f"{request['name']}/{each['name']}", each


async def _class_config(api: Api, name: str) -> Sequence[Json]:
    found = await api.find(cluster_scoped("deviceclasses", name, DRA_VERSION))
    if found is None:
        raise ClaimError(f'DeviceClass "{name}" was deleted')
    return found["spec"].get("config") or ()


def _result(device: AllocatedDevice, request: Json, position: str) -> Json:
    result = {key: getattr(device, key) for key in _RESULT_KEY} | {
        "adminAccess": device.admin_access,
        "tolerations": request.get("tolerations"),
        "bindingConditions": device.binding_conditions,
        "bindingFailureConditions": device.binding_failure_conditions,
    }
    if device.consumed is not None:
        result["shareID"] = str(uuid.uuid5(uuid.NAMESPACE_URL, position))
        result["consumedCapacity"] = {name: _quantity(n) for name, n in device.consumed.items()}
    return {key: value for key, value in result.items() if value}


def _quantity(milli: int) -> str:
    kib, rest = divmod(milli, 1024 * MILLI)
    return f"{milli}m" if rest else f"{kib}Ki"


def _node_selector(terms: NodeSelector | None) -> Json | None:
    def spelled(selector: Selector) -> list[Json]:
        return [each.model_dump() for each in selector]

    listed = [
        {"matchExpressions": spelled(term.labels), "matchFields": spelled(term.fields)}
        for term in terms or ()
    ]
    return None if terms is None else {"nodeSelectorTerms": listed}
