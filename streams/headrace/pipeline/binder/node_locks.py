"""One thing at a time on each node whose agent takes part, and all nodes side by side."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary


class NodeLocks:
    def __init__(self) -> None:
        self._lines = WeakValueDictionary[str, asyncio.Lock]()

    @asynccontextmanager
    async def turn_at(self, node: str) -> AsyncIterator[None]:
        """Turns are given in the order in which they were asked for."""
        async with self._lines.setdefault(node, asyncio.Lock()):
            yield
