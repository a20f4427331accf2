"""Every possible victim in a large cluster as numpy columns, shared by a cycle's searches."""

from collections.abc import Iterable
from functools import cached_property
from operator import itemgetter

import numpy as np

from headrace.core.actions.cycle import Cycle
from headrace.core.actions.effort import POD_EFFORT
from headrace.core.amounts import NOTHING, Amounts
from headrace.core.eviction.displaced import Victim
from headrace.core.eviction.rules import is_daemon, started
from headrace.core.eviction.running_jobs import RunningJobs
from headrace.core.jobs.batches import victim_units
from headrace.core.jobs.job import Fill
from headrace.core.placement.checks import Ints, Mask
from headrace.core.pods import PodState, turn
from headrace.core.queues.ranks import Rank
from headrace.core.queues.shares import RATIO_SCALE, QueueShares

NEVER_STARTED = -(1 << 62)

# A place times a share stays below a tier, and some thousands of tiers fit an integer.
_PLACES = 1 << 20
_SHARE_SCALE = 1 << 16
_MOST_SHARE = 1 << 26
_TIER = 1 << 47


class Census:
    """It may overstate what can be had, so it only says where to look."""

    def __init__(self, cycle: Cycle, running: RunningJobs) -> None:
        self.leaves = [queue for queue in cycle.tree.queues.values() if not queue.children]
        self.pods: list[PodState] = []
        """Leaf by leaf, in serving order."""
        extras: list[int] = []
        ends = [0]
        for leaf in self.leaves:
            self._enrol(running, leaf, extras)
            ends.append(len(self.pods))
        pods, sizes, nodes = self.pods, np.diff(ends), cycle.state.ledger.nodes
        cycle.shared_effort += POD_EFFORT * len(pods)
        self.leaf = np.repeat(np.arange(len(sizes)), sizes)
        self.row = np.array([nodes[pod.node or ""].row for pod in pods], np.int64)
        self.in_place = np.ones(len(pods), np.bool_)
        self.above_minimum = np.isin(np.arange(len(pods)), extras)
        self.most_amount = np.iinfo(np.int64).max // (len(pods) + len(cycle.state.pods) + 1)
        """Amounts are cut down to this, so that no sum of them overflows."""
        kinds: dict[Amounts, int] = {NOTHING: 0}
        kind = [kinds.setdefault(pod.frees, len(kinds)) for pod in pods]
        frees = np.array([[min(amount, self.most_amount) for amount in each] for each in kinds])
        self.frees: Ints = frees.T.take(np.array(kind, np.intp), axis=1)
        """A line for each resource."""
        position = np.arange(len(pods)) - np.array(ends)[self.leaf]
        self._place = (position + 1) * _PLACES // sizes[self.leaf]

    @cached_property
    def priority(self) -> Ints:
        return np.array([pod.job.spec.priority for pod in self.pods if pod.job], np.int64)

    @cached_property
    def started_ms(self) -> Ints:
        jobs = [pod.job for pod in self.pods if pod.job]
        times = {job: started(job) for job in dict.fromkeys(jobs)}
        each = (times[job] for job in jobs)
        return np.array([NEVER_STARTED if ms is None else ms for ms in each], np.int64)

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
        shares = [
            min(leaf.dominant_share(leaf.allocated) * _SHARE_SCALE // RATIO_SCALE + 1, _MOST_SHARE)
            for leaf in self.leaves
        ]
        tier = np.array([tiers[path] for path in paths], np.int64)
        exposure = tier[self.leaf] + np.array(shares, np.int64)[self.leaf] * self._place
        return np.where(self._is_daemon, -1, exposure)

    def strike_off(self, victims: Iterable[Victim]) -> None:
        homes = {victim.pod: victim.home.host.row for victim in victims}
        for row in set(homes.values()):
            for index in np.flatnonzero(self.row == row).tolist():
                self.in_place[index] &= self.pods[index] not in homes

    def _enrol(self, running: RunningJobs, leaf: QueueShares, extras: list[int]) -> None:
        entries = running.of(leaf)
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
                extras.append(len(self.pods))
            self.pods += sorted(pods, key=turn)
