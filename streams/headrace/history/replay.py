"""Deciding again at every recorded decision, to see that the log explains itself.

A decision is made before the records that precede it have all landed, so the fold passes its basis
before it meets the decision. The bases are therefore read ahead.
"""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from headrace.core.engine.decide import ENGINE_VERSION, decide
from headrace.core.ledger.epochs_and_hashes import Chain
from headrace.core.snapshot import SNAPSHOT_FORMAT, encode
from headrace.core.state import ClusterState
from headrace.history.engines import ENGINES, EngineCheck
from headrace.log.cursor import Cursor, OnProgress, no_offset, refuse_fresh_start
from headrace.log.decision_parts import read_whole
from headrace.log.interface import Entry, Log, TrimmedError
from headrace.log.records import record_in
from headrace.log.snapshots import Label, labels_on, nearest, origin, restored
from headrace_schemas.decisions import Bind, Evict, Hold, Partition
from headrace_schemas.records import Decision

Part = dict[str, Any]
"""A step with its group's action and job, a verdict, or one plain field."""

# Only a paused allocator's decision lands further than this from its basis.
LOOKAHEAD_RECORDS = 50_000


@dataclass(frozen=True, slots=True)
class Difference:
    kind: str
    """`pod`, `node` or `field`."""
    name: str
    recorded: list[Part]
    remade: list[Part]


@dataclass(frozen=True, slots=True)
class Divergence:
    offset: int
    seq: int
    fields: tuple[str, ...]
    """The parts of the decision that came out differently."""
    engine_version: int
    """Of the engine that made the recorded one."""
    differences: list[Difference]
    engine_fault: str | None = None
    """Why it cannot have been made by the engine that it names."""


@dataclass(slots=True)
class OtherEngines:
    """The decisions that another version of the engine made. It may well decide otherwise."""

    decisions: int = 0
    differed: int = 0
    first_difference: Divergence | None = None


@dataclass(slots=True)
class Unverified:
    """Decisions of one earlier engine. Their hashes are sound, but only it can make them again."""

    engine_version: int
    release: str | None
    """The one whose `replay --to` the last offset verifies them. None if there is none."""
    first_offset: int
    last_offset: int
    decisions: int = 1


@dataclass(slots=True)
class SnapshotFindings:
    good: int = 0
    unusable: int = 0
    """Damaged or another log's. Readers pass over them."""
    other_release: int = 0
    """In a newer format. Readers pass over them."""
    wrong: list[int] = field(default_factory=list)
    """The offsets of those that readers would trust, although they hold another state."""

    async def check(self, log: Log, label: Label, state: ClusterState) -> None:
        """Against a state that was folded without it."""
        if label.format > SNAPSHOT_FORMAT:
            self.other_release += 1
        # As a reader would. Its label proves nothing, and releases write a state differently.
        elif (found := await restored(log, label)) is None:
            self.unusable += 1
        elif all(a == b for a, b in zip_longest(encode(found.state), encode(state))):
            self.good += 1
        else:
            self.wrong.append(label.offset)


@dataclass(slots=True)
class Replay:
    records: int = 0
    decisions: int = 0
    verified: int = 0
    """Decisions of this very engine that came out the same."""
    unverified: list[Unverified] = field(default_factory=list)
    diverged: int = 0
    unreadable: int = 0
    unsealed: int = 0
    """Records after the latest basis. No hash covers them, so a change to one could go unseen."""
    first_divergence: Divergence | None = None
    engine_version: int = ENGINE_VERSION
    other_engines: OtherEngines = field(default_factory=OtherEngines)
    first_offset: int = 0
    unchecked: int = 0
    """Decisions whose basis, or one of whose parts, was trimmed or lost."""
    from_snapshot: int | None = None
    """The offset of the snapshot that was trusted, if one was."""
    snapshots: SnapshotFindings = field(default_factory=SnapshotFindings)

    @property
    def found_a_fault(self) -> bool:
        return bool(self.diverged or self.unreadable or self.snapshots.wrong)


