"""Whom to blame when a node fills up while a bind to it is open."""

from dataclasses import replace

from headrace.history.audit.accounts import Host, Tenant
from headrace.history.audit.books import Books
from headrace.history.audit.findings import Report
from headrace.history.audit.footprints import Measure
from headrace.history.audit.room import overcommits
from headrace_schemas.events import Event, SyncFinished, SyncStarted, WatchLost, WatchResumed

# The binder looks at the log just before it writes, and a watch that lags by 5 s counts as lost.
IN_FLIGHT_MS = 10_000

_WATCH_BREAKS = SyncStarted, SyncFinished, WatchLost, WatchResumed


class LateBinds:
    def __init__(self, books: Books, report: Report) -> None:
        self._books, self._report = books, report
        self._unwatched_at = -1
        """The last record around which a pod may have been bound unseen."""

    def note(self, event: Event) -> None:
        if isinstance(event, _WATCH_BREAKS) and event.kind == "Pod":
            self._unwatched_at = self._books.now.offset

    def overtake(self, host: Host, measures: dict[Measure, int]) -> Host:
        """Note the open binds that no longer fit, and return the host as it is without any."""
        if not (overdrawn := dict(host.excesses(measures)).keys()):
            return host
        for tenant in host.tenants.values():
            if tenant.bind and tenant.footprint and overdrawn & tenant.footprint.takes.keys():
                tenant.overtaken = self._books.now
        return _without_open_binds(host)

    def judge(self, tenant: Tenant, node: str | None, *, is_first_news: bool) -> None:
        """Call when the binder or the informer says that it is bound to this node.

        The binder's outcome does not move log time, so only the informer's news may show how late.
        """
        now, since = self._books.now, tenant.overtaken
        if not (since and tenant.seat and tenant.seat.node == node and tenant.footprint):
            return
        late_ms = now.time_ms - since.time_ms
        is_late = late_ms > IN_FLIGHT_MS and self._unwatched_at < since.offset
        if is_late or tenant.unconfirmed_ms is None:
            tenant.overtaken = None
        if not (is_late or is_first_news):
            return
        host = _without_open_binds(self._books.host(tenant.seat.node))
        for found in overcommits(now.offset, host, tenant.footprint.takes, tenant.key):
            shown = f"the log had shown no room for it since offset {since.offset}"
            figures = {**found.figures, "overtaken_at": since.offset, "late_ms": late_ms}
            self._report.add(
                replace(found, message=f"{found.message}; {shown}", figures=figures),
                None if is_late else "its bind may have been under way by then",
            )


def _without_open_binds(host: Host) -> Host:
    landed = Host(host.name, host.node, used=dict(host.used))
    for tenant in host.tenants.values():
        if tenant.bind and tenant.footprint:
            landed.charge(tenant.footprint.takes, -1)
    return landed
