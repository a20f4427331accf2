"""Which part of a log can be shown."""

from http import HTTPStatus
from typing import NamedTuple

from headrace.log.interface import Log
from headrace.log.snapshot_labels import labels_on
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
            raise RefusalError(
                HTTPStatus.GONE,
                f"the log has been trimmed, and now starts at offset {self.first}",
                "Give that or a later offset, or import the archive to see what came before.",
            )
        return offset


async def extent_of(log: Log) -> Extent:
    start, end = await log.history.start(), await log.history.end()
    if start:
        labels = await labels_on(log.snapshots)
        start = min((each.offset for each in labels if each.span_start >= start), default=start)
    return Extent(start, end - 1)
