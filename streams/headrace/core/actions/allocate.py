"""The allocate action: give free room to waiting jobs, in their queues' order."""

from headrace.core.actions.cycle import Cycle
from headrace.core.actions.failures import Failures
from headrace.core.actions.gangs import FreeRoom, GangPlacer
from headrace.core.actions.order import ServingOrder, Turn
from headrace.core.actions.starvation import Fence, may_backfill
from headrace.core.placement.search import ANYWHERE, has_room_anywhere
from headrace.core.queues.capacity import excess

# A pod may need one that comes later in the order. A longer chain goes on in the next cycle.
MAX_PASSES = 4


def allocate(cycle: Cycle, fence: Fence | None) -> None:
    """A job that does not fit holds up nobody behind it."""
    for _ in range(MAX_PASSES):
        if not _one_pass(cycle, fence):
            return


def _one_pass(cycle: Cycle, fence: Fence | None) -> bool:
    """Return whether a placement may have let in a job that was passed over before it."""
    order = ServingOrder(cycle, room_in=cycle.later)
    # Room only shrinks during a pass, so what has failed would fail again.
    failures = Failures(cycle, fence)
    free_room = FreeRoom(cycle)
    passed_over = worth_another = False
    for turn in order:
        job, batch, leaf = turn
        if excess(leaf, cycle.prices.least_cost(batch), job.spec.preemptible):
            order.skip_line()
            continue
        hopeless = not job.spec.lone and failures.precedent(turn)
        if not hopeless and _place(cycle, fence, turn, free_room):
            order.serve_again()
            worth_another = passed_over
        elif not has_room_anywhere(cycle.state, batch[0].shape, cycle.later):
            order.skip_line()
        else:
            passed_over |= any(pod.shape.needs.pod_rules for pod in batch)
            if not (hopeless or job.spec.lone):
                failures.add(turn)
    return worth_another


def _place(cycle: Cycle, fence: Fence | None, turn: Turn, free_room: FreeRoom) -> bool:
    job, batch, _ = turn
    savepoint = cycle.trial.savepoint()
    area = fence.outside(job) if fence else ANYWHERE
    borrows = False
    if not GangPlacer(cycle, job, free_room).place(batch, area):
        borrows = bool(fence and area is not ANYWHERE and may_backfill(cycle, fence, job, batch))
        if not (borrows and GangPlacer(cycle, job, free_room).place(batch, ANYWHERE)):
            return False
    cycle.wait_together(job, batch)
    if not cycle.record("allocate", job, placed=batch):
        cycle.trial.roll_back(savepoint)
        return False
    if borrows and fence:
        cycle.backfill[job.spec.id] = fence.job.spec.id
    return True
