"""Pods with ResourceClaims, from the real API server to their Bindings."""

import json
from pathlib import Path

from testbed import dra
from testbed.chart import USER
from testbed.controllers import controllers, start_pod, terminating
from testbed.headrace_run import headrace_run, report, stop_cleanly, table
from testbed.manifests import node, pod
from testbed.notices import condition, node_of, told
from testbed.sharing import install_crds, member, pod_group, queue
from testbed.waiting import background, eventually, soon

CASES = json.loads((Path(__file__).parents[1] / "cases/dra-cases.json").read_text())["cases"]
# What cases would share, by its key. The others stand in lists, or are names of objects.
RENAMED = ("nodeName", "deviceClassName", "resourceClaimName", "pool")


def apart(value, prefix, key=None):
    """With names of its own, so that all cases can run at once."""
    if isinstance(value, list):
        return [apart(each, prefix, key) for each in value]
    if not isinstance(value, dict):
        return prefix + value if key in (*RENAMED, "values") else value
    copy = {name: apart(child, prefix, name) for name, child in value.items()}
    if key in ("metadata", "pool"):
        copy["name"] = prefix + copy["name"]
    if key == "labels":
        copy = {name: prefix + text for name, text in copy.items()}
    if value.get("kind") == "Node":
        copy["metadata"]["labels"]["case"] = prefix + "x"
    if value.get("kind") == "Pod":
        copy["spec"]["nodeSelector"] = copy["spec"].get("nodeSelector", {}) | {"case": prefix + "x"}
    return copy


def faults(case, prefix, pods, claims):
    pods = {name.removeprefix(prefix): p for name, p in pods.items() if name.startswith(prefix)}
    bound = sum("nodeName" in each["spec"] for each in pods.values())
    if bound != case.get("bound_count", bound):
        yield f"{bound} pods are bound"
    for name, found in pods.items():
        want, host = case["expect"].get(f"default/{name}", {}), found["spec"].get("nodeName")
        mine = [claims[each] for each in dra.claim_names(found) if each in claims]
        devices = sorted(result["device"] for claim in mine for result in dra.results(claim))
        allocations = (claim["status"].get("allocation", {}) for claim in mine)
        config = [
            entry for each in allocations for entry in each.get("devices", {}).get("config", ())
        ]
        reserved = {found["metadata"]["uid"] in dra.consumers(claim) for claim in mine}
        is_astray = host and host not in [prefix + each for each in want.get("nodes", [])]
        if want and ((want["outcome"] == "bind") != bool(host) or ("nodes" in want and is_astray)):
            yield f"{name} is on {host}: {found['status'].get('conditions')}"
        if devices not in want.get("devices", [devices]) or config != want.get("config", config):
            yield f"{name} has {devices} and {config}"
        if reserved - {bool(host or "devices" in want)} or not found["status"].get("conditions"):
            yield f"{name} has no reason, or the wrong reservations"


async def test_every_case_ends_as_under_kube_scheduler(api, all_roles):
    prefixes = {f"c{index}-": case for index, case in enumerate(CASES)}
    objects = [each for prefix, case in prefixes.items() for each in apart(case["objects"], prefix)]
    admin = {"resource.kubernetes.io/admin-access": "true"}
    api.patch("Namespace", "default", {"metadata": {"labels": admin}})
    api.create(*(each for each in objects if each["kind"] != "Pod"))
    api.create(*(each for each in objects if each["kind"] == "Pod"), ordered=True)
    for each in objects:
        if each["kind"] == "ResourceClaim" and "status" in each:
            status = {"status": each["status"]}
            api.patch("ResourceClaim", each["metadata"]["name"], status, subresource="status")

    def is_settled():
        said = [each["status"].get("conditions") for each in api.list("Pod")]
        passing = ("have not met its selectors yet", "has not finished listing it")
        return all(said) and not any(each in str(said) for each in passing)

    async with background(all_roles()):
        await soon(is_settled, 180)

    pods, claims = (
        {o["metadata"]["name"]: o for o in api.list(k)} for k in ("Pod", "ResourceClaim")
    )
    found = {case["name"]: [*faults(case, p, pods, claims)] for p, case in prefixes.items()}
    assert {name: each for name, each in found.items() if each} == {}
    assert dra.doubled(claims.values()) == []


def with_claim(name, **exactly):
    claim = dra.claim(name, **exactly)
    return claim, dra.claiming(pod(name, gpus=0), claim)


