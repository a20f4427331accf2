"""The commands that `explain` offers, run by kubectl against a real API server."""

import asyncio
import os
import subprocess

from headrace.history.explain.explanation import explain
from headrace.log.opening import open_log
from testbed import programs, sharing
from testbed.headrace_run import headrace_run
from testbed.jobs import job
from testbed.manifests import node, pod
from testbed.notices import condition, node_of
from testbed.waiting import eventually

QUEUE = "kai.scheduler/queue"
# Each pod has a node and a queue of its own name. With words of its reason, and its remedy.
CASES = {
    "tainted": ("untolerated taint", "tolerate"),
    "cordoned": ("cordoned", "uncordon"),
    "gated": ("scheduling gates", "drop_gates"),
    "limited": ("memory limit", "raise_limit"),
    "firm": ("non-preemptible because its priority, 100,", "preemptible"),
    "homeless": ("does not exist", "create_queue"),
    "mistyped": ("does not exist", "change_queue"),
    "orphan": ('the parent "lost"', "create_queue"),
    "short": ("fewer pods", "lower_minimum"),
    "grouped": ("insufficient GPUs", "priority"),
    "owned": ("insufficient GPUs", "priority"),
}


def own_pod(name, case=None, queue=None, **spec):
    case = case or name
    selector = {"kubernetes.io/hostname": case}
    return pod(name, labels={QUEUE: queue or case}, nodeSelector=selector, **spec)


def set_up(api):
    sharing.install_crds(api)
    api.create(sharing.priority_class("urgent", 80), sharing.priority_class("firm", 100))
    taints = [{"key": "pool", "value": "x", "effect": "NoSchedule"}]
    special = {"tainted": {"taints": taints}, "cordoned": {"unschedulable": True}}
    api.create(*(node(name, 1, **special.get(name, {})) for name in CASES))
    queues = {name: sharing.queue(name) for name in CASES if name != "homeless"}
    queues["orphan"] = sharing.queue("orphan", "lost")
    queues["limited"]["spec"]["resources"]["memory"]["limit"] = 1000
    api.create(*queues.values())
    api.create(sharing.pod_group("short", "short", 2), sharing.pod_group("grouped", "grouped"))
    api.create(job("sweep", 1))
    owned = own_pod("owned")
    reference = {"apiVersion": "batch/v1", "kind": "Job", "name": "sweep", "controller": True}
    uid = api.get("Job", "sweep")["metadata"]["uid"]
    owned["metadata"]["ownerReferences"] = [reference | {"uid": uid}]
    api.create(
        *(own_pod(f"before-{name}", name, nodeName=name) for name in ("grouped", "owned")),
        *map(own_pod, ("tainted", "cordoned", "limited", "homeless", "orphan")),
        *(sharing.member(own_pod(name), name) for name in ("short", "grouped")),
        own_pod("gated", schedulingGates=[{"name": "example.com/gate"}]),
        own_pod("firm", priorityClassName="firm"),
        own_pod("mistyped", queue="mistypde"),
        owned,
    )


def offered(log, name, kind):
    async def ask():
        async with open_log(log) as opened:
            return await explain(opened, f"default/{name}", None, lambda done, total: None)

    remedies = asyncio.run(ask()).waiting.remedies
    return next(each for each in remedies if [change.kind for change in each.changes] == [kind])


def test_each_command_gets_its_pod_placed(api, plane, kubeconfig, tmp_path):
    set_up(api)
    log = tmp_path / "log.db"
    path = f"{programs.kubectl().parent}{os.pathsep}{os.environ['PATH']}"
    as_administrator = {"PATH": path, "KUBECONFIG": str(plane.kubeconfig), "HOME": str(tmp_path)}

    with headrace_run(str(log), kubeconfig, tmp_path):
        # The API server itself reports on a gated pod.
        for name in sorted(CASES.keys() - {"gated"}):
            eventually(lambda name=name: CASES[name][0] in condition(api, name).get("message", ""))
        remedies = {name: offered(log, name, kind) for name, (_, kind) in CASES.items()}
        for remedy in remedies.values():
            subprocess.run(remedy.changes[0].command, shell=True, env=as_administrator, check=True)

        for name, remedy in remedies.items():
            for victim in (key.removeprefix("default/") for key in remedy.evicts):
                eventually(lambda v=victim: "deletionTimestamp" in api.get("Pod", v)["metadata"])
                api.delete("Pod", victim)
            assert eventually(lambda name=name: node_of(api, name)) == remedy.node == name
    assert remedies["owned"].changes[0].command == (
        "kubectl label -n default job.batch/sweep priorityClassName=urgent --overwrite"
    )
