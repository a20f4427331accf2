"""The audit's one door to the core.

It passes on what the log's format defines: which records and groups count, the ids of commands,
which job a pod is in, and how far a gang has come.
No amount, sum or judgement of room comes through it.
"""

from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from headrace.core.ledger.claim_events import claim_allocations
from headrace.core.ledger.epochs_and_hashes import Chain as Chain
from headrace.core.ledger.epochs_and_hashes import Rejection as Rejection
from headrace.core.ledger.fold import Folded as Folded
from headrace.core.ledger.fold import fold
from headrace.core.ledger.pods import PodState
from headrace.core.projections.jobs import Job, JobSpec
from headrace.core.projections.queue_policies import BARRED
from headrace.core.state import ClusterState
from headrace.log.cursor import Cursor, TooEarlyError, refuse_fresh_start, state_at
from headrace.log.cursor import Moment as Moment
from headrace.log.cursor import OnProgress as OnProgress
from headrace.log.fresh_starts import is_fresh_start, state_before
from headrace.log.interface import Entry, Log, TrimmedError
from headrace.log.snapshots import Label, Start, earliest, origin
from headrace.log.snapshots import reached_by as reached_by
from headrace.simulation.objects import described
from headrace_schemas.commands import Command
from headrace_schemas.decisions import Seat
from headrace_schemas.events import Policy
from headrace_schemas.objects import AnyObject, Pod
from headrace_schemas.queues import Queue
from headrace_schemas.reservations import NextJob


class Spec(NamedTuple):
    """What the audit needs of a job's."""

    job: str
    queue: str
    preemptible: bool
    minimums: tuple[tuple[str | None, int], ...]
    """By subgroup, or under None for the whole job. Empty for a job that is always one pod."""
    leader_first: bool
    first_pods: int | None = None

    @property
    def named_queue(self) -> str:
        """Even if the fold has found that its namespace may not use it."""
        return self.queue.removesuffix(BARRED)


class Progress(NamedTuple):
    """What the present pods of a gang's subgroup do not show."""

    minimum: int
    """For a running gang, the one that it started with. 0 if the gang can do without it."""
    succeeded: int
    """With those that have been deleted since."""


class Member(NamedTuple):
    pod: str
    uid: str
    subgroup: str
    spec: Spec | None
    """None for another scheduler's pod."""


class Assignment(NamedTuple):
    pod: str
    uid: str
    placement: Seat
    nominated: bool
    offset: int
    evicted: bool


class _Watched(ClusterState):
    """Notes the pods that change jobs, which would otherwise take a scan of them all."""

    def __init__(self, start: ClusterState) -> None:
        vars(self).update(vars(start))
        pods = (*self.pods.values(), *self.replacements.values())
        self.regrouped: list[tuple[PodState, Job | None]] = [(pod, pod.job) for pod in pods]

    def regroup(self, pod: PodState, spec: JobSpec | None = None) -> None:
        super().regroup(pod, spec)
        self.regrouped.append((pod, pod.job))


