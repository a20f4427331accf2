"""The audit itself: one pass from the first record, trusting no snapshot unless it was trimmed."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from hashlib import sha256

from headrace.history.audit.books import Books
from headrace.history.audit.clerk import Clerk
from headrace.history.audit.findings import Finding, Kind, Report
from headrace.history.audit.loose_ends import report_loose_ends
from headrace.history.audit.seals import Head, Seals
from headrace.history.audit.witness import Witness, witness_at
from headrace.log.interface import Entry, Log, MissingRecordError, TrimmedError
from headrace_schemas.records import Claimed, Decision, Record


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


async def audit(log: Log, kept: Head | None, on_progress: Callable[[int, int], None]) -> Audit:
    """`kept` is a head from an earlier audit."""
    auditor = Auditor(kept)
    try:
        witness = await witness_at(log, None, on_progress)
        first, end = witness.next_offset, await log.history.end()
        if kept and kept.offset < first:
            raise TrimmedError(first, ", after the head that was given")
        auditor = Auditor(kept, witness)
        async with aclosing(log.history.read(first, end)) as entries:
            async for entry in entries:
                auditor.read(entry)
                on_progress(entry.offset + 1 - first, end - first)
    except MissingRecordError:
        return auditor.finish(missing=True)
    return auditor.finish()


class Auditor:
    def __init__(self, kept: Head | None = None, witness: Witness | None = None) -> None:
        self._kept, self._report = kept, Report()
        self._witness, self.books = witness or Witness(), Books()
        self._clerk = Clerk(self.books, self._witness, self._report)
        opening = self._witness.links()
        self._seals = Seals(self._report, opening)
        self._first = self._end = opening.offset + 1
        self._decisions = self._passed_over = 0
        self._epoch, self._last_accepted = opening.epoch, opening.last_accepted
        self._vouched = -1

    def read(self, entry: Entry) -> None:
        offset, folded = entry.offset, self._witness.hear(entry)
        self._check_form(entry, record := folded.record)
        if isinstance(record, Decision):
            self._seals.check(offset, record, entry.value)
            self._decisions += 1
            if folded.rejection:
                self._passed_over += 1
            else:
                self._check_fence(entry, record)
        elif isinstance(record, Claimed) and record.role == "allocator":
            self._epoch = offset
        self._seals.extend(entry.value)
        self._end += 1
        if self._kept and self._kept.offset == offset:
            self._check_head(self._kept)
        self._clerk.enter(offset, folded)

    def finish(self, *, missing: bool = False) -> Audit:
        end, kept = self._end, self._kept
        self._seals.finish()
        if missing:
            self._add(end, "MissingRecord", "It is missing, so nothing after it could be checked")
        else:
            report_loose_ends(self.books, self._witness, self._report)
            if kept and kept.offset >= end:
                message = f"The log has {end:,} records, and once reached offset {kept.offset}"
                self._add(end, "Truncated", message, head=kept.offset)
        unsealed = max(self._seals.sealed, self._vouched) + 1
        return Audit(
            self._report,
            first_offset=self._first,
            records=end - self._first,
            decisions=self._decisions,
            passed_over=self._passed_over,
            head=self._seals.head if end and not missing else None,
            unsealed_from=unsealed if unsealed < end else None,
        )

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
        self._last_accepted = sha256(entry.value).hexdigest()

    def _check_head(self, kept: Head) -> None:
        if (found := self._seals.head) == kept:
            self._vouched = kept.offset
        else:
            message = "The records up to here are not those that the kept head was taken of"
            self._add(kept.offset, "HeadMismatch", message, kept=kept.hash, found=found.hash)

    def _add(self, offset: int, kind: Kind, message: str, **figures: int | str | None) -> None:
        self._report.add(Finding(offset, kind, "log", message, figures))
