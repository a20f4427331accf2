"""Long histories of a made-up cluster, and what is in them."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from headrace.cli import logs
from headrace.log.interface import Entry, Message
from headrace.log.opening import open_log
from headrace_schemas import Decision, EventBatch, Policy, decode_record
from headrace_schemas.devices import WHOLE_CARD_MILLI
from testbed.workload.history import generate


def ensure(
    path: Path, nodes: int, events: int, policy: Policy, span_ms: int | None = None
) -> list[Entry]:
    """Write the log, with its snapshots, unless an earlier run has left it there."""
    if not path.exists():
        messages: list[Message] = []
        generate(
            messages.append, seed=1, nodes=nodes, events=events, policy=policy, span_ms=span_ms
        )
        asyncio.run(logs.record(str(path), messages))
    return read(path)


def read(path: Path) -> list[Entry]:
    async def read_all() -> list[Entry]:
        async with open_log(path) as log:
            return [entry async for entry in log.history.read(0, await log.history.end())]

    return asyncio.run(read_all())


def contents(entries: list[Entry]) -> Counter[str]:
    return Counter(name for entry in entries for name in _things_in(entry))


def _things_in(entry: Entry) -> Iterator[str]:
    record = decode_record(entry.value)
    if isinstance(record, EventBatch):
        for event in record.events:
            yield "events"
            if event.type == "ObjectUpserted" and event.object.kind == "Pod":
                gpus = event.object.needs.gpus
                if gpus and gpus.milli < WHOLE_CARD_MILLI and event.object.phase == "Running":
                    yield "running fractions"
    elif isinstance(record, Decision):
        yield "decisions"
        for group in record.groups:
            steps = [step.step for step in group.steps]
            yield from (f"{step} steps" for step in steps)
            yield from ["gangs"] * (steps.count("bind") > 1)
