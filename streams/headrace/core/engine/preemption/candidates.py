"""Possible victims, a unit at a time, in the reverse of the order in which jobs are served."""

from bisect import insort
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from headrace.core.engine.cycle import Cycle
from headrace.core.engine.limits import (
    JOB_EFFORT,
    POD_EFFORT,
    PODS_GLANCED_PER_EFFORT,
    QUEUE_EFFORT,
    VICTIM_EFFORT,
)
from headrace.core.engine.preemption.rules import Rule, is_daemon
from headrace.core.ledger.resources import NOTHING, Resources, plus
from headrace.core.projections.jobs import Fill, Job, JobOrder, job_of
from headrace.core.projections.pod_batches import Batch, cost, victim_units
from headrace.core.projections.queue_shares import QueueShares, Rank
from headrace_schemas.decisions import VictimRule

# Of each queue's jobs that budgets shield whole. They serve only to say what is in the way.
MAX_SHIELDED_JOBS = 16

_Entry = tuple[JobOrder, Job]

# Units that can only be moved are seldom of use, and a full cluster has little else.
MAX_UNITS_TO_MOVE = 256


class RunningJobs:
    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self._sorted: dict[str, list[_Entry]] = {}
        self._pod_counts: dict[str, int] = {}
        self._lowest: dict[str, int] = {}
        self._fresh: dict[str, dict[str, Job]] = {}
        for key in cycle.fresh:
            job = job_of(cycle.state.pods[key])
            if job.spec.preemptible:
                self._fresh.setdefault(job.spec.queue, {})[job.spec.id] = job

    def of(self, leaf: QueueShares) -> list[_Entry]:
        if leaf.name not in self._sorted:
            jobs = (self._lasting(leaf) | self._fresh.get(leaf.name, {})).values()
            self._cycle.shared_effort += POD_EFFORT * len(jobs)
            entries = sorted([(job.order(), job) for job in jobs], key=itemgetter(0))
            self._sorted[leaf.name] = self._with_few_shielded(entries)
        return self._sorted[leaf.name]

    def has_outranked(self, leaf: QueueShares, rule: Rule) -> bool:
        """If not, the rule has nobody to take there."""
        lasting, ceiling = self._lasting(leaf), rule.only_below_priority
        if any(map(rule.outranks, self._fresh.get(leaf.name, {}).values())):
            return True
        if ceiling is None or not lasting:
            return bool(lasting)
        if leaf.name not in self._lowest:
            self._cycle.shared_effort += len(lasting) // PODS_GLANCED_PER_EFFORT
            self._lowest[leaf.name] = min([job.spec.priority for job in lasting.values()])
        return self._lowest[leaf.name] < ceiling

    def job_count(self, leaf: QueueShares) -> int:
        return len(self._lasting(leaf))

    def pod_count(self, leaf: QueueShares) -> int:
        if leaf.name not in self._pod_counts:
            self._pod_counts[leaf.name] = sum([job.placed_count for _, job in self.of(leaf)])
        return self._pod_counts[leaf.name]

    def drop_stopped(self, victim: Job) -> None:
        """From the end of its queue, where every later search would have to step over them."""
        known = self._sorted.get(victim.spec.queue)
        while known and not known[-1][1].is_placed:
            known.pop()

    def add(self, job: Job) -> None:
        """Room has just been made for it."""
        if job.spec.preemptible:
            self._fresh.setdefault(job.spec.queue, {})[job.spec.id] = job
            known = self._sorted.get(job.spec.queue)
            if known is not None:
                known[:] = [entry for entry in known if entry[1] is not job]
                insort(known, (job.order(), job), key=itemgetter(0))

    def _lasting(self, leaf: QueueShares) -> dict[str, Job]:
        return self._cycle.state.job_index.preemptible.get(leaf.name, {})

    def _with_few_shielded(self, entries: list[_Entry]) -> list[_Entry]:
        if not self._cycle.state.catalog.budgets:
            return entries
        shields = self._cycle.disruptions.shields
        shielded = [job for _, job in entries if all(map(shields, job.placed()))]
        left_out = set(shielded[:-MAX_SHIELDED_JOBS])
        return [entry for entry in entries if entry[1] not in left_out]


class Unit(NamedTuple):
    job: Job
    pods: Batch


