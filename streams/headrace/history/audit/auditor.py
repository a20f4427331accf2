"""The audit itself: one pass over every record that has a state, and what that comes to."""

from collections.abc import Callable, Container
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Literal, NamedTuple

from headrace.history.audit.accounting import Bookkeeper
from headrace.history.audit.accounts import Books
from headrace.history.audit.findings import Finding, FindingKind, Report
from headrace.history.audit.fold_view import FoldView, earliest_view, view_at
from headrace.history.audit.hash_chain import HashChain, Head
from headrace.history.audit.invariants import report_loose_ends
from headrace.history.engines import EngineCheck
from headrace.log.interface import Entry, Log, MissingRecordError, TrimmedError
from headrace_schemas.records import Claimed, Decision, Record

MAX_CAUSE_CHARS = 200


@dataclass(frozen=True, slots=True)
class Unchecked:
    first: int
    last: int
    why: Literal["trimmed", "no_state", "gap"]


class FreshStart(NamedTuple):
    """With its offset, since the same record could be appended again."""

    offset: int
    log_id: str

    def __str__(self) -> str:
        return f"{self.offset}:{self.log_id}"


@dataclass(frozen=True, slots=True)
class Audit:
    report: Report
    first_offset: int
    records: int
    decisions: int
    passed_over: int
    """Fenced and resent decisions."""
    head: Head | None
    """None if the log is empty, or could not be read to its end."""
    unsealed_from: int | None
    """From here on no hash covers the records, so a change to one could go unseen."""
    unacknowledged: tuple[FreshStart, ...]
    unchecked: tuple[Unchecked, ...] = ()
    from_snapshot: int | None = None
    """The offset of the snapshot that was taken on trust, if one was."""

    @property
    def found_a_fault(self) -> bool:
        return bool(self.report.violations.counts or self.unacknowledged)


class Auditor:
    def __init__(self, kept: Head | None = None, fold_view: FoldView | None = None) -> None:
        self._kept, self._report = kept, Report()
        self._records = self._decisions = self._passed_over = 0
        self._vouched = -1
        self._fresh_starts: list[FreshStart] = []
        self.open(fold_view or FoldView())
        self._first = self.next_offset

    def open(self, fold_view: FoldView) -> None:
        """Begin new books, with whatever this witness has heard."""
        self._fold_view, self.books = fold_view, Books()
        self._bookkeeper = Bookkeeper(self.books, fold_view, self._report)
        opening = fold_view.links()
        self._seals = HashChain(self._report, opening)
        self._epoch, self._last_accepted = opening.claim.epoch, opening.last_accepted
        self._last_accepted_offset = -1
        self._engines = EngineCheck(opening.offset, opening.level, opening.claim)
        self._at_gap = False

    @property
    def next_offset(self) -> int:
        return self._fold_view.next_offset

    def read(self, entry: Entry) -> None:
        if heir := self._fold_view.heir_at(entry):
            self._note_fresh_start(entry)
            self._fresh_starts.append(FreshStart(entry.offset, heir.log_id))
            self.open(heir)
        offset, folded = entry.offset, self._fold_view.hear(entry)
        self._check_form(entry, record := folded.record)
        engine_fault = self._engines.read(offset, record)
        if isinstance(record, Decision):
            if engine_fault:
                self._add(offset, "WrongEngine", engine_fault, engine_version=record.engine_version)
            self._seals.check(offset, record, entry.value)
            self._decisions += 1
            if folded.rejection:
                self._passed_over += 1
            else:
                self._check_fence(entry, record)
        elif isinstance(record, Claimed) and record.role == "allocator":
            self._epoch = offset
        self._seals.extend(entry.value)
        self._records += 1
        if self._kept and self._kept.offset == offset:
            self._check_head(self._kept)
        self._bookkeeper.enter(offset, folded)

    def meet_gap(self) -> None:
        self._seals.finish()
        self._add(self.next_offset, "MissingRecord", "It is missing, so what follows has no state")
        self._at_gap = True

    def finish(self) -> Audit:
        end, kept = self.next_offset, self._kept
        if not self._at_gap:
            self._close_books()
            if kept and kept.offset >= end:
                message = f"The log has {end:,} records, and once reached offset {kept.offset}"
                self._add(end, "Truncated", message, head=kept.offset)
        return Audit(
            self._report,
            first_offset=self._first,
            records=self._records,
            decisions=self._decisions,
            passed_over=self._passed_over,
            head=self._seals.head if end and not self._at_gap else None,
            unsealed_from=self._unsealed_from(),
            unacknowledged=tuple(self._fresh_starts),
        )

    def _close_books(self) -> None:
        self._seals.finish()
        report_loose_ends(self.books, self._fold_view, self._report)

    def _unsealed_from(self) -> int | None:
        first = max(self._seals.sealed, self._vouched) + 1
        return first if first < self.next_offset else None

    def _note_fresh_start(self, entry: Entry) -> None:
        """Whoever can append can write one, so it excuses nothing that came before it."""
        self._close_books()
        cause = (Claimed.model_validate_json(entry.value).cause or "none")[:MAX_CAUSE_CHARS]
        message = (
            "The state was dropped here, and no later hash or head covers an earlier record. "
            f"The cause given: {cause}"
        )
        figures = {"cause": cause, "unsealed_from": self._unsealed_from()}
        self._report.notices.add(Finding(entry.offset, "FreshStart", "log", message, figures))

    def _check_form(self, entry: Entry, record: Record | None) -> None:
        if record is None:
            message = f"Its {len(entry.value):,} bytes are no record, and every reader skips them"
            self._add(entry.offset, "UnreadableRecord", message, bytes=len(entry.value))
        elif entry.type and entry.type != record.type:
            # No hash covers the header, and consumers pass over records by it.
            message = f"Its type header does not say {record.type}, as its value does"
            self._add(entry.offset, "WrongHeader", message, type=record.type)

    def _check_fence(self, entry: Entry, accepted: Decision) -> None:
        if (accepted.epoch, accepted.prev_hash) != (self._epoch, self._last_accepted):
            message = (
                "The fold accepted a decision that is fenced, or follows another than the last"
            )
            self._add(entry.offset, "Unfenced", message, epoch=accepted.epoch, owner=self._epoch)
        elif 0 <= accepted.basis_offset < max(self._epoch, self._last_accepted_offset):
            # An old basis would escape the hashes, and have its faults excused as races.
            message = "Its basis precedes its allocator's claim, or the decision that it follows"
            self._add(entry.offset, "Unfenced", message, basis_offset=accepted.basis_offset)
        self._last_accepted = sha256(entry.value).hexdigest()
        self._last_accepted_offset = entry.offset

    def _check_head(self, kept: Head) -> None:
        if (found := self._seals.head) == kept:
            self._vouched = kept.offset
        else:
            message = "The records up to here are not those that the kept head was taken of"
            self._add(kept.offset, "HeadMismatch", message, kept=kept.hash, found=found.hash)

    def _add(
        self, offset: int, kind: FindingKind, message: str, **figures: int | str | None
    ) -> None:
        self._report.add(Finding(offset, kind, "log", message, figures))


