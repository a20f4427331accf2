"""Setting the log's clock. Otherwise log time just passes, with the informer's batches."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from headrace.core.ledger.ledger import Ledger
from headrace.core.ledger.pods import Backoff
from headrace_schemas.commands import BindPod, EvictPod, PartitionNode
from headrace_schemas.records import EventBatch

Move = Callable[[int], int]
Expiring = TypeVar("Expiring", BindPod, EvictPod, PartitionNode)


def step_of(batch: EventBatch, now_ms: int) -> int:
    """By how much an informer's batch sets the clock. The rest of its advance is time passing."""
    if batch.seq is None or not now_ms:
        return 0
    return min(batch.stepped_ms or 0, batch.time_ms - now_ms)


def follow_step(ledger: Ledger, batch: EventBatch) -> None:
    """Every timer has as long to run as it had."""
    if not (by_ms := step_of(batch, ledger.now_ms)):
        return
    now_ms = ledger.now_ms + by_ms
    # Nobody has said that the clock was set back, so a former informer's was ahead.
    corrected = by_ms < 0 <= (batch.stepped_ms or 0)

    def move(time_ms: int) -> int:
        """A time that is not in the future may be from before that clock went wrong, and stays."""
        return time_ms if corrected and time_ms <= now_ms else time_ms + by_ms

    ledger.on_clock_set(move, by_ms, corrected=corrected)
    _move_timers(ledger, move)
    ledger.now_ms, ledger.stepped_ms = now_ms, ledger.stepped_ms + by_ms
    ledger.revision += 1
    for pod in ledger.pods.values():
        if ledger.chain.format >= 2:
            # Time limits and learned run times count from it.
            move_fields(pod, move, "started_ms")
        elif by_ms < 0 and pod.started_ms and pod.started_ms > now_ms:
            pod.started_ms += by_ms
    ledger.hash_all()


def move_fields(holder: object, move: Move, *names: str) -> None:
    for name in names:
        if (time_ms := getattr(holder, name)) is not None:
            setattr(holder, name, move(time_ms))


def _move_timers(ledger: Ledger, move: Move) -> None:
    def expiring(command: Expiring | None) -> Expiring | None:
        return command and command.model_copy(update={"expires_ms": move(command.expires_ms)})

    def retrying(backoff: Backoff | None) -> Backoff | None:
        return backoff and replace(backoff, retry_ms=move(backoff.retry_ms))

    move_fields(ledger, move, "wake_ms")
    if pause := ledger.pause:
        mark = pause.bookmark
        mark = mark and mark.model_copy(update={"began_ms": move(mark.began_ms)})
        ledger.pause = pause.model_copy(update={"until_ms": move(pause.until_ms), "bookmark": mark})
    for pod in (ledger.pods | ledger.replacements).values():
        move_fields(pod, move, "expires_ms", "deletion_ms")
        ledger.allocations.file_deadline(pod)
        pod.command, pod.backoff = expiring(pod.command), retrying(pod.backoff)
        pod.eviction, pod.eviction_backoff = expiring(pod.eviction), retrying(pod.eviction_backoff)
    for node in ledger.nodes.values():
        if each := node.partitioning:
            move_fields(each, move, "report_due_ms")
            each.wanted, each.backoff = expiring(each.wanted), retrying(each.backoff)
    ledger.allocations.changed_nodes.note_all()
