"""The part of a log that a listing covers, and the rows of it that were asked for."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime, timedelta

from headrace.clock import to_ms
from headrace.history.audit.queues import ancestry
from headrace.history.audit.witness import Folded, Witness, reached_by
from headrace.log.interface import Log, TrimmedError
from headrace_schemas.queues import Queue

OnProgress = Callable[[int, int], None]


@dataclass(frozen=True, slots=True)
class Period:
    """Both ends are included."""

    since: int | datetime | None = None
    until: int | datetime | None = None

    @property
    def eve(self) -> int | datetime | None:
        """The last moment before it."""
        if isinstance(self.since, datetime):
            return self.since - timedelta(milliseconds=1) if to_ms(self.since) > 0 else -1
        return None if self.since is None else self.since - 1

    @property
    def since_ms(self) -> int | None:
        return to_ms(self.since) if isinstance(self.since, datetime) else None

    @property
    def until_ms(self) -> int | None:
        return to_ms(self.until) if isinstance(self.until, datetime) else None


@dataclass(frozen=True, slots=True)
class Selection:
    """An empty set lets everything through. A queue stands for those below it too."""

    queues: frozenset[str] = frozenset()
    namespaces: frozenset[str] = frozenset()
    nodes: frozenset[str] = frozenset()
    actions: frozenset[str] = frozenset()

    def has_queue(self, declared: dict[str, Queue], name: str | None) -> bool:
        return not self.queues or not self.queues.isdisjoint(ancestry(declared, name))

    def has_place(self, pod: str | None, *nodes: str | None) -> bool:
        return (not self.namespaces or (pod or "").partition("/")[0] in self.namespaces) and (
            not self.nodes or not self.nodes.isdisjoint(nodes)
        )


async def hear_out(
    log: Log, witness: Witness, period: Period, on_progress: OnProgress
) -> AsyncGenerator[tuple[int, Folded]]:
    """Yield each record's offset once the witness has heard it, up to the period's end."""
    end, until_ms = await log.history.end(), period.until_ms
    if isinstance(period.until, int):
        end = min(end, period.until + 1)
    if period.since is None and (end < witness.next_offset or _is_past(until_ms, witness)):
        raise TrimmedError(witness.next_offset)
    reached = -1 if until_ms is None else await reached_by(log, until_ms)
    async with aclosing(log.history.read(witness.next_offset, end)) as entries:
        async for entry in entries:
            folded = witness.hear(entry)
            if entry.offset > reached and _is_past(until_ms, witness):
                return
            yield entry.offset, folded
            on_progress(entry.offset + 1, end)


def _is_past(until_ms: int | None, witness: Witness) -> bool:
    return until_ms is not None and witness.has_time and witness.now_ms > until_ms
