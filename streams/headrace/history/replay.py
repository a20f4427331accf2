"""Deciding again at every recorded decision, to see that the log explains itself."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from pydantic import ValidationError

from headrace.core.decide import decide
from headrace.core.fold.records import fold
from headrace.core.state import ClusterState
from headrace.log.interface import Entry, Log
from headrace_schemas.records import Decision, decode_record


@dataclass(frozen=True, slots=True)
class Divergence:
    offset: int
    seq: int
    fields: tuple[str, ...]
    """The parts of the decision that came out differently."""


@dataclass(slots=True)
class Replay:
    records: int = 0
    decisions: int = 0
    diverged: int = 0
    unreadable: int = 0
    unsealed: int = 0
    """Records after the latest basis. No hash covers them, so a change to one could go unseen."""
    first_divergence: Divergence | None = None


async def replay(log: Log, on_progress: Callable[[int, int], None]) -> Replay:
    """Fenced and repeated decisions are checked too: each was right for its own basis."""
    history = log.history
    result = Replay(records=await history.end())
    # A decision is made before the records that precede it have all landed, so a first pass finds
    # the points at which to decide.
    bases: defaultdict[int, int] = defaultdict(int)
    async for entry in history.read(0, result.records):
        if decision := _decision(entry):
            bases[decision.basis_offset] += 1
    sealed = max((basis + 1 for basis in bases if 0 <= basis < result.records), default=0)
    result.unsealed = result.records - sealed
    state = ClusterState()
    remade: dict[int, Decision | None] = {}
    async for entry in history.read(0, result.records):
        record = fold(state, entry.offset, entry.value).record
        result.unreadable += record is None
        if isinstance(record, Decision):
            _compare(result, entry.offset, record, remade.get(record.basis_offset))
            bases[record.basis_offset] -= 1
            if not bases[record.basis_offset]:
                remade.pop(record.basis_offset, None)
        if bases.get(entry.offset):
            remade[entry.offset] = decide(state)
        on_progress(entry.offset + 1, result.records)
    return result


def _decision(entry: Entry) -> Decision | None:
    # Spares parsing nearly all of the log twice. Not by the header, which no hash covers.
    if b'"Decision"' in entry.value:
        with suppress(ValidationError):
            if isinstance(record := decode_record(entry.value), Decision):
                return record
    return None


def _compare(result: Replay, offset: int, recorded: Decision, remade: Decision | None) -> None:
    result.decisions += 1
    if remade is None:
        fields: tuple[str, ...] = ("existence",)
    else:
        fields = tuple(name for name, value in recorded if value != getattr(remade, name))
    if fields:
        result.diverged += 1
        if result.first_divergence is None:
            result.first_divergence = Divergence(offset, recorded.seq, fields)