async def replay(
    log: Log, on_progress: OnProgress, start: int | None = None, last: int | None = None
) -> Replay:
    """Check the records from `start` to `last`. From offset 0, no snapshot is trusted.

    Fenced and repeated decisions are checked too: each was right for its own basis.
    """
    history = log.history
    stop = _stop_of(await history.end(), start, last)
    found = await origin(log, stop)
    oldest = found.first_offset
    earliest_basis = found.label.offset if found.label else oldest
    start = oldest if start is None else start
    if start < oldest or stop < oldest:
        raise TrimmedError(oldest)
    if start > oldest:
        found = await nearest(log, start)
    state, result = found.state, Replay(stop - start, first_offset=start)
    result.from_snapshot = found.label.offset if found.label else None
    labels = [label for label in await labels_on(log.snapshots) if label.offset >= start]
    sealed = start
    engines, last_accepted = EngineCheck(state.chain), -1
    # A fold from before a fresh start would not lead here.
    trusted_before = max(start, found.began_at + 1) if found.began_at else start
    records = Cursor(log, found, refuse_fresh_start, check_digests=False).read(stop, on_progress)
    async with aclosing(records), aclosing(history.read(start, stop)) as ahead:
        bases = _Bases(ahead, found.first_offset)
        async for entry, folded in records:
            record, engine_fault = folded.record, engines.read(entry.offset, folded.record)
            while labels and labels[-1].offset == entry.offset:
                await result.snapshots.check(log, labels.pop(), state)
            await bases.visit(state)
            result.unreadable += record is None and entry.offset >= start
            if isinstance(record, Decision) and entry.offset >= start:
                basis, again = record.basis_offset, bases.take(entry.offset, record)
                if again is None and earliest_basis <= basis < entry.offset:
                    again = await _remade_afresh(log, basis, trusted_before)
                sealed = max(sealed, basis + 1 if again else 0)
                # An allocator has folded its claim and its last decision before it makes the next.
                is_possible = folded.rejection or basis >= max(record.epoch, last_accepted)
                is_trimmed = 0 <= basis < earliest_basis and is_possible and not engine_fault
                # The fold keeps no parts for a decision that it rejects.
                whole = (
                    await read_whole(history, entry.offset, record) if folded.rejection else record
                )
                if is_trimmed or whole is None:
                    result.unchecked += 1
                else:
                    _compare(result, state.chain, whole, again, engine_fault)
            if isinstance(record, Decision) and not folded.rejection:
                last_accepted = entry.offset
    result.unsealed = stop - sealed
    return result


def _stop_of(end: int, start: int | None, last: int | None) -> int:
    if (start or last is not None) and (furthest := max(start or 0, last or 0)) >= end:
        raise no_offset(furthest, end)
    return end if last is None else last + 1


class _Remade(NamedTuple):
    links: dict[str, int | str]
    """The fields of a decision that follow from the log alone, whichever engine decides."""
    decision: Decision | None

    @classmethod
    def of(cls, state: ClusterState) -> "_Remade":
        chain = state.chain
        links: dict[str, int | str] = {
            "version": chain.format,
            "epoch": chain.allocator.epoch,
            "seq": chain.seq + 1,
            "log_hash": chain.log_hash.hex(),
            "state_digest": state.digest.hex(),
            "prev_hash": chain.head_hash,
            "time_ms": state.now_ms,
        }
        return cls(links, decide(state))


class _Bases:
    """Decides again at each basis as the fold passes it, and keeps that for the decision."""

    def __init__(self, entries: AsyncIterator[Entry], earliest_basis: int) -> None:
        self._entries, self._earliest_basis = entries, earliest_basis
        self._read_through = -1
        self._remade: dict[int, _Remade] = {}
        self._last_use: dict[int, int] = {}
        """By basis, the offset of the last decision so far that was made there."""

    async def visit(self, state: ClusterState) -> None:
        """Call after each record."""
        offset = state.chain.offset
        while self._read_through < offset + LOOKAHEAD_RECORDS:
            if (entry := await anext(self._entries, None)) is None:
                break
            self._read_through = entry.offset
            if (decision := _decision(entry)) and self._foresees(entry.offset, decision):
                self._last_use[decision.basis_offset] = entry.offset
        if offset in self._last_use:
            self._remade[offset] = _Remade.of(state)

    def take(self, offset: int, decision: Decision) -> _Remade | None:
        """None if its basis was not looked out for."""
        if not self._foresees(offset, decision):
            return None
        remade = self._remade[basis := decision.basis_offset]
        if self._last_use[basis] == offset:
            del self._last_use[basis], self._remade[basis]
        return remade

    def _foresees(self, offset: int, decision: Decision) -> bool:
        earliest = max(self._earliest_basis, offset - LOOKAHEAD_RECORDS)
        return earliest <= decision.basis_offset < offset


