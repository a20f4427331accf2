"""Reading ahead for the points at which decisions were made.

A decision is made before the records that precede it have all landed, so the fold passes its
basis before it meets the decision.
"""

from collections import Counter
from collections.abc import AsyncIterator

from headrace.log.interface import Entry
from headrace.log.records import record_in
from headrace_schemas.records import Decision

# Only a paused allocator's decision lands further than this from its basis.
LOOKAHEAD_RECORDS = 50_000


class Bases:
    def __init__(self, entries: AsyncIterator[Entry], earliest_basis: int) -> None:
        self._entries, self._earliest_basis = entries, earliest_basis
        self._read_through = -1
        self._awaited: Counter[int] = Counter()

    async def is_basis(self, offset: int) -> bool:
        """Whether a decision that is yet to be met was made here. Ask in rising order."""
        while self._read_through < offset + LOOKAHEAD_RECORDS:
            if (entry := await anext(self._entries, None)) is None:
                break
            self._read_through = entry.offset
            if (decision := _decision(entry)) and self.foresees(entry.offset, decision):
                self._awaited[decision.basis_offset] += 1
        return offset in self._awaited

    def foresees(self, offset: int, decision: Decision) -> bool:
        earliest = max(self._earliest_basis, offset - LOOKAHEAD_RECORDS)
        return earliest <= decision.basis_offset < offset

    def meet(self, decision: Decision) -> bool:
        """Note a foreseen decision. Return whether it is the last with its basis."""
        self._awaited[decision.basis_offset] -= 1
        if last := not self._awaited[decision.basis_offset]:
            del self._awaited[decision.basis_offset]
        return last


def _decision(entry: Entry) -> Decision | None:
    # Spares parsing nearly all of the log twice. Not by the header, which no hash covers.
    # An escape could spell the word too.
    could_be = b'"Decision"' in entry.value or b"\\u" in entry.value
    record = record_in(entry.value) if could_be else None
    return record if isinstance(record, Decision) else None