async def test_selectors_follow_slices_and_taint_rules_and_a_costly_one_harms_no_other(
    api, all_roles
):
    costly = dra.selectors(f"'{'a' * 60}!'.find('(a+)+$') == ''")
    large = dra.selectors(f"device.capacity['{dra.GPUS}'].memory.isGreaterThan(quantity('80Gi'))")
    spec = {"deviceSelector": {"device": "gpu-0"}, "taint": {"key": "a", "effect": "NoSchedule"}}
    rule = dra.manifest("DeviceTaintRule", "r", spec) | {"apiVersion": "resource.k8s.io/v1alpha3"}
    api.create(node("n1", gpus=0), dra.device_class(), dra.resource_slice("n1", 2), rule)
    api.create(*with_claim("costly", selectors=costly), *with_claim("large", selectors=large))
    async with background(all_roles()):
        await soon(lambda: told(api, "costly", "it takes too much CPU time"))
        await soon(lambda: told(api, "large", "no device for request"))

        larger = dra.resource_slice("n1", 2, capacity={"memory": {"value": "141Gi"}})
        api.patch("ResourceSlice", larger["metadata"]["name"], {"spec": larger["spec"]})

        await soon(lambda: node_of(api, "large"))
    assert [each["device"] for each in dra.results(api.get("ResourceClaim", "large"))] == ["gpu-1"]


async def test_without_the_permissions_only_pods_with_claims_wait(api, all_roles):
    for role in api.list("ClusterRole"):
        if role["metadata"]["name"].startswith(USER):
            rules = [each for each in role["rules"] if "resource.k8s.io" not in each["apiGroups"]]
            api.patch("ClusterRole", role["metadata"]["name"], {"rules": rules})
    api.create(node("n1", gpus=1), dra.device_class(), dra.resource_slice("n1", 1))
    api.create(*with_claim("claiming"), pod("plain"))
    async with background(all_roles()):
        await soon(lambda: node_of(api, "plain"))
        await soon(lambda: "can be read again" in condition(api, "claiming").get("message", ""))


def test_a_gang_with_gpus_and_channels_reclaims_its_quota(
    api, plane, kubeconfig, kafka_url, tmp_path
):
    secret = {"opaque": {"driver": dra.CHANNELS, "parameters": {"domainID": "kept-secret"}}}
    one, two = dra.template(dra.claim("one")), dra.template(dra.claim("two", 2))
    channel = dra.template(dra.claim("channel", driver=dra.CHANNELS, config=[secret]))
    install_crds(api)
    api.create(queue("vision", quota=0), queue("speech", quota=4), one, two, channel)
    api.create(dra.device_class(), dra.device_class(dra.CHANNELS))
    for name in ("n1", "n2"):
        slices = dra.resource_slice(name, 2), dra.resource_slice(name, 1, dra.CHANNELS)
        api.create(node(name, gpus=0), *slices)
    borrowers, gang = [f"a{index}" for index in range(4)], ["worker0", "worker1"]
    labels = {"kai.scheduler/queue": "vision"}
    api.create(*(dra.claiming(pod(name, gpus=0, labels=labels), one) for name in borrowers))

    with (
        controllers(plane, "resourceclaim-controller"),
        headrace_run(kafka_url, kubeconfig, tmp_path) as processes,
    ):
        eventually(lambda: all(node_of(api, name) for name in borrowers), 180)
        for name in borrowers:
            start_pod(api, name)
        api.create(pod_group("train", "speech", min_member=2))
        api.create(
            *(member(dra.claiming(pod(name, gpus=0), two, channel), "train") for name in gang)
        )
        eventually(lambda: len(terminating(api)) == 4)
        for name in borrowers:
            assert [node_of(api, each) for each in gang] == [None, None]
            api.delete("Pod", name)
        eventually(lambda: all(node_of(api, name) for name in gang))
        eventually(lambda: "speech" in table(kafka_url, "queues"))
        eventually(lambda: table(kafka_url, "queues")["speech"]["allocated"]["gpu"] == 4)
        stop_cleanly(*processes)

    for name in gang:
        claims = [api.get("ResourceClaim", each) for each in dra.claim_names(api.get("Pod", name))]
        held = sorted((each["pool"], each["device"]) for c in claims for each in dra.results(c))
        assert held == [(node_of(api, name), each) for each in ("channel-0", "gpu-0", "gpu-1")]
        assert "kept-secret" in json.dumps([each["status"] for each in claims])
    assert report("audit", kafka_url)["violations"] == []
    replayed = report("replay", kafka_url)
    assert (replayed["decisions"] > 2, replayed["diverged"]) == (True, 0)
