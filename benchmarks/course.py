"""A cluster that is built once, and put back as it was before each heat."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from benchmarks.contenders import SCHEDULER_NAME
from testbed import dra, manifests
from testbed.api import Api
from testbed.control_plane import ControlPlane, control_plane
from testbed.kube_scheduler import USER

GPUS_PER_NODE = 8


@dataclass(frozen=True)
class Workload:
    nodes: int
    pods: int
    steady_pods_per_s: float | None
    timeout_s: float
    claims: bool = False
    """The GPUs are DRA devices, and each pod has a claim of its own."""

    @property
    def total_pods(self) -> int:
        """A steady workload has one more, whose bind shows that the scheduler is up."""
        return self.pods + 1 if self.steady_pods_per_s else self.pods

    @property
    def title(self) -> str:
        rate = self.steady_pods_per_s
        arrival = f"arriving at {rate:g} a second" if rate else "as a backlog"
        return f"{self.nodes:,} nodes, {self.pods:,} pods{' with claims' * self.claims} {arrival}"


class Course:
    def __init__(self, workload: Workload, plane: ControlPlane) -> None:
        self.workload, self._plane = workload, plane
        self._data, self._saved = plane.folder / "etcd", plane.folder / "etcd-at-the-start"
        plain, api = not workload.claims, Api(plane)
        pods = [
            manifests.pod(f"pod-{i}", int(plain), cpu="4", memory="32Gi", scheduler=SCHEDULER_NAME)
            for i in range(workload.total_pods)
        ]
        nodes = [f"node-{i}" for i in range(workload.nodes)]
        if workload.claims:
            claims = [dra.claim(each["metadata"]["name"]) for each in pods]
            pods = [dra.claiming(*each) for each in zip(pods, claims, strict=True)]
            slices = (dra.resource_slice(name, GPUS_PER_NODE) for name in nodes)
            api.create(dra.device_class(), *slices, *claims)
        waiting = 1 if workload.steady_pods_per_s else len(pods)
        self.backlog, self.arrivals = pods[:waiting], pods[waiting:]
        api.create(manifests.grant(USER, "cluster-admin"))
        api.create(*(manifests.node(name, GPUS_PER_NODE * plain) for name in nodes))
        api.create(*self.backlog)
        self._stop()
        shutil.copytree(self._data, self._saved)

    @contextmanager
    def afresh(self) -> Iterator[ControlPlane]:
        """New servers that hold the nodes and the backlog, and nothing of an earlier heat."""
        shutil.rmtree(self._data)
        shutil.copytree(self._saved, self._data)
        self._plane.start_etcd()
        self._plane.start_apiserver()
        # No contender should pay for the server's filling its caches.
        api = Api(self._plane)
        assert len(api.list("Node")) == self.workload.nodes
        assert len(api.list("Pod")) == len(self.backlog)
        assert len(api.list("ResourceClaim")) == self.workload.total_pods * self.workload.claims
        yield self._plane
        self._stop()

    def _stop(self) -> None:
        self._plane.kill_apiserver()
        self._plane.etcd.stop()


@contextmanager
def course_for(workload: Workload) -> Iterator[Course]:
    with control_plane(users=[USER]) as plane:
        yield Course(workload, plane)
