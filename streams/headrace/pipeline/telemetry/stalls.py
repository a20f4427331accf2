"""When scheduling counts as stopped. The probes, the metrics and `doctor` all go by this."""

from collections.abc import Hashable, Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from headrace.core.fold.records import Folded
from headrace.core.state import ClusterState
from headrace_schemas.commands import BindPod, Command, PartitionNode
from headrace_schemas.records import EventBatch

# A watch that has broken is as a rule listed again sooner.
BRIEF_S = 10
# Longer than a takeover, or the longest cycle.
PATIENCE_S = 30
# The informer ticks each minute.
SILENCE_S = 90
# A command that waits for a volume or a node's agent ends within its five minutes.
SLOW_COMMAND_S = 330
MAX_NAMED_KINDS = 3


class Cause(StrEnum):
    LOG_UNREACHABLE = "LogUnreachable"
    LOG_NOT_WRITABLE = "LogNotWritable"
    NOT_FOLDING = "NotFolding"
    VIEW_NOT_CURRENT = "ViewNotCurrent"
    LOG_TIME_STANDS_STILL = "LogTimeStandsStill"
    QUEUES_UNAVAILABLE = "QueuesUnavailable"
    NO_ALLOCATOR = "NoAllocator"
    PODS_UNDECIDED = "PodsUndecided"
    COMMANDS_WITHOUT_OUTCOME = "CommandsWithoutOutcome"


class Symptom(NamedTuple):
    """It is a stall once it has lasted for `patience_s` with no change in `progress`."""

    cause: Cause
    message: str
    patience_s: float
    progress: Hashable = None


class StallTimer:
    def __init__(self) -> None:
        self._since: dict[Hashable, float] = {}

    def stalls(self, symptoms: Iterable[Symptom], now_s: float) -> dict[Cause, str]:
        """Call it often, with all that is amiss now."""
        since, self._since, found = self._since, {}, {}
        for cause, message, patience_s, progress in symptoms:
            key = cause, patience_s, progress
            self._since[key] = since.get(key, now_s)
            if (lasted_s := now_s - self._since[key]) >= patience_s:
                found[cause] = f"{message} for {lasted_s:,.0f} s"
        return found


def has_outcomes(folded: Folded) -> bool:
    record = folded.record
    return isinstance(record, EventBatch) and record.epoch is None and not folded.rejection


def symptoms_of(state: ClusterState, outcomes_at: int) -> Iterator[Symptom]:
    """`outcomes_at` is the offset of the binder's last record."""
    if not state.current:
        message = f"the view of the cluster has not been current ({_lack(state)})"
        yield Symptom(Cause.VIEW_NOT_CURRENT, message, BRIEF_S)
    else:
        yield Symptom(
            Cause.LOG_TIME_STANDS_STILL, "log time has stood still", SILENCE_S, state.now_ms
        )
        if "Queue" in state.unavailable and state.catalog.queues:
            message = "every pod waits for its Queue, and those have not been readable"
            yield Symptom(Cause.QUEUES_UNAVAILABLE, message, BRIEF_S)
        if oldest := next(iter(state.unreported), None):
            message = f"pods such as {oldest} have had neither a place nor a reason"
            yield Symptom(Cause.PODS_UNDECIDED, message, PATIENCE_S, (oldest, state.chain.seq))
    # One command may be stuck by itself, but not while no other ends.
    commands = state.open_commands()
    for is_slow, patience_s in (False, PATIENCE_S), (True, SLOW_COMMAND_S):
        if first := next((each for each in commands if _is_slow(each) == is_slow), None):
            subject = first.node if isinstance(first, PartitionNode) else first.pod
            message = (
                f"no command has ended, of {len(commands):,} such as the {first.type} of {subject},"
            )
            yield Symptom(
                Cause.COMMANDS_WITHOUT_OUTCOME, message, patience_s, (first.id, outcomes_at)
            )


def _is_slow(command: Command) -> bool:
    if isinstance(command, BindPod):
        return bool(command.volumes or command.dialect)
    return isinstance(command, PartitionNode)


def _lack(state: ClusterState) -> str:
    if not state.chain.batches.whole:
        return "one of the informer's records is unreadable"
    if state.chain.informer.epoch >= 0 and state.chain.informer.version != state.chain.format:
        return "the informer is of an older release"
    lost = [kind for kind, ok in state.watches.items() if not (ok or kind in state.unavailable)]
    if not lost:
        return "no informer has listed it"
    more = f" and {len(lost) - MAX_NAMED_KINDS} more" if len(lost) > MAX_NAMED_KINDS else ""
    return f"no watch of {', '.join(lost[:MAX_NAMED_KINDS])}{more}"
