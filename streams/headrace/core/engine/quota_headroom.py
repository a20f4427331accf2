"""Keeping a pod within its queue's GPU limit and quota, where its charge depends on its node."""

from collections.abc import Iterable
from dataclasses import replace

from headrace.core.engine.placement.resource_fit import NOT_OFFERED, node_charges
from headrace.core.engine.placement.search import Area
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import UNLIMITED, Resources, total
from headrace.core.projections.jobs import Fill, Job, job_of
from headrace.core.projections.pod_batches import next_batch
from headrace.core.projections.queue_shares import gpu_headroom
from headrace.core.projections.queue_tree import QueueTree
from headrace.core.state import ClusterState


class QuotaHeadroom:
    def __init__(self, state: ClusterState, tree: QueueTree) -> None:
        self._state, self._tree, self._charges = state, tree, state.allocations.charges

    def varies(self, pods: Iterable[PodState]) -> bool:
        return any(self._charges.varies(pod.shape) for pod in pods)

    def least_cost(self, pods: list[PodState]) -> Resources:
        """Of pods that have no place, if each got the cheapest node that it may go to."""
        if len(pods) == 1:
            return self._least(pods[0])
        alike = {pod.shape: pod for pod in pods}
        least = {shape: self._least(pod) for shape, pod in alike.items()}
        return total(least[pod.shape] for pod in pods)

    def narrow(self, area: Area, pod: PodState, allowance: int = UNLIMITED) -> Area:
        """To the nodes at whose charge its queue can still pay for the rest of its gang."""
        if not self._charges.varies(pod.shape):
            return area
        job = job_of(pod)
        if leaf := self._tree.charged_for(job):
            allowance = min(allowance, gpu_headroom(leaf, job.spec.preemptible))
        if allowance > UNLIMITED // 2:
            return area
        allowance -= self.least_cost(self._rest_of_gang(job, pod))[0]
        if allowance >= max(self._charges.estimate(pod.shape)[0], pod.shape.bulk[0]):
            return area
        charges = node_charges(self._state.columns, pod.shape)
        return replace(area, affordable=(charges <= max(-1, allowance)) | (charges == NOT_OFFERED))

    def is_within_bounds(self, job: Job, placed: list[PodState]) -> bool:
        leaf = self._tree.charged_for(job)
        return (
            leaf is None or not self.varies(placed) or gpu_headroom(leaf, job.spec.preemptible) >= 0
        )

    def _rest_of_gang(self, job: Job, pod: PodState) -> list[PodState]:
        if job.fill is not Fill.BELOW_MINIMUM:
            return []
        batch = next_batch(job, self._state.now_ms)
        return [each for each in batch if each is not pod] if pod in batch else []

    def _least(self, pod: PodState) -> Resources:
        if not self._charges.varies(pod.shape):
            return pod.amounts
        columns = self._state.columns
        admitted = columns.facts.admission(pod.shape).passes
        charge = int(node_charges(columns, pod.shape).min(where=admitted, initial=NOT_OFFERED))
        return pod.amounts if charge == NOT_OFFERED else pod.shape.bulk.with_gpus(charge)
