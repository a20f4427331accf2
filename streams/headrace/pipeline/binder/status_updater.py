"""Writing Events, pod conditions and the statuses of objects, behind the binds."""

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Collection, Hashable
from contextlib import aclosing
from functools import partial
from http import HTTPStatus
from itertools import count
from typing import Generic, NamedTuple, TypeVar

import structlog
from pydantic import ValidationError

from headrace.backoff import Backoff
from headrace.core.ledger.pods import NO_MEMBERSHIP
from headrace.core.message_texts import yield_wording
from headrace.core.state import ClusterState
from headrace.kube.api import Api, ApiError, Json
from headrace.kube.event_recorder import MOVING, clear_nomination, record_events, record_warning
from headrace.kube.objects.pod_groups import KAI, VOLCANO
from headrace.kube.status import (
    quoted_queues,
    write_group_status,
    write_own_status,
    write_queue_status,
    write_volcano_status,
)
from headrace.log.interface import Log, Table
from headrace.pipeline.binder.log_view import IDLE_POLL_S, LogView
from headrace.pipeline.binder.reservation_statuses import ReservationStatuses
from headrace.pipeline.binder.volcano_phases import NO_PODS, volcano_status
from headrace.pipeline.concurrency import BindLimiter, until_first_ends
from headrace_schemas.commands import BindPod, Command, EvictPod, PartitionNode, ReportPending
from headrace_schemas.rows import JobRow, QueueRow

# A server error may come from a webhook that never will answer, and would block a writer.
MAX_SERVER_ERRORS = 8

Write = TypeVar("Write")

EVENT_WRITERS = 16
# Pods may be deleted while they are nominated, so the oldest are forgotten.
MAX_REMEMBERED_NOMINATIONS = 50_000

WRITERS = 4
LOG_POLL_S = 0.5
# So often all are read again, in case a write was given up or somebody has undone it.
VOLCANO_POLLS_PER_RESYNC = 600
# Most rows are of lone pods, and this tells them apart unparsed. Inside a string, JSON would
# escape its quotes.
_GROUP_MARK = f'"group":"{KAI}"'.encode()

Row = TypeVar("Row", JobRow, QueueRow)
logger = structlog.get_logger()


class WorkQueue(Generic[Write]):
    """Writes that only inform: made behind the binds, and only the latest for each object."""

    def __init__(self, limiter: BindLimiter, carry_out: Callable[[Write], Awaitable[None]]) -> None:
        self._limiter, self._carry_out = limiter, carry_out
        self._waiting: OrderedDict[Hashable, Write] = OrderedDict()
        self._in_flight: set[Hashable] = set()
        self._wanted = asyncio.Event()

    def __len__(self) -> int:
        return len(self._waiting)

    def waiting(self, key: Hashable) -> Write | None:
        return self._waiting.get(key)

    def put(self, key: Hashable, item: Write) -> None:
        """It takes the place of one with the same key that has not been started."""
        self._waiting[key] = item
        self._wanted.set()

    async def run(self, writers: int) -> None:
        await until_first_ends(*(self._write() for _ in range(writers)))

    async def _write(self) -> None:
        while True:
            await self._wanted.wait()
            await self._limiter.wait_for_binds()
            # One writer to an object, or its older write could land last.
            key = next((key for key in self._waiting if key not in self._in_flight), None)
            if key is None:
                self._wanted.clear()
                continue
            self._in_flight.add(key)
            await self._carry_out(self._waiting.pop(key))
            self._in_flight.remove(key)
            if key in self._waiting:
                self._wanted.set()


async def write_with_retries(write: Callable[[], Awaitable[None]], subject: str) -> None:
    """Try for as long as the server is away, and for a while if it may change its mind."""
    backoff, server_errors = Backoff(), 0
    while True:
        try:
            return await write()
        except ApiError as error:
            server_errors += not error.is_outage
            if _is_final(error) or server_errors >= MAX_SERVER_ERRORS:
                logger.warning("could not write a status or an Event", of=subject, cause=str(error))
                return None
        await backoff.pause()


def _is_final(error: ApiError) -> bool:
    # A server that has just started forbids everything until it has read the roles.
    if error.status == HTTPStatus.FORBIDDEN:
        return error.cause("NamespaceTerminating") is not None
    return error.is_refusal


