"""One cycle's working state, and the groups of steps that it has arrived at."""

from collections.abc import Hashable, Iterable, Sequence

from headrace.core.actions.affordability import Affordability
from headrace.core.actions.budget import Budget
from headrace.core.actions.episodes import Episode, Eviction
from headrace.core.actions.trial import Trial
from headrace.core.devices.grants import Grant
from headrace.core.devices.offers import offer
from headrace.core.eviction.budgets import Disruptions
from headrace.core.jobs.batches import Batch, next_batch
from headrace.core.jobs.job import Job
from headrace.core.jobs.lines import Fronts, Line
from headrace.core.nodes import View
from headrace.core.placement.search import Spot
from headrace.core.pods import PodState
from headrace.core.queues.tree import QueueTree
from headrace.core.shapes import Shape
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Action, Group, Partition, Verdict, VictimRule
from headrace_schemas.events import NEVER

# A watch delivers an owner within moments of its pods, unless it does not exist at all.
OWNER_GRACE_MS = 5_000

_FOR_ANOTHER = ("consolidate", "reclaim", "preempt", "evict_stale")


class Cycle:
    def __init__(
        self,
        state: ClusterState,
        budget: Budget,
        tree: QueueTree | None = None,
        only: Job | None = None,
    ) -> None:
        self.state, self.budget = state, budget
        self.tree = tree or state.queue_tree()
        self.only = only
        self.lines: dict[Hashable, Line] = {only.spec.id: [only]} if only else state.roster.lines
        self.fronts = Fronts(self.lines.values()) if only else state.roster.fronts
        self.effort = 0
        """Spent on victims and reasons, in the steps of `effort`."""
        self.shared_effort = 0
        """Spent once for all searches. It is no part of their budget, which it might use up."""
        self.trial = Trial(state.ledger, self.tree)
        self.prices = Affordability(state, self.tree)
        self.fresh: dict[str, Episode] = {}
        """Pods placed in this cycle. They have not started, so displacing them evicts nobody."""
        self.disruptions = Disruptions(state, self.fresh)
        self.settled: set[Job] = set()
        """Jobs that gained by evictions, or by their holds, in this cycle. They lose nothing."""
        self.backfill: dict[str, str] = {}
        self.stuck: list[PodState] = []
        self.stale_since_ms: dict[Job, int] = {}
        """For the gangs that are broken only because a stuck pod is never replaced."""
        self.victim_rules: dict[Job, VictimRule] = {}
        """For the jobs that are evicted by another rule than their group's action."""
        self.refusals: dict[str, Verdict] = {}
        """By job, reasons that an action came upon and that could not be found again."""
        self.notes: dict[str, str] = {}
        """By job, what stood in the way of evicting for it."""
        self.put_off: dict[str, str] = {}
        """As `notes`, for the jobs of a search that this cycle could not finish."""
        self.shortages: dict[Shape, Verdict | None] = {}
        """Filled only once nothing more will be placed."""
        self.wake_ms: int | None = None
        self._episodes: list[Episode] = []
        self._partitions: list[Partition] = []

    @property
    def later(self) -> View:
        """`View.LATER`, unless it equals `View.NOW`, whose columns then serve for both."""
        ledger = self.state.ledger
        return View.LATER if ledger.leaving or ledger.prices.has_partitioning else View.NOW

    @property
    def has_let_go(self) -> bool:
        return any(episode.action == "release" for episode in self._episodes)

    def wake_at(self, time_ms: int) -> None:
        self.wake_ms = time_ms if self.wake_ms is None else min(self.wake_ms, time_ms)

    def awaits_owner(self, job: Job) -> bool:
        until_ms = job.seen_ms + OWNER_GRACE_MS
        watched = job.spec.unseen_owner in self.state.watches
        if watched and self.state.now_ms < until_ms and not self.only:
            self.wake_at(until_ms)
            return True
        return False

    def is_stale(self, job: Job) -> bool:
        """Whether it is a gang that has been below its minimum for longer than it may."""
        policy, since_ms = self.state.policy, self.stale_since_ms.get(job, job.stale_since_ms)
        if since_ms is None or policy.stale_gang_grace_ms == NEVER or not policy.evictions:
            return False
        if self.state.now_ms < (due_ms := since_ms + policy.stale_gang_grace_ms):
            self.wake_at(due_ms)
        return self.state.now_ms >= due_ms

    def batch_of(self, job: Job) -> Batch:
        if job.spec.id in self.refusals or (job.spec.unseen_owner and self.awaits_owner(job)):
            return []
        return next_batch(job, self.state.now_ms)

    def backfill_of(self, job: Job) -> str | None:
        return self.backfill.get(job.spec.id) or job.backfill_for

    def record(
        self,
        action: Action,
        job: Job,
        *,
        released: Sequence[PodState] = (),
        evicted: Sequence[Eviction] = (),
        placed: Sequence[PodState] = (),
    ) -> bool:
        """Keep what the trial has just done. If there is no room to, the caller takes it back."""
        pods = [*released, *[v for v, _ in evicted], *placed] if released or evicted else placed
        size_bytes = self.budget.size_of(job, pods)
        if not self.budget.could_ever_hold(size_bytes):
            self.refusals[job.spec.id] = self.budget.too_large(job)
            return False
        if not self.budget.spend(size_bytes, len(placed)):
            return False
        episode = Episode(action, job, released, evicted)
        self._episodes.append(episode)
        for pod in placed:
            # What was placed earlier and has moved must not be reserved before the room is made.
            if earlier := self.fresh.get(pod.key):
                del earlier.placed[pod.key]
            episode.placed[pod.key] = pod
            self.fresh[pod.key] = episode
        return True

    def record_partition(self, step: Partition) -> None:
        if self.budget.spend_on_partition(len(step.encode())):
            self._partitions.append(step)

    def held_pods(self) -> list[PodState]:
        """Stand-ins too, apart from those of this cycle."""
        lasting = (pod for job in self.state.roster.holding.values() for pod in job.placed())
        pods = {*lasting, *(self.state.pods[key] for key in self.fresh)}
        return sorted((pod for pod in pods if pod.held), key=lambda pod: pod.key)

    def eviction_episodes(self) -> list[Episode]:
        return [episode for episode in self._episodes if episode.action in _FOR_ANOTHER]

    def call_off(self, spared: Sequence[PodState]) -> None:
        """Jobs may now have room that others' evictions make.

        So the episodes concerned become joint, and all their evictions go before their placements.
        """
        keys, joint = {pod.key for pod in spared}, self._entangled_with(spared)
        placements = [Episode(e.action, e.job, placed=e.placed, is_joint=True) for e in joint]
        for episode in joint:
            episode.evicted = [each for each in episode.evicted if each[0].key not in keys]
            episode.placed, episode.is_joint = {}, True
        apart = [episode for episode in self._episodes if not episode.is_joint]
        self._episodes = [
            *(episode for episode in apart if episode.action not in _FOR_ANOTHER),
            *joint,
            *placements,
            *(episode for episode in apart if episode.action in _FOR_ANOTHER),
        ]

    def _entangled_with(self, spared: Sequence[PodState]) -> list[Episode]:
        """Those that evict or hold on these pods' nodes, or share a node or job with such a one."""
        concerns = {
            episode: episode.concerns()
            for episode in self._episodes
            if episode.action in _FOR_ANOTHER or any(pod.held for pod in episode.placed.values())
        }
        reached: set[str | Job] = {pod.node for pod in spared if pod.node}
        apart = dict(concerns)
        # Where a released pod was is no longer known, and any later episode may use that room.
        while found := [e for e in apart if e.released or not reached.isdisjoint(apart[e])]:
            reached.update(*map(apart.pop, found))
        return [episode for episode in concerns if episode not in apart]

    def wait_together(self, job: Job, pods: Iterable[PodState]) -> None:
        """No pod of a gang is bound while another that it needs has to wait."""
        if not job.can_run:
            for pod in pods:
                if pod.node is not None and not pod.held:
                    spot = self.trial.spot_of(pod)
                    self.trial.release(pod)
                    # Now that it waits, it leaves the idle cards to those that need not.
                    other = offer(spot.host, pod.shape, self.state.policy, View.LATER)
                    grant = other if isinstance(other, Grant) else spot.grant
                    self.trial.book(pod, Spot(spot.host, grant, spot.volumes), held=True)

    def groups(self) -> tuple[Group, ...]:
        groups: list[Group] = []
        follows_joint = False
        for episode in self._episodes:
            if steps := tuple(episode.steps(self.backfill_of, self.victim_rules)):
                job, joins = episode.job.spec.id, (follows_joint and episode.is_joint) or None
                groups.append(
                    Group(action=episode.action, job=job, steps=steps, joins_previous=joins)
                )
                follows_joint = episode.is_joint
        return *groups, *(Group(action="partition", steps=(step,)) for step in self._partitions)
