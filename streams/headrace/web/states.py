"""The last few states that were asked for, each of which can be folded on to a later moment."""

from datetime import datetime
from http import HTTPStatus

from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.log.cursor import Cursor
from headrace.log.interface import Log, MissingRecordError, TrimmedError
from headrace.web.refusals import RefusalError

MAX_STATES = 3


class States:
    """A state that it returns is valid until the next call."""

    def __init__(self) -> None:
        self._kept: list[Cursor] = []
        """The one that was used last comes last."""

    async def at_offset(self, log: Log, offset: int) -> ClusterState:
        earlier = (cursor for cursor in self._kept if cursor.offset <= offset)
        cursor = max(earlier, key=lambda cursor: cursor.offset, default=None)
        if cursor is None or not await cursor.is_near(offset):
            return await self._restore(log, offset)
        self._kept.remove(cursor)
        self._kept.append(cursor)
        # A request that is dropped half way leaves the state nearer to the next one.
        return await cursor.seek(offset)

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
            self._kept.pop(0).close()
        state = await (cursor := Cursor(log)).seek(moment)
        self._kept.append(cursor)
        return state
