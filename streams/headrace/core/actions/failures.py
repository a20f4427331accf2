"""The batches that an action could not serve, so that it need not try those that ask for more."""

from collections.abc import Hashable

from headrace.core.actions.cycle import Cycle
from headrace.core.actions.order import Turn
from headrace.core.actions.starvation import Fence
from headrace.core.jobs.batches import signature
from headrace.core.jobs.job import Job
from headrace.core.placement.neighbours import imposed_on


class Failures:
    def __init__(self, cycle: Cycle, fence: Fence | None) -> None:
        self._state, self._disruptions = cycle.state, cycle.disruptions
        self._turns: dict[Hashable, list[Turn]] = {}
        # These have room, or victims, that are open to nobody else.
        self._privileged = {job.backfill_for for job in self._state.roster.backfilling.values()}
        if fence:
            self._privileged.add(fence.job.spec.id)

    def add(self, turn: Turn) -> None:
        self._turns.setdefault(self._likeness(turn), []).append(turn)

    def precedent(self, turn: Turn) -> Job | None:
        """A job that failed although it asked for no more."""
        for failed in self._turns.get(self._likeness(turn), ()) if self._turns else ():
            pairs = zip(turn.batch, failed.batch, strict=True)
            if all(pod.shape.is_at_least(other.shape) for pod, other in pairs):
                return failed.job
        return None

    def _likeness(self, turn: Turn) -> Hashable:
        job, batch, _ = turn
        repelled = any(imposed_on(self._state, pod) for pod in batch)
        # Work that a budget covers may not borrow kept room.
        covered = any(map(self._disruptions.covering, batch))
        return covered, signature(job, batch, unique=repelled or job.spec.id in self._privileged)
