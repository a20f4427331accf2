"""The running jobs, indexed once in a cycle for all of its victim searches."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from headrace.core.engine.cycle_state import Cycle
from headrace.core.engine.work_limits import JOB_EFFORT, POD_EFFORT, PODS_GLANCED_PER_EFFORT
from headrace.core.ledger.pods import PodState, pod_order
from headrace.core.ledger.resources import Resources
from headrace.core.projections.jobs import Job, PodSet, job_of
from headrace.core.projections.node_masks import Ints, Mask
from headrace.core.projections.queue_info import QueueShares
from headrace.core.projections.run_times import started_ms

# Amounts are cut down to this, so that no sum over a million pods overflows.
MOST_AMOUNT = 1 << 42
# A job's start is taken before its image is pulled, and its end is heard of late.
OVERRUN_GRACE_MS = 60_000
_NEVER_STARTED = -(1 << 62)
_ALL = 1 << 40


class RunningJobs:
    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self.effort_of = Counter[Job]()
        """By pending job, what its searches have spent in vain."""
        self._lowest: dict[str, int] = {}
        self._foreign_below: dict[int, dict[Job, None]] = {}
        self._columns: PodColumns | None = None
        self._included: set[QueueShares] = set()
        self._assumed: dict[str, dict[str, Job]] = {}
        for key in cycle.assumed:
            if (job := job_of(cycle.state.pods[key])).spec.preemptible:
                self._assumed.setdefault(job.spec.queue, {})[job.spec.id] = job

    @cached_property
    def overrunning(self) -> list[Job]:
        """Preemptible, and past their annotated limits and minimum runtimes. The newest first."""
        cycle, found = self._cycle, list[Job]()
        limited = cycle.state.job_index.limited.values() if cycle.state.chain.format >= 2 else ()
        cycle.shared_effort += len(limited) // PODS_GLANCED_PER_EFFORT
        for job in limited:
            if job.spec.preemptible and (due_ms := _overrun_ms(job)) and cycle.is_due(due_ms):
                leaf = cycle.tree.charged_for(job)
                if leaf and cycle.is_due((job.running_since_ms or 0) + leaf.longest_min_runtime_ms):
                    found.append(job)
        return sorted(found, key=Job.order, reverse=True)

    def has_any_below(self, leaf: QueueShares, priority: int | None) -> bool:
        bound, assumed = self._bound_in(leaf), self._assumed.get(leaf.name, {})
        if priority is None:
            return bool(bound or assumed)
        if assumed and any(job.spec.priority < priority for job in assumed.values()):
            return True
        if leaf.name not in self._lowest and bound:
            self._cycle.shared_effort += len(bound) // PODS_GLANCED_PER_EFFORT
            self._lowest[leaf.name] = min([job.spec.priority for job in bound.values()])
        return self._lowest.get(leaf.name, priority) < priority

    def columns(self, leaves: Iterable[QueueShares], jobs: Iterable[Job]) -> "PodColumns":
        """With these queues' preemptible jobs, and these others. Ask before a search begins."""
        self._columns = self._columns or PodColumns(self._cycle)
        new = [leaf for leaf in leaves if leaf not in self._included]
        self._included.update(new)
        of_leaves = (self._bound_in(leaf) | self._assumed.get(leaf.name, {}) for leaf in new)
        self._columns.include(chain(jobs, *(each.values() for each in of_leaves)))
        return self._columns

    @cached_property
    def stale(self) -> list[Job]:
        """Gangs that have been below their minimum for too long, the first to go first."""
        jobs = filter(self._cycle.is_stale, self._cycle.state.job_index.stale.values())
        return sorted(jobs, key=Job.order, reverse=True)

    @cached_property
    def foreign(self) -> list[Job]:
        """Other schedulers' pods of negative priority. Ask first outside any savepoint."""
        cycle = self._cycle
        pods = list(filter(self._can_make_way, cycle.state.allocations.foreign_victims.values()))
        cycle.shared_effort += JOB_EFFORT * len(pods)
        return sorted(map(cycle.lend_job, pods), key=Job.order, reverse=True)

    def foreign_below(self, priority: int) -> Mapping[Job, None]:
        if priority not in self._foreign_below:
            jobs = (job for job in self.foreign if job.spec.priority < priority and job.is_placed)
            self._foreign_below[priority] = dict.fromkeys(jobs)
        return self._foreign_below[priority]

    def note_preemption(self, victims: list[PodState], immune: Iterable[Job]) -> None:
        """No later search of this cycle counts on these."""
        for jobs in self._foreign_below.values():
            for pod in victims:
                jobs.pop(job_of(pod), None)
        if columns := self._columns:
            columns.in_place[columns.positions(victims)] = False
            columns.is_immune[columns.of_jobs(immune)] = True

    def _bound_in(self, leaf: QueueShares) -> dict[str, Job]:
        """Its preemptible jobs that were placed before this cycle."""
        return self._cycle.state.job_index.preemptible.get(leaf.name, {})

    def _can_make_way(self, pod: PodState) -> bool:
        owner = pod.membership.owner
        # These would be back on the same node at once. A mirror pod's owner is its node.
        returns = is_daemon(pod) or (owner is not None and owner.collection == "Node")
        # The informer names the scheduler of another pool's pod `<ours>/<that pool>`.
        is_ours = pod.scheduler_name.rpartition("/")[0] in self._cycle.state.policy.scheduler_names
        return not (returns or is_ours or pod.leaving or pod.shape.is_placeholder)