class _Notice(NamedTuple):
    offset: int
    command: Command
    failure: str | None


class EventRecorder:
    """Gives each pod and node its latest condition and Events."""

    def __init__(
        self, api: Api, view: LogView, limiter: BindLimiter, finish: Callable[[int], None]
    ) -> None:
        self._api, self._view, self._limiter, self._finish = api, view, limiter, finish
        self._queue = WorkQueue[_Notice](limiter, self._write)
        self._nominated: OrderedDict[str, str] = OrderedDict()
        """By UID, the nodes that pods were told of. Other pods need no read after their bind."""

    def add(self, offset: int, command: Command, failure: str | None = None) -> None:
        """Take what `record_events` can tell. `finish(offset)` follows when it is told."""
        # An eviction adds to the Event of a bind, and does not replace it.
        key = command.uid, isinstance(command, EvictPod)
        if superseded := self._queue.waiting(key):
            if (
                isinstance(superseded.command, BindPod)
                or superseded.command.id.seq > command.id.seq
            ):
                self._finish(offset)
                return
            self._finish(superseded.offset)
        self._queue.put(key, _Notice(offset, command, failure))

    async def run(self) -> None:
        await self._queue.run(EVENT_WRITERS)

    async def _write(self, notice: _Notice) -> None:
        offset, command, failure = notice
        subject = (
            f"Node {command.node}" if isinstance(command, PartitionNode) else f"Pod {command.pod}"
        )
        if isinstance(command, ReportPending) and command.nominated_node:
            self._nominated[command.uid] = command.nominated_node
            if len(self._nominated) > MAX_REMEMBERED_NOMINATIONS:
                self._nominated.popitem(last=False)
        elif isinstance(command, BindPod) and self._nominated.pop(command.uid, ""):
            await write_with_retries(partial(clear_nomination, self._api, command), subject)
        await write_with_retries(
            partial(record_events, self._api, command, failure, self._is_latest), subject
        )
        if isinstance(command, BindPod):
            reservations = self._view.state.catalog.reservations
            warnings = {
                "IgnoredFields": self._ignored(command),
                "WillBeEvicted": command.yields_to
                and yield_wording(command.yields_to, reservations),
            }
            for reason, message in warnings.items():
                if message:
                    warn = partial(record_warning, self._api, command, reason, message)
                    await write_with_retries(warn, subject)
        self._finish(offset)
        if len(self._queue) > EVENT_WRITERS:
            self._limiter.note_event_backlog()

    def _ignored(self, command: BindPod) -> str | None:
        state = self._view.state
        pod = state.pods.get(command.pod)
        says_any = pod and pod.uid == command.uid and pod.membership is not NO_MEMBERSHIP
        return state.grouping_of(pod).ignored() if pod and says_any else None

    async def _is_latest(self, report: ReportPending) -> bool:
        """False once this pool has given another reason, or the next pool may have."""
        await self._view.refresh(max_age_s=0)
        pod = self._view.state.pods.get(report.pod)
        if pod is None or (pod.report and pod.report.command.id != report.id):
            return False
        obstacle = pod.shape.needs.obstacle
        return not (obstacle and obstacle.detail.startswith(MOVING))


