"""Each leaf's preemptible jobs in serving order, sorted once a cycle and only if needed."""

from bisect import insort
from operator import itemgetter

from headrace.core.actions.cycle import Cycle
from headrace.core.actions.effort import POD_EFFORT, PODS_GLANCED_PER_EFFORT
from headrace.core.actions.trial import job_of
from headrace.core.eviction.rules import Rule
from headrace.core.jobs.job import Job, JobOrder
from headrace.core.queues.shares import QueueShares

# Of each queue's jobs that budgets shield whole. They serve only to say what is in the way.
MAX_SHIELDED_JOBS = 16

_Entry = tuple[JobOrder, Job]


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
        return self._cycle.state.roster.preemptible.get(leaf.name, {})

    def _with_few_shielded(self, entries: list[_Entry]) -> list[_Entry]:
        if not self._cycle.state.catalog.budgets:
            return entries
        shields = self._cycle.disruptions.shields
        shielded = [job for _, job in entries if all(map(shields, job.placed()))]
        left_out = set(shielded[:-MAX_SHIELDED_JOBS])
        return [entry for entry in entries if entry[1] not in left_out]