async def audit(
    log: Log,
    kept: Head | None,
    on_progress: Callable[[int, int], None],
    acknowledged: Container[FreshStart] = (),
) -> Audit:
    """`kept` is a head from an earlier audit. No snapshot is trusted unless the log was trimmed."""
    auditor, from_snapshot, fresh_starts = Auditor(kept), None, []
    with suppress(MissingRecordError):
        fold_view, label = await earliest_view(log)
        if kept and kept.offset < fold_view.next_offset:
            raise TrimmedError(fold_view.next_offset, ", after the head that was given")
        auditor, from_snapshot = Auditor(kept, fold_view), label.offset if label else None
        if label and label.began_at:
            # A trim acknowledges nothing.
            fresh_starts.append(FreshStart(label.began_at, label.log))
    first, end = auditor.next_offset, await log.history.end()
    start = min(first, await log.history.start())
    unchecked = [Unchecked(0, start - 1, "trimmed"), Unchecked(start, first - 1, "no_state")]
    while auditor.next_offset < end:
        try:
            async with aclosing(log.history.read(auditor.next_offset, end)) as entries:
                async for entry in entries:
                    auditor.read(entry)
                    on_progress(entry.offset + 1 - first, end - first)
        except MissingRecordError:
            gap = auditor.next_offset
            auditor.meet_gap()
            with suppress(MissingRecordError):
                if gap < (later := await view_at(log, None, on_progress)).next_offset:
                    auditor.open(later)
            if auditor.next_offset == gap:
                unchecked.append(Unchecked(gap, end - 1, "gap"))
                break
            unchecked.append(Unchecked(gap, auditor.next_offset - 1, "gap"))
    ranges = tuple(each for each in unchecked if each.first <= each.last)
    found = auditor.finish()
    fresh_starts += found.unacknowledged
    return replace(
        found,
        unchecked=ranges,
        from_snapshot=from_snapshot,
        unacknowledged=tuple(each for each in fresh_starts if each not in acknowledged),
    )
