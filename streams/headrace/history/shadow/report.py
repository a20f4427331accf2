"""A whole shadow log, summed up."""

from collections import Counter, deque
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass

from headrace.errors import HeadraceError
from headrace.history.shadow.findings import Difference
from headrace.history.shadow.judge import Judge
from headrace.log.interface import Log
from headrace.log.snapshots import earliest


@dataclass(frozen=True, slots=True)
class ShadowReport:
    schedulers: list[str]
    counts: dict[str, int]
    pending_reasons: dict[str, int]
    """Why we would have left pods pending, commonest first."""
    differences: list[Difference]
    """The latest ones."""
    left_out: int
    first_offset: int


async def report(
    log: Log, patience_ms: int, limit: int, on_progress: Callable[[int, int], None]
) -> ShadowReport:
    judge, end, total = Judge(patience_ms), await log.history.end(), 0
    latest: deque[Difference] = deque(maxlen=limit)
    reasons: Counter[str] = Counter()
    oldest = await earliest(log)
    start = oldest.first_offset
    if oldest.label:
        judge.resume(oldest.state)
    async with aclosing(log.history.read(start, end)) as entries:
        async for entry in entries:
            found = judge.read(entry)
            latest += found
            total += len(found)
            reasons.update(each.reason for each in found if each.reason)
            on_progress(entry.offset + 1, end)
    if not judge.scheduler_names:
        raise HeadraceError("no shadow has written to this log", "Start `headrace run --shadow`.")
    return ShadowReport(
        schedulers=sorted(judge.scheduler_names),
        counts=judge.tally.model_dump(),
        pending_reasons=dict(reasons.most_common()),
        differences=list(latest),
        left_out=total - len(latest),
        first_offset=start,
    )
