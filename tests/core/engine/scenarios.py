"""The scenarios of `action-cases.json` as clusters, and their outcomes as its counts."""

from collections import Counter

from headrace.clock import timestamp
from testbed import manifests, sharing
from tests.core.engine.world import START_MS, World, pending, running, terminating

STALE_MARK = "kai.scheduler/stale-podgroup-timestamp"


def world_of(case):
    world = World(*(manifests.node(n["name"], n["gpus"], "20", "20G") for n in case["nodes"]))
    world.add(*(sharing.queue(**queue) for queue in case["queues"]))
    for job in case["jobs"]:
        subgroups = [{"name": n, "minMember": m} for n, m in job.get("subgroups", {}).items()]
        minimum = job.get("min") or sum(job["subgroups"].values())
        pods = [_pods(batch) for batch in job["pods"]]
        details = {"minimum": minimum, "priority": job["priority"], "subGroups": subgroups}
        group = world.job(job["name"], job["queue"], *pods, **details)
        if "stale_for_s" in job:
            marked = timestamp(START_MS - job["stale_for_s"] * 1000)
            group["metadata"]["annotations"] = {STALE_MARK: marked}
            world.add(group)
    return world


def _pods(batch):
    if batch["gpus"] % 1 == 0:
        return _whole_card_pods(batch)
    pods = _whole_card_pods(batch | {"gpus": 0})
    for pod in pods:
        pod["metadata"]["annotations"] = {"gpu-fraction": str(batch["gpus"])}
        if "device" in batch:
            pod["metadata"]["labels"]["runai-gpu-group"] = batch["device"]
    return pods


def _whole_card_pods(batch):
    ranked = "task_priority" in batch
    labels = {"kai.scheduler/task-priority": str(batch["task_priority"])} if ranked else {}
    details = {"memory": "1G", "subgroup": batch.get("subgroup"), "labels": labels}
    size = batch["count"], batch["gpus"]
    match batch["state"]:
        case "pending":
            return pending(*size, **details)
        case "running":
            return running(batch["node"], *size, **details)
        case "terminating":
            return terminating(batch["node"], *size, **details)
    return [pod | {"status": {"phase": "Failed"}} for pod in pending(*size, **details)]


def stages(world):
    """Of the pods that the cases count."""
    return {name: world.pod(name).stage for name in world.names("pending", "bound")}


def outcome(world, case, before):
    counts = {job["name"]: Counter() for job in case["jobs"]}
    for name, was in before.items():
        pod, count = world.pod(name), counts[name.rpartition("-")[0]]
        if pod.evicted and pod.replacement_key in world.state.replacements:
            count.update(("running", "moved"))
        elif pod.stage == "waiting":
            count.update(("running", "waiting"))
        elif pod.stage in ("reserved", "bound"):
            count["running"] += 1
        else:
            count["evicted" if was == "bound" else "pending"] += 1
    return {name: dict(count) for name, count in counts.items()}


def expected(case):
    ignored = ("waiting", "moved") if case["run"] == "settle" else ()
    return {
        name: {what: n for what, n in counts.items() if n and what not in ignored}
        for name, counts in case["expected"].items()
    }
