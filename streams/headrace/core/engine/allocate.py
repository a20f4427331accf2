"""The allocate action: give free room to waiting jobs, in their queues' order."""

from headrace.core.engine.cycle import Cycle
from headrace.core.engine.failed_attempts import Failures
from headrace.core.engine.gang_placement import FreeResources, GangPlacer
from headrace.core.engine.placement.search import ANYWHERE, fits_any_node
from headrace.core.engine.queue_order import Attempt, ServingOrder
from headrace.core.engine.starvation import KeptNodes, may_backfill
from headrace.core.projections.queue_shares import excess

# A pod may need one that comes later in the order. A longer chain goes on in the next cycle.
MAX_PASSES = 4


def allocate(cycle: Cycle, kept_nodes: KeptNodes | None) -> None:
    """A job that does not fit holds up nobody behind it."""
    for _ in range(MAX_PASSES):
        if not _one_pass(cycle, kept_nodes):
            return


def _one_pass(cycle: Cycle, kept_nodes: KeptNodes | None) -> bool:
    """Return whether a placement may have let in a job that was passed over before it."""
    order = ServingOrder(cycle, fitting=cycle.later)
    # Room only shrinks during a pass, so what has failed would fail again.
    failures = Failures(cycle, kept_nodes)
    free_resources = FreeResources(cycle)
    passed_over = worth_another = False
    for attempt in order:
        job, batch, leaf = attempt
        if excess(leaf, cycle.charges.least_cost(batch), job.spec.preemptible):
            order.skip_class()
            continue
        hopeless = not job.spec.lone and failures.precedent(attempt)
        if not hopeless and _place(cycle, kept_nodes, attempt, free_resources):
            order.serve_again()
            worth_another = passed_over
        elif not fits_any_node(cycle.state, batch[0].shape, cycle.later):
            order.skip_class()
        else:
            passed_over |= any(pod.shape.needs.pod_rules for pod in batch)
            if not (hopeless or job.spec.lone):
                failures.add(attempt)
    return worth_another


def _place(
    cycle: Cycle, kept_nodes: KeptNodes | None, attempt: Attempt, free_resources: FreeResources
) -> bool:
    job, batch, _ = attempt
    savepoint = cycle.trial.savepoint()
    area = kept_nodes.outside(job) if kept_nodes else ANYWHERE
    borrows = False
    if not GangPlacer(cycle, job, free_resources).place(batch, area):
        borrows = bool(
            kept_nodes and area is not ANYWHERE and may_backfill(cycle, kept_nodes, job, batch)
        )
        if not (borrows and GangPlacer(cycle, job, free_resources).place(batch, ANYWHERE)):
            return False
    cycle.wait_together(job, batch)
    if not cycle.record("allocate", job, placed=batch):
        cycle.trial.roll_back(savepoint)
        return False
    if borrows and kept_nodes:
        cycle.backfill[job.spec.id] = kept_nodes.job.spec.id
    return True
