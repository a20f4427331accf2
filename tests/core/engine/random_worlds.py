"""Seeded clusters, queue trees and workloads, described apart from the core's own books."""

import random
from dataclasses import dataclass

from testbed import manifests, sharing
from tests.core.engine.world import World, pending

CORES_PER_NODE = 12


@dataclass(frozen=True)
class QueueFacts:
    parent: str | None
    quota: int
    limit: int


@dataclass(frozen=True)
class JobFacts:
    queue: str
    minimum: int
    priority: int
    gpus: int
    cores: int


class RandomWorld:
    def __init__(self, seed, **policy):
        self.chance = chance = random.Random(seed)
        self.nodes = {f"n{i}": chance.choice([2, 4, 4, 8]) for i in range(chance.randint(2, 5))}
        nodes = (manifests.node(n, gpus, str(CORES_PER_NODE)) for n, gpus in self.nodes.items())
        self.world = World(
            *nodes, placement=chance.choice(["binpack", "spread", "value"]), **policy
        )
        self.queues, self.jobs = {}, {}
        for index in range(chance.randint(2, 7)):
            self._add_queue(f"q{index}")
        parents = {facts.parent for facts in self.queues.values()}
        self.leaves = [name for name in self.queues if name not in parents]

    def submit(self):
        chance, name = self.chance, f"j{len(self.jobs)}"
        facts = self.jobs[name] = JobFacts(
            queue=chance.choice(self.leaves),
            minimum=chance.choice([1, 1, 1, 2, 3]),
            priority=chance.choice([25, 50, 50, 75, 100]),
            gpus=chance.choice([0, 1, 1, 1, 2, 2, 4]),
            cores=chance.choice([1, 1, 4]),
        )
        pods = pending(
            facts.minimum + chance.choice([0, 0, 1, 3]), facts.gpus, cpu=str(facts.cores)
        )
        self.world.job(name, facts.queue, pods, minimum=facts.minimum, priority=facts.priority)

    def finish_a_job(self):
        if placed := self.world.names("bound"):
            job = job_name(self.chance.choice(placed))
            self.world.remove(*(name for name in list(self.world.pods) if job_name(name) == job))

    def path(self, queue):
        while queue:
            yield queue
            queue = self.queues[queue].parent

    def _add_queue(self, name):
        chance, total = self.chance, sum(self.nodes.values())
        facts = self.queues[name] = QueueFacts(
            parent=chance.choice([None, None, *self.queues]),
            quota=chance.randint(0, total // 2),
            limit=chance.choice([-1, -1, chance.randint(1, total)]),
        )
        ranking = {"weight": chance.randint(0, 3), "priority": chance.choice([100, 100, 200])}
        self.world.add(sharing.queue(name, facts.parent, facts.quota, facts.limit, **ranking))


def job_name(pod):
    return pod.removeprefix("default/").partition("-")[0]
