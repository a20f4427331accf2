"""Telling each pod its latest news, in a condition and Events."""

from collections.abc import Callable
from functools import partial

from headrace.kube.api import Api
from headrace.kube.notices import announce
from headrace.pipeline.errands import Errands, persist
from headrace.pipeline.lanes import Lanes
from headrace_schemas.commands import BindPod, Command, EvictPod

WRITERS = 16


class Announcer:
    def __init__(self, api: Api, lanes: Lanes, finish: Callable[[int], None]) -> None:
        self._api, self._finish = api, finish
        self._news = Errands[tuple[int, Command]](lanes, self._tell)

    def add(self, offset: int, command: Command) -> None:
        """Take a command that succeeded, or a report. `finish(offset)` follows when it is told."""
        # An eviction adds to the news of a bind, and does not replace it.
        key = command.uid, isinstance(command, EvictPod)
        if superseded := self._news.waiting(key):
            if isinstance(superseded[1], BindPod) or superseded[1].id.seq > command.id.seq:
                self._finish(offset)
                return
            self._finish(superseded[0])
        self._news.put(key, (offset, command))

    async def run(self) -> None:
        await self._news.run(WRITERS)

    async def _tell(self, news: tuple[int, Command]) -> None:
        offset, command = news
        await persist(partial(announce, self._api, command), f"Pod {command.pod}")
        self._finish(offset)