class Candidates:
    """Can be walked again and again; each unit is worked out when it is first reached."""

    def __init__(
        self, rule: Rule, running: RunningJobs, unprotected: dict[Job, VictimRule]
    ) -> None:
        self._rule, self._cycle = rule, rule.cycle
        self.unprotected = unprotected
        self.too_young: set[Job] = set()
        """Jobs within their minimum runtime, which lose only the pods above their minimum."""
        self.protected_until_ms: int | None = None
        self._stacks = {leaf: running.of(leaf) for leaf in rule.leaves()}
        self.pod_count = sum(map(running.pod_count, self._stacks))
        self._allocated = {queue: queue.allocated for queue in rule.cycle.tree.queues.values()}
        self._taken: dict[QueueShares, Resources] = {}
        self._units_left: dict[Job, list[tuple[Batch, Fill]]] = {}
        self._left: dict[Job, Resources] = {}
        self._to_move = 0
        self._known: list[Unit] = []
        first = (Unit(job, pods) for job in unprotected for pods, _ in victim_units(job))
        self._source = chain(first, _daemons_last(self._generate()))

    def __iter__(self) -> Iterator[Unit]:
        position = 0
        while True:
            if position == len(self._known):
                if (unit := next(self._source, None)) is None:
                    return
                self._known.append(unit)
            yield self._known[position]
            position += 1

    def note_protection(self, until_ms: int) -> None:
        self.protected_until_ms = min(until_ms, self.protected_until_ms or until_ms)

    def _generate(self) -> Iterator[Unit]:
        # Copied only now, since many searches never walk.
        self._stacks = {leaf: list(stack) for leaf, stack in self._stacks.items()}
        ranks: dict[QueueShares | None, list[Rank]] = {None: []}
        self._cycle.effort += QUEUE_EFFORT * len(self._stacks)
        for queue in reversed(self._cycle.tree.queues.values()):
            self._rank(ranks, queue)
        while ranks[None]:
            leaf = ranks[None].pop().queue
            while leaf.children:
                leaf = ranks[leaf].pop().queue
            self._to_move += not self._rule.may_take_from(leaf)
            if self._to_move > MAX_UNITS_TO_MOVE and not self._rule.may_take_from(leaf):
                self._stacks[leaf].clear()
            else:
                yield self._take(leaf)
            for queue in leaf.path:
                self._rank(ranks, queue)

    def _rank(self, ranks: dict[QueueShares | None, list[Rank]], queue: QueueShares) -> None:
        leaf = queue
        while leaf.children and ranks.get(leaf):
            leaf = ranks[leaf][-1].queue
        if job := None if leaf.children else self._next_job(leaf):
            loss = plus(self._taken.get(queue, NOTHING), self._left[job])
            insort(
                ranks.setdefault(queue.parent, []),
                Rank(queue, self._allocated[queue], NOTHING, loss),
            )

    def _next_job(self, leaf: QueueShares) -> Job | None:
        stack = self._stacks.get(leaf)
        while stack and self._rule.outranks(stack[-1][1]):
            order, job = stack[-1]
            if job not in self._units_left:
                self._cycle.effort += JOB_EFFORT
                self._units_left[job] = self._units_of(job, leaf)[::-1]
                self._left[job] = cost([pod for pods, _ in self._units_left[job] for pod in pods])
            if units := self._units_left[job]:
                # As a job shrinks to its minimum, it falls behind those that are still above.
                if order == (order := job.order(units[-1][1])):
                    return job
                stack.pop()
                insort(stack, (order, job), key=itemgetter(0))
            else:
                stack.pop()
        return None

    def _take(self, leaf: QueueShares) -> Unit:
        job = self._stacks[leaf][-1][1]
        pods, _ = self._units_left[job].pop()
        self._cycle.effort += VICTIM_EFFORT
        self._left[job] = plus(self._left[job], cost(pods), -1)
        for queue in leaf.path:
            self._taken[queue] = plus(self._taken.get(queue, NOTHING), cost(pods))
        return Unit(job, pods)

    def _units_of(self, job: Job, leaf: QueueShares) -> list[tuple[Batch, Fill]]:
        if job in self.unprotected or self._rule.leaves_alone(job):
            return []
        units = victim_units(job)
        if units and (runtime_ms := self._rule.min_runtime_ms(leaf)):
            started_ms = job.running_since_ms
            if started_ms is not None and self._cycle.state.now_ms < started_ms + runtime_ms:
                self.too_young.add(job)
                self.note_protection(started_ms + runtime_ms)
                return [unit for unit in units if unit[1] is Fill.ABOVE_MINIMUM]
        return units


def _daemons_last(units: Iterator[Unit]) -> Iterator[Unit]:
    """A DaemonSet's pod serves its whole node, and can run nowhere else."""
    daemons = []
    for unit in units:
        if is_daemon(unit.pods[0]):
            daemons.append(unit)
        else:
            yield unit
    yield from daemons