class PodColumns:
    """The pods of possible victims. Jobs come in no particular order, so no result may show it."""

    row: Ints
    leaf: Ints
    """A position in `leaves`, or one past them."""
    priority: Ints
    kind: Ints
    """A position in `examples`. Pods of one kind have the same shape, charge and budgets."""
    started_ms: Ints
    job: Ints
    pod_set: Ints
    unit: Ints
    """Shared by the pods that go together once their set is below its minimum.

    These three are each the position of the first such pod.
    """
    minimum: Ints
    """Of its set. More than any set has, if its job cannot do without this very pod."""
    seniority: Ints
    """How many of its set are to go before it."""
    is_spare: Mask
    """Its job may be able to do without its subgroup."""
    is_preemptible: Mask
    has_started: Mask
    is_daemon: Mask
    is_immune: Mask
    in_place: Mask

    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self.leaves = [queue for queue in cycle.tree.queues.values() if not queue.children]
        self.pods: list[PodState] = []
        self.position: dict[PodState, int] = {}
        self.examples: list[PodState] = []
        self.charges: list[Resources] = []
        """Of the examples, where they were when they were included."""
        self.derived: dict[Hashable, Any] = {}
        """What others have worked out from the columns. It is dropped when they grow."""
        self.has_gangs = False
        self._first: dict[Job, int] = {}
        self._kinds: dict[Hashable, int] = {}
        self._amounts: list[tuple[int, ...]] = []
        self._append([], [])

    def include(self, jobs: Iterable[Job]) -> None:
        if new := [job for job in dict.fromkeys(jobs) if job not in self._first]:
            lone, others = list[Job](), list[Job]()
            for job in new:
                is_lone = job.only_set and job.placed_count == 1 == job.only_set.minimum
                (lone if is_lone else others).append(job)
            self._append(lone, others)

    def positions(self, pods: Iterable[PodState]) -> list[int]:
        return [at for at in map(self.position.get, pods) if at is not None]

    def of_jobs(self, jobs: Iterable[Job]) -> Mask:
        firsts = np.zeros(len(self.pods) + 1, np.bool_)
        firsts[[self._first.get(job, -1) for job in jobs]] = True
        return firsts[self.job]

    def by_row(self) -> Ints:
        """All positions, node by node. On each, the pods of a set or a unit stay together."""
        if "by row" not in self.derived:
            self.derived["by row"] = np.argsort(self.row, kind="stable")
        return np.asarray(self.derived["by row"])

    def age_rank(self) -> Ints:
        """Of each pod's job, from 0 for the youngest."""
        if "age" not in self.derived:
            jobs = sorted(self._first, key=attrgetter("spec.id"), reverse=True)
            created_ms = _ints([job.spec.created_ms for job in jobs])
            firsts = _ints([self._first[job] for job in jobs])
            ranks = np.zeros(len(self.pods) + 1, np.int64)
            ranks[firsts[np.argsort(-created_ms, kind="stable")]] = np.arange(len(jobs))
            self.derived["age"] = ranks[self.job]
        return np.asarray(self.derived["age"])

    def running_since_ms(self) -> Ints:
        """Of each pod's job. Ask first before a search begins."""
        if "since" not in self.derived:
            times = {job: job.running_since_ms for job in self._first}
            each = (times[job_of(pod)] for pod in self.pods)
            self.derived["since"] = _ints([_NEVER_STARTED if ms is None else ms for ms in each])
        return np.asarray(self.derived["since"])

    def _append(self, lone: list[Job], others: list[Job]) -> None:
        cycle, start = self._cycle, len(self.pods)
        # The common case, at a fraction of the cost.
        pods = [pod for job in lone if job.only_set for pod in job.only_set.placed.values()]
        own, ones = np.arange(start, start + len(pods)), np.ones(len(pods), np.int64)
        self._first.update(zip(lone, own.tolist(), strict=True))
        members = _ints([each for job in others for each in self._members(job, pods, start)])
        job, pod_set, unit, minimum, seniority, is_spare = np.concatenate(
            [[own, own, own, ones, 0 * ones, 0 * ones], members.reshape(-1, 6).T], axis=1
        )
        cycle.shared_effort += JOB_EFFORT * len(pods)
        self.pods += pods
        self.position.update(zip(pods, range(start, len(self.pods)), strict=True))
        row, started_ms, leaf, priority, kind, *flags = self._read(pods)
        if not cycle.state.catalog.queues:
            # A gang is preempted by its highest priority.
            np.maximum.at(priority, job - start, priority.copy())
            priority = priority[job - start]
        masks = ("is_preemptible", "has_started", "is_daemon", "is_immune")
        new = {
            "row": row,
            "leaf": leaf,
            "priority": priority,
            "kind": kind,
            "started_ms": started_ms,
            "job": job,
            "pod_set": pod_set,
            "unit": unit,
            "minimum": minimum,
            "seniority": seniority,
            "is_spare": is_spare > 0,
            "in_place": np.ones(len(pods), np.bool_),
            **{name: values > 0 for name, values in zip(masks, flags, strict=True)},
        }
        for name, values in new.items():
            setattr(self, name, np.concatenate([getattr(self, name), values]) if start else values)
        amounts = _ints(self._amounts).reshape(-1, 4).T.take(self.kind, axis=1)
        self.gpus: Ints = amounts[0]
        """What its queue is charged."""
        self.frees: Ints = amounts[1:]
        """A row for each resource."""
        self.has_gangs |= bool(others)
        self.derived.clear()

    def _members(self, job: Job, pods: list[PodState], start: int) -> list[tuple[int, ...]]:
        """Add its pods to these. Return their columns from `job` to `is_spare`."""
        self._cycle.shared_effort += POD_EFFORT * job.placed_count
        first, members, units = start + len(pods), list[tuple[int, ...]](), dict[Hashable, int]()
        self._first[job] = first if job.placed_count else -1
        for each in reversed(job.all_sets()):
            first_of_set = start + len(pods)
            is_spare = _can_do_without(job, each)
            in_order = sorted(each.placed.values(), key=pod_order, reverse=True)
            for seniority, pod in enumerate(in_order):
                takes_all = pod.membership.leader or job.spec.evicted_whole
                part = each if is_spare and not takes_all else None
                unit = units.setdefault((part, self._cycle.has_started(pod)), start + len(pods))
                minimum = _ALL if takes_all else each.minimum
                members.append((first, first_of_set, unit, minimum, seniority, part is not None))
                pods.append(pod)
        return members

    def _read(self, pods: list[PodState]) -> list[Ints]:
        """In one pass, since it takes longest to reach each pod. Most of them are alike."""
        cycle, state = self._cycle, self._cycle.state
        nodes, assumed, now_ms = state.allocations.nodes, cycle.assumed, state.now_ms
        leaves = {leaf.name: at for at, leaf in enumerate(self.leaves)}
        covering = cycle.disruptions.covering if state.catalog.budgets else None
        known, traits, values = dict[Hashable, int](), list[tuple[int, ...]](), list[int]()
        for pod in pods:
            job = job_of(pod)
            spec, owner = job.spec, pod.membership.owner
            flags = (
                spec.preemptible,
                not (pod.nominated or pod.key in assumed),
                owner is not None and is_daemon(pod),
                is_immune(cycle, pod),
            )
            # Pods of one shape share equal charges, and the models in them take long to compare.
            budgets = covering and tuple(budget.key for budget in covering(pod))
            kind = pod.shape, id(pod.charge), len(pod.allocation.loads), budgets
            if (
                at := known.get(key := (kind, spec.queue, spec.priority, pod.priority, flags))
            ) is None:
                at = known[key] = len(traits)
                priority = (
                    spec.priority if state.catalog.queues else max(spec.priority, pod.priority)
                )
                leaf = leaves.get(spec.queue, len(leaves))
                traits.append((leaf, priority, self._kind_of(pod, budgets), *flags))
            started_ms = pod.started_ms or job.started_ms or spec.started_ms or now_ms
            values += nodes[pod.node or ""].row, started_ms, at
        row, started, alike = _ints(values).reshape(-1, 3).T.copy()
        return [row, started, *_ints(traits).reshape(-1, 7).T.take(alike, axis=1)]

    def _kind_of(self, pod: PodState, budgets: Hashable) -> int:
        if (key := (pod.shape, pod.charge, len(pod.allocation.loads), budgets)) not in self._kinds:
            self._kinds[key] = len(self.examples)
            self.examples.append(pod)
            self.charges.append(pod.charge)
            amounts = pod.charge.gpu, *pod.frees.basic
            self._amounts.append(tuple(min(amount, MOST_AMOUNT) for amount in amounts))
        return self._kinds[key]


