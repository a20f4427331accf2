"""The audit itself: one pass over every record that has a state, and what that comes to."""

from collections.abc import Container
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Literal, NamedTuple

from headrace.history.audit.accounting import Accountant
from headrace.history.audit.accounts import Accounts
from headrace.history.audit.findings import Finding, FindingKind, Report
from headrace.history.audit.fold_view import FoldView, OnProgress, Rejection, earliest_view, view_at
from headrace.history.audit.hash_chain import HashChain, Head
from headrace.history.audit.invariants import report_loose_ends
from headrace.history.engines import EngineCheck
from headrace.log.interface import Entry, Log, MissingRecordError, TrimmedError
from headrace_schemas.records import Claimed, Decision, Record

MAX_CAUSE_CHARS = 200

Why = Literal["trimmed", "no_state", "gap"]


@dataclass(frozen=True, slots=True)
class Unchecked:
    first: int
    last: int
    why: Why


class FreshStart(NamedTuple):
    """With its offset, since the same record could be appended again."""

    offset: int
    log_id: str

    def __str__(self) -> str:
        return f"{self.offset}:{self.log_id}"


@dataclass(slots=True)
class Audit:
    first_offset: int
    report: Report = field(default_factory=Report)
    records: int = 0
    decisions: int = 0
    passed_over: int = 0
    """Fenced and resent decisions."""
    head: Head | None = None
    """None if the log is empty, or could not be read to its end."""
    unsealed_from: int | None = None
    """From here on no hash covers the records, so a change to one could go unseen."""
    unacknowledged: tuple[FreshStart, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    from_snapshot: int | None = None
    """The offset of the snapshot that was taken on trust, if one was."""

    @property
    def found_a_fault(self) -> bool:
        return bool(self.report.violations.counts or self.unacknowledged)

    def skip(self, first: int, stop: int, why: Why) -> None:
        if first < stop:
            self.unchecked += (Unchecked(first, stop - 1, why),)


async def audit(
    log: Log, kept: Head | None, on_progress: OnProgress, acknowledged: Container[FreshStart] = ()
) -> Audit:
    """`kept` is a head from an earlier audit. No snapshot is trusted unless the log was trimmed."""
    view, label = FoldView(), None
    with suppress(MissingRecordError):
        view, label = await earliest_view(log)
        if kept and kept.offset < view.next_offset:
            raise TrimmedError(view.next_offset, ", after the head that was given")
    auditor = Auditor(kept, view)
    result, first, end = auditor.result, auditor.next_offset, await log.history.end()
    result.from_snapshot = label.offset if label else None
    if label and label.began_at:
        # A trim acknowledges nothing.
        result.unacknowledged += (FreshStart(label.began_at, label.log),)
    start = min(first, await log.history.start())
    result.skip(0, start, "trimmed")
    result.skip(start, first, "no_state")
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
                result.skip(gap, end, "gap")
                break
            result.skip(gap, auditor.next_offset, "gap")
    result.unacknowledged = tuple(s for s in result.unacknowledged if s not in acknowledged)
    return auditor.finish()


class Auditor:
    def __init__(self, kept: Head | None = None, view: FoldView | None = None) -> None:
        view = view or FoldView()
        self.result = Audit(view.next_offset)
        self._kept, self._report = kept, self.result.report
        self._vouched = -1
        self.open(view)

    def open(self, view: FoldView) -> None:
        """Begin new accounts, with whatever this view holds."""
        self._view, self.accounts, chain = view, Accounts(), view.chain
        self._accountant = Accountant(self.accounts, view, self._report)
        self._hashes, self._engines = HashChain(self._report, chain), EngineCheck(chain)
        self._epoch, self._last_accepted = chain.allocator.epoch, chain.head_hash
        self._last_accepted_offset = -1
        self._at_gap = self._diverged = False

    @property
    def next_offset(self) -> int:
        return self._view.next_offset

    def read(self, entry: Entry) -> None:
        offset, result = entry.offset, self.result
        if restarted := self._view.restarted_at(entry):
            self._note_fresh_start(entry)
            result.unacknowledged += (FreshStart(offset, restarted.chain.log_id),)
            self.open(restarted)
        folded = self._view.apply(entry)
        self._check_form(entry, record := folded.record)
        engine_fault = self._engines.read(offset, record)
        if isinstance(record, Decision):
            if engine_fault:
                self._add(offset, "WrongEngine", engine_fault, engine_version=record.engine_version)
            self._hashes.check(offset, record, entry.value)
            result.decisions += 1
            if folded.rejection:
                result.passed_over += 1
            else:
                self._check_fence(entry, record)
            if folded.rejection is Rejection.INCOMPLETE:
                message = "One of its parts was lost or altered, so none of it took effect"
                self._add(offset, "MissingPart", message, basis_offset=record.basis_offset)
            if folded.diverged:
                self._note_divergence(offset)
        elif isinstance(record, Claimed) and record.role == "allocator":
            self._epoch = offset
        self._hashes.extend(entry.value)
        result.records += 1
        if self._kept and self._kept.offset == offset:
            self._check_head(self._kept)
        self._accountant.enter(offset, folded)

    def meet_gap(self) -> None:
        self._hashes.finish()
        self._add(self.next_offset, "MissingRecord", "It is missing, so what follows has no state")
        self._at_gap = True

    def finish(self) -> Audit:
        end, kept = self.next_offset, self._kept
        if not self._at_gap:
            self._close_accounts()
            self.result.head = self._hashes.head if end else None
            if kept and kept.offset >= end:
                message = f"The log has {end:,} records, and once reached offset {kept.offset}"
                self._add(end, "Truncated", message, head=kept.offset)
        self.result.unsealed_from = self._unsealed_from()
        return self.result

    def _close_accounts(self) -> None:
        self._hashes.finish()
        report_loose_ends(self.accounts, self._view, self._report)

    def _unsealed_from(self) -> int | None:
        first = max(self._hashes.sealed, self._vouched) + 1
        return first if first < self.next_offset else None

    def _note_fresh_start(self, entry: Entry) -> None:
        """Whoever can append can write one, so it excuses nothing that came before it."""
        self._close_accounts()
        cause = (Claimed.model_validate_json(entry.value).cause or "none")[:MAX_CAUSE_CHARS]
        message = (
            "The state was dropped here, and no later hash or head covers an earlier record. "
            f"The cause given: {cause}"
        )
        figures = {"cause": cause, "unsealed_from": self._unsealed_from()}
        self._report.notices.add(Finding(entry.offset, "FreshStart", "log", message, figures))

    def _note_divergence(self, offset: int) -> None:
        # A difference lasts, and an altered record would explain it.
        if not (self._diverged or self._hashes.was_broken):
            message = "It was made from another state than the records before it give"
            self._add(offset, "WrongDigest", message)
        self._diverged = True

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
        if (found := self._hashes.head) == kept:
            self._vouched = kept.offset
        else:
            message = "The records up to here are not those that the kept head was taken of"
            self._add(kept.offset, "HeadMismatch", message, kept=kept.hash, found=found.hash)

    def _add(self, offset: int, kind: FindingKind, message: str, **figures: object) -> None:
        self._report.add(Finding(offset, kind, "log", message, figures))
