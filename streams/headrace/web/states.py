"""The last few states that were asked for, each of which can be folded on to a later moment."""

from contextlib import aclosing
from datetime import datetime
from http import HTTPStatus

from headrace.core.fold.records import fold
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.history.dismantling import dismantle
from headrace.history.moments import state_at
from headrace.log.fresh_starts import is_fresh_start
from headrace.log.interface import Log, MissingRecordError, TrimmedError
from headrace.log.snapshot_labels import labels_on
from headrace.web.refusals import RefusalError

MAX_STATES = 3
# Folding from one snapshot to the next takes about as long as restoring one.
MAX_SNAPSHOTS_PASSED = 1


def unwatched(done: int, total: int) -> None:
    """For work whose progress nobody shows."""


class States:
    """A state that it returns is valid until the next call."""

    def __init__(self) -> None:
        self._kept: list[ClusterState] = []
        """The one that was used last comes last."""

    async def at_offset(self, log: Log, offset: int) -> ClusterState:
        earlier = (state for state in self._kept if state.chain.offset <= offset)
        state = max(earlier, key=lambda state: state.chain.offset, default=None)
        if state is None or not await _fold_on(state, log, offset):
            return await self._restore(log, offset)
        self._kept.remove(state)
        self._kept.append(state)
        return state

    async def offset_at(self, log: Log, time: datetime) -> int:
        try:
            return (await self._restore(log, time)).chain.offset
        except (MissingRecordError, TrimmedError):
            raise
        except HeadraceError as error:
            # The caller has just read the log, so the fault is the time's: it is before the start.
            raise RefusalError(HTTPStatus.BAD_REQUEST, error.cause, error.remedy) from None

    async def _restore(self, log: Log, moment: int | datetime) -> ClusterState:
        if len(self._kept) == MAX_STATES:
            dismantle(self._kept.pop(0))
        self._kept.append(await state_at(log, moment, unwatched))
        return self._kept[-1]


async def _fold_on(state: ClusterState, log: Log, offset: int) -> bool:
    """False if a snapshot is the quicker way there, or the only one."""
    start = state.chain.offset + 1
    if start > offset:
        return True
    passed = sum(start <= label.offset <= offset for label in await labels_on(log.snapshots))
    if passed > MAX_SNAPSHOTS_PASSED or start < await log.history.start():
        return False
    # A request that is dropped half way leaves the state nearer to the next one.
    async with aclosing(log.history.read(start, offset + 1)) as entries:
        async for entry in entries:
            if is_fresh_start(entry):
                return False
            fold(state, entry.offset, entry.value)
    return True
