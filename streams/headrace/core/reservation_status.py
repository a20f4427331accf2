"""How each Reservation stands: its nodes, who is in its way, and when they should be free."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from headrace.core.ledger.nodes import NodeState
from headrace.core.ledger.pods import PodState
from headrace.core.message_texts import time_text
from headrace.core.projections.reserved_nodes import FOREVER_MS, admits, names_in, nodes_of, overlap
from headrace.core.projections.run_times import limit_end_ms
from headrace.core.state import ClusterState
from headrace_schemas.base import Model
from headrace_schemas.reservations import Reservation

MAX_LISTED_JOBS = 20
MAX_NAMED = 3
_MINUTE_MS = 60_000
_MEDIAN = 50


class JobInTheWay(Model):
    job: str
    """Another scheduler's pod stands for itself."""
    queue: str | None
    node: str
    """The first of its reserved nodes."""
    expected_end: str | None


class ReservationStatus(Model):
    """docs/reservations.md describes each field."""

    phase: Literal["Scheduled", "Active", "Ended", "Invalid"]
    message: str
    start: str | None = None
    end: str | None = None
    queues: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    expected_free: str | None = None
    jobs_in_the_way: int = 0
    in_the_way: tuple[JobInTheWay, ...] = ()
    overlaps: tuple[str, ...] = ()
    unknown_nodes: tuple[str, ...] = ()
    unknown_queues: tuple[str, ...] = ()


def reservation_statuses(*pools: ClusterState) -> dict[str, ReservationStatus]:
    """By name, from the states of one or more pools."""
    names = sorted(pools[0].catalog.reservations)
    return {
        name: _status([p for p in pools if name in p.catalog.reservations], name) for name in names
    }


def pods_in_the_way(
    state: ClusterState, reservation: Reservation, node: NodeState
) -> Iterator[tuple[PodState, int | None]]:
    """Those that may be there while it lasts, each with its expected end if there is a basis."""
    now_ms, start_ms = state.now_ms, reservation.start_ms
    for pod in node.pods.values():
        if pod.nominated or admits(state.catalog, reservation, pod):
            continue
        if pod.leaving:
            if start_ms <= now_ms:
                yield pod, pod.deletion_ms if pod.deletion_ms and pod.deletion_ms > now_ms else None
            continue
        will_yield = state.policy.evictions and reservation.name in (pod.yields_to or ())
        limit_ms = limit_end_ms(pod, now_ms)
        if limit_ms and limit_ms < now_ms:
            limit_ms = None
        if now_ms < start_ms and (will_yield or (limit_ms and limit_ms <= start_ms)):
            continue
        left = pod.job and state.run_times.remaining(pod.job, now_ms)
        if left and left.basis == "history":
            # An estimate moves on with the clock, and each change would be written.
            end_ms = -(-(now_ms + left.quantile_ms(_MEDIAN)) // _MINUTE_MS) * _MINUTE_MS
            limit_ms = min(end_ms, limit_ms or end_ms)
        yield pod, limit_ms


def _status(pools: Sequence[ClusterState], name: str) -> ReservationStatus:
    state = pools[0]
    reservation = state.catalog.reservations[name]
    if reservation.problem:
        message = f"It reserves nothing, since {reservation.problem}"
        return ReservationStatus(phase="Invalid", message=message)
    start, end = time_text(reservation.start_ms), time_text(reservation.end_ms)
    status = ReservationStatus(
        phase="Ended", message="It has ended", start=start, end=end, queues=reservation.queues
    )
    if reservation.end_ms <= state.now_ms:
        return status
    nodes, named, overlaps = set[str](), set[str](), set[str]()
    jobs: dict[str, tuple[int, str, str | None]] = {}
    for pool in pools:
        own = pool.catalog.reservations[name]
        mask = nodes_of(own, pool.columns, pool.chosen_nodes)
        named.update(names_in(own, pool.chosen_nodes))
        for node in (pool.allocations.rows[row] for row in np.flatnonzero(mask)):
            nodes.add(node.name)
            overlaps.update(o.name for o in pool.reservations.on(node.row) if overlap(own, o))
            for pod, end_ms in pods_in_the_way(pool, own, node):
                title, queue = (
                    (pod.job.spec.title, pod.job.spec.queue) if pod.job else (pod.key, None)
                )
                last_ms, first, _ = jobs.get(title, (0, node.name, queue))
                jobs[title] = max(last_ms, end_ms or FOREVER_MS), min(first, node.name), queue
    latest = sorted(jobs.items(), key=lambda job: (-job[1][0], job[0]))[:MAX_LISTED_JOBS]
    free_ms = max([reservation.start_ms, *(end_ms for end_ms, _, _ in jobs.values())])
    unknown_queues = tuple(each for each in reservation.queues if each not in state.catalog.queues)
    fields = {
        "phase": "Scheduled" if state.now_ms < reservation.start_ms else "Active",
        "nodes": tuple(sorted(nodes)),
        "expected_free": _known_time(free_ms) if nodes else None,
        "jobs_in_the_way": len(jobs),
        "in_the_way": tuple(
            JobInTheWay(job=title, queue=queue, node=node, expected_end=_known_time(end_ms))
            for title, (end_ms, node, queue) in latest
        ),
        "overlaps": tuple(sorted(overlaps)),
        "unknown_nodes": tuple(sorted(named - nodes)),
        "unknown_queues": unknown_queues,
    }
    status = status.model_copy(update=fields)
    return status.model_copy(update={"message": ". ".join(_sentences(reservation, status))})


def _known_time(time_ms: int) -> str | None:
    return None if time_ms == FOREVER_MS else time_text(time_ms)


def _sentences(reservation: Reservation, status: ReservationStatus) -> Iterator[str]:
    if not status.nodes:
        yield "It has no nodes"
    elif not status.in_the_way:
        yield f"Nothing {'is' if status.phase == 'Active' else 'will be'} in its way"
    else:
        names = [each.job for each in status.in_the_way]
        yield f"In its way: {_some(names, status.jobs_in_the_way)}"
        if status.expected_free:
            yield f"Its nodes are expected to be free by {status.expected_free}"
        else:
            yield f"Nothing says when {names[0]} will end"
    found = len(status.nodes) + len(status.unknown_nodes)
    if reservation.count and found < reservation.count:
        yield f"Only {found} of {reservation.count} nodes match, and are in no other Reservation"
    if status.overlaps:
        yield f"It shares nodes with {_some(status.overlaps)}, and both apply there"
    if status.unknown_nodes:
        yield f"Unknown nodes: {_some(status.unknown_nodes)}"
    if status.unknown_queues:
        yield f"Unknown queues: {_some(status.unknown_queues)}"


def _some(names: Sequence[str], count: int = 0) -> str:
    more = max(count, len(names)) - MAX_NAMED
    return ", ".join(names[:MAX_NAMED]) + (f" and {more} more" if more > 0 else "")
