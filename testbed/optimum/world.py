"""A small cluster with one job to place, and the manual's rules for a legal outcome.

Nothing here comes from the product. GPUs are in thousandths, CPUs in cores and memory in GiB.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

GPU = 1000
NON_PREEMPTIBLE = 100
UNLIMITED = 10**9


class Node(NamedTuple):
    name: str
    gpu: int
    cpu: int
    memory: int
    zone: str
    rack: str
    model: str

    def domain(self, level: str) -> str:
        return {"zone": self.zone, "rack": self.rack, "host": self.name}[level]


class Term(NamedTuple):
    app: str
    level: str


class Pod(NamedTuple):
    name: str
    app: str
    gpu: int
    cpu: int
    memory: int
    model: str | None = None
    affinity: Term | None = None
    anti_affinity: Term | None = None
    spread: str | None = None
    """A level over which its app's pods, which all have its selector, differ by at most one."""

    @property
    def is_share(self) -> bool:
        return 0 < self.gpu < GPU

    def selects(self, node: Node) -> bool:
        return self.model in (None, node.model)


class Job(NamedTuple):
    """One with more pods than its minimum has pods of one size."""

    name: str
    queue: str
    priority: int
    pods: tuple[Pod, ...]
    minimum: int
    required: str | None = None
    preferred: str | None = None
    subgroups: tuple[tuple[str, str | None], ...] = ()
    """Each is the pods of one app, with the level that it requires."""

    @property
    def gpu(self) -> int:
        return sum(pod.gpu for pod in self.pods)

    @property
    def minimum_gpu(self) -> int:
        return sum(pod.gpu for pod in self.pods[: self.minimum])

    def kept_together(self) -> Iterator[tuple[list[Pod], str]]:
        """Pods that must share a domain of some level."""
        if self.required:
            yield list(self.pods), self.required
        for app, level in self.subgroups:
            if level:
                yield [pod for pod in self.pods if pod.app == app], level
        # The first of them has nobody to join, and all the others must join it.
        for term in dict.fromkeys(pod.affinity for pod in self.pods if wants_its_like(pod)):
            yield [pod for pod in self.pods if pod.app == term.app], term.level


class Queue(NamedTuple):
    name: str
    quota: int
    limit: int = UNLIMITED
    takes_surplus: bool = False
    """At most one queue has a weight, so that no fair share depends on rounding."""


class Place(NamedTuple):
    node: str
    card: int | None = None
    """Of a share."""


