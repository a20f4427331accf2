"""The file or the broker, its disk and topics, and whether each pool is being scheduled."""

import os
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from functools import partial
from pathlib import Path

from headrace.clock import timestamp
from headrace.core.state import ClusterState
from headrace.doctor.findings import Finding, failed
from headrace.errors import HeadraceError
from headrace.history.shadow_policy import is_marked
from headrace.log.address import Address, KafkaAddress
from headrace.log.cursor import Cursor, DivergedError
from headrace.log.interface import (
    FULL_REPLICATION,
    MAX_MESSAGE_BYTES,
    Disk,
    Log,
    NoLogError,
    Stream,
    TrimmedError,
)
from headrace.log.kafka_admin import (
    POOLS,
    SETTINGS,
    SNAPSHOT_PARTITIONS,
    SNAPSHOTS,
    Topic,
    TopicReport,
    new_admin,
)
from headrace.log.opening import open_log
from headrace.log.records import record_in
from headrace.log.snapshots import Start, nearest, origin
from headrace.pipeline.follower import has_outcomes
from headrace.pipeline.health import SLOW_COMMAND_S, Cause, StallTimer, symptoms_of
from headrace.simulation.cluster import OWNER as SIMULATION
from headrace_schemas.records import Decision, EventBatch, NewerFormatError

# The others only tune it.
_REQUIRED = ("cleanup.policy", "retention.ms", "retention.bytes")
_RUN_MENDS = "`headrace run` mends that if it may create and alter topics. See docs/topics.md."

DAY_MS = 86_400_000
WARN_DAYS_AHEAD = 30
MAX_RECORDS_SEARCHED = 100
_REMEDY = "Grow the volume, or archive old records with `headrace trim`."

_REMEDIES = {
    Cause.VIEW_NOT_CURRENT: "Check that an informer runs, and read its last lines.",
    Cause.LOG_TIME_STANDS_STILL: "Check that an informer runs, and that this machine's clock "
    "agrees with the API server's.",
    Cause.QUEUES_UNAVAILABLE: "Check the Queue CRD, and that the informer may list and watch it.",
    Cause.NO_ALLOCATOR: "Start `headrace run`, or read the last line of the one that ended.",
    Cause.PODS_UNDECIDED: "Check that an allocator runs, and read its last lines.",
    Cause.COMMANDS_WITHOUT_OUTCOME: "Check that a binder runs, and read its last lines.",
}


async def check_log(address: Address) -> AsyncIterator[Finding]:
    if isinstance(address, Path):
        yield (file := _writable(address))
        findings, _ = await _contents(address)
        # For a log that is not there yet, or cannot be opened.
        if file.status == "ok" and all(each.check != "disk" for each in findings):
            free_bytes = shutil.disk_usage(address.resolve().parent).free
            findings.append(judge_disk(Disk(0, free_bytes), 0))
    else:
        try:
            async with new_admin(address) as admin:
                found = await admin.report()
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


def check_topics(address: KafkaAddress, found: TopicReport, pools: int) -> Iterator[Finding]:
    if not found.topics:
        return
    for name in SETTINGS:
        check, topic = f"topic {address.topic(name)}", found.topics.get(name)
        if topic is None:
            # That one appears only once pools are named.
            if name != POOLS:
                yield Finding(check, "warning", "it is missing", _RUN_MENDS)
            continue
        needed = {POOLS: 1, SNAPSHOTS: pools * SNAPSHOT_PARTITIONS}.get(name, pools)
        yield from [
            *_settings(check, address, name, topic),
            *_partitions(check, topic, needed, found.brokers),
        ] or [Finding(check, "ok", "its settings and partitions are in order")]


def _settings(check: str, address: KafkaAddress, name: str, topic: Topic) -> Iterator[Finding]:
    def mend(key: str, value: object) -> str:
        return (
            f"kafka-configs.sh --bootstrap-server {address.servers[0]} --alter "
            f"--topic {address.topic(name)} --add-config {key}={value}"
        )

    for key, wanted in SETTINGS[name].items():
        if key in _REQUIRED and (value := topic.settings.get(key, wanted)) != wanted:
            message = f"it has {key}={value}, so Kafka would drop records that are needed"
            yield Finding(check, "fault", message, mend(key, wanted))
    if int(most := topic.settings.get("max.message.bytes", MAX_MESSAGE_BYTES)) < MAX_MESSAGE_BYTES:
        message = f"it has max.message.bytes={most}, and a record may have {MAX_MESSAGE_BYTES:,}"
        yield Finding(check, "fault", message, mend("max.message.bytes", 2**20))
    if topic.settings.get(key := "unclean.leader.election.enable") == "true":
        message = f"it has {key}=true, so a broker's loss could take accepted records with it"
        yield Finding(check, "warning", message, mend(key, "false"))


