"""Random worlds in which the choice of nodes and victims matters.

The pending gang is first laid out on the empty nodes, and given constraints that this layout meets.
Running jobs then fill the nodes around it, so there is one way to place it and seldom another. In
most worlds they go on to fill its room too, so that it needs victims or has no place at all.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from random import Random

from testbed.optimum.world import (
    GPU,
    UNLIMITED,
    Job,
    Node,
    Outcome,
    Place,
    Pod,
    Queue,
    Term,
    World,
    holds,
    placement_violations,
)

LEVELS = ("host", "rack", "zone")
RUNNING_APPS = ("web", "db", "etl", "etl", "etl", "etl")
OWN_QUEUE = "own"
# Jobs in a row that find no room, after which the cluster counts as full.
MAX_MISSES = 12


def draw_world(seed: int) -> World:
    return _Generator(Random(seed)).world()


class _Generator:
    def __init__(self, random: Random) -> None:
        self._random = random
        self._has_shares = self._chance(0.25)
        self._is_cpu_tight, self._is_memory_tight = self._chance(0.3), self._chance(0.2)
        others = () if self._chance(0.15) else ("red", "blue")[: random.randint(1, 2)]
        self._queue_names = (OWN_QUEUE, *others)
        self._nodes = tuple(map(self._node, range(random.randint(3, 12))))
        self._on: dict[str, list[tuple[Pod, int | None]]] = {node.name: [] for node in self._nodes}
        self._places: dict[str, Place] = {}
        self._running: list[Job] = []
        self._names = (f"job{number}" for number in count())

    def world(self) -> World:
        first = self._gang()
        layout = Outcome({pod.name: self._places.pop(pod.name) for pod in first.pods})
        self._fill()
        world = self._constrained(self._with(first), layout)
        if self._chance(0.72):
            for pods in self._on.values():
                pods[:] = [(pod, card) for pod, card in pods if pod.name not in layout.places]
            filled = len(self._running)
            self._fill()
            running = (*world.running, *self._running[filled:])
            world = replace(world, running=running, places=dict(self._places))
        if self._chance(0.25):
            pod = Pod("later-0", "later", GPU, 1, 1)
            world = replace(world, later=(Job("later", OWN_QUEUE, 5, (pod,), 1),))
        return replace(world, queues=self._queues(world))

    def _with(self, first: Job) -> World:
        return World(self._nodes, (), tuple(self._running), dict(self._places), first)

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def _node(self, index: int) -> Node:
        choice = self._random.choice
        gpus = choice((0, 2, 4, 4, 8, 8, 8, 8)) if index else 8
        zone = choice("aab" if index < 6 else "abc")
        cpu, memory = (max(gpus, 2) * choice((8, 10, 12)) for _ in range(2))
        return Node(f"n{index}", gpus * GPU, cpu, memory, zone, zone + choice("12"), choice("xxy"))

    def _pod(self, app: str, gpus: tuple[int, ...]) -> Pod:
        random = self._random
        gpu = random.choice(gpus) * GPU
        if self._has_shares and self._chance(0.5):
            gpu = random.choice((200, 300, 400, 500, 600, 700))
        cpu, memory = (
            max(1, (gpu or GPU) * random.randint(*((4, 18) if is_tight else (1, 4))) // GPU)
            for is_tight in (self._is_cpu_tight, self._is_memory_tight)
        )
        return Pod("", app, gpu, cpu, memory)

    def _put(self, pod: Pod, nodes: list[Node]) -> bool:
        for node in self._random.sample(nodes, len(nodes)):
            there = self._on[node.name]
            for card in range(node.gpu // GPU) if pod.is_share else (None,):
                if holds(node, [*there, (pod, card)]):
                    there.append((pod, card))
                    self._places[pod.name] = Place(node.name, card)
                    return True
        return False

    def _some_domain(self, nodes: list[Node], level: str | None) -> list[Node]:
        chosen = self._random.choice(nodes)
        return [node for node in nodes if not level or node.domain(level) == chosen.domain(level)]

    def _gang(self) -> Job:
        """Of up to four roles, each an app with pods of one size. They are created in any order."""
        random, pods = self._random, list[Pod]()
        while not any(pod.gpu for pod in pods):
            area = self._some_domain(list(self._nodes), random.choice((None, None, "zone", "rack")))
            for _ in range(random.choice((1, 2, 2, 3, 3, 4))):
                role = self._pod(f"role{len(pods)}", (0, 1, 1, 2, 2, 3, 3, 4, 5, 6, 8))
                nodes = self._some_domain(area, random.choice((None, None, "zone", "rack")))
                for _ in range(random.choice((1, 1, 2, 2, 3, 4))):
                    if self._put(pod := role._replace(name=f"first-{len(pods)}"), nodes):
                        pods.append(pod)
        random.shuffle(pods)
        priority = random.choice((50, 75, 75, 75, 75, 100))
        return Job("first", OWN_QUEUE, priority, tuple(pods), len(pods))

    def _fill(self) -> None:
        random, misses = self._random, 0
        while misses < MAX_MISSES:
            name, queue = next(self._names), random.choice(self._queue_names)
            # The manual leaves open when reclaim may take a pod that has no GPUs.
            sizes = (0,) * (queue == OWN_QUEUE) + (1, 1, 1, 2, 2, 3, 4, 8)
            app, wanted = random.choice(RUNNING_APPS), random.choice((1, 1, 1, 1, 2, 2, 3, 4))
            is_elastic, like = self._chance(0.4), self._pod(app, sizes)
            drawn = (like if is_elastic else self._pod(app, sizes) for _ in range(wanted))
            named = (pod._replace(name=f"{name}-{i}") for i, pod in enumerate(drawn))
            pods = tuple(pod for pod in named if self._put(pod, list(self._nodes)))
            # Pods without GPUs nearly always find room.
            misses = 0 if any(pod.gpu for pod in pods) else misses + 1
            if pods:
                minimum = random.randint(1, len(pods)) if is_elastic else len(pods)
                priority = random.choice((10, 10, 25, 25, 25, 50, 50, 50, 75, 100))
                self._running.append(Job(name, queue, priority, pods, minimum))

    def _constrained(self, world: World, layout: Outcome) -> World:
        """A few constraints are kept although the layout breaks them."""
        for _ in range(self._random.choice((0, 2, 4, 6, 8))):
            changed = self._constrain(world)
            if self._chance(0.08) or not any(placement_violations(changed, layout)):
                world = changed
        return world

    def _constrain(self, world: World) -> World:
        random, first = self._random, world.first
        apps = sorted({pod.app for pod in first.pods})
        app, level = random.choice(apps), random.choice(LEVELS)

        # Affinity is only ever to an earlier role, so that no two wait for each other.
        wanted = random.choice(("web", "db", *apps[: apps.index(app)] * 2))
        avoided = random.choice(("web", "db", app, *apps))
        of_role = (
            {"model": random.choice("xy")},
            {"affinity": Term(app, level)},
            {"affinity": Term(wanted, level)},
            {"anti_affinity": Term(avoided, level)},
            {"spread": level},
        )
        of_job = (
            {"required": random.choice(LEVELS[1:])},
            {"preferred": "rack"},
            {"subgroups": tuple((each, random.choice((None, *LEVELS[1:]))) for each in apps)},
        )
        if world.running and self._chance(0.12):
            job = random.choice(world.running)
            pods = tuple(pod._replace(anti_affinity=Term(app, level)) for pod in job.pods)
            running = (each._replace(pods=pods) if each is job else each for each in world.running)
            return replace(world, running=tuple(running))
        if (fields := random.choice((*of_role, *of_job))) in of_role:
            fields = {
                "pods": tuple(p._replace(**fields) if p.app == app else p for p in first.pods)
            }
        return replace(world, first=first._replace(**fields))

    def _queues(self, world: World) -> tuple[Queue, ...]:
        return tuple(self._each_queue(world)) if len(self._queue_names) > 1 else ()

    def _each_queue(self, world: World) -> Iterator[Queue]:
        """Quotas are near what each queue has, so that they bound what can be reclaimed."""
        random, wanted = self._random, -(-world.first.gpu // GPU)
        weighted = random.choice((*self._queue_names, None))
        for name in self._queue_names:
            has, limit = -(-world.allocated(Queue(name, 0)) // GPU), UNLIMITED
            quota = max(0, has - random.randint(0, 2 * wanted + 2)) * GPU
            if name == OWN_QUEUE:
                quota = (has + wanted - random.choice((0, 0, 0, 1, 2, wanted))) * GPU
                if self._chance(0.12):
                    limit = max(has + wanted - random.randint(0, 4), 1) * GPU
            yield Queue(name, max(0, min(quota, limit)), limit, name == weighted)
