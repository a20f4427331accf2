"""Possible victims, a unit at a time, in the reverse of the order in which jobs are served."""

from bisect import insort
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from headrace.core.actions.effort import JOB_EFFORT, QUEUE_EFFORT, VICTIM_EFFORT
from headrace.core.amounts import NOTHING, Amounts, plus
from headrace.core.eviction.rules import Rule, is_daemon, started
from headrace.core.eviction.running_jobs import RunningJobs
from headrace.core.jobs.batches import Batch, cost, victim_units
from headrace.core.jobs.job import Fill, Job
from headrace.core.queues.ranks import Rank
from headrace.core.queues.shares import QueueShares
from headrace_schemas.decisions import VictimRule

# Units that can only be moved are seldom of use, and a full cluster has little else.
MAX_UNITS_TO_MOVE = 256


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
        self._taken: dict[QueueShares, Amounts] = {}
        self._units_left: dict[Job, list[tuple[Batch, Fill]]] = {}
        self._left: dict[Job, Amounts] = {}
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
            started_ms = started(job)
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
