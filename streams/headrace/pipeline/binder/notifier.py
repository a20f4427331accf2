"""Telling each pod and node its latest news, in a condition and Events."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from headrace.kube.api import Api
from headrace.kube.event_recorder import MOVING, announce
from headrace.pipeline.binder.background_writes import BackgroundWrites, persist
from headrace.pipeline.binder.log_view import LogView
from headrace.pipeline.lanes import Lanes
from headrace_schemas.commands import BindPod, Command, EvictPod, PartitionNode, ReportPending

WRITERS = 16


class _News(NamedTuple):
    offset: int
    command: Command
    failure: str | None


class Notifier:
    def __init__(
        self, api: Api, view: LogView, lanes: Lanes, finish: Callable[[int], None]
    ) -> None:
        self._api, self._view, self._finish = api, view, finish
        self._news = BackgroundWrites[_News](lanes, self._tell)

    def add(self, offset: int, command: Command, failure: str | None = None) -> None:
        """Take what `announce` can tell. `finish(offset)` follows when it is told."""
        # An eviction adds to the news of a bind, and does not replace it.
        key = command.uid, isinstance(command, EvictPod)
        if superseded := self._news.waiting(key):
            if (
                isinstance(superseded.command, BindPod)
                or superseded.command.id.seq > command.id.seq
            ):
                self._finish(offset)
                return
            self._finish(superseded.offset)
        self._news.put(key, _News(offset, command, failure))

    async def run(self) -> None:
        await self._news.run(WRITERS)

    async def _tell(self, news: _News) -> None:
        offset, command, failure = news
        subject = (
            f"Node {command.node}" if isinstance(command, PartitionNode) else f"Pod {command.pod}"
        )
        await persist(partial(announce, self._api, command, failure, self._is_latest), subject)
        self._finish(offset)

    async def _is_latest(self, report: ReportPending) -> bool:
        """False once this pool has given another reason, or the next pool may have."""
        await self._view.refresh(max_age_s=0)
        pod = self._view.state.pods.get(report.pod)
        if pod is None or (pod.report and pod.report.command.id != report.id):
            return False
        obstacle = pod.shape.needs.obstacle
        return not (obstacle and obstacle.detail.startswith(MOVING))
