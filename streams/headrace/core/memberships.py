"""Pods of one job say the same of it, and share one copy: less memory, and quick to compare."""

from headrace.core.pods import NO_MEMBERSHIP
from headrace_schemas.groups import Membership

MAX_REMEMBERED = 8192


class Memberships:
    def __init__(self) -> None:
        self._known: dict[bytes, Membership] = {}

    def of(self, membership: Membership | None) -> Membership:
        """Usually, but not always, the very one that it gave for an equal one before."""
        if membership is None:
            return NO_MEMBERSHIP
        if len(self._known) >= MAX_REMEMBERED:
            self._known.clear()
        return self._known.setdefault(membership.encode(), membership)
