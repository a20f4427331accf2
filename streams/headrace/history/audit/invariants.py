"""The faults that a step can have, and those of what stays open for too long."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from headrace.history.audit.accounts import (
    Accounts,
    JobAccount,
    NodeAccount,
    OpenCommand,
    PodAccount,
    Point,
    Shortfall,
)
from headrace.history.audit.findings import Finding, FindingKind, Report
from headrace.history.audit.fold_view import FoldView
from headrace.history.audit.pod_usage import GPU_MILLI, Resource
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


# The scheduler itself stops a job at its second comeback. Races can add to that.
MAX_LOOPS = 4
MAX_EVICTIONS_FOR_ONE_POD = 4
# A workload that has gone unevicted for this long starts afresh.
LOOP_WINDOW_MS = 10 * 60_000

# Well past the lifetime of any command, and the longest pause before a retry.
PATIENCE_MS = 15 * 60_000


def overcommits(
    offset: int, node: NodeAccount, resources: dict[Resource, int], pod: str | None
) -> Iterator[Finding]:
    """One finding at most, for the first of the resources that is overdrawn."""
    # A card says more than the node's total does.
    found = sorted(node.excesses(resources), key=lambda excess: excess[0][0] is None)
    for (card, resource), capacity in found[:1]:
        used = node.used[card, resource]
        place = "the node" if card is None else f"card {card}"
        message = (
            f"{f'With {pod}, pods' if pod else 'Pods'} have {used:,} "
            f"{_UNITS.get(resource, resource)} of {place}, which has {capacity:,}"
        )
        figures = {"pod": pod, "card": card, "resource": resource, "used": used}
        yield Finding(offset, "Overcommit", node.name, message, {**figures, "capacity": capacity})


def untimely_slices(offset: int, node: NodeAccount, pod: PodAccount) -> Iterator[Finding]:
    """An agent that is repartitioning may destroy the very slice that the kubelet hands out."""
    partitioning = node.object.partitioning if node.object else None
    if pod.needs.slices and partitioning and (node.partition or not partitioning.settled):
        message = f"{pod.key} was bound to a slice while the node was being repartitioned"
        started = node.partition.since.offset if node.partition else None
        figures = {"pod": pod.key, "partition_offset": started}
        yield Finding(offset, "SliceDuringPartition", node.name, message, figures)


def wrong_charge(offset: int, pod: PodAccount, recorded: int) -> Iterator[Finding]:
    if pod.usage and (due := pod.usage.charge[0]) != recorded:
        message = f"Its queue is charged {recorded:,} thousandths of a GPU, and it takes {due:,}"
        yield Finding(offset, "WrongCharge", pod.key, message, {"recorded": recorded, "due": due})


def forbidden_eviction(offset: int, pod: PodAccount) -> Iterator[Finding]:
    if pod.job is None and pod.priority >= 0:
        message = "It is another scheduler's pod, and its priority is not negative"
        yield Finding(offset, "ForbiddenEviction", pod.key, message, {"priority": pod.priority})


def partial_gang(offset: int, job: JobAccount, starts: bool, leads: bool) -> Iterator[Finding]:
    """After a decision that has bound some of its pods, perhaps a leader, or else evicted some."""
    if starts:
        short = job.shortfall("running", "succeeded")
        # Followers that are made only once their leader has a node cannot start with it.
        first_pods = job.spec.first_pods if leads else None
        if short and short.present < (first_pods or short.minimum):
            yield _gang_finding(offset, job, short, "It was started")
    # The nomination of a moved pod's replacement counts, since the gang will be whole again.
    elif _runs(job) and (short := job.shortfall("running", "nominated", "succeeded")):
        yield _gang_finding(offset, job, short, "Evictions left it running")


def _runs(job: JobAccount) -> bool:
    return any(job.counts[subgroup, "running"] for subgroup, _ in job.spec.minimums)


def _gang_finding(offset: int, job: JobAccount, short: Shortfall, what: str) -> Finding:
    of = "" if short.subgroup is None else f" of subgroup {short.subgroup}"
    message = f"{what} with {short.present} of the {short.minimum} pods{of} that it needs"
    return Finding(offset, "PartialGang", job.spec.job, message, short._asdict())


def faults_of_refused(accounts: Accounts, group: Group) -> list[Finding]:
    """The accounts are left as they were."""
    offset = accounts.now.offset
    faults: list[Finding] = []
    tried: list[tuple[NodeAccount, dict[Resource, int]]] = []
    for step in group.steps:
        if isinstance(step, Partition) and step.node in accounts.node_objects:
            faults += partition_faults(accounts, accounts.node(step.node), step.cards)
        elif isinstance(step, Bind) and (pod := accounts.find(step.pod, step.uid)):
            node = accounts.nodes.get(step.node) or NodeAccount(step.node)
            amounts = pod.usage_at(step, node.object).amounts
            node.charge(amounts, +1)
            tried.append((node, amounts))
            faults += overcommits(offset, node, amounts, pod.key)
            faults += untimely_slices(offset, node, pod)
            faults += _faults_of_claims(accounts, pod, step)
    for node, amounts in tried:
        node.charge(amounts, -1)
    message = f"Its {group.action} group does not fit the very state that it was decided on"
    faults = faults or [Finding(offset, "RefusedGroup", group.job, message, {})]
    refusal = "the fold refused the group, so no command was sent"
    return [replace(each, message=f"{each.message}; {refusal}") for each in faults]


def _faults_of_claims(accounts: Accounts, pod: PodAccount, step: Bind) -> Iterator[Finding]:
    books, offset = accounts.claims, accounts.now.offset
    for each in step.claims or ():
        key = f"{pod.key.partition('/')[0]}/{each.claim}"
        books.hold(key, pod.key, each.devices, +1)
        found = [*books.overcommits(offset, key, each.devices)]
        books.hold(key, pod.key, each.devices, -1)
        yield from (*books.unpublished(offset, key, each.devices), *found)


def partition_faults(
    accounts: Accounts, node: NodeAccount, wanted: Sequence[Geometry]
) -> Iterator[Finding]:
    def illegal(message: str, **figures: int) -> Finding:
        return Finding(accounts.now.offset, "IllegalPartition", node.name, message, figures)

    def dropped(card: int | None, resource: str, used: int, kept: int) -> Finding:
        place = "the node" if card is None else f"card {card}"
        message = f"It leaves {kept} {resource} on {place}, where {used} are in use"
        figures = {"card": card, "resource": resource, "used": used, "kept": kept}
        return Finding(accounts.now.offset, "UsedSliceDropped", node.name, message, figures)

    seen = node.object
    if seen is None or seen.partitioning is None or len(wanted) != len(seen.cards):
        count = len(seen.cards) if seen and seen.partitioning else 0
        message = f"It partitions {len(wanted)} cards, and the node allows that for {count}"
        yield illegal(message, cards=len(wanted), capacity=count)
        return
    for index, (card, geometry) in enumerate(zip(seen.cards, wanted, strict=True)):
        slices = {resource: count for resource, count in geometry.items() if count}
        why = slices != _present(card) and _impossibility(seen, card, slices, accounts.slice_mib)
        if why:
            spelt = ", ".join(f"{count} {resource}" for resource, count in slices.items())
            yield illegal(f"Card {index} cannot be {spelt}: {why}", card=index)
        for each in card.slices or ():
            if 0 <= (kept := slices.get(each.resource, 0)) < min(each.used, each.count):
                yield dropped(index, each.resource, each.used, kept)
    # The agent's report lags, so the pods that are bound there count too.
    for resource, count in sum(map(Counter, map(_present, seen.cards)), Counter[str]()).items():
        used = min(count, node.used.get((None, resource), 0))
        reported = sum(s.used for c in seen.cards for s in c.slices or () if s.resource == resource)
        if reported <= (kept := sum(geometry.get(resource, 0) for geometry in wanted)) < used:
            yield dropped(None, resource, used, kept)


def shows(node: Node, command: Command) -> bool:
    """Whether its agent has finished that partition."""
    settled = node.partitioning is not None and node.partitioning.settled
    present = tuple(map(_present, node.cards))
    return settled and isinstance(command, PartitionNode) and present == command.cards


def _present(card: Card) -> Geometry:
    return {each.resource: each.count for each in card.slices or () if each.count}


def _impossibility(
    node: Node, card: Card, slices: Geometry, slice_mib: dict[str, int]
) -> str | None:
    assert node.partitioning is not None
    if min(slices.values(), default=0) < 0:
        return "a count is negative"
    if node.dialect != "nos-mps":
        return _mig_impossibility(node.partitioning.profiles, slices)
    sizes = slice_mib | {s.resource: s.memory_mib or 0 for c in node.cards for s in c.slices or ()}
    needed = sum(sizes.get(resource, 0) * count for resource, count in slices.items())
    usable = (card.memory_mib or 0) - node.partitioning.reserved_mib
    if needed > usable:
        return f"that is {needed:,} MiB, and the MPS server leaves {usable:,}"
    return None


def _mig_impossibility(profiles: Sequence[MigProfile], slices: Geometry) -> str | None:
    by_resource = {profile.resource: profile for profile in profiles}
    instances: list[MigProfile] = []
    for resource, count in slices.items():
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


class EvictionLoops:
    """A pod and its replacement are one workload."""

    def __init__(self) -> None:
        self._records: OrderedDict[str, _EvictionHistory] = OrderedDict()

    def note_bind(self, workload: str) -> None:
        if record := self._records.get(workload):
            record.restarted = True

    def note_eviction(self, now: Point, workload: str, pod: str, cause: str) -> Iterator[Finding]:
        """`cause` is the same for evictions that make room for the very same pod."""
        self._forget_old(now)
        record = self._records.setdefault(workload, _EvictionHistory(now.offset, now.time_ms))
        self._records.move_to_end(workload)
        record.was_evicted, record.last_ms = True, now.time_ms
        if record.restarted:
            record.repeats = record.repeats + 1 if record.evicted_for == cause else 1
            record.restarted, record.evicted_for = False, cause
            if record.repeats == MAX_EVICTIONS_FOR_ONE_POD + 1:
                what = "been bound and then evicted for the same cause"
                yield _loop(now, pod, what, record.repeats, record)

    def note_preemption(self, now: Point, workload: str, job: str) -> Iterator[Finding]:
        self._forget_old(now)
        if (record := self._records.get(workload)) and record.was_evicted:
            record.was_evicted = False
            record.loops += 1
            if record.loops == MAX_LOOPS + 1:
                what = "been evicted and then evicted others"
                yield _loop(now, job, what, record.loops, record)

    def _forget_old(self, now: Point) -> None:
        records = self._records
        while records and next(iter(records.values())).last_ms + LOOP_WINDOW_MS <= now.time_ms:
            records.popitem(last=False)


def _loop(now: Point, subject: str, what: str, rounds: int, record: _EvictionHistory) -> Finding:
    message = f"Its workload has {what} {rounds} times since offset {record.first_offset}"
    figures = {"rounds": rounds, "first": record.first_offset}
    return Finding(now.offset, "EvictionLoop", subject, message, figures)


def late_outcome(opened: OpenCommand, now: Point) -> Finding | None:
    age_ms = now.time_ms - opened.since.time_ms
    if age_ms <= PATIENCE_MS:
        return None
    message = f"{opened.command.type} had its outcome only after {_minutes(age_ms)}"
    figures = {"age_ms": age_ms, "outcome_offset": now.offset}
    return Finding(opened.since.offset, "LateOutcome", _subject(opened), message, figures)


def report_loose_ends(accounts: Accounts, view: FoldView, report: Report) -> None:
    report.add(*_open_commands(accounts), *_lost_bindings(accounts))
    report.add(*_idle_nominations(accounts), *_unaccounted(accounts, view))
    for finding, excuse in _stale_gangs(accounts, view):
        report.add(finding, excuse=excuse)


def _open_commands(accounts: Accounts) -> Iterator[Finding]:
    commands = [node.partition for node in accounts.nodes.values()]
    commands += (each for pod in accounts.pods.values() for each in (pod.bind, pod.eviction))
    for opened in filter(None, commands):
        if (age_ms := accounts.now.time_ms - opened.since.time_ms) > PATIENCE_MS:
            command = opened.command
            message = f"{command.type} has had no outcome for {_minutes(age_ms)}"
            figures = {"command": command.type, "seq": command.id.seq, "age_ms": age_ms}
            yield Finding(opened.since.offset, "NoOutcome", _subject(opened), message, figures)


def _lost_bindings(accounts: Accounts) -> Iterator[Finding]:
    """A pod that lost its binding, as in a restore of etcd, keeps its room and is never placed."""
    for pod in accounts.pods.values():
        if pod.denied and pod.unconfirmed_ms is not None and pod.placement and pod.placed:
            age_ms = pod.denied.time_ms - pod.unconfirmed_ms
            if age_ms > PATIENCE_MS:
                message = (
                    f"Its room on {pod.placement.node} is kept, but it was seen without a node at "
                    f"offset {pod.denied.offset}, {_minutes(age_ms)} after its bind succeeded"
                )
                figures = {"node": pod.placement.node, "age_ms": age_ms}
                yield Finding(pod.placed.offset, "LeakedReservation", pod.key, message, figures)


def _unaccounted(accounts: Accounts, view: FoldView) -> Iterator[Finding]:
    """Room that the scheduler counts as taken, and that no record accounts for."""
    for assignment in view.assignments():
        pod, node = accounts.find(assignment.pod, assignment.uid), assignment.placement.node
        if not (pod and pod.placement and pod.placement.node == node):
            message = f"The scheduler keeps room for it on {node}, which the log has given back"
            kind: FindingKind = "LeakedHold" if assignment.nominated else "LeakedReservation"
            yield Finding(assignment.offset, kind, assignment.pod, message, {"node": node})


def _idle_nominations(accounts: Accounts) -> Iterator[Finding]:
    leaving = [pod for pod in accounts.pods.values() if pod.stage == "leaving"]
    for job in accounts.jobs.values():
        nominated = [
            pod for pod in job.pods.values() if pod.nominated and pod.placement and pod.placed
        ]
        # A gang waits for all of its nodes, and a move for the one that it leaves.
        nodes = {accounts.node(pod.placement.node) for pod in nominated if pod.placement}
        nodes.update(pod.moves_from for pod in nominated if pod.moves_from)
        if not nominated or any(map(_is_clearing, nodes)):
            continue
        # Affinity and volumes can make a pod wait for one that leaves any node.
        if leaving and any(map(_has_ties, (*nominated, *leaving))):
            continue
        moments_ms = [job.changed.time_ms, *(node.cleared_ms for node in nodes)]
        for pod in nominated:
            assert pod.placement
            assert pod.placed
            if (
                age_ms := accounts.now.time_ms - max(pod.placed.time_ms, *moments_ms)
            ) > PATIENCE_MS:
                name = pod.placement.node
                message = (
                    f"It is nominated to {name} with nothing to wait for, for {_minutes(age_ms)}"
                )
                figures = {"node": name, "age_ms": age_ms}
                yield Finding(pod.placed.offset, "LeakedHold", pod.key, message, figures)


def _is_clearing(node: NodeAccount) -> bool:
    return bool(node.partition) or any(pod.stage == "leaving" for pod in node.pods.values())


def _has_ties(pod: PodAccount) -> bool:
    return bool(pod.needs.pod_rules or pod.needs.claims or pod.claims)


def _stale_gangs(accounts: Accounts, view: FoldView) -> Iterator[tuple[Finding, str | None]]:
    policy = accounts.policy
    guarded = {budget.namespace for budget in accounts.budgets.values()}
    for job in accounts.jobs.values():
        job.progress = view.progress_of(job.spec.job)
        short = job.shortfall("running", "nominated", "leaving") if _runs(job) else None
        age_ms = accounts.now.time_ms - max(job.changed.time_ms, accounts.policy_ms)
        if short is None or age_ms <= policy.stale_gang_grace_ms + PATIENCE_MS:
            continue
        # A gang is winding down once a pod has succeeded. What is open is judged apart.
        if any(pod.stage == "succeeded" or pod.bind or pod.nominated for pod in job.pods.values()):
            continue
        if any(each.succeeded for each in job.progress.values()):
            continue
        excuse = None
        if view.level >= 2:
            excuse = "it is evicted only if a waiting job gains by that"
        elif not policy.evictions or policy.stale_gang_grace_ms == NEVER:
            excuse = "the settings forbid evicting it"
        elif job.spec.job.partition("/")[0] in guarded:
            excuse = "a disruption budget may forbid evicting it"
        what = f"It has run for {_minutes(age_ms)}"
        yield _gang_finding(job.changed.offset, job, short, what), excuse


def _subject(opened: OpenCommand) -> str:
    command = opened.command
    return command.node if isinstance(command, PartitionNode) else command.pod


def _minutes(age_ms: int) -> str:
    return f"{age_ms // 60_000:,} minutes"
