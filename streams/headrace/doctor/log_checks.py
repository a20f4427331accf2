"""The file or the broker, and the log in it."""

import os
from collections.abc import AsyncIterator
from pathlib import Path

from headrace.doctor.findings import Finding, failed
from headrace.doctor.topic_checks import check_topics
from headrace.errors import HeadraceError
from headrace.log.address import Address, open_log
from headrace.log.interface import NoLogError
from headrace.log.kafka_survey import survey


async def check_log(address: Address) -> AsyncIterator[Finding]:
    if isinstance(address, Path):
        yield _writable(address)
        yield (await _contents(address))[0]
        return
    try:
        found = await survey(address)
    except HeadraceError as error:
        yield failed("broker", error)
        yield Finding("topics", "skipped", "they need the broker")
        return
    size = f"{found.brokers} brokers" if found.brokers > 1 else "one broker, so no replicas"
    yield Finding("broker", "ok", f"{','.join(address.servers)} answers; {size}")
    contents, pools = await _contents(address)
    for finding in check_topics(address, found, pools):
        yield finding
    yield contents


def _writable(path: Path) -> Finding:
    # SQLite keeps its journal beside the file.
    for each in (path.resolve().parent, *([path] if path.exists() else [])):
        if not os.access(each, os.W_OK):
            remedy = "Create the folder and let this user write there, or give --log another file."
            return Finding("file", "fault", f"cannot write to {each}", remedy)
    return Finding("file", "ok", f"{path} can be written")


async def _contents(address: Address) -> tuple[Finding, int]:
    """Also returns how many pools there are."""
    try:
        async with open_log(address) as log:
            histories = {name: log.pool(name).history for name in log.pools}
            sizes = [
                f"pool {name} has {await each.end() - await each.start():,} records"
                for name, each in histories.items()
            ]
    except NoLogError as error:
        remedy = "`headrace run` creates it. If it should be there, check --log."
        return Finding("log", "warning", error.cause, remedy), 1
    except HeadraceError as error:
        return failed("log", error), 1
    return Finding("log", "ok", "; ".join(sizes)), len(sizes)
