"""What a log's store can tell of itself, for the probes, the metrics and `doctor`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

FULL_REPLICATION = 3
# The write-ahead file, a record and a snapshot's chunk need about this much between them.
FULL_BELOW_BYTES = 16 * 2**20
LOW_ABOVE_PERCENT = 80


class Disk(NamedTuple):
    """On Kafka, that of the broker with the least room."""

    used_bytes: int
    """By this log."""
    free_bytes: int

    @property
    def is_full(self) -> bool:
        return self.free_bytes < FULL_BELOW_BYTES

    @property
    def is_low(self) -> bool:
        room_bytes = self.used_bytes + self.free_bytes
        return self.is_full or self.used_bytes * 100 > room_bytes * LOW_ABOVE_PERCENT


class Appends:
    """Those that this process is waiting for. A store may answer questions and take no records."""

    def __init__(self) -> None:
        self._began: list[float] = []

    @contextmanager
    def under_way(self) -> Iterator[None]:
        self._began.append(began := time.monotonic())
        try:
            yield
        finally:
            self._began.remove(began)

    @property
    def oldest_began(self) -> float | None:
        return self._began[0] if self._began else None


class Health(Protocol):
    """An answer is None if the store does not tell, or not this client, or not now."""

    @property
    def appends(self) -> Appends: ...

    async def disk(self) -> Disk | None: ...

    async def replicas(self) -> int | None:
        """Of the history's least replicated partition."""

    async def has_allocator(self) -> bool | None: ...