def _partitions(check: str, topic: Topic, needed: int, brokers: int) -> Iterator[Finding]:
    fault, warning = partial(Finding, check, "fault"), partial(Finding, check, "warning")
    parts, least = topic.partitions, int(topic.settings.get("min.insync.replicas", 1))
    if len(parts) < needed:
        yield warning(f"it has {len(parts)} of the {needed} partitions that it needs", _RUN_MENDS)
    restart = "Bring back the brokers that are down."
    if not all(each.has_leader for each in parts):
        yield fault("a partition has no leader", restart)
    elif any(each.in_sync < min(least, each.replicas) for each in parts):
        yield fault(f"fewer than {least} replicas are in sync, so it takes no records", restart)
    elif any(each.in_sync < each.replicas for each in parts):
        yield warning("some of its replicas are out of sync", restart)
    replicas = min((each.replicas for each in parts), default=FULL_REPLICATION)
    add = "Add some with kafka-reassign-partitions.sh."
    if replicas == 1 < brokers:
        yield fault(f"it has one replica on {brokers} brokers, and is lost with that one", add)
    elif replicas < min(brokers, FULL_REPLICATION):
        yield warning(f"it has fewer replicas than the {brokers} brokers allow", add)
    elif replicas >= FULL_REPLICATION and least == 1:
        yield warning(
            "it has min.insync.replicas=1, so a record may be accepted with no second copy",
            "Set min.insync.replicas=2 on the topic.",
        )


async def check_disk(log: Log) -> Finding:
    if (disk := await log.health.disk()) is None:
        return Finding("disk", "skipped", "the brokers do not tell this client of their disks")
    ages_ms = [await _age_ms(log.pool(pool).history) for pool in log.pools]
    return judge_disk(disk, max(ages_ms))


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


async def check_scheduling(log: Log) -> AsyncIterator[Finding]:
    if not (end := await log.history.end()):
        return
    check = f"scheduling of pool {log.name}"
    try:
        state, stalls = await _stalls_at(log, await _start_for(log, end), end)
    except DivergedError as error:
        # As the roles do, it tries once more without snapshots.
        try:
            state, stalls = await _stalls_at(log, await origin(log, end), end)
        except DivergedError as lasting:
            yield Finding(check, "fault", f"it has stopped: {lasting.cause}", lasting.remedy)
            return
        if error.log_id == state.chain.log_id:
            message = "a snapshot holds a wrong state, so roles that start from it must rebuild"
            yield Finding(check, "warning", message, error.remedy)
    if state.chain.informer.owner == SIMULATION:
        yield Finding(check, "ok", "this is a simulation's history")
        return
    if not is_marked(state.policy) and await log.health.has_allocator() is False:
        stalls[Cause.NO_ALLOCATOR] = "no allocator is running"
    for cause, message in stalls.items():
        yield Finding(check, "fault", f"it has stopped: {message}", _REMEDIES[cause])
    if not (stalls or state.current):
        message = "nothing is decided just now, while the informer lists the cluster"
        yield Finding(check, "warning", message, "Run this again in a minute.")
    elif not stalls:
        yield Finding(check, "ok", f"it goes on; log time is {timestamp(state.now_ms)}")


async def _start_for(log: Log, end: int) -> Start:
    """Early enough for the slowest stall to show."""
    try:
        return await nearest(log, end, int((time.time() - SLOW_COMMAND_S) * 1000))
    except TrimmedError:
        return await origin(log)


async def _stalls_at(log: Log, start: Start, end: int) -> tuple[ClusterState, dict[Cause, str]]:
    """Watch the last minutes by log time, as a running process would have by its own clock."""
    now_s = time.time()
    cursor, timer, outcomes_at, checked_s = Cursor(log, start), StallTimer(), -1, 0
    async with aclosing(cursor.read(end)) as records:
        async for entry, folded in records:
            state = cursor.state
            if has_outcomes(folded):
                outcomes_at = entry.offset
            # An informer's claim has no time of its own. Its first batch names the watches.
            if state.watches and checked_s != (checked_s := state.now_ms // 1000):
                timer.stalls(symptoms_of(state, outcomes_at), checked_s)
    state = cursor.state
    symptoms = list(symptoms_of(state, outcomes_at))
    timer.stalls(symptoms, state.now_ms / 1000)
    return state, timer.stalls(symptoms, now_s)
