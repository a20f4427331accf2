"""Bookings that are tried out and then taken back, instead of made on a copy of the state."""

from types import TracebackType

from headrace.core.ledger import Ledger
from headrace.core.nodes import NodeState
from headrace.core.pods import PodState
from headrace_schemas.decisions import VolumeBinding


class Trial:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._booked: list[PodState] = []

    def __enter__(self) -> "Trial":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        while self._booked:
            self._ledger.release(self._booked.pop())

    def book(
        self,
        pod: PodState,
        host: NodeState,
        cards: tuple[int, ...],
        volumes: tuple[VolumeBinding, ...] = (),
    ) -> None:
        self._ledger.book(pod, host, cards, volumes)
        self._booked.append(pod)
