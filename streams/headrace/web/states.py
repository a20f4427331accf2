"""The last few states that were asked for, each of which can be folded on to a later moment."""

from collections import deque
from contextlib import aclosing
from datetime import datetime
from http import HTTPStatus

from headrace.core.fold.records import fold
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.history.moments import state_at
from headrace.log.interface import Log, MissingRecordError
from headrace.log.snapshot_labels import labels_on
from headrace.web.refusals import RefusalError

MAX_STATES = 3
# Folding past more snapshots than this takes longer than restoring the last of them.
MAX_SNAPSHOTS_PASSED = 2


def unwatched(done: int, total: int) -> None:
    """For work whose progress nobody shows."""


class States:
    """A state that it returns is valid until the next call."""

    def __init__(self) -> None:
        self._kept: deque[ClusterState] = deque(maxlen=MAX_STATES)

    async def at_offset(self, log: Log, offset: int) -> ClusterState:
        earlier = (state for state in self._kept if state.chain.offset <= offset)
        state = max(earlier, key=lambda state: state.chain.offset, default=None)
        if state is None or await _is_far(log, state.chain.offset, offset):
            return await self._restore(log, offset)
        self._kept.remove(state)
        self._kept.append(state)
        # A request that is dropped half way leaves the state nearer to the next one.
        async with aclosing(log.history.read(state.chain.offset + 1, offset + 1)) as entries:
            async for entry in entries:
                fold(state, entry.offset, entry.value)
        return state

    async def offset_at(self, log: Log, time: datetime) -> int:
        try:
            return (await self._restore(log, time)).chain.offset
        except HeadraceError as error:
            is_gone = isinstance(error, MissingRecordError)
            cause, _, remedy = str(error).partition(". ")
            status = HTTPStatus.GONE if is_gone else HTTPStatus.BAD_REQUEST
            raise RefusalError(status, cause, remedy) from None

    async def _restore(self, log: Log, moment: int | datetime) -> ClusterState:
        state = await state_at(log, moment, unwatched)
        self._kept.append(state)
        return state


async def _is_far(log: Log, start: int, offset: int) -> bool:
    if start == offset:
        return False
    passed = sum(start < label.offset <= offset for label in await labels_on(log.snapshots))
    return passed > MAX_SNAPSHOTS_PASSED or start + 1 < await log.history.start()