def _can_do_without(job: Job, pods: PodSet) -> bool:
    return bool(job.min_children) and job.meets(lambda each: each is not pods and each.is_placed())


def _ints(values: list[Any]) -> Ints:
    return np.array(values, np.int64)


def _overrun_ms(job: Job) -> int | None:
    """When all of its running pods will have overrun their annotated limits."""
    due_ms = None
    for pod in job.placed():
        if pod.annotated_limit_ms is None or (since_ms := started_ms(pod)) is None:
            return None
        due_ms = max(due_ms or 0, since_ms + pod.annotated_limit_ms + OVERRUN_GRACE_MS)
    return due_ms


def is_daemon(pod: PodState) -> bool:
    owner = pod.membership.owner
    return owner is not None and owner.collection == "DaemonSet.apps"


def is_immune(cycle: Cycle, pod: PodState) -> bool:
    """Whether no rule may take it."""
    job = pod.job
    if not job or job in cycle.immune or job.spec.unavailable:
        return True
    if pod.eviction_backoff and pod.refused_eviction(cycle.state.now_ms):
        return True
    if pod.nominated:
        return pod.is_preemptor
    return bool(pod.membership.eviction_fails_owner) and fails_owner(cycle, pod)


def fails_owner(cycle: Cycle, pod: PodState) -> bool:
    return bool(pod.membership.eviction_fails_owner) and cycle.has_started(pod)
