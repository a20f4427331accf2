"""What the roles may ask of a log."""

import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, Protocol

from headrace.errors import HeadraceError
from headrace_schemas.commands import Command
from headrace_schemas.records import Record

# Under Kafka's default limit of 1 MiB, with room for its own framing.
MAX_MESSAGE_BYTES = 1_000_000
MAX_TYPE_CHARS = 200

Table = Literal["nodes", "jobs", "queues"]
TABLES: tuple[Table, ...] = ("nodes", "jobs", "queues")

FULL_REPLICATION = 3
# The write-ahead file, a record and a snapshot's chunk need about this much between them.
FULL_BELOW_BYTES = 16 * 2**20
LOW_ABOVE_PERCENT = 80


class NoLogError(HeadraceError):
    """A reader found no log at the address."""


class UnreachableLogError(HeadraceError):
    """The log's server is down, and may come back."""


class MissingRecordError(HeadraceError):
    """The log has a gap, and no state can be worked out past it."""


class LostLogError(MissingRecordError):
    """A pool's present state cannot be worked out from what is left."""

    def __init__(self, pool: str, cause: str) -> None:
        self.pool = pool
        super().__init__(
            f"the log of the pool {pool} was trimmed or lost: {cause}",
            "`headrace run` rebuilds the state from the cluster. For the past, import an archive.",
        )


class TrimmedError(HeadraceError):
    """A question about the part of a log that is no longer kept."""

    def __init__(self, first_offset: int, detail: str = "") -> None:
        super().__init__(
            f"the log was trimmed or lost, and now starts at offset {first_offset}{detail}",
            "For what came before, import its archive into a new log, and ask that.",
        )


class Message(NamedTuple):
    type: str
    """Lets a reader pass over a value without parsing it."""
    value: bytes
    key: str | None = None

    @classmethod
    def of(cls, model: Record | Command, key: str | None = None) -> "Message":
        return cls(model.type, model.encode(), key)


class Entry(NamedTuple):
    offset: int
    type: str
    value: bytes

    def within_limits(self) -> "Entry":
        """What every reader makes of a foreign record that no log of ours would have taken."""
        if len(self.value) <= MAX_MESSAGE_BYTES and len(self.type) <= MAX_TYPE_CHARS:
            return self
        value = self.value if len(self.value) <= MAX_MESSAGE_BYTES else b""
        return Entry(self.offset, self.type[:MAX_TYPE_CHARS], value)


class Stream(Protocol):
    """One ordered partition, with offsets that count up from 0 without gaps."""

    async def append(self, messages: Sequence[Message]) -> int:
        """Store at least one message, in order and durably. Return the offset of the last."""

    async def start(self) -> int:
        """The oldest offset that is still kept."""

    async def end(self) -> int:
        """The offset that the next message will get."""

    def read(self, start: int, stop: int | None = None) -> AsyncGenerator[Entry]:
        """Yield from `start` up to but not including `stop`, waiting for what is yet to come."""


class SnapshotStore(Protocol):
    """Small labels, which are cheap to read all at once, and the large chunks that they name.

    Anything in it may be lost without harm to the log.
    """

    async def add_chunk(self, chunk: bytes) -> int:
        """Return its position."""

    async def add_label(self, label: bytes) -> None: ...

    async def chunk(self, position: int) -> bytes:
        """Empty if there is none at this position."""

    async def labels(self) -> list[bytes]:
        """In the order in which they were added."""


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
    def in_flight(self) -> Iterator[None]:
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

    appends: Appends

    async def disk(self) -> Disk | None: ...

    async def replicas(self) -> int | None:
        """Of the history's least replicated partition."""

    async def has_allocator(self) -> bool | None: ...


class Log(Protocol):
    """One pool's part of a log. `open_log` gives the first pool's."""

    name: str
    """This pool's."""
    pools: tuple[str, ...]
    """In the order of their partitions, as they were when the log was opened."""
    history: Stream
    commands: Stream
    runs: Stream | None = None
    """For consumers, so only Kafka has it."""
    snapshots: SnapshotStore
    health: Health
    """Of the whole log, with all its pools."""

    def pool(self, name: str) -> "Log": ...

    async def binder_position(self) -> int:
        """The offset of the first command that the binder has not finished with."""

    async def commit_binder_position(self, offset: int) -> None: ...

    async def rows(self, table: Table) -> dict[str, bytes]:
        """The table as the processors last wrote it."""

    def follow(self, table: Table) -> AsyncGenerator[Mapping[str, bytes | None]]:
        """Yield the whole table, and then the rows that change. None deletes a row.

        A value that has been replaced by the time it is read may be left out.
        """

    async def drop_before(self, record: int, command: int, label: bytes, chunk: int) -> None:
        """Records go first, so that an interruption leaves none without its snapshot."""


def chosen_pool(log: Log, pool: str | None) -> Log:
    if pool is None and len(log.pools) > 1:
        raise HeadraceError(
            f"the log has the pools {', '.join(log.pools)}", "Choose one with --pool."
        )
    return log if pool is None else log.pool(pool)


async def entry_at(stream: Stream, offset: int) -> Entry:
    (entry,) = [each async for each in stream.read(offset, offset + 1)]
    return entry


def refuse_oversized(messages: Sequence[Message]) -> None:
    for message in messages:
        if len(message.value) > MAX_MESSAGE_BYTES:
            raise HeadraceError(
                f"a {message.type} record of {len(message.value):,} bytes is over the limit of "
                f"{MAX_MESSAGE_BYTES:,}",
                "Nothing was written; report this as a bug.",
            )
