"""Decisions, newest first. They are read from the log for each request, so none is kept."""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from functools import partial
from typing import NamedTuple

from pydantic import ValidationError

from headrace.core.message_texts import spell_slices, wording
from headrace.history.explain.timeline import PodStep, describe, job_title
from headrace.log.decision_parts import MAX_PART_BYTES, read_whole
from headrace.log.interface import Entry, Log
from headrace.web.indexer import LogIndexer
from headrace.web.queries import DecisionsQuery, Kind
from headrace_schemas.decisions import Bind, Deferral, Group, Hold, Partition
from headrace_schemas.devices import Geometry
from headrace_schemas.records import Decision, decode_record

RECORDS_PER_READ = 32
# A request that has looked this far answers with what it has, and says where to go on.
MAX_RECORDS_SEARCHED = 10_000
MAX_DECISION_BYTES_SEARCHED = 4 * 2**20

_GeometryBefore = Callable[[str], tuple[Geometry, ...] | None]

# A group is known by the weightiest of its steps.
_KINDS: tuple[Kind, ...] = ("evict", "partition", "bind", "hold", "release")


class _Step(NamedTuple):
    step: Kind
    pod: str | None
    node: str | None
    message: str


async def decisions(
    log: Log, oldest: int, start: int, query: DecisionsQuery, indexer: LogIndexer
) -> dict[str, object]:
    """From `start` back. A cursor is an offset, and a position in its decision."""
    skip = 0
    if query.cursor and (cursor := tuple(map(int, query.cursor.split("."))))[0] <= start:
        start, skip = cursor
    first, size_bytes = max(oldest, start + 1 - MAX_RECORDS_SEARCHED), 0
    rows: list[dict[str, object]] = []
    async with aclosing(_backwards(log, first, start)) as entries:
        async for offset, _, value in entries:
            if size_bytes > MAX_DECISION_BYTES_SEARCHED:
                return {"decisions": rows, "cursor": f"{offset}.0"}
            size_bytes += len(value)
            if (decision := await _decision_at(log, offset, value)) is None:
                continue
            size_bytes += MAX_PART_BYTES * len(decision.parts or ())
            before = partial(indexer.geometry_before, offset)
            for position, row in _rows(decision, query, skip if offset == start else 0, before):
                if len(rows) == query.limit:
                    return {"decisions": rows, "cursor": f"{offset}.{position}"}
                took_effect = indexer.took_effect(offset, position)
                rows.append(
                    {"offset": offset, "position": position, "took_effect": took_effect} | row
                )
    return {"decisions": rows, "cursor": f"{first - 1}.0" if first > oldest else None}


async def neighbour(log: Log, offset: int, end: int) -> int:
    """The next decision towards `end`. With none near, the farthest record that was read."""
    if end > offset:
        limit = min(end, offset + MAX_RECORDS_SEARCHED)
        entries = log.history.read(offset + 1, limit + 1)
    else:
        limit = max(end, offset - MAX_RECORDS_SEARCHED)
        entries = _backwards(log, limit, offset - 1)
    async with aclosing(entries):
        return await anext((each.offset async for each in entries if _is_decision(each)), limit)


def _is_decision(entry: Entry) -> bool:
    return entry.type == "Decision"


async def _backwards(log: Log, first: int, last: int) -> AsyncGenerator[Entry]:
    for stop in range(last + 1, first, -RECORDS_PER_READ):
        async with aclosing(log.history.read(max(first, stop - RECORDS_PER_READ), stop)) as entries:
            page = [entry async for entry in entries if _is_decision(entry)]
        for entry in reversed(page):
            yield entry


async def _decision_at(log: Log, offset: int, value: bytes) -> Decision | None:
    with suppress(ValidationError):
        if isinstance(record := decode_record(value), Decision):
            return await read_whole(log.history, offset, record)
    return None


def _rows(
    decision: Decision, query: DecisionsQuery, skip: int, before: _GeometryBefore
) -> Iterator[tuple[int, dict[str, object]]]:
    repartitioned = {
        s.node for group in decision.groups for s in group.steps if isinstance(s, Partition)
    }
    parts: tuple[Group | Deferral, ...] = (*decision.groups, *decision.deferrals)
    for position, part in enumerate(parts[skip:], skip):
        if isinstance(part, Group):
            steps, action, job = (
                list(_steps(part, repartitioned, before)),
                str(part.action),
                job_title(part.job),
            )
            kind = next((k for k in _KINDS if any(each.step == k for each in steps)), "release")
        else:
            message, action, job, kind = wording(part.verdict), part.verdict.reason, "", "pending"
            steps = [_Step("pending", pod, None, message) for pod in part.pods]
        has_kind = query.kind is None or any(each.step == query.kind for each in steps)
        if has_kind and query.finds((action, job, *(text for each in steps for text in each))):
            # So that what was searched for is among the steps that are shown.
            steps.sort(key=lambda each: not query.finds(each))
            yield position, {
                "time_ms": decision.time_ms,
                "kind": kind,
                "action": action,
                "job": job or None,
                "step_count": len(steps),
                "steps": [each._asdict() for each in steps[:query.steps]],
            }  # fmt: skip


def _steps(group: Group, repartitioned: set[str], before: _GeometryBefore) -> Iterator[_Step]:
    """A pod that is placed gives up its earlier nomination, which goes without saying."""
    placed = {step.pod for step in group.steps if isinstance(step, Bind | Hold)}
    news: list[PodStep] = []
    for each in group.steps:
        if isinstance(each, Partition):
            yield _Step("partition", None, each.node, _repartition(each, before(each.node)))
        elif not (each.step == "release" and each.pod in placed):
            news.append(each)
    for step, _, message in describe(news, group, repartitioned):
        yield _Step(step.step, step.pod, getattr(step, "node", None), message)


def _repartition(step: Partition, before: tuple[Geometry, ...] | None) -> str:
    """The record has every card, and only the fold knows which of them change."""
    if before is None:
        return "repartition its cards"
    changes = (
        f"card {index} from {spell_slices(old)} to {spell_slices(new)}"
        for index, (old, new) in enumerate(zip(before, step.cards, strict=False))
        if old != new
    )
    return f"repartition {'; '.join(changes) or 'its cards'}"
