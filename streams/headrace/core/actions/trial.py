"""Changes that are tried out and then taken back, instead of made on a copy of the state."""

from collections.abc import Callable
from functools import partial

from headrace.core.amounts import plus
from headrace.core.jobs.job import Job
from headrace.core.ledger import Ledger
from headrace.core.placement.search import Spot
from headrace.core.pods import PodState
from headrace.core.queues.tree import QueueTree


class Trial:
    """Keeps the ledger, the jobs' counts and the queues' figures in step."""

    def __init__(self, ledger: Ledger, tree: QueueTree) -> None:
        self._ledger, self._tree = ledger, tree
        self._undo: list[Callable[[], object]] = []

    def savepoint(self) -> int:
        return len(self._undo)

    def roll_back(self, savepoint: int = 0) -> None:
        undo = self._undo
        while len(undo) > savepoint:
            undo.pop()()

    def on_roll_back(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def spot_of(self, pod: PodState) -> Spot:
        assert pod.node is not None, f"{pod.key} has no place"
        return Spot(self._ledger.nodes[pod.node], pod.grant, pod.volumes)

    def book(self, pod: PodState, spot: Spot, held: bool) -> None:
        self._book(pod, spot, held)
        self._undo.append(partial(self._release, pod))

    def release(self, pod: PodState) -> None:
        self._undo.append(partial(self._book, pod, self.spot_of(pod), pod.held))
        self._release(pod)

    def set_evicted(self, pod: PodState, evicted: bool) -> None:
        self._undo.append(partial(self._set_evicted, pod, pod.evicted))
        self._set_evicted(pod, evicted)

    def set_stuck(self, pod: PodState) -> None:
        self._undo.append(partial(self._set_stuck, pod, False))
        self._set_stuck(pod, True)

    def join(self, pod: PodState, job: Job) -> None:
        self._undo.append(partial(setattr, pod, "job", None))
        pod.job = job
        job.add(pod)

    def _book(self, pod: PodState, spot: Spot, held: bool) -> None:
        job = job_of(pod)
        # A stand-in is nothing but its place.
        if not pod.stands_in_for:
            job.count(pod, -1)
        # By name: a missing node's row is given up with its last pod.
        self._ledger.book(pod, self._ledger.host(spot.host.name), spot.grant, spot.volumes, held)
        self._count_placed(job, pod, +1)

    def _release(self, pod: PodState) -> None:
        job = job_of(pod)
        self._count_placed(job, pod, -1)
        self._ledger.release(pod)
        if not pod.stands_in_for:
            job.count(pod, +1)

    def _set_evicted(self, pod: PodState, evicted: bool) -> None:
        if pod.job:
            self._count_placed(pod.job, pod, -1)
        self._ledger.set_evicted(pod, evicted)
        if pod.job:
            self._count_placed(pod.job, pod, +1)
            if leaf := self._tree.charged_for(pod.job):
                for queue in leaf.path:
                    queue.kept = plus(queue.kept, pod.amounts, -1 if evicted else +1)

    def _set_stuck(self, pod: PodState, stuck: bool) -> None:
        if pod.job:
            pod.job.count(pod, -1)
        self._ledger.set_stuck(pod, stuck)
        if pod.job:
            pod.job.count(pod, +1)

    def _count_placed(self, job: Job, pod: PodState, sign: int) -> None:
        job.count(pod, sign)
        leaf = self._tree.charged_for(job)
        if leaf and not (pod.terminating or pod.evicted):
            for queue in leaf.path:
                queue.allocated = plus(queue.allocated, pod.amounts, sign)
                if not job.spec.preemptible:
                    queue.non_preemptible = plus(queue.non_preemptible, pod.amounts, sign)


def job_of(pod: PodState) -> Job:
    assert pod.job is not None, f"{pod.key} is another scheduler's"
    return pod.job
