"""Use over the whole log, weighted by time.

Each figure is added up over time as the log is folded, and a sample notes the sums so far. The mean
between two samples follows from their sums, so dropping a sample loses detail, but no hours.
"""

from collections.abc import Iterable
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from headrace.core.engine.demand import queue_tree
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import UNLIMITED
from headrace.core.projections.job_index import HOUR_MS
from headrace.core.state import ClusterState
from headrace.log.runs import LEAP_MS, MAX_LEAPS
from headrace.web.queries import HistoryQuery, Resource
from headrace.web.views import Colours, capacity, closed_nodes, totals
from headrace_schemas.devices import WHOLE_CARD_MILLI

# The slider goes by offsets and the charts by time, so there are samples for both: this many evenly
# spaced records, and the first and the last record of each of so many equal spans of time.
MAX_SAMPLES = 300
MAX_SPANS = 250
# Dividing the shares costs more than folding a record.
DIVISIONS_PER_SPAN = 16
MAX_QUEUES_STACKED = 10

_SHARES = ("allocated", "request", "fair_share", "deserved")
_ALLOCATED, _REQUEST, _CAPACITY = range(3)
# Its row has the capacity in the place of a fair share.
_CLUSTER = 0

_Figures = NDArray[np.float64]
"""By row, then by `_SHARES`, then by resource."""


class _Sample(NamedTuple):
    offset: int
    elapsed_ms: int
    """Since the first sample. No step of the clock moves it."""
    peak_pending: int
    """From this sample up to the next."""
    levels: _Figures
    """NaN for a queue that is absent, and for an unlimited quota."""
    sums: _Figures


class _Leap(NamedTuple):
    offset: int
    from_ms: int
    to_ms: int
    levels: _Figures


class _Series(NamedTuple):
    samples: list[_Sample]
    start_ms: int
    """By the log's present clock."""


