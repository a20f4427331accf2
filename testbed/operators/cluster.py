"""What the operators' tests do to a cluster. Its kubelets act whenever a test waits."""

import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from testbed.agents.kubelet import Kubelet, unless_gone
from testbed.api import Api
from testbed.jobs import end_pod
from testbed.manifests import Json, node, pod
from testbed.processes import Process
from testbed.sharing import queue
from testbed.waiting import eventually

FIXTURES = Path(__file__).parents[2] / "tests/cases/operators"
QUEUE = "kai.scheduler/queue"
NODES = "a0", "b0", "b1", "c0", "c1"
"""Each has one GPU. The letter is its rack."""
OWNERS = "JobSet", "LeaderWorkerSet", "RayJob", "RayCluster"
# The Job controller waits up to a minute before it tries again to make a pod that was refused.
TIMEOUT_S = 240
# Leaves the processors to the controllers.
ROUND_S = 0.3


def nodes_and_queues() -> list[Json]:
    """The operators' jobs are guests, and only borrow."""
    nodes = [node(name, 1, labels={"rack": name[0]}) for name in NODES]
    return [*nodes, queue("guest"), queue("host", quota=len(NODES))]


def workload(api_version: str, kind: str, annotations: Json | None = None, **spec: object) -> Json:
    metadata = {"name": "x", "labels": {QUEUE: "guest"}, "annotations": annotations or {}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def template(gpus: int = 1, image: str = "first") -> Json:
    spec = pod("", gpus)["spec"]
    spec["containers"][0]["image"] = image
    return {"spec": spec}


def names(pods: Iterable[Json]) -> list[str]:
    return sorted(each["metadata"]["name"] for each in pods)


def uids(pods: Iterable[Json]) -> set[str]:
    return {each["metadata"]["uid"] for each in pods}


def racks(pods: Iterable[Json], label: str) -> list[str]:
    """For each value of the label, the racks of its pods in one word."""
    found: dict[str, str] = {}
    for each in pods:
        key = each["metadata"]["labels"][label]
        found[key] = found.get(key, "") + each["spec"]["nodeName"][0]
    return sorted(found.values())


class Cluster:
    def __init__(self, api: Api, processes: Sequence[Process]) -> None:
        self.api, self._processes = api, processes
        self._kubelets = [Kubelet(api, name) for name in NODES]
        self._pods: list[Json] = []

    def until(self, check: Callable[[], object]) -> None:
        def step() -> object:
            for process in self._processes:
                process.check_alive()
            time.sleep(ROUND_S)
            self._pods = self.api.list("Pod")
            for each in self._pods:
                if "deletionTimestamp" in each["metadata"] and _phase(each) == "Running":
                    with unless_gone():
                        end_pod(self.api, each["metadata"]["name"], 143)
            for kubelet in self._kubelets:
                kubelet.step([p for p in self._pods if p["spec"].get("nodeName") == kubelet.node])
                assert kubelet.violations == []
            return check()

        try:
            eventually(step, TIMEOUT_S)
        except AssertionError as failure:
            for each in self._pods:
                where = each["spec"].get("nodeName")
                failure.add_note(f"{names([each])} {_phase(each)} on {where}: {_reason(each)}")
            raise

    def reaches(
        self, running: int, pending: int = 0, why: str = "", without: Iterable[Json] = ()
    ) -> list[Json]:
        """Wait for just so many of the guests' pods, and return those that run.

        The pending ones must have been told `why`, and none may be among `without`.
        """
        gone = uids(without)

        def check() -> bool:
            live = self._guests("Running", "Pending")
            waiting = [p for p in live if "nodeName" not in p["spec"] and why in (_reason(p) or "")]
            return (
                not any("deletionTimestamp" in each["metadata"] for each in self._pods)
                and gone.isdisjoint(uids(live))
                and all(map(_reason, waiting))
                and (len(self._guests("Running")), len(waiting)) == (running, pending)
                and len(live) == running + pending
            )

        self.until(check)
        return self._guests("Running")

    def open_only(self, *open_nodes: str) -> None:
        """Cordon the others. Those that open come last, so that no more are ever open."""
        for name in sorted(NODES, key=open_nodes.__contains__):
            self.api.patch("Node", name, {"spec": {"unschedulable": name not in open_nodes}})

    def reclaim(self, gpus: int) -> None:
        """The host has so many GPUs in all, until `give_back`."""
        more = range(len(self._hosts()), gpus)
        self.api.create(*(pod(f"host-{i}", labels={QUEUE: "host"}) for i in more))
        self.until(lambda: [_phase(each) for each in self._hosts()] == ["Running"] * gpus)

    def give_back(self) -> None:
        for name in names(self._hosts()):
            self.api.delete("Pod", name)

    def end(self, pods: Iterable[Json], exit_code: int = 0) -> None:
        for name in names(pods):
            end_pod(self.api, name, exit_code)

    def until_condition(self, kind: str, condition: str) -> Json:
        """Return the status that has it."""

        def status() -> Json:
            return dict(self.api.get(kind, "x").get("status", {}))

        wanted = condition, "True"
        self.until(
            lambda: wanted in [(c["type"], c["status"]) for c in status().get("conditions", ())]
        )
        return status()

    def keep(self, name: str) -> None:
        """With HEADRACE_TEST_REWRITE, save what the controllers have made as a fixture."""
        if os.environ.get("HEADRACE_TEST_REWRITE"):
            kinds = *OWNERS, "Job", "StatefulSet", "Pod"
            objects = [each for kind in kinds for each in self.api.list(kind)]
            for each in objects:
                del each["metadata"]["managedFields"]
            lines = (f"--- {json.dumps(each, separators=(',', ':'))}\n" for each in objects)
            FIXTURES.mkdir(exist_ok=True)
            (FIXTURES / f"{name}.yaml").write_text("".join(lines))

    def clear(self) -> None:
        # Only the topmost, and the garbage collector does the rest.
        for kind in (*OWNERS, "Pod"):
            for each in self.api.list(kind):
                if "ownerReferences" not in each["metadata"]:
                    with unless_gone():
                        self.api.delete(kind, each["metadata"]["name"])
        kinds = *OWNERS, "Job", "StatefulSet"
        self.until(lambda: not self._pods and not any(map(self.api.list, kinds)))
        self.open_only(*NODES)

    def _hosts(self) -> list[Json]:
        return [each for each in self._pods if "ownerReferences" not in each["metadata"]]

    def _guests(self, *phases: str) -> list[Json]:
        return [p for p in self._pods if "ownerReferences" in p["metadata"] and _phase(p) in phases]


def _phase(item: Json) -> str:
    return str(item["status"]["phase"])


def _reason(item: Json) -> str | None:
    conditions = item["status"].get("conditions", ())
    return next((c.get("message") for c in conditions if c["type"] == "PodScheduled"), None)
