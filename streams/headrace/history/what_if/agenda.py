"""What a rerun has yet to do, in order."""

import heapq
from collections.abc import Callable
from itertools import count

# For what the log never saw: after all that it did see in that millisecond.
LAST = 2**63


class Agenda:
    def __init__(self) -> None:
        self._heap: list[tuple[int, int, int, Callable[[], None]]] = []
        self._ties = count()

    def add(self, time_ms: int, serial: int, chore: Callable[[], None]) -> None:
        heapq.heappush(self._heap, (time_ms, serial, next(self._ties), chore))

    @property
    def next_place(self) -> tuple[int, int] | None:
        """The time and serial of the first chore."""
        return self._heap[0][:2] if self._heap else None

    def do_next(self) -> None:
        heapq.heappop(self._heap)[-1]()
