"""Finding the few records that name some pods, by their bytes, without folding the log."""

import re
from collections.abc import Callable, Collection
from contextlib import aclosing
from copy import copy
from itertools import groupby
from os.path import commonprefix
from typing import NamedTuple, Protocol

import orjson

from headrace.core.ledger.chain import GENESIS, Rejection
from headrace.core.state import ClusterState
from headrace.log.fresh_starts import is_fresh_start
from headrace.log.interface import Entry, Stream
from headrace.log.records import record_in
from headrace_schemas.records import Claimed, Decision, EventBatch, Record

# Names that agree this far are searched for as one.
MIN_STEM_CHARS = 4
RECORDS_PER_PROGRESS = 64

# Enough of a record, as Headrace writes it, to tell whether it counts. Any other is parsed whole.
_BATCH_HEAD = re.compile(
    rb'\{"type":"EventBatch","version":[12],'
    rb'(?:"epoch":(\d+),)?(?:"seq":(\d+),)?"time_ms":(\d+),'
)
_DECISION_HEAD = re.compile(
    rb'\{"type":"Decision","version":[12],[^\[]*"time_ms":\d+(?=,"groups":)'
)
_LIST_MARK = b'{"type":"Sync'


class Point(NamedTuple):
    offset: int = -1
    time_ms: int = 0


class Reader(Protocol):
    @property
    def needs_lists(self) -> bool:
        """Whether a list could drop one of its pods, which it does without naming them."""

    def take(self, offset: int, record: Record, rejection: Rejection | None) -> None: ...


class Needles:
    """An object's own record has its name apart from its namespace. All others have its key."""

    def __init__(self, namespace: str, names: Collection[str]) -> None:
        leads = (b'"name":"', b'"' + _spelling(namespace) + b"/")
        self._whole = {lead + _spelling(name) + b'"' for lead in leads for name in names}
        self._stems: list[tuple[bytes, list[re.Pattern[bytes]]]] = []
        for _, alike in groupby(sorted(names), key=lambda name: name[:MIN_STEM_CHARS]):
            group = list(alike)
            stem = _spelling(commonprefix(group))  # noqa: RUF071 (they are no paths)
            patterns = [re.compile(re.escape(lead + stem) + rb'(?:[^"\\]|\\.)*"') for lead in leads]
            self._stems.append((stem + b'"' if len(group) == 1 else stem, patterns))

    def found_in(self, value: bytes) -> bool:
        for stem, patterns in self._stems:
            if stem in value and any(self._whole.intersection(p.findall(value)) for p in patterns):
                return True
        return False


class Scan:
    """Keeps the fold's own chain, so that it knows which records every reader ignores."""

    def __init__(
        self, needles: Needles, reader: Reader, start: ClusterState, until_ms: int | None
    ) -> None:
        self._needles, self._reader, self._until_ms = needles, reader, until_ms
        self._chain, self._now_ms = copy(start.chain), start.now_ms
        self._opening = start.chain.offset + 1 if start.chain.log_hash == GENESIS else None
        """The record that an empty state was made for."""
        self.fresh_start: Entry | None = None
        """Set if it stopped at one, after which nothing that it has read counts."""

    async def run(
        self, history: Stream, end: int, on_progress: Callable[[int, int], None]
    ) -> Point:
        """Return the last record read: the one before `end`, or the last up to the time."""
        async with aclosing(history.read(self._chain.offset + 1, end)) as entries:
            async for entry in entries:
                if is_fresh_start(entry) and entry.offset != self._opening:
                    self.fresh_start = entry
                if self.fresh_start or not self._take(entry):
                    break
                self._chain.offset = entry.offset
                if entry.offset % RECORDS_PER_PROGRESS == 0:
                    on_progress(entry.offset + 1, end)
        return Point(self._chain.offset, self._now_ms)

    def _take(self, entry: Entry) -> bool:
        value, chain = entry.value, self._chain
        if batch := _BATCH_HEAD.match(value):
            epoch, seq = (int(each) if each else None for each in batch.group(1, 2))
            return self._take_batch(entry, epoch, seq, int(batch[3]))
        head = _DECISION_HEAD.match(value)
        match record_in(head[0] + b"}" if head else value):
            case EventBatch(epoch=epoch, seq=seq, time_ms=time_ms):
                return self._take_batch(entry, epoch, seq, time_ms)
            case Claimed() as claimed:
                chain.offset = entry.offset
                chain.claim(claimed)
                self._reader.take(entry.offset, claimed, None)
            case Decision() as decision:
                # A repeat of the last decision is no news.
                is_repeat = (decision.epoch, decision.seq) == (chain.allocator.epoch, chain.seq)
                if (rejection := chain.rejection(decision)) is None:
                    chain.accept(value)
                if not is_repeat and self._needles.found_in(value):
                    self._hand_over(entry, rejection)
        return True

    def _take_batch(self, entry: Entry, epoch: int | None, seq: int | None, time_ms: int) -> bool:
        if epoch is not None:
            if self._chain.admit_numbered(epoch, seq):
                return True
            if self._until_ms is not None and time_ms > self._until_ms:
                return False
            self._now_ms = max(self._now_ms, time_ms) if seq is None else time_ms
        value = entry.value
        if self._needles.found_in(value) or (self._reader.needs_lists and _LIST_MARK in value):
            self._hand_over(entry, None)
        return True

    def _hand_over(self, entry: Entry, rejection: Rejection | None) -> None:
        record = record_in(entry.value)
        if isinstance(record, EventBatch) and record.epoch is None and self._chain.admit(record):
            return
        if record:
            self._reader.take(entry.offset, record, rejection)


def _spelling(text: str) -> bytes:
    return orjson.dumps(text)[1:-1]