class FoldView:
    def __init__(self, start: ClusterState | None = None) -> None:
        self._state = _Watched(start or ClusterState())

    @property
    def next_offset(self) -> int:
        return self._state.chain.offset + 1

    @property
    def chain(self) -> Chain:
        return self._state.chain

    @property
    def level(self) -> int:
        return self._state.chain.format

    @property
    def now_ms(self) -> int:
        return self._state.now_ms

    @property
    def steady_ms(self) -> int:
        return self._state.steady_ms

    @property
    def has_time(self) -> bool:
        return bool(self._state.now_ms or self._state.watches)

    @property
    def queues(self) -> dict[str, Queue]:
        return self._state.catalog.queues

    @property
    def policy(self) -> Policy:
        return self._state.policy

    def queue_of(self, key: str) -> str | None:
        pod = self._state.pods.get(key)
        return pod.job.spec.queue if pod and pod.job else None

    def limit_ms_of(self, key: str) -> int | None:
        """Like its job, this depends on the pod's owners."""
        pod = self._state.pods.get(key)
        return pod.limit_ms if pod else None

    def progress_of(self, job_id: str) -> dict[str | None, Progress]:
        """Keyed as the minimums are. Empty at level 1."""
        job = self._state.job_index.jobs.get(job_id)
        if not (job and job.spec.has_progress):
            return {}
        needed = set(job.needed_sets())
        return {
            None if job.only_set else name: Progress(
                pods.minimum * (pods in needed), pods.succeeded
            )
            for name, pods in job.sets.items()
        }

    def apply(self, entry: Entry) -> Folded:
        return fold(self._state, entry.offset, entry.value)

    def read(
        self, log: Log, stop: int, on_progress: OnProgress
    ) -> AsyncGenerator[tuple[Entry, Folded]]:
        """Apply the records before `stop`, which must be of one unbroken history."""
        return Cursor(log, Start(self._state), refuse_fresh_start).read(stop, on_progress)

    def restarted_at(self, entry: Entry) -> "FoldView | None":
        """If this record is a fresh start, an empty view that is ready for it."""
        return FoldView(state_before(entry, self._state.pool)) if is_fresh_start(entry) else None

    def regrouped(self) -> list[Member]:
        """The pods whose job may have changed since the last call."""
        changes, self._state.regrouped = self._state.regrouped, []
        return [
            Member(pod.key, pod.uid, pod.subgroup, _spec_of(job.spec) if job else None)
            for pod, job in changes
        ]

    def forget_regrouped(self) -> None:
        self._state.regrouped.clear()

    def assignment(self, key: str) -> Assignment | None:
        pod = self._state.pods.get(key) or self._state.replacements.get(key)
        if pod is None or pod.node is None:
            return None
        claims = claim_allocations(self._state.allocations, pod) if pod.allocation.claims else None
        portions = pod.allocation.portions
        placement = Seat(node=pod.node, cards=pod.cards, portions=portions, claims=claims)
        return Assignment(key, pod.uid, placement, pod.nominated, pod.updated_at, pod.evicted)

    def claims_unpaid_by(self, key: str) -> set[str]:
        """Those of its claims that are charged to another of their pods."""
        pod = self._state.pods.get(key)
        return {held.key for held in pod.allocation.claims if not held.pays} if pod else set()

    def names_of(self, job_id: str) -> Iterator[str]:
        """Its own, and those of the workloads that it is of."""
        job = self._state.job_index.jobs.get(job_id)
        for pod in job.pods.values() if job else ():
            yield from self._state.grouping_of(pod).names()

    def is_placed(self, key: str) -> bool:
        return key in self._state.pods and self._state.pods[key].node is not None

    def has_replacement(self, move: str) -> bool:
        return move in self._state.replacements

    def assignments(self) -> Iterator[Assignment]:
        return filter(None, map(self.assignment, (*self._state.pods, *self._state.replacements)))

    def objects(self) -> Iterator[AnyObject]:
        """For accounts that open late. The pods come without their places."""
        state = self._state
        yield from (node.object for node in state.nodes.values() if node.object)
        yield from state.catalog.queues.values()
        yield from state.catalog.budgets.values()
        yield from state.catalog.reservations.values()
        for kind in ("QueuePolicy", "Namespace", "ResourceSlice", "ResourceClaim"):
            yield from state.catalog.collections.get(kind, {}).values()
        yield from map(described, state.pods.values())

    @property
    def next_jobs(self) -> Mapping[str, NextJob]:
        return self._state.catalog.next_jobs

    @property
    def chosen_nodes(self) -> Mapping[str, tuple[str, ...]]:
        return self._state.chosen_nodes

    def moves(self) -> Iterator[tuple[Pod, str, str | None]]:
        """Each moved pod as it was, the key of its replacement, and the node it leaves."""
        for key, replacement in self._state.replacements.items():
            moved = self._state.pods.get(replacement.replaces or "")
            yield described(replacement), key, moved.node if moved else None

    def open_commands(self) -> list[Command]:
        return [*self._state.open_commands()]

    def lists_under_way(self) -> dict[str, set[str]]:
        return {kind: set(keys) for kind, keys in self._state.listed.items()}


async def earliest_view(log: Log) -> tuple[FoldView, Label | None]:
    """With the label of the snapshot that it trusts, if it needs one."""
    start = await earliest(log)
    return FoldView(start.state), start.label


async def view_at(log: Log, moment: Moment, on_progress: OnProgress) -> FoldView:
    """Unlike a cursor, it takes a moment before the log begins. None is the origin."""
    if moment is None:
        return FoldView((await origin(log)).state)
    if isinstance(moment, datetime):
        with suppress(TooEarlyError):
            return FoldView(await state_at(log, moment, on_progress))
    elif moment >= 0 and (end := await log.history.end()):
        return FoldView(await state_at(log, min(moment, end - 1), on_progress))
    if start := await log.history.start():
        raise TrimmedError(start)
    return FoldView(ClusterState(log.name))


def _spec_of(spec: JobSpec) -> Spec:
    layout = spec.layout
    parts = () if spec.lone else layout.leaves()
    minimums = tuple((part.name if layout.children else None, part.minimum) for part in parts)
    return Spec(spec.id, spec.queue, spec.preemptible, minimums, spec.leader_first, spec.first_pods)
