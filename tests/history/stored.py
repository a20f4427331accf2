"""Putting a list of records where the readers can find it."""

from headrace.log.opening import open_log
from headrace.log.snapshot_writer import write_snapshots


async def store(path, messages):
    async with open_log(path, write=True) as log:
        await log.history.append(messages)


async def read_with(reader, path, messages, *arguments):
    await store(path, messages)
    async with open_log(path) as log:
        return await reader(log, *arguments, no_progress)


async def store_with_snapshots(address, messages, monkeypatch, spacing):
    space_snapshots(monkeypatch, spacing)
    async with open_log(address, write=True) as log:
        await log.history.append(messages)
        await write_snapshots(log, no_progress)


def space_snapshots(monkeypatch, spacing):
    """In bytes of the log, however large the snapshots are."""
    monkeypatch.setattr("headrace.log.snapshot_writer.MIN_SPACING_BYTES", spacing)
    monkeypatch.setattr("headrace.log.snapshot_writer.LOG_BYTES_PER_SNAPSHOT_BYTE", 0)


def no_progress(done, total):
    pass
