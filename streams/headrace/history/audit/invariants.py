"""The faults that a step can have, and those of what stays open for too long."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from headrace.history.audit.accounts import (
    Books,
    JobAccount,
    Moment,
    NodeAccount,
    OpenCommand,
    PodAccount,
    Shortfall,
)
from headrace.history.audit.findings import Finding, FindingKind, Report
from headrace.history.audit.fold_view import FoldView
from headrace.history.audit.pod_usage import GPU_MILLI, Measure, footprint
from headrace_schemas.commands import Command, PartitionNode
from headrace_schemas.decisions import Bind, Group, Partition
from headrace_schemas.devices import MAX_MIG_POSITIONS, Card, Geometry, MigProfile
from headrace_schemas.events import NEVER
from headrace_schemas.objects import Node

_UNITS = {
    "cpu": "millicores",
    "memory": "bytes of memory",
    GPU_MILLI: "thousandths of a GPU",
    "memory_mib": "MiB",
}

_Fault = tuple[FindingKind, str, Mapping[str, object]]

# The scheduler itself stops a job at its second comeback. Races can add to that.
MAX_LOOPS = 4
MAX_EVICTIONS_FOR_ONE_POD = 4
# A workload that has gone unevicted for this long starts afresh.
TRUCE_MS = 10 * 60_000

# Well past the lifetime of any command, and the longest pause before a retry.
PATIENCE_MS = 15 * 60_000


def overcommits(
    offset: int, host: NodeAccount, measures: dict[Measure, int], pod: str | None
) -> Iterator[Finding]:
    """One finding at most, for the first of the measures that is overdrawn."""
    # A card says more than the node's total does.
    found = sorted(host.excesses(measures), key=lambda excess: excess[0][0] is None)
    for (card, resource), capacity in found[:1]:
        used = host.used[card, resource]
        place = "the node" if card is None else f"card {card}"
        message = (
            f"{f'With {pod}, pods' if pod else 'Pods'} have {used:,} "
            f"{_UNITS.get(resource, resource)} of {place}, which has {capacity:,}"
        )
        figures = {"pod": pod, "card": card, "resource": resource, "used": used}
        yield Finding(offset, "Overcommit", host.name, message, {**figures, "capacity": capacity})


def untimely_slices(offset: int, host: NodeAccount, tenant: PodAccount) -> Iterator[Finding]:
    """An agent that is cutting cards may destroy the very slice that the kubelet hands out."""
    partitioning = host.node.partitioning if host.node else None
    if tenant.needs.slices and partitioning and (host.partition or not partitioning.settled):
        message = f"{tenant.key} was bound to a slice while the node's cards were being cut anew"
        started = host.partition.since.offset if host.partition else None
        figures = {"pod": tenant.key, "partition_offset": started}
        yield Finding(offset, "SliceDuringPartition", host.name, message, figures)


def partial_gang(offset: int, job: JobAccount, starts: bool) -> Finding | None:
    """After a decision that has bound some of its pods, or else evicted some."""
    if starts:
        short = job.shortfall("running", "succeeded")
        return short and gang_finding(offset, job, short, "It was started")
    # Room that is held for a moved pod's replacement counts, since the gang will be whole again.
    short = job.shortfall("running", "held", "succeeded") if runs(job) else None
    return short and gang_finding(offset, job, short, "Evictions left it running")


def runs(job: JobAccount) -> bool:
    return any(job.counts[subgroup, "running"] for subgroup, _ in job.terms.minimums)


def gang_finding(offset: int, job: JobAccount, short: Shortfall, what: str) -> Finding:
    of = "" if short.subgroup is None else f" of subgroup {short.subgroup}"
    message = f"{what} with {short.present} of the {short.minimum} pods{of} that it needs"
    return Finding(offset, "PartialGang", job.terms.job, message, short._asdict())


def partition_faults(
    books: Books, host: NodeAccount, wanted: Sequence[Geometry]
) -> Iterator[Finding]:
    for kind, message, figures in _faults(host, wanted, books.slice_mib):
        yield Finding(books.now.offset, kind, host.name, message, figures)


def shows(node: Node, command: Command) -> bool:
    """Whether its agent has finished that partition."""
    settled = node.partitioning is not None and node.partitioning.settled
    present = tuple(map(_present, node.cards))
    return settled and isinstance(command, PartitionNode) and present == command.cards


def _faults(
    host: NodeAccount, wanted: Sequence[Geometry], slice_mib: dict[str, int]
) -> Iterator[_Fault]:
    node = host.node
    if node is None or node.partitioning is None or len(wanted) != len(node.cards):
        count = len(node.cards) if node and node.partitioning else 0
        message = f"It cuts {len(wanted)} cards, and the node has {count} that can be cut"
        yield "IllegalPartition", message, {"cards": len(wanted), "capacity": count}
        return
    for index, (card, geometry) in enumerate(zip(node.cards, wanted, strict=True)):
        cut = {resource: count for resource, count in geometry.items() if count}
        if cut != _present(card) and (why := _impossibility(node, card, cut, slice_mib)):
            spelt = ", ".join(f"{count} {resource}" for resource, count in cut.items())
            yield "IllegalPartition", f"Card {index} cannot be {spelt}: {why}", {"card": index}
        for each in card.slices or ():
            if 0 <= (kept := cut.get(each.resource, 0)) < min(each.used, each.count):
                yield _dropped(index, each.resource, each.used, kept)
    # The agent's report lags, so the pods that are bound there count too.
    for resource, count in sum(map(Counter, map(_present, node.cards)), Counter[str]()).items():
        used = min(count, host.used.get((None, resource), 0))
        reported = sum(s.used for c in node.cards for s in c.slices or () if s.resource == resource)
        if reported <= (kept := sum(geometry.get(resource, 0) for geometry in wanted)) < used:
            yield _dropped(None, resource, used, kept)


def _dropped(card: int | None, resource: str, used: int, kept: int) -> _Fault:
    place = "the node" if card is None else f"card {card}"
    message = f"It leaves {kept} {resource} on {place}, where {used} are in use"
    figures = {"card": card, "resource": resource, "used": used, "kept": kept}
    return "UsedSliceDropped", message, figures


def _present(card: Card) -> Geometry:
    return {each.resource: each.count for each in card.slices or () if each.count}


def _impossibility(node: Node, card: Card, cut: Geometry, slice_mib: dict[str, int]) -> str | None:
    assert node.partitioning is not None
    if min(cut.values(), default=0) < 0:
        return "a count is negative"
    if node.dialect != "nos-mps":
        return _mig_impossibility(node.partitioning.profiles, cut)
    sizes = slice_mib | {s.resource: s.memory_mib or 0 for c in node.cards for s in c.slices or ()}
    needed = sum(sizes.get(resource, 0) * count for resource, count in cut.items())
    room = (card.memory_mib or 0) - node.partitioning.reserved_mib
    return f"that is {needed:,} MiB, and the MPS server leaves {room:,}" if needed > room else None


def _mig_impossibility(profiles: Sequence[MigProfile], cut: Geometry) -> str | None:
    by_resource = {profile.resource: profile for profile in profiles}
    instances: list[MigProfile] = []
    for resource, count in cut.items():
        if resource not in by_resource:
            return f"its model has no profile {resource}"
        if count > (most := min(by_resource[resource].max_count, MAX_MIG_POSITIONS)):
            return f"it can have {most} {resource} at most"
        instances += [by_resource[resource]] * count
    if sum(profile.media for profile in instances) > 1:
        return "only one instance can have the media engines"

    @cache
    def fits(placed: int, taken: int) -> bool:
        """Whether the instances after the first `placed` fit beside these positions, as bits."""
        if placed == len(instances):
            return True
        profile = instances[placed]
        spans = ((2**profile.size - 1) << start for start in profile.starts)
        return any(not span & taken and fits(placed + 1, span | taken) for span in spans)

    return None if fits(0, 0) else "the instances overlap however they are placed"


def faults_of_refused(books: Books, group: Group) -> list[Finding]:
    """The books are left as they were."""
    offset = books.now.offset
    faults: list[Finding] = []
    tried: list[tuple[NodeAccount, dict[Measure, int]]] = []
    for step in group.steps:
        if isinstance(step, Partition) and step.node in books.nodes:
            faults += partition_faults(books, books.host(step.node), step.cards)
        elif isinstance(step, Bind) and (tenant := books.find(step.pod, step.uid)):
            host = books.hosts.get(step.node) or NodeAccount(step.node)
            takes = footprint(tenant.needs, step, host.node).takes
            host.charge(takes, +1)
            tried.append((host, takes))
            faults += overcommits(offset, host, takes, tenant.key)
            faults += untimely_slices(offset, host, tenant)
    for host, takes in tried:
        host.charge(takes, -1)
    message = f"Its {group.action} group does not fit the very state that it was decided on"
    faults = faults or [Finding(offset, "RefusedGroup", group.job, message, {})]
    refusal = "the fold refused the group, so no command was sent"
    return [replace(each, message=f"{each.message}; {refusal}") for each in faults]


@dataclass(slots=True)
class _EvictionHistory:
    first_offset: int
    last_ms: int
    was_evicted: bool = True
    """It has been evicted since it last evicted anybody."""
    loops: int = 0
    restarted: bool = True
    """It has been bound since it was last evicted."""
    evicted_for: str = ""
    repeats: int = 0


class Loops:
    """Workloads go by their lineage, which a pod shares with its replacement."""

    def __init__(self) -> None:
        self._records: OrderedDict[str, _EvictionHistory] = OrderedDict()

    def note_bind(self, lineage: str) -> None:
        if record := self._records.get(lineage):
            record.restarted = True

    def note_loss(self, now: Moment, lineage: str, pod: str, cause: str) -> Iterator[Finding]:
        """`cause` is the same for evictions that make room for the very same pod."""
        self._forget_old(now)
        record = self._records.setdefault(lineage, _EvictionHistory(now.offset, now.time_ms))
        self._records.move_to_end(lineage)
        record.was_evicted, record.last_ms = True, now.time_ms
        if record.restarted:
            record.repeats = record.repeats + 1 if record.evicted_for == cause else 1
            record.restarted, record.evicted_for = False, cause
            if record.repeats == MAX_EVICTIONS_FOR_ONE_POD + 1:
                what = "been bound and then evicted for the same cause"
                yield _loop(now, pod, what, record.repeats, record)

    def note_win(self, now: Moment, lineage: str, job: str) -> Iterator[Finding]:
        self._forget_old(now)
        if (record := self._records.get(lineage)) and record.was_evicted:
            record.was_evicted = False
            record.loops += 1
            if record.loops == MAX_LOOPS + 1:
                what = "been evicted and then evicted others"
                yield _loop(now, job, what, record.loops, record)

    def _forget_old(self, now: Moment) -> None:
        records = self._records
        while records and next(iter(records.values())).last_ms + TRUCE_MS <= now.time_ms:
            records.popitem(last=False)


def _loop(now: Moment, subject: str, what: str, rounds: int, record: _EvictionHistory) -> Finding:
    message = f"Its workload has {what} {rounds} times since offset {record.first_offset}"
    figures = {"rounds": rounds, "first": record.first_offset}
    return Finding(now.offset, "EvictionLoop", subject, message, figures)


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
            kind: FindingKind = "LeakedHold" if booking.nominated else "LeakedReservation"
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
