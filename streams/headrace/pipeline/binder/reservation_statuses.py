"""Keeping the status of Reservations and NextJobs equal to the log, with few writes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headrace.core.next_job_status import next_job_statuses
from headrace.core.reservation_status import reservation_statuses
from headrace.core.state import ClusterState
from headrace.kube.api import Json
from headrace.kube.status import next_job_fields, reservation_fields
from headrace_schemas.reservations import NextJob, Reservation

# Who is in the way changes with every pod. An edit, a start and an end do not wait for this.
REFRESH_S = 15
# So often all are read again, in case a write was given up or somebody has undone it.
RESYNC_S = 300


class StatusWrite(NamedTuple):
    item: Reservation | NextJob
    fields: Json


class ReservationStatuses:
    def __init__(self) -> None:
        self._basis: object = None
        self._refresh_s = self._resync_s = 0.0
        self._written: dict[str, Json] = {}
        """By UID."""

    def due(self, pools: Sequence[ClusterState], now_s: float) -> list[StatusWrite]:
        basis = list(map(_basis_of, pools))
        if basis == self._basis and now_s < self._refresh_s:
            return []
        self._basis, self._refresh_s = basis, now_s + REFRESH_S
        if now_s >= self._resync_s:
            self._written, self._resync_s = {}, now_s + RESYNC_S
        wanted, before = list(_wanted(pools)), self._written
        self._written = {item.uid: fields for item, fields in wanted}
        return [each for each in wanted if each.fields != before.get(each.item.uid)]


def _basis_of(state: ClusterState) -> object:
    catalog, now_ms = state.catalog, state.now_ms
    phases = [(r, now_ms < r.start_ms, now_ms < r.end_ms) for r in catalog.reservations.values()]
    return phases, state.chosen_nodes, list(catalog.next_jobs.values())


def _wanted(pools: Sequence[ClusterState]) -> Iterator[StatusWrite]:
    catalog = pools[0].catalog
    for name, status in reservation_statuses(*pools).items():
        yield StatusWrite(catalog.reservations[name], reservation_fields(status))
    for name, standing in next_job_statuses(*pools).items():
        yield StatusWrite(catalog.next_jobs[name], next_job_fields(standing))
