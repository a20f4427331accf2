"""Every run in one pool's log: those stored beside its snapshots, and those folded since."""

from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from itertools import dropwhile
from typing import NamedTuple

from headrace.core.projections.grouping import IMPLICIT_QUEUE
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.kube.objects.validation import quote
from headrace.log.cursor import Cursor, OnProgress
from headrace.log.interface import Log
from headrace.log.runs import Labels, PodRun, RunRecorder, decode_ended
from headrace.log.snapshots import (
    Label,
    Start,
    labels_on,
    origin,
    restored,
    stored_bytes,
    under_way_at,
)

Runs = list[tuple[PodRun, Labels]]


class PoolRuns(NamedTuple):
    state: ClusterState
    """At the end."""
    first_offset: int
    trimmed_ms: int | None
    """The time before which the log knows nothing, if it was trimmed."""
    runs: Runs
    """Those without an ending are under way, or are of pods that wait."""

    def path_of(self, queue: str) -> list[str]:
        """From its topmost parent down to itself, as the tree is now."""
        declared, path = self.state.catalog.queues, [queue]
        while (found := declared.get(path[-1])) and found.parent and found.parent not in path:
            path.append(found.parent)
        return path[::-1]

    def queues(self) -> set[str]:
        used = {run.queue for run, _ in self.runs}
        names = {*used, *self.state.catalog.queues} or {IMPLICIT_QUEUE}
        return {each for name in names for each in self.path_of(name)}


async def read_runs(
    log: Log, on_progress: OnProgress, *, with_labels: bool = False, stop: int | None = None
) -> PoolRuns:
    """Up to the offset `stop`. Runs from snapshots have their labels only if asked."""
    stop = await log.history.end() if stop is None else stop
    oldest = await origin(log, stop)
    first_offset, trimmed_ms = oldest.first_offset, oldest.state.now_ms if oldest.label else None
    every = await labels_on(log.snapshots, thinned=True)
    labels = [
        label
        for label in every
        if label.runs and first_offset <= label.offset < stop and label.began_at == oldest.began_at
    ]
    labels = list(dropwhile(lambda label: not label.chunks, labels))
    start, runs = oldest, Runs()
    if labels and (stored := await _stored(log, labels, first_offset, with_labels)):
        (runs, since_offset), newest = stored, await restored(log, labels[0])
        start = newest if newest and await under_way_at(log, newest.label) else oldest
        if start is oldest:
            runs = []
        elif since_offset >= first_offset:
            # The release that wrote the earlier snapshots kept no runs.
            before = await read_runs(
                log, on_progress, with_labels=with_labels, stop=since_offset + 1
            )
            runs = [*_cut_off(before.runs), *runs]
    reached, folded = await _fold(log, start, stop, on_progress)
    if reached is not start:
        return PoolRuns(reached.state, reached.began_at, None, folded)
    return PoolRuns(start.state, first_offset, trimmed_ms, runs + folded)


async def _stored(
    log: Log, newest_first: list[Label], first_offset: int, with_labels: bool
) -> tuple[Runs, int] | None:
    """All that ended up to the first label, and where they begin. None if any are missing."""
    since_offset = newest_first[0].runs.since_offset if newest_first[0].runs else -1
    by_place = {
        (label.offset, label.log_hash): label
        for label in newest_first
        if label.runs and label.runs.since_offset == since_offset
    }
    label, parts = newest_first[0], list[Runs]()
    while kept := label.runs:
        if (ended := await stored_bytes(log, kept.ended)) is None:
            return None
        parts.append(decode_ended(ended, with_labels=with_labels))
        if kept.after_offset <= max(since_offset, first_offset - 1):
            every = (each for part in reversed(parts) for each in part)
            return [each for each in every if each[0].end_offset >= first_offset], since_offset
        earlier = by_place.get((kept.after_offset, kept.after_hash))
        if earlier is None or earlier.offset >= label.offset:
            return None
        label = earlier
    return None


def _cut_off(runs: Runs) -> Iterator[tuple[PodRun, Labels]]:
    """Those under way end here, since the next recorder begins them anew."""
    for run, labels in runs:
        if run.ending or run.node:
            yield run if run.ending else run._replace(ending="Changed"), labels


async def _fold(log: Log, start: Start, stop: int, on_progress: OnProgress) -> tuple[Start, Runs]:
    """After a fresh start that no snapshot told of, it has another start and only later runs."""
    recorders = [RunRecorder(start.state, await under_way_at(log, start.label))]
    cursor = Cursor(log, start, lambda afresh: recorders.append(RunRecorder(afresh.state)))
    async for _ in cursor.read(stop, on_progress):
        recorders[-1].observe()
    return cursor.start, recorders[-1].ended + recorders[-1].so_far()


def refuse_unknown_queues(names: Collection[str], pools: Sequence[PoolRuns]) -> None:
    known = sorted(set[str]().union(*(pool.queues() for pool in pools))) if names else []
    for name in sorted(set(names).difference(known)):
        near = get_close_matches(name, known, 3) or known[:8]
        raise HeadraceError(
            f"the log has no queue {quote(name)}", f"Did you mean {', '.join(near)}?"
        )


def is_of_workload(run: PodRun, name: str) -> bool:
    """`name` is `namespace/name`, of its job or of any of its owners."""
    namespace, _, bare = name.partition("/")
    return run.job == name or (
        run.pod.partition("/")[0] == namespace
        and any(owner.partition("/")[2] == bare for owner in run.owners)
    )
