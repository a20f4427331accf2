"""Finding the pod or the job that a name stands for, and the few records that name it."""

import re
from collections.abc import Collection, Set
from contextlib import ExitStack, aclosing
from copy import copy
from datetime import datetime
from difflib import get_close_matches
from itertools import groupby, islice
from os.path import commonprefix

import orjson

from headrace.clock import to_ms
from headrace.core.ledger.epochs_and_hashes import GENESIS, Rejection
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.history.explain.timeline import MAX_NAMED, PodHistory
from headrace.history.reports.pool_runs import is_of_workload, read_runs
from headrace.log.cursor import Cursor, Moment, OnProgress, break_cycles, stop_after
from headrace.log.fresh_starts import is_fresh_start
from headrace.log.interface import Entry, Log, Stream, TrimmedError
from headrace.log.name_index import LIST_MARK, spans_without
from headrace.log.records import record_in
from headrace.log.snapshots import afresh, origin, reached_by
from headrace_schemas.records import Claimed, Decision, DecisionPart, EventBatch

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

# A namespace, a slash, and a job's name made of two objects' names and a UID.
MAX_NAME_CHARS = 1024
MIN_LIKENESS = 0.75
MAX_PODS_OF_WORKLOAD = 1024


class NameMatcher:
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


class LogScan:
    """Keeps the fold's own chain, so that it knows which records every reader ignores."""

    def __init__(
        self, namespace: str, keys: Set[str], start: ClusterState, until_ms: int | None
    ) -> None:
        self.found, self._until_ms = PodHistory(keys, start), until_ms
        self._sought = [key.partition("/")[2] for key in keys]
        self._names = NameMatcher(namespace, self._sought)
        self._chain, self._now_ms = copy(start.chain), start.now_ms
        self._opening = start.chain.offset + 1 if start.chain.log_hash == GENESIS else None
        """The record that an empty state was made for."""
        self.fresh_start: Entry | None = None
        """Set if it stopped at one, after which nothing that it has read counts."""

    async def run(self, log: Log, end: int, on_progress: OnProgress) -> None:
        """Read up to the record before `end`, or the last one up to the time."""
        # A time is given only if it is before the first snapshot.
        indexed_to = end if self._until_ms is None else 0
        for span in await spans_without(log, self._sought, self._chain.offset + 1, indexed_to):
            await self._read(log.history, span.label.span_start, end, on_progress)
            if self.fresh_start:
                return
            # These matter without the name: a fresh start, the end of a decision, and a list.
            opens_afresh = span.label.span_start == span.label.began_at
            if not (
                opens_afresh or self._chain.parts or (span.has_lists and self.found.needs_lists)
            ):
                self._chain, self._now_ms = span.chain, span.label.time_ms
        await self._read(log.history, end, end, on_progress)
        self.found.offset, self.found.time_ms = self._chain.offset, self._now_ms

    async def _read(self, history: Stream, stop: int, end: int, on_progress: OnProgress) -> None:
        if stop <= self._chain.offset + 1:
            return
        async with aclosing(history.read(self._chain.offset + 1, stop)) as entries:
            async for entry in entries:
                if is_fresh_start(entry) and entry.offset != self._opening:
                    self.fresh_start = entry
                if self.fresh_start or not self._take(entry):
                    break
                self._chain.offset = entry.offset
                if entry.offset % RECORDS_PER_PROGRESS == 0:
                    on_progress(entry.offset + 1, end)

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
                self.found.take(entry.offset, claimed, None)
            case Decision() as decision:
                # A repeat of the last decision is no news.
                is_repeat = (decision.epoch, decision.seq) == (chain.allocator.epoch, chain.seq)
                whole = chain.admit_decision(decision, value)
                if decision.parts and isinstance(whole, Decision):
                    self.found.take(entry.offset, whole, None)
                elif not is_repeat and self._names.found_in(value):
                    self._hand_over(entry, whole if isinstance(whole, Rejection) else None)
            case DecisionPart() as part:
                chain.admit_part(part, value)
        return True

    def _take_batch(self, entry: Entry, epoch: int | None, seq: int | None, time_ms: int) -> bool:
        if epoch is not None:
            if self._chain.admit_numbered(epoch, seq):
                return True
            if self._until_ms is not None and time_ms > self._until_ms:
                return False
            self._now_ms = max(self._now_ms, time_ms) if seq is None else time_ms
        value = entry.value
        if self._names.found_in(value) or (self.found.needs_lists and LIST_MARK in value):
            self._hand_over(entry, None)
        return True

    def _hand_over(self, entry: Entry, rejection: Rejection | None) -> None:
        record = record_in(entry.value)
        if isinstance(record, EventBatch) and record.epoch is None and self._chain.admit(record):
            return
        if isinstance(record, EventBatch | Decision):
            self.found.take(entry.offset, record, rejection)


