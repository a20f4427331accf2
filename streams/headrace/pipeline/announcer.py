"""Writing conditions and Events, behind the binds, and only the latest news of each pod."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

import structlog

from headrace.backoff import Backoff
from headrace.kube.api import Api, ApiError
from headrace.kube.notices import announce_bound, announce_pending
from headrace.pipeline.lanes import Lanes
from headrace.pipeline.tasks import until_first_ends
from headrace_schemas.commands import BindPod, Command

WRITERS = 16
# A server error may come from a webhook that never will answer, and news is not worth a jam.
MAX_SERVER_ERRORS = 5

logger = structlog.get_logger()


class Announcer:
    def __init__(self, api: Api, lanes: Lanes, finish: Callable[[int], None]) -> None:
        self._api, self._lanes, self._finish = api, lanes, finish
        self._news: OrderedDict[str, tuple[int, Command]] = OrderedDict()
        self._writing: set[str] = set()
        self._wanted = asyncio.Event()

    def add(self, offset: int, command: Command) -> None:
        """Take a bind that succeeded, or a report. `finish(offset)` is called when it is told."""
        if superseded := self._news.get(command.uid):
            if isinstance(superseded[1], BindPod) or superseded[1].id.seq > command.id.seq:
                self._finish(offset)
                return
            self._finish(superseded[0])
        self._news[command.uid] = offset, command
        self._wanted.set()

    async def run(self) -> None:
        await until_first_ends(*(self._write() for _ in range(WRITERS)))

    async def _write(self) -> None:
        while True:
            await self._wanted.wait()
            await self._lanes.behind_binds()
            # One writer to a pod, or its older news could land last.
            uid = next((uid for uid in self._news if uid not in self._writing), None)
            if uid is None:
                self._wanted.clear()
                continue
            offset, command = self._news.pop(uid)
            self._writing.add(uid)
            await self._tell(command)
            self._writing.remove(uid)
            self._finish(offset)
            if uid in self._news:
                self._wanted.set()

    async def _tell(self, command: Command) -> None:
        backoff, server_errors = Backoff(), 0
        while True:
            try:
                if isinstance(command, BindPod):
                    return await announce_bound(self._api, command)
                return await announce_pending(self._api, command)
            except ApiError as error:
                server_errors += not error.is_outage
                if error.is_refusal or server_errors >= MAX_SERVER_ERRORS:
                    logger.warning(
                        "could not tell a pod its news", pod=command.pod, cause=str(error)
                    )
                    return None
            await backoff.pause()
