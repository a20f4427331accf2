"""Keeping the status of Queues and PodGroups equal to the tables."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from contextlib import aclosing
from functools import partial
from typing import TypeVar

import structlog
from pydantic import ValidationError

from headrace.kube.api import Api
from headrace.kube.objects.pod_groups import KAI
from headrace.kube.status import quoted_queues, write_group_status, write_queue_status
from headrace.log.interface import Log, Table
from headrace.pipeline.binder.background_writes import BackgroundWrites, persist
from headrace.pipeline.binder.log_view import IDLE_LOOK_S, LogView
from headrace.pipeline.lanes import Lanes
from headrace.pipeline.tasks import until_first_ends
from headrace_schemas.rows import JobRow, QueueRow

WRITERS = 4
# Most rows are of lone pods, and this tells them apart unparsed. Inside a string, JSON would
# escape its quotes.
_GROUP_MARK = f'"group":"{KAI}"'.encode()

Row = TypeVar("Row", JobRow, QueueRow)
logger = structlog.get_logger()


class StatusWriter:
    def __init__(self, api: Api, log: Log, lanes: Lanes, views: Collection[LogView] = ()) -> None:
        """`views` are those of all pools."""
        self._api, self._log, self._views = api, log, views
        self._writes = BackgroundWrites[Callable[[], Awaitable[None]]](lanes, lambda write: write())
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
        )

    async def _clear_empty_groups(self) -> None:
        """Their rows may have been deleted while no binder was following the table."""
        for view in self._views:
            await view.refresh()
        while not all(view.state.current for view in self._views):  # noqa: ASYNC110
            await asyncio.sleep(IDLE_LOOK_S)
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
        self._writes.put(subject, partial(persist, write, subject))


def _decoded(model: type[Row], key: str, value: bytes | None) -> Row | None:
    try:
        return model.model_validate_json(value) if value else None
    except ValidationError:
        logger.warning("passed over an unreadable row", key=key)
        return None