def _decision(entry: Entry) -> Decision | None:
    # Spares parsing nearly all of the log twice. Not by the header, which no hash covers.
    # An escape could spell the word too.
    could_be = b'"Decision"' in entry.value or b"\\u" in entry.value
    record = record_in(entry.value) if could_be else None
    return record if isinstance(record, Decision) else None


async def _remade_afresh(log: Log, basis: int, trusted_before: int) -> _Remade:
    cursor = Cursor(log, await nearest(log, min(basis + 1, trusted_before)), check_digests=False)
    return _Remade.of(await cursor.advance(basis + 1))


def _compare(
    result: Replay,
    chain: Chain,
    decision: Decision,
    again: _Remade | None,
    engine_fault: str | None,
) -> None:
    """The decision is the chain's last record."""
    result.decisions += 1
    remade = again and again.decision
    if remade:
        as_recorded = {"engine_version": decision.engine_version, "parts": decision.parts}
        remade = remade.model_copy(update=as_recorded)
        fields = [name for name, value in decision if value != getattr(remade, name)]
    else:
        fields = ["existence"]
    links = again.links if again else {}
    faults = [name for name, value in links.items() if getattr(decision, name) != value]
    faults += ["engine_version"] if engine_fault else []
    is_ours = decision.engine_version == ENGINE_VERSION

    def divergence() -> Divergence:
        named = dict.fromkeys(fields if is_ours and not engine_fault else fields + faults)
        found = _differences(decision, remade)
        return Divergence(
            chain.offset, decision.seq, tuple(named), decision.engine_version, found, engine_fault
        )

    if faults or not again or (is_ours and fields):
        result.diverged += 1
        result.first_divergence = result.first_divergence or divergence()
    elif is_ours:
        result.verified += 1
    else:
        _note_unverified(result.unverified, chain, decision.engine_version)
        others = result.other_engines
        others.decisions += 1
        if fields:
            others.differed += 1
            others.first_difference = others.first_difference or divergence()


def _note_unverified(unverified: list[Unverified], chain: Chain, version: int) -> None:
    engine = ENGINES[version]
    # A release stops at the claim that raises the level, and a decision in flight lands after it.
    release = engine.release if chain.format == engine.format else None
    for each in unverified:
        if (each.engine_version, each.release) == (version, release):
            each.decisions, each.last_offset = each.decisions + 1, chain.offset
            return
    unverified.append(Unverified(version, release, chain.offset, chain.offset))


def _differences(recorded: Decision, remade: Decision | None) -> list[Difference]:
    """Steps that differ only in their order or their grouping make none."""
    before, after = _parts(recorded), _parts(remade) if remade else {}
    subjects = [each for each in before | after if remade or each[0] != "field"]
    return [
        Difference(*subject, before.get(subject, []), after.get(subject, []))
        for subject in subjects
        if before.get(subject) != after.get(subject)
    ]


def _parts(decision: Decision) -> dict[tuple[str, str], list[Part]]:
    parts: defaultdict[tuple[str, str], list[Part]] = defaultdict(list)
    for group in decision.groups:
        for step in group.steps:
            subject = ("node", step.node) if isinstance(step, Partition) else ("pod", step.pod)
            details = step.model_dump(mode="json", exclude={"pod"}, exclude_none=True)
            # Its position would differ whenever an earlier step does.
            if isinstance(step, Bind | Hold | Evict) and (charge := decision.charge_of(step)):
                details["charge"] = charge.model_dump(mode="json", exclude_none=True)
            parts[subject].append({"action": group.action, "job": group.job} | details)
    for deferral in decision.deferrals:
        verdict = deferral.verdict.model_dump(mode="json", exclude_none=True)
        for pod in deferral.pods:
            parts["pod", pod].append({"verdict": verdict})
    for name, value in decision.model_dump(exclude={"groups", "charges", "deferrals"}).items():
        parts["field", name].append({"value": value})
    return dict(parts)
