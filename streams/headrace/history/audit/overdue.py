"""What is still open at the end of the log, and has been for too long."""

from collections.abc import Iterator

from headrace.history.audit.books import Books, Moment, NodeAccount, OpenCommand, PodAccount
from headrace.history.audit.findings import Finding, Kind, Report
from headrace.history.audit.fold_view import FoldView
from headrace.history.audit.invariants import gang_finding, runs
from headrace_schemas.commands import PartitionNode
from headrace_schemas.events import NEVER

# Well past the lifetime of any command, and the longest pause before a retry.
PATIENCE_MS = 15 * 60_000


def late_outcome(opened: OpenCommand, now: Moment) -> Finding | None:
    age_ms = now.time_ms - opened.since.time_ms
    if age_ms <= PATIENCE_MS:
        return None
    message = f"{opened.command.type} had its outcome only after {_minutes(age_ms)}"
    figures = {"age_ms": age_ms, "outcome_offset": now.offset}
    return Finding(opened.since.offset, "LateOutcome", _subject(opened), message, figures)


def report_loose_ends(books: Books, fold_view: FoldView, report: Report) -> None:
    for find in (_open_commands, _unbound_reservations, _idle_holds):
        for finding in find(books):
            report.add(finding)
    for finding in _phantoms(books, fold_view):
        report.add(finding)
    for finding, excuse in _stale_gangs(books, fold_view):
        report.add(finding, excuse)


def _open_commands(books: Books) -> Iterator[Finding]:
    errands = [host.partition for host in books.hosts.values()]
    errands += (each for pod in books.tenants.values() for each in (pod.bind, pod.eviction))
    for opened in filter(None, errands):
        if (age_ms := books.now.time_ms - opened.since.time_ms) > PATIENCE_MS:
            command = opened.command
            message = f"{command.type} has had no outcome for {_minutes(age_ms)}"
            figures = {"command": command.type, "seq": command.id.seq, "age_ms": age_ms}
            yield Finding(opened.since.offset, "NoOutcome", _subject(opened), message, figures)


def _unbound_reservations(books: Books) -> Iterator[Finding]:
    """A pod that lost its binding, as in a restore of etcd, keeps its room and is never placed."""
    for pod in books.tenants.values():
        if pod.denied and pod.unconfirmed_ms is not None and pod.seat and pod.seated:
            age_ms = pod.denied.time_ms - pod.unconfirmed_ms
            if age_ms > PATIENCE_MS:
                message = (
                    f"Its room on {pod.seat.node} is kept, but it was seen without a node at "
                    f"offset {pod.denied.offset}, {_minutes(age_ms)} after its bind succeeded"
                )
                figures = {"node": pod.seat.node, "age_ms": age_ms}
                yield Finding(pod.seated.offset, "LeakedReservation", pod.key, message, figures)


def _phantoms(books: Books, fold_view: FoldView) -> Iterator[Finding]:
    """Room that the scheduler counts as taken, and that no record accounts for."""
    for booking in fold_view.bookings():
        tenant, node = books.find(booking.pod, booking.uid), booking.seat.node
        if not (tenant and tenant.seat and tenant.seat.node == node):
            message = f"The scheduler keeps room for it on {node}, which the log has given back"
            kind: Kind = "LeakedHold" if booking.nominated else "LeakedReservation"
            yield Finding(booking.offset, kind, booking.pod, message, {"node": node})


def _idle_holds(books: Books) -> Iterator[Finding]:
    leaving = [pod for pod in books.tenants.values() if pod.standing == "leaving"]
    for job in books.jobs.values():
        nominated = [
            pod for pod in job.tenants.values() if pod.nominated and pod.seat and pod.seated
        ]
        # A gang waits for all of its nodes, and a move for the one that it leaves.
        hosts = {books.host(pod.seat.node) for pod in nominated if pod.seat}
        hosts.update(pod.moves_from for pod in nominated if pod.moves_from)
        if not nominated or any(map(_is_clearing, hosts)):
            continue
        # Affinity and volumes can make a pod wait for one that leaves any node.
        if leaving and any(map(_has_ties, (*nominated, *leaving))):
            continue
        moments_ms = [job.changed.time_ms, *(host.cleared_ms for host in hosts)]
        for pod in nominated:
            assert pod.seat
            assert pod.seated
            if (age_ms := books.now.time_ms - max(pod.seated.time_ms, *moments_ms)) > PATIENCE_MS:
                node = pod.seat.node
                message = f"Room is held on {node} with nothing to wait for, for {_minutes(age_ms)}"
                figures = {"node": node, "age_ms": age_ms}
                yield Finding(pod.seated.offset, "LeakedHold", pod.key, message, figures)


def _is_clearing(host: NodeAccount) -> bool:
    return bool(host.partition) or any(pod.standing == "leaving" for pod in host.tenants.values())


def _has_ties(pod: PodAccount) -> bool:
    return bool(pod.needs.pod_rules or pod.needs.claims)


def _stale_gangs(books: Books, fold_view: FoldView) -> Iterator[tuple[Finding, str | None]]:
    policy = books.policy
    guarded = {budget.namespace for budget in books.budgets.values()}
    for job in books.jobs.values():
        job.progress = fold_view.progress_of(job.terms.job)
        short = job.shortfall("running", "held", "leaving") if runs(job) else None
        age_ms = books.now.time_ms - max(job.changed.time_ms, books.policy_ms)
        if short is None or age_ms <= policy.stale_gang_grace_ms + PATIENCE_MS:
            continue
        # A gang is winding down once a pod has succeeded. Open binds and holds are judged apart.
        if any(
            pod.standing == "succeeded" or pod.bind or pod.nominated for pod in job.tenants.values()
        ):
            continue
        if any(each.succeeded for each in job.progress.values()):
            continue
        excuse = None
        if fold_view.level >= 2:
            excuse = "it is evicted only if a waiting job gains by that"
        elif not policy.evictions or policy.stale_gang_grace_ms == NEVER:
            excuse = "the settings forbid evicting it"
        elif job.terms.job.partition("/")[0] in guarded:
            excuse = "a disruption budget may forbid evicting it"
        what = f"It has run for {_minutes(age_ms)}"
        yield gang_finding(job.changed.offset, job, short, what), excuse


def _subject(opened: OpenCommand) -> str:
    command = opened.command
    return command.node if isinstance(command, PartitionNode) else command.pod


def _minutes(age_ms: int) -> str:
    return f"{age_ms // 60_000:,} minutes"
