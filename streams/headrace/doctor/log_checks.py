"""The file or the broker, and the log in it."""

import os
from collections.abc import AsyncIterator
from pathlib import Path

from headrace.doctor.disk_checks import check_disk, check_folder
from headrace.doctor.findings import Finding, failed
from headrace.doctor.scheduling_checks import check_scheduling
from headrace.doctor.topic_checks import check_topics
from headrace.errors import HeadraceError
from headrace.log.address import Address, KafkaAddress
from headrace.log.interface import NoLogError
from headrace.log.kafka_survey import survey
from headrace.log.opening import open_log
from headrace_schemas.records import NewerFormatError


async def check_log(address: Address) -> AsyncIterator[Finding]:
    if isinstance(address, Path):
        yield (file := _writable(address))
        findings, _ = await _contents(address)
        if file.status == "ok" and all(each.check != "disk" for each in findings):
            findings.append(check_folder(address.resolve().parent))
    else:
        try:
            found = await survey(address)
        except HeadraceError as error:
            yield failed("broker", error)
            yield Finding("topics", "skipped", "they need the broker")
            return
        yield _brokers(address, found.brokers)
        findings, pools = await _contents(address)
        findings[:0] = check_topics(address, found, pools)
    for finding in findings:
        yield finding


def _brokers(address: KafkaAddress, count: int) -> Finding:
    answers = f"{','.join(address.servers)} answers"
    if count > 1:
        return Finding("broker", "ok", f"{answers}; {count} brokers")
    return Finding(
        "broker",
        "warning",
        f"{answers}; there is one broker, so the history has no replica",
        "Use three brokers where the history matters.",
    )


def _writable(path: Path) -> Finding:
    # SQLite keeps its journal beside the file.
    for each in (path.resolve().parent, *([path] if path.exists() else [])):
        if not os.access(each, os.W_OK):
            remedy = "Create the folder and let this user write there, or give --log another file."
            return Finding("file", "fault", f"cannot write to {each}", remedy)
    return Finding("file", "ok", f"{path} can be written")


async def _contents(address: Address) -> tuple[list[Finding], int]:
    """Also returns how many pools there are."""
    findings, pools = list[Finding](), 1
    try:
        async with open_log(address) as log:
            histories = {name: log.pool(name).history for name in log.pools}
            sizes = [
                f"pool {name} has {await each.end() - await each.start():,} records"
                for name, each in histories.items()
            ]
            findings, pools = [Finding("log", "ok", "; ".join(sizes))], len(sizes)
            findings.append(await check_disk(log))
            for name in log.pools:
                findings += [each async for each in check_scheduling(log.pool(name))]
    except NoLogError as error:
        remedy = "`headrace run` creates it. If it should be there, check --log."
        findings.append(Finding("log", "warning", error.cause, remedy))
    except HeadraceError as error:
        findings.append(failed("log", error))
    except NewerFormatError as error:
        findings.append(Finding("log", "fault", str(error), "Upgrade Headrace."))
    return findings, pools
