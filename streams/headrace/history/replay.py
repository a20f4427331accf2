"""Deciding again at every recorded decision, to see that the log explains itself."""

from collections.abc import Callable
from contextlib import aclosing
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.core.chain import Chain
from headrace.core.decide import ENGINE_VERSION, decide
from headrace.core.fold.records import fold
from headrace.core.state import ClusterState
from headrace.history.bases import Bases
from headrace.history.decision_differences import Difference, differences
from headrace.history.moments import no_offset
from headrace.history.snapshot_checks import SnapshotChecks, SnapshotFindings
from headrace.log.fresh_starts import refuse_to_cross
from headrace.log.interface import Log, TrimmedError
from headrace.log.snapshot_labels import labels_on
from headrace.log.snapshots import nearest, origin
from headrace_schemas.records import Decision


@dataclass(frozen=True, slots=True)
class Divergence:
    offset: int
    seq: int
    fields: tuple[str, ...]
    """The parts of the decision that came out differently."""
    engine_version: int
    """Of the engine that made the recorded one."""
    differences: list[Difference]


@dataclass(slots=True)
class OtherEngines:
    """The decisions that another version of the engine made. It may well decide otherwise."""

    decisions: int = 0
    differed: int = 0
    first_difference: Divergence | None = None


@dataclass(slots=True)
class Replay:
    records: int = 0
    decisions: int = 0
    diverged: int = 0
    unreadable: int = 0
    unsealed: int = 0
    """Records after the latest basis. No hash covers them, so a change to one could go unseen."""
    first_divergence: Divergence | None = None
    engine_version: int = ENGINE_VERSION
    other_engines: OtherEngines = field(default_factory=OtherEngines)
    first_offset: int = 0
    unchecked: int = 0
    """Decisions that were made in the part of the log that was trimmed or lost."""
    from_snapshot: int | None = None
    """The offset of the snapshot that was trusted, if one was."""
    snapshots: SnapshotFindings = field(default_factory=SnapshotFindings)

    @property
    def found_a_fault(self) -> bool:
        return bool(self.diverged or self.unreadable or self.snapshots.wrong)


class _Remade(NamedTuple):
    chain: Chain
    decision: Decision | None

    @classmethod
    def of(cls, state: ClusterState) -> "_Remade":
        return cls(copy(state.chain), decide(state))


async def replay(
    log: Log,
    on_progress: Callable[[int, int], None],
    start: int | None = None,
    last: int | None = None,
) -> Replay:
    """Check the records from `start` to `last`. From offset 0, no snapshot is trusted.

    Fenced and repeated decisions are checked too: each was right for its own basis.
    """
    history = log.history
    end = await history.end()
    if (start or last is not None) and (furthest := max(start or 0, last or 0)) >= end:
        raise no_offset(furthest, end)
    stop = end if last is None else last + 1
    found = await origin(log, stop)
    oldest = found.first_offset
    earliest_basis = found.label.offset if found.label else oldest
    start = oldest if start is None else start
    if start < oldest or stop < oldest:
        raise TrimmedError(oldest)
    if start > oldest:
        found = await nearest(log, start)
    state, label, first = found.state, found.label, found.first_offset
    checks = SnapshotChecks(log, [e for e in await labels_on(log.snapshots) if e.offset >= start])
    result = Replay(stop - start, first_offset=start, snapshots=checks.findings)
    result.from_snapshot = label.offset if label else None
    remade: dict[int, _Remade] = {}
    sealed = start
    # A fold from before a fresh start would not lead here.
    trusted_before = max(start, found.began_at + 1) if found.began_at else start
    async with aclosing(history.read(start, stop)) as ahead:
        bases = Bases(ahead, first)
        async for entry in history.read(first, stop):
            refuse_to_cross(state.chain, entry)
            record = fold(state, entry.offset, entry.value).record
            await checks.check(state)
            if await bases.is_basis(entry.offset):
                remade[entry.offset] = _Remade.of(state)
            result.unreadable += record is None and entry.offset >= start
            if isinstance(record, Decision) and entry.offset >= start:
                basis, again = record.basis_offset, None
                if 0 <= basis < earliest_basis:
                    result.unchecked += 1
                    continue
                if bases.foresees(entry.offset, record):
                    again = remade.pop(basis) if bases.meet(record) else remade[basis]
                elif 0 <= basis < entry.offset:
                    again = await _remade_afresh(log, basis, trusted_before)
                sealed = max(sealed, basis + 1 if again else 0)
                _compare(result, entry.offset, record, again)
            on_progress(entry.offset + 1 - first, stop - first)
    result.unsealed = stop - sealed
    return result


async def _remade_afresh(log: Log, basis: int, trusted_before: int) -> _Remade:
    state = (await nearest(log, min(basis + 1, trusted_before))).state
    async for entry in log.history.read(state.chain.offset + 1, basis + 1):
        fold(state, entry.offset, entry.value)
    return _Remade.of(state)


def _compare(result: Replay, offset: int, recorded: Decision, again: _Remade | None) -> None:
    result.decisions += 1
    other_engine = recorded.engine_version != ENGINE_VERSION
    result.other_engines.decisions += other_engine
    remade = again and again.decision
    if remade:
        remade = remade.model_copy(update={"engine_version": recorded.engine_version})
        fields = tuple(name for name, value in recorded if value != getattr(remade, name))
    else:
        fields = ("existence",)
    broken = _broken_links(recorded, again.chain) if again else ()
    if not fields:
        return

    def divergence() -> Divergence:
        named = fields if remade or not other_engine else (*fields, *broken)
        found = differences(recorded, remade)
        return Divergence(offset, recorded.seq, named, recorded.engine_version, found)

    if other_engine and again and not broken:
        others = result.other_engines
        others.differed += 1
        others.first_difference = others.first_difference or divergence()
    else:
        result.diverged += 1
        result.first_divergence = result.first_divergence or divergence()


def _broken_links(decision: Decision, chain: Chain) -> tuple[str, ...]:
    """The fields that follow from the log alone, whichever engine decides."""
    right = {
        "epoch": chain.allocator.epoch,
        "seq": chain.seq + 1,
        "log_hash": chain.log_hash.hex(),
        "prev_hash": chain.head_hash,
    }
    return tuple(name for name, value in right.items() if getattr(decision, name) != value)
