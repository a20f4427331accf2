"""The decisions of a period, with a row for each step."""

from collections.abc import AsyncGenerator
from typing import NamedTuple

from headrace.clock import timestamp
from headrace.history.audit.periods import OnProgress, Period, Selection, hear_out
from headrace.history.audit.witness import Witness, witness_at
from headrace.log.interface import Log
from headrace_schemas.decisions import Evict, Group, Partition, Seat, Step
from headrace_schemas.records import Decision


class StepRow(NamedTuple):
    offset: int
    time: str
    seq: int
    action: str
    step: str
    pod: str | None
    queue: str | None
    node: str | None
    cards: tuple[int, ...]
    moves_to: str | None
    job: str
    """The job that the step's group is for. For an eviction, the one that gains by it."""
    accepted: bool


async def list_decisions(
    log: Log, period: Period, selection: Selection, on_progress: OnProgress
) -> AsyncGenerator[StepRow]:
    """Fenced and resent decisions are left out, since they changed nothing."""
    witness = await witness_at(log, period.eve, on_progress)
    async for offset, folded in hear_out(log, witness, period, on_progress):
        witness.forget_regrouped()
        decision = folded.record
        if not isinstance(decision, Decision) or folded.rejection:
            continue
        head = offset, timestamp(witness.now_ms), decision.seq
        for position, group in enumerate(decision.groups):
            for step in group.steps:
                row = _row(witness, head, group, step, position not in folded.refused_groups)
                if _is_selected(witness, row, selection):
                    yield row


def _row(
    witness: Witness, head: tuple[int, str, int], group: Group, step: Step, accepted: bool
) -> StepRow:
    row = StepRow(*head, group.action, step.step, None, None, None, (), None, group.job, accepted)
    if isinstance(step, Partition):
        return row._replace(node=step.node)
    # The room for a moved pod's replacement goes by the pod's key, `#` and its UID.
    pod = step.pod.removesuffix(f"#{step.uid}")
    row = row._replace(pod=pod, queue=witness.queue_of(pod))
    if isinstance(step, Seat):
        return row._replace(node=step.node, cards=step.cards)
    if isinstance(step, Evict):
        if (booking := witness.booking(pod)) and booking.uid == step.uid:
            row = row._replace(node=booking.seat.node, cards=booking.seat.cards)
        if step.rule == "stale_gang":
            row = row._replace(action="evict_stale")
        return row._replace(moves_to=step.move_to.node if step.move_to else None)
    return row


def _is_selected(witness: Witness, row: StepRow, selection: Selection) -> bool:
    return (
        (not selection.actions or not selection.actions.isdisjoint((row.action, row.step)))
        and selection.has_place(row.pod, row.node, row.moves_to)
        and selection.has_queue(witness.queues, row.queue)
    )