@dataclass(frozen=True)
class World:
    nodes: tuple[Node, ...]
    queues: tuple[Queue, ...]
    running: tuple[Job, ...]
    places: Mapping[str, Place]
    """Of the running pods, by name."""
    first: Job
    later: tuple[Job, ...] = ()
    """They wait behind `first` in its queue, at a lower priority, and never preempt."""

    @cached_property
    def node(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def own_queue(self) -> Queue:
        named = (queue for queue in self.queues if queue.name == self.first.queue)
        return next(named, Queue(self.first.queue, UNLIMITED))

    @cached_property
    def fair_share(self) -> dict[str, int]:
        asked, shares = Counter[str](), {}
        for job in (*self.running, self.first, *self.later):
            asked[job.queue] += job.gpu
        for queue in self.queues:
            shares[queue.name] = min(queue.quota, queue.limit, asked[queue.name])
        surplus = max(0, sum(node.gpu for node in self.nodes) - sum(shares.values()))
        for queue in self.queues:
            if queue.takes_surplus:
                wanted = min(queue.limit, asked[queue.name])
                shares[queue.name] = min(wanted, shares[queue.name] + surplus)
        return shares

    def allocatable(self, queue: Queue) -> int:
        return min(max(queue.quota, self.fair_share[queue.name]), queue.limit)

    def allocated(self, queue: Queue) -> int:
        return sum(job.gpu for job in self.running if job.queue == queue.name)

    def is_preemptible(self, job: Job) -> bool:
        return job.priority < NON_PREEMPTIBLE or not self.queues

    def is_exposed(self, job: Job) -> bool:
        """Whether it could be a victim, if the queues' figures allow."""
        outranked = job.queue != self.first.queue or job.priority < self.first.priority
        return outranked and self.is_preemptible(job)

    @property
    def is_over_quota(self) -> bool:
        """Whether `first` is non-preemptible, and its queue's quota has no room for more such."""
        own = (job for job in (*self.running, self.first) if job.queue == self.first.queue)
        fixed = sum(job.gpu for job in own if not self.is_preemptible(job))
        return not self.is_preemptible(self.first) and fixed > self.own_queue.quota

    def top_priorities(self, names: frozenset[str]) -> dict[str, int]:
        """For each queue that has any of these pods, the highest priority among them."""
        jobs = (job for job in self.running if any(pod.name in names for pod in job.pods))
        return dict(sorted((job.queue, job.priority) for job in jobs))

    def gpu_of(self, names: Iterable[str]) -> int:
        sizes = {pod.name: pod.gpu for job in (*self.running, *self.later) for pod in job.pods}
        return sum(sizes[name] for name in names)


@dataclass(frozen=True)
class Outcome:
    places: Mapping[str, Place] = field(default_factory=dict)
    """Of the pods that were pending."""
    evicted: frozenset[str] = frozenset()

    def places_all(self, job: Job) -> bool:
        return all(pod.name in self.places for pod in job.pods)


class Optimum(NamedTuple):
    in_order: Outcome
    """It evicts least, of the outcomes that take victims in the manual's order of precedence."""
    any_order: Outcome
    """It evicts least, of all that are legal."""


def wants_its_like(pod: Pod) -> bool:
    return pod.affinity is not None and pod.affinity.app == pod.app


def violations(world: World, outcome: Outcome) -> list[str]:
    """Empty if the outcome is legal."""
    if outcome.places_all(world.first):
        return [*placement_violations(world, outcome), *_eviction_violations(world, outcome)]
    in_part = any(pod.name in outcome.places for pod in world.first.pods)
    return ["the gang is placed in part"] * in_part + ["evictions in vain"] * bool(outcome.evicted)


def placement_violations(world: World, outcome: Outcome) -> Iterator[str]:
    places = {**world.places, **outcome.places}
    pods = (pod for job in (*world.running, world.first, *world.later) for pod in job.pods)
    present = [pod for pod in pods if pod.name in places and pod.name not in outcome.evicted]
    at = {pod: world.node[places[pod.name].node] for pod in present}
    for node in world.nodes:
        if not holds(node, [(pod, places[pod.name].card) for pod in present if at[pod] is node]):
            yield f"{node.name} is overbooked"
    for together, level in world.first.kept_together():
        if len({at[pod].domain(level) for pod in together}) > 1:
            yield f"{together[0].name} and its group are in more than one {level}"
    for pod in world.first.pods:
        yield from _pod_violations(world, pod, at)


def holds(node: Node, pods: list[tuple[Pod, int | None]]) -> bool:
    """Each pod comes with its card, if it is a share."""
    cards = Counter[int | None]()
    for pod, card in pods:
        if pod.is_share:
            cards[card] += pod.gpu
    return (
        sum(pod.gpu for pod, _ in pods if not pod.is_share) + GPU * len(cards) <= node.gpu
        and all(load <= GPU for load in cards.values())
        and sum(pod.cpu for pod, _ in pods) <= node.cpu
        and sum(pod.memory for pod, _ in pods) <= node.memory
    )


def _pod_violations(world: World, pod: Pod, at: Mapping[Pod, Node]) -> Iterator[str]:
    def meets(one: Pod, term: Term | None, other: Pod) -> bool:
        speaks_of = term is not None and other is not one and other.app == term.app
        return speaks_of and at[one].domain(term.level) == at[other].domain(term.level)

    if not pod.selects(at[pod]):
        yield f"{pod.name} is on another model"
    if pod.affinity and not (wants_its_like(pod) or any(meets(pod, pod.affinity, p) for p in at)):
        yield f"{pod.name} has nobody of {pod.affinity}"
    for other in at:
        if meets(pod, pod.anti_affinity, other) or meets(other, other.anti_affinity, pod):
            yield f"{pod.name} is too near {other.name}"
    if pod.spread:
        counts = {node.domain(pod.spread): 0 for node in world.nodes if pod.selects(node)}
        counts |= Counter(at[each].domain(pod.spread) for each in at if each.app == pod.app)
        if max(counts.values()) - min(counts.values()) > 1:
            yield f"{pod.app} is not spread by {pod.spread}"


def _eviction_violations(world: World, outcome: Outcome) -> Iterator[str]:
    losses: dict[str, list[int]] = {}
    """By queue, what it loses at one stroke: a pod above a minimum, or a whole minimum."""
    for job in world.running:
        if gone := [pod.gpu for pod in job.pods if pod.name in outcome.evicted]:
            is_whole = len(gone) == len(job.pods)
            if not world.is_exposed(job):
                yield f"{job.name} is protected"
            if not is_whole and len(job.pods) - len(gone) < job.minimum:
                yield f"{job.name} is left below its minimum"
            strokes = [job.minimum_gpu, *gone[job.minimum :]] if is_whole else gone
            losses.setdefault(job.queue, []).extend(strokes)
    own = world.own_queue
    ours = world.allocated(own) + world.first.gpu - sum(losses.pop(own.name, ()))
    if ours > own.limit or world.is_over_quota:
        yield f"{own.name} is past its limit or quota"
    if losses and ours > world.fair_share[own.name]:
        yield f"{own.name} reclaims beyond its fair share"
    for queue in world.queues:
        bound = queue.quota if ours <= own.quota else world.allocatable(queue)
        lost = losses.get(queue.name)
        if lost and world.allocated(queue) - sum(lost) + max(lost) <= bound:
            yield f"{queue.name} did not have too much until its last loss"
