"""Which part of a log can be shown."""

from http import HTTPStatus
from typing import NamedTuple

from headrace.log.interface import Log, TrimmedError
from headrace.log.snapshots import labels_before
from headrace.web.refusals import RefusalError


class Extent(NamedTuple):
    first: int
    """The oldest offset that has a state."""
    last: int
    """-1 in an empty log."""

    def checked(self, offset: int | None) -> int:
        """None is the last."""
        if offset is None:
            return self.last
        if offset > self.last:
            raise RefusalError(
                HTTPStatus.BAD_REQUEST,
                f"the log has {self.last + 1} records, so there is no offset {offset}",
                "Give a lower offset.",
            )
        if offset < self.first:
            raise TrimmedError(self.first)
        return offset


async def extent_of(log: Log) -> Extent:
    """It goes by the snapshots' labels, since it is asked too often to restore one."""
    start, end = await log.history.start(), await log.history.end()
    labels = await labels_before(log, end) if start else []
    starts = (each.began_at if each.began_at >= start else each.offset for each in labels)
    return Extent(min(starts, default=start), end - 1)
