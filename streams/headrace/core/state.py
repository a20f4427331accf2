"""ClusterState: everything that the log has said so far."""

from collections.abc import Iterable, Iterator

from headrace.core.ledger.allocations import Allocations
from headrace.core.ledger.catalog import Catalog
from headrace.core.ledger.chain import Chain
from headrace.core.ledger.digest import Digest
from headrace.core.ledger.nodes import NodeState
from headrace.core.ledger.pods import Memberships, PodState
from headrace.core.ledger.shapes import Shapes
from headrace.core.projections.eviction_loops import EvictionLoops
from headrace.core.projections.grouping import Grouping, Source
from headrace.core.projections.job_index import JobIndex
from headrace.core.projections.job_spec import JobSpec
from headrace.core.projections.jobs import Job
from headrace.core.projections.node_columns import Columns
from headrace.core.projections.queue_tree import QueueTree
from headrace.core.projections.queue_usage import UsageHistory
from headrace.core.projections.value.learner import Learner
from headrace_schemas.commands import BindPod, EvictPod, PartitionNode, ReportPending
from headrace_schemas.decisions import Pause
from headrace_schemas.events import Policy
from headrace_schemas.objects import Kind

DEFAULT_POOL = "default"


class ClusterState:
    def __init__(self, pool: str = DEFAULT_POOL) -> None:
        self.pool = pool
        self.chain = Chain()
        self.digest = Digest()
        self.now_ms = 0
        self.stepped_ms = 0
        """By how much the clock has been set, in all."""
        self.wake_ms: int | None = None
        self.pause: Pause | None = None
        self.changed_at = 0
        """The offset of the last record that did more than give reasons or let time pass."""
        self.revision = 0
        """Grows with every change that could alter a decision, apart from time passing."""

        self.watches: dict[Kind, bool] = {}
        """Whether the informer's view of each kind is complete and current."""
        self.listed: dict[Kind, set[str]] = {}
        """The keys seen so far by each list that is under way."""
        self.unavailable: dict[Kind, str] = {}
        """The kinds that cannot be followed, and why. Only the pods that depend on them wait."""
        self.unconfirmed: dict[str, int] = {}
        """By pod, the offset of a success that no list has checked and no watch has shown."""

        self.pods: dict[str, PodState] = {}
        self.catalog = Catalog(self.pods)
        self.allocations = Allocations()
        self.nodes = self.allocations.nodes
        self.job_index = JobIndex()
        self.history = UsageHistory()
        self.eviction_loops = EvictionLoops()
        self.learner: Learner | None = None
        self.shapes = Shapes()
        self.memberships = Memberships()
        self.replacements: dict[str, PodState] = {}
        self.outstanding: dict[str, PodState] = {}
        """The pods with a command that has no outcome yet, oldest first."""
        self.unreported: dict[str, PodState] = {}
        """Our pending pods that have been given no reason since they last had a place."""
        self.partitioning: dict[str, NodeState] = {}
        """The nodes that are being repartitioned, or that rest after a failure."""
        self._dependents: dict[Source, dict[str, PodState]] = {}
        self._sources: dict[str, list[Source]] = {}

        self.columns = Columns(self.allocations, Policy())
        """A cache for `decide`. No result depends on what it holds."""

    @property
    def policy(self) -> Policy:
        return self.columns.policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self.columns = Columns(self.allocations, policy)

    @property
    def steady_ms(self) -> int:
        """For measuring durations: it only ever passes, whatever the clock is set to."""
        return self.now_ms - self.stepped_ms

    @property
    def current(self) -> bool:
        """Whether the state can be trusted to describe the cluster."""
        # An informer of an older format leaves out what this one's decisions depend on.
        complete = self.chain.informer.version == self.chain.format and self.chain.batches.whole
        followed = (healthy or kind in self.unavailable for kind, healthy in self.watches.items())
        return complete and bool(self.watches) and all(followed)

    @property
    def charges_are_unknown(self) -> bool:
        """Whether a kind that is unavailable leaves it open what the queues use or deserve."""
        if "Queue" in self.unavailable:
            return True
        return bool(self.unavailable and self.catalog.queues) and any(
            source[0] in self.unavailable
            and self.catalog.find(*source) is None
            and any(pod.node for pod in pods.values())
            for source, pods in self._dependents.items()
        )

    @property
    def heeds_open_commands(self) -> bool:
        """Whether a command's mere success can alter a decision.

        A stale gang is left alone while a bind is open, and a budget counts only bound pods.
        """
        return bool(self.job_index.stale or self.catalog.budgets)

    def queue_tree(self, *, reuse: bool = False) -> QueueTree:
        """One that is reused is divided only where something changed, and spoils the last one."""
        queues, tree = tuple(self.catalog.queues.values()), self.columns.tree if reuse else None
        if tree is None or tree.made_from != queues:
            tree = QueueTree(queues, self.allocations.shareable)
        if reuse:
            tree.cluster, self.columns.tree = self.allocations.shareable, tree
        tree.tally(self.job_index.demand, self.history.usage)
        tree.divide(self.policy.usage_weight_milli)
        return tree

    def open_commands(self) -> list[BindPod | EvictPod | PartitionNode]:
        """Partitions last, since each waits for the binds to its node."""
        pods = self.outstanding.values()
        partitioning = (node.partitioning for _, node in sorted(self.partitioning.items()))
        return [
            *(command for pod in pods for command in (pod.command, pod.eviction) if command),
            *(each.wanted for each in partitioning if each and each.wanted and not each.answered),
        ]

    def reports(self) -> Iterator[ReportPending]:
        """The last word to each pod that has no place yet."""
        return (pod.report.command for pod in self.pods.values() if pod.report)

    def editing(self, pod: PodState) -> "_Editing":
        """Every lasting change to a pod's place, size or stage is made within this."""
        return _Editing(self, pod)

    def charge_again(self, node: NodeState) -> None:
        """Call after the models of its cards have changed. Its pods are as they were otherwise."""
        for pod in node.pods.values():
            if pod.job:
                pod.job.count(pod, -1)
            self.allocations.charge_again(pod)
            if pod.job:
                pod.job.count(pod, +1)
                self.job_index.update(pod.job, pod.job.updated_at, self.now_ms)

    def touch(self, pod: PodState) -> None:
        """Call after a change that leaves the pod where it was in its job and on its node."""
        if job := pod.job:
            job.updated_at = self.chain.offset
            if job.stale_since_ms is not None:
                self.job_index.update(job, self.chain.offset, self.now_ms)
        self.stamp(pod)

    def stamp(self, pod: PodState) -> None:
        key, pod.updated_at = pod.key, self.chain.offset
        if pod.node is not None:
            self.nodes[pod.node].updated_at = pod.updated_at
        if pod.report and pod.stage not in ("pending", "waiting"):
            pod.report = None
        if pod.command or pod.eviction:
            self.outstanding[key] = pod
        elif key in self.outstanding:
            del self.outstanding[key]
        self.digest.changed[key] = pod
        if pod.node is None or key in self.unreported:
            self.note_if_unreported(pod)

    def note_if_unreported(self, pod: PodState) -> None:
        told = pod.report and pod.report.verdict.reason != "WaitingForRoom"
        if pod.stage == "pending" and not told:
            self.unreported[pod.key] = pod
        else:
            self.unreported.pop(pod.key, None)

    def add_pod(self, pod: PodState) -> None:
        (self.replacements if pod.replaces else self.pods)[pod.key] = pod
        # A replacement brings no news of its job, even if that job's pods disagree about it.
        spec, pod.job = pod.job.spec if pod.job else None, None
        self.regroup(pod, spec)

    def remove_pod(self, pod: PodState) -> None:
        if job := self._leave_job(pod):
            job.note_deletion(pod)
            self.job_index.update(job, self.chain.offset, self.now_ms)
        if pod.node is not None:
            self.nodes[pod.node].updated_at = self.chain.offset
            self.allocations.release(pod)
        del (self.replacements if pod.replaces else self.pods)[pod.key]
        self.outstanding.pop(pod.key, None)
        self.unreported.pop(pod.key, None)
        self.unconfirmed.pop(pod.key, None)
        self.digest.drop(pod.key)
        if job:
            self.respecify(job)

    def grouping_of(self, pod: PodState) -> Grouping:
        return Grouping(self.catalog, pod, self.chain.format, self.unavailable)

    def regroup(self, pod: PodState, spec: JobSpec | None = None) -> None:
        """Put the pod in the job that it belongs to now."""
        grouping = self.grouping_of(pod) if pod.ours else None
        left = self._leave_job(pod)
        if left and not (grouping and left.spec.id == grouping.spec.id):
            self.job_index.update(left, self.chain.offset, self.now_ms)
        if grouping:
            gang = None if pod.is_live else self.job_index.jobs.get(grouping.spec.id)
            spec = gang.spec if gang and gang.live else spec
            job = pod.job = self.job_index.open(spec or grouping.spec, self.now_ms)
            pod.subgroup = grouping.subgroup
            job.add(pod)
            grouping.report_successes(job)
            self.job_index.update(job, self.chain.offset, self.now_ms)
            self.note_sources(pod, grouping.sources)
        self.stamp(pod)
        if left and not (left is pod.job and pod.is_live):
            self.respecify(left)

    def respecify(self, job: Job) -> None:
        """Where a gang's pods disagree the last one decides, of those that have not ended."""
        if pod := next(reversed(job.live.values()), None):
            spec = self.grouping_of(pod).spec
            # With another id, it has yet to be regrouped for the change that led here.
            if spec.id == job.spec.id and spec != job.spec:
                self.regroup(pod)

    def note_sources(self, pod: PodState, sources: list[Source]) -> None:
        if sources:
            self._sources[pod.key] = sources
            for source in sources:
                self._dependents.setdefault(source, {})[pod.key] = pod

    def sources_of(self, pod: PodState) -> list[Source]:
        """The objects that decided its job."""
        return self._sources.get(pod.key, [])

    def dependents_of(self, source: Source) -> Iterable[PodState]:
        return self._dependents.get(source, {}).values()

    def regroup_dependents(self, source: Source) -> None:
        if source in self._dependents:
            for _, pod in sorted(self._dependents[source].items()):
                self.regroup(pod)

    def regroup_all(self) -> None:
        for _, pod in sorted((self.pods | self.replacements).items()):
            if pod.ours or pod.job:
                self.regroup(pod)

    def _leave_job(self, pod: PodState) -> Job | None:
        """Return the job that it has left, which the job index has yet to hear of."""
        if pod.key in self._sources:
            for source in set(self._sources.pop(pod.key)):
                del self._dependents[source][pod.key]
                if not self._dependents[source]:
                    del self._dependents[source]
        job, pod.job = pod.job, None
        if job:
            job.remove(pod)
        return job


class _Editing:
    """A class, because a generator's context manager costs more than most edits."""

    __slots__ = ("_pod", "_state")

    def __init__(self, state: ClusterState, pod: PodState) -> None:
        self._state, self._pod = state, pod

    def __enter__(self) -> None:
        state, pod = self._state, self._pod
        if pod.node is not None:
            state.nodes[pod.node].updated_at = state.chain.offset
        if pod.job:
            pod.job.count(pod, -1)

    def __exit__(self, *failure: object) -> None:
        state, pod = self._state, self._pod
        if job := pod.job:
            job.count(pod, +1)
            state.job_index.update(job, state.chain.offset, state.now_ms)
        state.stamp(pod)
