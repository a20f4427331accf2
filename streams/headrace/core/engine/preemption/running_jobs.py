"""The running jobs, indexed once in a cycle for all of its victim searches."""

from bisect import insort
from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property
from operator import itemgetter

import numpy as np

from headrace.core.engine.cycle_state import Batch, Cycle
from headrace.core.engine.work_limits import JOB_EFFORT, POD_EFFORT, PODS_GLANCED_PER_EFFORT
from headrace.core.ledger.pods import PodState, pod_order
from headrace.core.ledger.resources import NOTHING, Shape
from headrace.core.projections.jobs import Fill, Job, JobOrder, job_of
from headrace.core.projections.node_filters import Ints, Mask
from headrace.core.projections.queue_info import RATIO_SCALE, QueueShares, Rank

# Of each queue's jobs that budgets shield whole. They serve only to say what is in the way.
MAX_SHIELDED_JOBS = 16

_NEVER_STARTED = -(1 << 62)

# A place times a share stays below a tier, and some thousands of tiers fit an integer.
_PLACES = 1 << 20
_SHARE_SCALE = 1 << 16
_MOST_SHARE = 1 << 26
_TIER = 1 << 47

_Entry = tuple[JobOrder, Job]


class RunningJobs:
    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self._sorted: dict[str, list[_Entry]] = {}
        self._pod_counts: dict[str, int] = {}
        self._lowest: dict[str, int] = {}
        self._foreign_below: dict[int, dict[Job, None]] = {}
        self._columns: PodColumns | None = None
        self.walked_in_vain: set[tuple[str, Shape]] = set()
        """By action. Later searches for these shapes go straight to the columns."""
        self._assumed: dict[str, dict[str, Job]] = {}
        for key in cycle.assumed:
            self._add(job_of(cycle.state.pods[key]))

    def of(self, leaf: QueueShares) -> list[_Entry]:
        """Its preemptible jobs, in serving order."""
        if leaf.name not in self._sorted:
            jobs = (self.bound_in(leaf) | self._assumed.get(leaf.name, {})).values()
            self._cycle.shared_effort += POD_EFFORT * len(jobs)
            entries = sorted([(job.order(), job) for job in jobs], key=itemgetter(0))
            if self._cycle.state.catalog.budgets:
                shields = self._cycle.disruptions.shields
                shielded = [job for _, job in entries if all(map(shields, job.placed()))]
                left_out = set(shielded[:-MAX_SHIELDED_JOBS])
                entries = [entry for entry in entries if entry[1] not in left_out]
            self._sorted[leaf.name] = entries
        return self._sorted[leaf.name]

    def bound_in(self, leaf: QueueShares) -> dict[str, Job]:
        """Its preemptible jobs that were placed before this cycle."""
        return self._cycle.state.job_index.preemptible.get(leaf.name, {})

    def has_any_below(self, leaf: QueueShares, priority: int | None) -> bool:
        bound, assumed = self.bound_in(leaf), self._assumed.get(leaf.name, {})
        if priority is None:
            return bool(bound or assumed)
        if assumed and any(job.spec.priority < priority for job in assumed.values()):
            return True
        if leaf.name not in self._lowest and bound:
            self._cycle.shared_effort += len(bound) // PODS_GLANCED_PER_EFFORT
            self._lowest[leaf.name] = min([job.spec.priority for job in bound.values()])
        return self._lowest.get(leaf.name, priority) < priority

    def pod_count(self, leaf: QueueShares) -> int:
        if leaf.name not in self._pod_counts:
            self._pod_counts[leaf.name] = sum([job.placed_count for _, job in self.of(leaf)])
        return self._pod_counts[leaf.name]

    def columns(self) -> "PodColumns":
        """Ask first before the trial holds any part of the search that needs them."""
        self._columns = self._columns or PodColumns(self._cycle, self)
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

    def note_preemption(self, preemptor: Job, rows: Mapping[PodState, int]) -> None:
        """Drop the victims, given with their nodes' rows, so that no search steps over them."""
        for job in map(job_of, rows):
            known = self._sorted.get(job.spec.queue)
            while known and not known[-1][1].is_placed:
                known.pop()
            for jobs in self._foreign_below.values():
                jobs.pop(job, None)
        self._add(preemptor)
        if columns := self._columns:
            for row in set(rows.values()):
                for index in np.flatnonzero(columns.row == row).tolist():
                    columns.in_place[index] &= columns.pods[index] not in rows

    def _add(self, job: Job) -> None:
        if job.spec.preemptible:
            self._assumed.setdefault(job.spec.queue, {})[job.spec.id] = job
            if (known := self._sorted.get(job.spec.queue)) is not None:
                known[:] = [entry for entry in known if entry[1] is not job]
                insort(known, (job.order(), job), key=itemgetter(0))

    def _can_make_way(self, pod: PodState) -> bool:
        owner = pod.membership.owner
        # These would be back on the same node at once. A mirror pod's owner is its node.
        returns = is_daemon(pod) or (owner is not None and owner.collection == "Node")
        # The informer names the scheduler of another pool's pod `<ours>/<that pool>`.
        is_ours = pod.scheduler_name.rpartition("/")[0] in self._cycle.state.policy.scheduler_names
        return not (returns or is_ours or pod.leaving or pod.shape.is_placeholder)


