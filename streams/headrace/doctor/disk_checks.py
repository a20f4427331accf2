"""How long the log's disk will last."""

import shutil
from contextlib import aclosing
from pathlib import Path

from headrace.doctor.findings import Finding
from headrace.log.health import Disk
from headrace.log.interface import Log, Stream
from headrace.log.records import record_in
from headrace_schemas.records import Decision, EventBatch

DAY_MS = 86_400_000
WARN_DAYS_AHEAD = 30
MAX_RECORDS_SEARCHED = 100
_REMEDY = "Grow the volume, or archive old records with `headrace trim`."


async def check_disk(log: Log) -> Finding:
    if (disk := await log.health.disk()) is None:
        return Finding("disk", "skipped", "the brokers do not tell this client of their disks")
    ages_ms = [await _age_ms(log.pool(pool).history) for pool in log.pools]
    return judge_disk(disk, max(ages_ms))


def check_folder(folder: Path) -> Finding:
    """For a log that is not there yet, or cannot be opened."""
    return judge_disk(Disk(0, shutil.disk_usage(folder).free), 0)


def judge_disk(disk: Disk, age_ms: int) -> Finding:
    message = f"the log takes {_size(disk.used_bytes)}, and {_size(disk.free_bytes)} are free"
    if disk.is_full:
        return Finding("disk", "fault", f"it is full: {message}", "Grow the volume.")
    # A first list of the cluster says nothing of the growth to come.
    if age_ms < DAY_MS or not disk.used_bytes:
        is_low = disk.is_low
    else:
        days = disk.free_bytes * age_ms // (disk.used_bytes * DAY_MS)
        message += f", which is {days:,} days at its average growth"
        is_low = disk.is_low or days < WARN_DAYS_AHEAD
    return (
        Finding("disk", "warning", message, _REMEDY) if is_low else Finding("disk", "ok", message)
    )


async def _age_ms(history: Stream) -> int:
    start, end = await history.start(), await history.end()
    first = await _first_time_ms(history, start, end)
    last = await _first_time_ms(history, max(start, end - MAX_RECORDS_SEARCHED), end)
    return last - first if first and last else 0


async def _first_time_ms(history: Stream, start: int, end: int) -> int | None:
    async with aclosing(history.read(start, min(start + MAX_RECORDS_SEARCHED, end))) as entries:
        async for entry in entries:
            if isinstance(record := record_in(entry.value), Decision | EventBatch):
                return record.time_ms
    return None


def _size(size_bytes: int) -> str:
    if size_bytes < 2**30:
        return f"{size_bytes / 2**20:,.1f} MiB"
    return f"{size_bytes / 2**30:,.1f} GiB"
