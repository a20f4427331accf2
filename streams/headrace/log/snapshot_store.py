"""Where a log keeps its snapshots. Anything on it may be lost without harm to the log."""

from typing import Protocol


class SnapshotStore(Protocol):
    """Small labels, which are cheap to read all at once, and the large chunks that they name."""

    async def add_chunk(self, chunk: bytes) -> int:
        """Return its position."""

    async def add_label(self, label: bytes) -> None: ...

    async def chunk(self, position: int) -> bytes:
        """Empty if there is none at this position."""

    async def labels(self) -> list[bytes]:
        """In the order in which they were added."""
