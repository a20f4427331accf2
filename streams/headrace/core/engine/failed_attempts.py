"""The batches that an action could not serve, so that it need not try those that ask for more."""

from collections.abc import Hashable

from headrace.core.engine.cycle import Cycle
from headrace.core.engine.placement.pod_affinity import imposed_on
from headrace.core.engine.queue_order import Attempt
from headrace.core.engine.starvation import KeptNodes
from headrace.core.projections.jobs import Job
from headrace.core.projections.pod_batches import signature


class Failures:
    def __init__(self, cycle: Cycle, kept_nodes: KeptNodes | None) -> None:
        self._state, self._disruptions = cycle.state, cycle.disruptions
        self._attempts: dict[Hashable, list[Attempt]] = {}
        # These have room, or victims, that are open to nobody else.
        self._privileged = {job.backfill_for for job in self._state.job_index.backfilling.values()}
        if kept_nodes:
            self._privileged.add(kept_nodes.job.spec.id)

    def add(self, attempt: Attempt) -> None:
        self._attempts.setdefault(self._likeness(attempt), []).append(attempt)

    def precedent(self, attempt: Attempt) -> Job | None:
        """A job that failed although it asked for no more."""
        for failed in self._attempts.get(self._likeness(attempt), ()) if self._attempts else ():
            pairs = zip(attempt.batch, failed.batch, strict=True)
            if all(pod.shape.is_at_least(other.shape) for pod, other in pairs):
                return failed.job
        return None

    def _likeness(self, attempt: Attempt) -> Hashable:
        job, batch, _ = attempt
        repelled = any(imposed_on(self._state, pod) for pod in batch)
        # Work that a budget covers may not borrow kept room.
        covered = any(map(self._disruptions.covering, batch))
        return covered, signature(job, batch, unique=repelled or job.spec.id in self._privileged)