class PodColumns:
    """All preemptible pods. It may overstate what can be had, so it only says where to look."""

    def __init__(self, cycle: Cycle, running: RunningJobs) -> None:
        self.leaves = [queue for queue in cycle.tree.queues.values() if not queue.children]
        self.pods: list[PodState] = []
        """Leaf by leaf, in serving order."""
        extras: list[int] = []
        ends = [0]
        for leaf in self.leaves:
            self._add(running.of(leaf), extras)
            ends.append(len(self.pods))
        pods, sizes, nodes = self.pods, np.diff(ends), cycle.state.allocations.nodes
        cycle.shared_effort += POD_EFFORT * len(pods)
        self.leaf = np.repeat(np.arange(len(sizes)), sizes)
        self.row = np.array([nodes[pod.node or ""].row for pod in pods], np.int64)
        self.in_place = np.ones(len(pods), np.bool_)
        self.above_minimum = np.isin(np.arange(len(pods)), extras)
        self.most_amount = np.iinfo(np.int64).max // (len(pods) + len(cycle.state.pods) + 1)
        """Amounts are cut down to this, so that no sum of them overflows."""
        kinds = {NOTHING.basic: 0}
        kind = [kinds.setdefault(pod.frees.basic, len(kinds)) for pod in pods]
        frees = np.array([[min(amount, self.most_amount) for amount in each] for each in kinds])
        self.frees: Ints = frees.T.take(np.array(kind, np.intp), axis=1)
        """A row for each resource."""
        position = np.arange(len(pods)) - np.array(ends)[self.leaf]
        self._place = (position + 1) * _PLACES // sizes[self.leaf]

    @cached_property
    def priority(self) -> Ints:
        return np.array([pod.job.spec.priority for pod in self.pods if pod.job], np.int64)

    @cached_property
    def started_ms(self) -> Ints:
        jobs = [pod.job for pod in self.pods if pod.job]
        times = {job: job.running_since_ms for job in dict.fromkeys(jobs)}
        each = (times[job] for job in jobs)
        return np.array([_NEVER_STARTED if ms is None else ms for ms in each], np.int64)

    @cached_property
    def _is_daemon(self) -> Mask:
        return np.array([is_daemon(pod) for pod in self.pods], np.bool_)

    def exposure(self) -> Ints:
        """The higher, the sooner it goes: roughly the share that its queue has up to this pod.

        That is close to the order of `Candidates`, which takes from whichever queue has most.
        """
        queues = {queue for leaf in self.leaves for queue in leaf.path}
        standing = {queue: Rank(queue, queue.allocated, NOTHING).standing for queue in queues}
        paths = [tuple(standing[queue] for queue in reversed(leaf.path)) for leaf in self.leaves]
        tiers = {path: tier * _TIER for tier, path in enumerate(sorted(set(paths)))}
        dominant = (leaf.dominant_share(leaf.allocated.basic) for leaf in self.leaves)
        shares = [min(share * _SHARE_SCALE // RATIO_SCALE + 1, _MOST_SHARE) for share in dominant]
        tier = np.array([tiers[path] for path in paths], np.int64)
        exposure = tier[self.leaf] + np.array(shares, np.int64)[self.leaf] * self._place
        return np.where(self._is_daemon, -1, exposure)

    def _add(self, entries: list[_Entry], extras: list[int]) -> None:
        # The common case, at a fraction of the cost.
        if all(job.spec.lone and job.placed_count <= 1 for _, job in entries):
            self.pods += [pod for _, job in entries for pod in job.placed()]
            return
        units = [
            (job.order(fill), pods, fill)
            for _, job in entries
            for pods, fill in reversed(victim_units(job))
        ]
        for _, pods, fill in sorted(units, key=itemgetter(0)):
            if fill is Fill.ABOVE_MINIMUM:
                extras += range(len(self.pods), len(self.pods) + len(pods))
            self.pods += sorted(pods, key=pod_order)


def victim_units(job: Job) -> list[tuple[Batch, Fill]]:
    """Pods above a minimum one by one, spare subgroups, then all the rest.

    Each comes with the job's fill before it.
    """
    if job.spec.lone:
        return [(placed, Fill.AT_MINIMUM)] if (placed := list(job.placed())) else []
    if job.spec.evicted_whole:
        return [(sorted(job.placed(), key=pod_order), Fill.AT_MINIMUM)] if job.is_placed else []
    extras, core = [], []
    for pods in job.all_sets():
        in_order = sorted(pods.placed.values(), key=pod_order)
        core += in_order[: pods.minimum]
        for size, pod in enumerate(in_order[pods.minimum :], pods.minimum + 1):
            extras.append((Fraction(size, max(pods.minimum, 1)), pods.name, pod.key, pod))
    units = [([pod], Fill.ABOVE_MINIMUM) for *_, pod in sorted(extras, reverse=True)]
    for part in reversed(list(job.spare_parts())):
        names = {leaf.name for leaf in part.leaves()}
        if spare := [pod for pod in core if pod.subgroup in names]:
            units.append((spare, Fill.ABOVE_MINIMUM))
            core = [pod for pod in core if pod.subgroup not in names]
    return [*units, (core, min(job.fill, Fill.AT_MINIMUM))] if core else units


def is_daemon(pod: PodState) -> bool:
    owner = pod.membership.owner
    return owner is not None and owner.collection == "DaemonSet.apps"
