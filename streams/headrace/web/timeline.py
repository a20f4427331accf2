"""Queues' shares over the whole log, as evenly spaced samples whose number is bounded."""

from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from headrace.core.ledger.resources import UNLIMITED
from headrace.core.state import ClusterState
from headrace.web.colours import Colours
from headrace.web.overview import totals
from headrace.web.queries import HistoryQuery, Resource
from headrace_schemas.devices import WHOLE_CARD_MILLI

MAX_SAMPLES = 600
MAX_QUEUES_STACKED = 10

_TOTALS = ("capacity", "allocated", "request")
_SHARES = ("allocated", "request", "fair_share", "deserved")


class _Sample(NamedTuple):
    offset: int
    time_ms: int
    pending: int
    totals: NDArray[np.float64]
    """By `_TOTALS`, then by resource."""
    rows: dict[str, int]
    leaves: tuple[str, ...]
    shares: NDArray[np.float64]
    """By row, then by `_SHARES`, then by resource."""


class Timeline:
    """One thread adds to it. Others may read meanwhile, since the list is replaced whole."""

    def __init__(self, colours: Colours) -> None:
        self._colours = colours
        self._samples: list[_Sample] = []
        self._stride = 1

    def cover(self, records: int) -> None:
        """Space the samples for a log that has grown to this length."""
        while records > self._stride * MAX_SAMPLES:
            self._stride *= 2

    def is_due(self, offset: int, every: int = 1) -> bool:
        return offset % (self._stride * every) == 0

    def add(self, state: ClusterState) -> None:
        """One that is not due stays only until the next comes."""
        tree = state.queue_tree(reuse=True)
        rows = {name: row for row, name in enumerate(tree.queues)}
        leaves = tuple(name for name in self._colours.of(tree) if name in rows)
        last = self._samples[-1] if self._samples else None
        if last and (last.rows, last.leaves) == (rows, leaves):
            rows, leaves = last.rows, last.leaves
        shares = [
            [getattr(queue, name).basic for name in _SHARES] for queue in tree.queues.values()
        ]
        sample = _Sample(
            state.chain.offset,
            state.now_ms,
            sum(
                job.unplaced_count for line in state.job_index.job_classes.values() for job in line
            ),
            np.array(
                [each.basic for each in (state.allocations.shareable, *totals(state))], np.float64
            ),
            rows,
            leaves,
            np.array(shares, np.float64),
        )
        kept = (each for each in self._samples[1:] if self.is_due(each.offset))
        self._samples = [*self._samples[:1], *kept, sample]

    def series(self, query: HistoryQuery, first: int) -> dict[str, object]:
        samples = [each for each in self._samples if each.offset >= first and each.time_ms]
        resource = get_args(Resource).index(query.resource)
        unit = WHOLE_CARD_MILLI if query.resource == "gpu" else 1

        def of_queue(name: str, figure: int) -> list[float | None]:
            """None while there was no such queue, and for an unlimited quota."""
            amounts = (
                each.shares[each.rows[name], figure, resource] if name in each.rows else UNLIMITED
                for each in samples
            )
            return [None if amount >= UNLIMITED else float(amount) / unit for amount in amounts]

        names = sorted({name for leaves in {each.leaves for each in samples} for name in leaves})
        used = {name: of_queue(name, 0) for name in names}
        ever_used = (name for name in names if any(used[name]))
        largest = sorted(ever_used, key=lambda name: -sum(filter(None, used[name])))
        queue = query.queue
        return {
            "offset": [each.offset for each in samples],
            "time_ms": [each.time_ms for each in samples],
            "pending": [each.pending for each in samples],
            **{
                name: [float(each.totals[figure, resource]) / unit for each in samples]
                for figure, name in enumerate(_TOTALS)
            },
            "queues": [
                {"name": name, "colour": self._colours.number(name), "allocated": used[name]}
                for name in sorted(largest[:MAX_QUEUES_STACKED], key=self._colours.number)
            ],
            "queue": queue and {name: of_queue(queue, at) for at, name in enumerate(_SHARES)},
        }
