"""A log in memory, and a client of it that behaves as ours does on Kafka."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from headrace.backoff import Backoff
from headrace.core.ledger.ledger import DEFAULT_POOL
from headrace.log.interface import TABLES, Entry, Message, Table, refuse_oversized
from testbed.faults.loop import delayed
from testbed.faults.network import Network, Server

Answer = TypeVar("Answer")
Item = TypeVar("Item")
Rows = Mapping[str, bytes | None]


class Partition:
    """What the broker keeps for one pool."""

    def __init__(self, broker: Server, on_record: Callable[[Entry], None]) -> None:
        self._broker, self._on_record = broker, on_record
        self.history: list[Entry] = []
        self.commands: list[Entry] = []
        self.tables: dict[Table, list[Rows]] = {name: [] for name in TABLES}
        self.binder_position = 0

    def append(self, entries: list[Entry], messages: Sequence[Message]) -> int:
        for message in messages:
            entries.append(Entry(len(entries), message.type, message.value))
            if entries is self.history:
                self._on_record(entries[-1])
        self._broker.announce(id(entries))
        return len(entries) - 1

    def write_rows(self, table: Table, rows: Rows) -> None:
        self.tables[table].append(rows)
        self._broker.announce(id(self.tables[table]))


class Broker(Server):
    def __init__(self, pools: Sequence[str], on_record: Callable[[str, Entry], None]) -> None:
        super().__init__()
        self.partitions = {pool: Partition(self, partial(on_record, pool)) for pool in pools}
        self.intercept: Callable[[Message], Awaitable[Message]] | None = None
        """May hold up or alter what a process appends, to either topic."""
        self.on_fetch: Callable[[Entry], None] = lambda _: None
        """Told of each command as it is served."""


class MemoryLog:
    """One process's connection. With no network, it reads the broker directly."""

    def __init__(self, broker: Broker, network: Network | None, name: str = DEFAULT_POOL) -> None:
        self.broker, self._network, self.partition = broker, network, broker.partitions[name]
        self.name, self.pools = name, tuple(broker.partitions)
        self.history = _Stream(self, self.partition.history)
        self.commands = _Stream(self, self.partition.commands)
        self.snapshots = _NoSnapshots()
        self._views = {name: self}

    def pool(self, name: str) -> "MemoryLog":
        return self._views.setdefault(name, MemoryLog(self.broker, self._network, name))

    async def call(self, act: Callable[[], Answer], line: Hashable | None = None) -> Answer:
        """It tries until it is answered, so a lost reply makes a duplicate.

        Writes name a `line`: a broker keeps one producer's in order, however late they come.
        """
        if self._network is None:
            return act()
        backoff = Backoff()
        while True:
            try:
                return await self._network.call(self.broker, act, write=bool(line), line=line)
            except ConnectionError:
                with delayed():
                    await backoff.pause()

    async def binder_position(self) -> int:
        return await self.call(lambda: self.partition.binder_position)

    async def commit_binder_position(self, offset: int) -> None:
        await self.call(partial(setattr, self.partition, "binder_position", offset), line=self)

    def follow(self, table: Table) -> AsyncGenerator[Rows]:
        return self.tail(self.partition.tables[table], 0, None)

    async def tail(self, items: list[Item], start: int, stop: int | None) -> AsyncGenerator[Item]:
        def fetch(first: int) -> list[Item]:
            if items is self.partition.commands:
                for entry in items[first:stop]:
                    self.broker.on_fetch(entry)
            return items[first:stop]

        while stop is None or start < stop:
            if start >= len(items):
                await self.broker.news(id(items))
            for item in await self.call(partial(fetch, start)):
                start += 1
                yield item


class _Stream:
    def __init__(self, log: MemoryLog, entries: list[Entry]) -> None:
        self._log, self._entries = log, entries

    async def append(self, messages: Sequence[Message]) -> int:
        refuse_oversized(messages)
        if intercept := self._log.broker.intercept:
            messages = [await intercept(message) for message in messages]
        write = partial(self._log.partition.append, self._entries, messages)
        return await self._log.call(write, line=self)

    async def start(self) -> int:
        return await self._log.call(lambda: 0)

    async def end(self) -> int:
        return await self._log.call(self._entries.__len__)

    def read(self, start: int, stop: int | None = None) -> AsyncGenerator[Entry]:
        return self._log.tail(self._entries, start, stop)


class _NoSnapshots:
    """No processor runs, so no snapshot is written."""

    async def labels(self) -> list[bytes]:
        return []