class StatusUpdater:
    """Keeps the status of Queues and PodGroups equal to the tables."""

    def __init__(
        self, api: Api, log: Log, limiter: BindLimiter, views: Collection[LogView] = ()
    ) -> None:
        """`views` are those of all pools."""
        self._api, self._log, self._views = api, log, views
        self._writes = WorkQueue[Callable[[], Awaitable[None]]](limiter, lambda write: write())
        self._queues: dict[str, QueueRow] = {}
        self._groups: dict[str, JobRow] = {}
        self._quoting: defaultdict[str, set[str]] = defaultdict(set)
        """For each queue, the groups that quote its figures, whose rows may have come first."""

    async def run(self) -> None:
        await until_first_ends(
            self._follow("queues", self._take_queue),
            self._follow("jobs", self._take_job),
            self._writes.run(WRITERS),
            self._clear_empty_groups(),
            self._follow_volcano_groups(),
            self._follow_reservations(),
        )

    def _states_to_report(self) -> list[ClusterState]:
        """The first pool's binder writes for the kinds that belong to no one pool."""
        states = [view.state for view in self._views]
        is_ours = states and states[0].pool == self._log.name
        return states if is_ours and all(state.current for state in states) else []

    async def _follow_reservations(self) -> None:
        statuses = ReservationStatuses()
        while True:
            await asyncio.sleep(LOG_POLL_S)
            states = self._states_to_report()
            for item, fields in statuses.due(states, time.monotonic()) if states else ():
                write = partial(write_own_status, self._api, item, fields)
                self._put(f"{item.kind} {item.name}", write)

    async def _follow_volcano_groups(self) -> None:
        """From the log and not a table, since a group that has no pods yet has no row."""
        written: dict[str, Json] = {}
        for poll in count():
            await asyncio.sleep(LOG_POLL_S)
            if not (states := self._states_to_report()):
                continue
            before, written = written, {}
            for group in states[0].catalog.collections.get(VOLCANO, {}).values():
                status = volcano_status(group, states)
                # One whose pods have all gone is still ours.
                if status is None and group.uid in before:
                    status = NO_PODS
                if status:
                    written[group.uid] = status
                    if status != before.get(group.uid) or not poll % VOLCANO_POLLS_PER_RESYNC:
                        write = partial(
                            write_volcano_status, self._api, group.key, group.uid, status
                        )
                        self._put(f"Volcano PodGroup {group.key}", write)

    async def _clear_empty_groups(self) -> None:
        """Their rows may have been deleted while no binder was following the table."""
        for view in self._views:
            await view.refresh()
        while not all(view.state.current for view in self._views):  # noqa: ASYNC110
            await asyncio.sleep(IDLE_POLL_S)
        states = [view.state for view in self._views]
        groups = {key for state in states for key in state.catalog.collections.get(KAI, ())}
        # Pods of any pool or scheduler, since the status is then theirs to write.
        for pod in (pod for state in states for pod in state.pods.values()):
            if (group := pod.membership.group) and group.collection == KAI:
                groups.discard(f"{pod.key.partition('/')[0]}/{group.name}")
        for key in sorted(groups):
            self._put_group(key)
        await asyncio.Event().wait()

    async def _follow(self, table: Table, take: Callable[[str, bytes | None], None]) -> None:
        async with aclosing(self._log.follow(table)) as changes:
            async for rows in changes:
                for key, value in rows.items():
                    take(key, value)

    def _take_queue(self, name: str, value: bytes | None) -> None:
        row = _decoded(QueueRow, name, value)
        quoting = self._quoting.pop(name, ())
        if row is None or row.implicit:
            self._queues.pop(name, None)
            return
        self._queues[name] = row
        self._put(f"Queue {name}", partial(write_queue_status, self._api, row))
        # Once only: a busy queue would otherwise rewrite all its waiting groups each second.
        for key in quoting:
            self._put_group(key)

    def _take_job(self, key: str, value: bytes | None) -> None:
        if old := self._groups.pop(key, None):
            self._unquote(key, old)
        job = _decoded(JobRow, key, value) if value and _GROUP_MARK in value else None
        if job:
            self._groups[key] = job
            for name in quoted_queues(job):
                self._quoting[name].add(key)
        if job or old:
            self._put_group(key)

    def _unquote(self, key: str, job: JobRow) -> None:
        """A queue's row may never change again, and its groups come and go."""
        for name in quoted_queues(job):
            self._quoting[name].discard(key)
            if not self._quoting[name]:
                del self._quoting[name]

    def _put_group(self, key: str) -> None:
        job = self._groups.get(key)
        write = partial(write_group_status, self._api, key, job, self._queues, self._log.name)
        self._put(f"PodGroup {key}", write)

    def _put(self, subject: str, write: Callable[[], Awaitable[None]]) -> None:
        self._writes.put(subject, partial(write_with_retries, write, subject))


def _decoded(model: type[Row], key: str, value: bytes | None) -> Row | None:
    try:
        return model.model_validate_json(value) if value else None
    except ValidationError:
        logger.warning("passed over an unreadable row", key=key)
        return None