def _spelling(text: str) -> bytes:
    return orjson.dumps(text)[1:-1]


class UnknownNameError(HeadraceError):
    """No pod or job of this name is in the log."""


async def find_history(
    log: Log, cursor: Cursor, name: str, moment: Moment, on_progress: OnProgress, as_job: bool
) -> tuple[PodHistory, bool]:
    """And whether the name is a job's. It moves the cursor if it needs a state."""
    if len(name) > MAX_NAME_CHARS or not name.isprintable():
        raise HeadraceError("that cannot be a pod's or a job's name", "Give it as NAMESPACE/NAME.")
    start, stop, until_ms = await _span(log, cursor, moment, on_progress)

    async def follow(keys: Set[str], stop: int, oldest: ClusterState) -> PodHistory:
        scan = LogScan(name.partition("/")[0], keys, oldest, until_ms)
        await scan.run(log, stop, on_progress)
        if scan.fresh_start:
            return await follow(keys, stop, afresh(log, scan.fresh_start).state)
        return scan.found

    with ExitStack() as states:
        states.callback(break_cycles, start)
        found = await follow({name}, stop if "/" in name else 0, start)
        if found.pods and not as_job:
            return found, False
        members = found.members
        if not members:
            # An owner's pods do not name their job. Only the state knows those never placed.
            state = await cursor.seek(moment if until_ms is not None else stop - 1, on_progress)
            job = state.job_index.jobs.get(name) if "/" in name else None
            members = found.decided_for | (job.pods.keys() & state.pods.keys() if job else set())
            members = members or await _pods_of_workload(log, name, found.offset + 1, on_progress)
            if not members:
                raise _unknown(state, name, as_job, moment is not None)
        return await follow(members, found.offset + 1, start), True


async def _pods_of_workload(log: Log, name: str, stop: int, on_progress: OnProgress) -> set[str]:
    """The latest, of an owner that makes no gang."""
    runs = (await read_runs(log, on_progress, stop=stop)).runs if "/" in name else []
    pods = dict.fromkeys(run.pod for run, _ in reversed(runs) if is_of_workload(run, name))
    return set(islice(pods, MAX_PODS_OF_WORKLOAD))


async def _span(
    log: Log, cursor: Cursor, moment: Moment, on_progress: OnProgress
) -> tuple[ClusterState, int, int | None]:
    """The oldest state that leads to the moment, and the offset and the time at which to stop."""
    stop = await stop_after(log, moment)
    start = await origin(log, stop)
    if stop < start.first_offset:
        raise TrimmedError(start.first_offset)
    if not isinstance(moment, datetime):
        return start.state, stop, None
    if start.first_offset or await reached_by(log, to_ms(moment)) >= 0:
        # Only a fold tells whether the time is before a trim, a fresh start or a clock's step.
        await cursor.seek(moment, on_progress)
        return await _span(log, cursor, cursor.offset, on_progress)
    return start.state, stop, to_ms(moment)


def _unknown(state: ClusterState, name: str, as_job: bool, is_past: bool) -> UnknownNameError:
    gangs = [job.spec.title for job in state.job_index.jobs.values() if not job.spec.lone]
    known = sorted({*gangs, *(() if as_job else state.pods)})
    namespace, _, bare = name.rpartition("/")
    near = [key for key in known if key.partition("/")[2] == bare]
    near += [key for key in known if key.startswith(namespace) and bare in key.partition("/")[2]]
    near = near or get_close_matches(name, known, MAX_NAMED, MIN_LIKENESS)
    if near:
        remedy = f"Did you mean {', '.join(list(dict.fromkeys(near))[:MAX_NAMED])}?"
    else:
        remedy = "Give it as NAMESPACE/NAME; `headrace state` lists the pods."
    what = "job" if as_job else "pod or job"
    where = f" up to offset {state.chain.offset}" if is_past else ""
    return UnknownNameError(f"the log has no {what} {name}{where}", remedy)