class Timeline:
    """One thread adds to it. Others may read meanwhile, since what they read is replaced whole."""

    def __init__(self, colours: Colours) -> None:
        self._colours = colours
        self._series = _Series([], 0)
        self._stride, self._span_ms = 1, 1
        self._rows: dict[str, int] = {}
        self._paths: dict[str, set[str]] = {}
        """For each queue, itself and those above it, as they last were."""
        self._levels: _Figures = np.zeros((1, len(_SHARES), 3))
        self._sums: _Figures = self._levels.copy()
        self._is_known = np.ones(self._levels.shape, bool)
        self._state: ClusterState | None = None
        self._charged: dict[PodState, tuple[str, tuple[int, int, int]]] = {}
        self._pending: set[PodState] = set()
        self._peak_pending = 0
        self._closed_nodes = -1, closed_nodes(ClusterState())
        self._now_ms = self._steady_ms = self._elapsed_ms = self._divided_ms = 0
        self._leaps: list[_Leap] = []
        self._evictions: dict[int, int] = {}
        """How many pods. Of the decisions in one stride, the first stands for all."""

    def cover(self, records: int) -> None:
        """Space the samples for a log that has grown to this length."""
        while records > self._stride * MAX_SAMPLES:
            self._stride *= 2
            old, self._evictions = self._evictions, {}
            for offset, pods in old.items():
                self.note_evictions(offset, pods)

    def is_due(self, offset: int, every: int = 1) -> bool:
        return offset % (self._stride * every) == 0

    def note_evictions(self, offset: int, pods: int) -> None:
        last = next(reversed(self._evictions), offset)
        at = last if last // self._stride == offset // self._stride else offset
        self._evictions = self._evictions | {at: self._evictions.get(at, 0) + pods}

    def before_time_passes(self, state: ClusterState, until_ms: int) -> None:
        """What is about to last for long must be measured while the state still shows it."""
        if not self._now_ms or until_ms <= self._now_ms:
            return
        then_ms = self._elapsed_ms + until_ms - self._now_ms
        if then_ms // self._span_ms != self._elapsed_ms // self._span_ms:
            self._sample(state)
        elif (then_ms - self._divided_ms) * DIVISIONS_PER_SPAN >= self._span_ms:
            self._divide(state)

    def take(self, state: ClusterState, *, is_last: bool) -> None:
        """Call after each record."""
        before_ms = self._elapsed_ms
        self._pass_time(state)
        self._count_pods(state)
        while self._elapsed_ms > self._span_ms * MAX_SPANS:
            self._span_ms *= 2
        opens_span = before_ms // self._span_ms != self._elapsed_ms // self._span_ms
        if is_last or opens_span or not self._series.samples or self.is_due(state.chain.offset):
            self._sample(state)
        else:
            self._peak_pending = max(self._peak_pending, len(self._pending))

    def _pass_time(self, state: ClusterState) -> None:
        if not state.now_ms:
            self._steady_ms = 0
            return
        from_ms, to_ms = self._now_ms or state.now_ms, state.now_ms
        # After a fresh start, only the clock tells how long there was no history.
        passed_ms = max(0, state.steady_ms - (self._steady_ms or state.steady_ms - to_ms + from_ms))
        self._now_ms, self._steady_ms = to_ms, state.steady_ms
        if passed_ms:
            self._sums += self._levels * passed_ms
            self._elapsed_ms += passed_ms
        leaps = self._leaps
        if passed_ms > LEAP_MS:
            leap = _Leap(state.chain.offset, from_ms, from_ms + passed_ms, self._levels.copy())
            leaps[:] = [*leaps[1 - MAX_LEAPS :], leap]
        # As in the audit: if log time is set back into a leap, that much of it never passed.
        while to_ms < from_ms and leaps and to_ms < leaps[-1].to_ms:
            if (leap := leaps.pop()).from_ms <= to_ms:
                self._take_back(leap, min(from_ms - to_ms, leap.to_ms - leap.from_ms))

    def _take_back(self, leap: _Leap, never_ms: int) -> None:
        def less(sums: _Figures) -> _Figures:
            return sums - _with_rows(leap.levels, len(sums)) * never_ms

        self._sums, self._elapsed_ms = less(self._sums), self._elapsed_ms - never_ms
        self._span_ms, self._divided_ms = 1, 0
        samples = [
            each._replace(elapsed_ms=each.elapsed_ms - never_ms, sums=less(each.sums))
            if each.offset >= leap.offset
            else each
            for each in self._series.samples
        ]
        self._series = self._series._replace(samples=samples)

    def _count_pods(self, state: ClusterState) -> None:
        """As in bills, a pod counts from its bind until it has left, and not while nominated."""
        changed: Iterable[PodState] = state.changed_pods or ()
        if state is not self._state:
            self._state, changed = state, [*self._charged, *self._pending, *state.pods.values()]
            self._closed_nodes = -1, []
        state.changed_pods = {}
        for pod in changed:
            self._count(state, pod)
        # Where a gang's pods disagree, one of them may move all the others to another queue.
        for job in {pod.job for pod in changed if pod.job and not pod.job.spec.lone}:
            for pod in job.pods.values():
                if (charged := self._charged.get(pod)) and charged[0] != job.spec.queue:
                    self._count(state, pod)

    def _count(self, state: ClusterState, pod: PodState) -> None:
        job = pod.job if state.pods.get(pod.key) is pod and not pod.finished else None
        (self._pending.add if job and pod.stage == "pending" else self._pending.discard)(pod)
        old = self._charged.pop(pod, None)
        if job and pod.node and not pod.nominated:
            self._charged[pod] = job.spec.queue, pod.charge.basic
        if (new := self._charged.get(pod)) != old:
            for charged, sign in ((old, -1), (new, +1)):
                if charged:
                    row = self._row(charged[0])
                    self._levels[row, _ALLOCATED] += [sign * each for each in charged[1]]

    def _row(self, queue: str) -> int:
        if (row := self._rows.get(queue)) is None:
            row = len(self._levels)
            self._levels, self._sums = (_with_rows(a, row + 1) for a in (self._levels, self._sums))
            self._rows = self._rows | {queue: row}
        return row

    def _divide(self, state: ClusterState) -> None:
        tree, self._divided_ms = queue_tree(state, reuse=True), self._elapsed_ms
        self._colours.of(tree)
        if (mark := state.allocations.described_nodes.mark) != self._closed_nodes[0]:
            self._closed_nodes = mark, closed_nodes(state)
        rows = [self._row(name) for name in tree.queues]
        shares = np.full_like(self._levels, UNLIMITED)
        for row, queue in zip(rows, tree.queues.values(), strict=True):
            shares[row] = [getattr(queue, name).basic for name in _SHARES]
        shares[_CLUSTER, _REQUEST] = totals(state)[1].basic
        shares[_CLUSTER, _CAPACITY] = capacity(state, self._closed_nodes[1]).basic
        self._is_known = shares < UNLIMITED
        self._levels[:, _REQUEST:] = np.where(self._is_known, shares, 0)[:, _REQUEST:]
        for name in self._rows:
            if queue_above := tree.queues.get(name) or tree.leaf(name):
                self._paths[name] = {name, *(each.name for each in queue_above.path)}

    def _sample(self, state: ClusterState) -> None:
        """One that is not due stays only until the next comes."""
        self._divide(state)
        if not self._now_ms:
            return
        samples = [each for each in self._series.samples if each.offset < state.chain.offset]
        if samples and self._peak_pending > samples[-1].peak_pending:
            samples[-1] = samples[-1]._replace(peak_pending=self._peak_pending)
        self._peak_pending = 0
        is_known = self._is_known | (self._levels != 0)
        levels = np.where(is_known, self._levels, np.nan)
        new = state.chain.offset, self._elapsed_ms, len(self._pending), levels, self._sums.copy()
        samples.append(_Sample(*new))
        self._series = _Series(self._thinned(samples), self._now_ms - self._elapsed_ms)

    def _thinned(self, samples: list[_Sample]) -> list[_Sample]:
        spans = [each.elapsed_ms // self._span_ms for each in samples]
        kept, stride = samples[:1], self._stride
        for sample, before, after in zip(samples[1:], spans, [*spans[2:], -1], strict=False):
            if before != after or sample.offset % stride == 0:
                kept.append(sample)
            elif sample.peak_pending > kept[-1].peak_pending:
                kept[-1] = kept[-1]._replace(peak_pending=sample.peak_pending)
        return kept

    def series(self, query: HistoryQuery, first: int) -> dict[str, object]:
        (samples, start_ms), rows = self._series, self._rows
        samples = [each for each in samples if each.offset >= first]
        resource = get_args(Resource).index(query.resource)
        unit = WHOLE_CARD_MILLI if query.resource == "gpu" else 1
        means, hours = (each / unit for each in _means(samples, len(rows) + 1, resource))
        used = np.nan_to_num(means[:, :, _ALLOCATED])
        allocated = used.sum(axis=1)
        ever_used = [name for name, row in rows.items() if used[:, row].any()]
        largest = sorted(ever_used, key=lambda name: (-hours[rows[name]], name))

        def of_queue(name: str) -> dict[str, list[float]]:
            own = means[:, rows[name]] if name in rows else np.full_like(means[:, _CLUSTER], np.nan)
            below = [row for each, row in rows.items() if name in self._paths.get(each, (each,))]
            together = used[:, below].sum(axis=1)
            found = np.where(together > 0, together, own[:, _ALLOCATED]), *own.T[_REQUEST:]
            return {figure: each.tolist() for figure, each in zip(_SHARES, found, strict=True)}

        def named(name: str) -> dict[str, object]:
            return {"name": name, "colour": self._colours.number(name)}

        return {
            "offset": [each.offset for each in samples],
            "time_ms": [start_ms + each.elapsed_ms for each in samples],
            "pending": [each.peak_pending for each in samples],
            "capacity": np.maximum(means[:, _CLUSTER, _CAPACITY], allocated).tolist(),
            "allocated": allocated.tolist(),
            "request": means[:, _CLUSTER, _REQUEST].tolist(),
            "queues": [
                named(name) | {"allocated": used[:, rows[name]].tolist()}
                for name in sorted(largest[:MAX_QUEUES_STACKED], key=self._colours.number)
            ],
            "queue": query.queue and of_queue(query.queue),
            "totals": [
                named(name) | {"hours": round(float(hours[rows[name]]), 6)} for name in largest
            ],
            "evictions": [
                {"offset": at, "pods": pods} for at, pods in self._evictions.items() if at >= first
            ],
        }


def _means(samples: list[_Sample], rows: int, resource: int) -> tuple[_Figures, _Figures]:
    """By sample, row and share, the mean up to the next sample. And by row, the hours allocated.

    A sample that lasts no time, as the last does, has its own level.
    """
    means = np.full((len(samples), rows, len(_SHARES)), np.nan)
    sums = np.zeros_like(means)
    for at, each in enumerate(samples):
        means[at, : len(each.levels)] = each.levels[:, :, resource]
        sums[at, : len(each.sums)] = each.sums[:, :, resource]
    areas = np.maximum(0, np.diff(sums, axis=0))
    lengths_ms = np.diff([each.elapsed_ms for each in samples]).reshape(-1, 1, 1)
    has_mean = (lengths_ms > 0) & ((areas > 0) | ~np.isnan(means[:-1]))
    np.divide(areas, lengths_ms, out=means[:-1], where=has_mean)
    return means, areas[:, :, _ALLOCATED].sum(axis=0) / HOUR_MS


def _with_rows(figures: _Figures, rows: int) -> _Figures:
    return np.pad(figures, ((0, rows - len(figures)), (0, 0), (0, 0)))
