"""Large made-up clusters for the core alone: two levels of queues, and pods of mixed shapes."""

import random
from collections.abc import Iterator
from itertools import count, cycle

from headrace.simulation.cluster import Simulation
from headrace_schemas import (
    Allowance,
    Card,
    GpuRequest,
    Membership,
    Needs,
    Node,
    Pod,
    Policy,
    Queue,
    Wishes,
)

GPUS_PER_NODE = 8
TEAMS_PER_DEPARTMENT = 9
GIB = 1 << 30
START_MS = 1_767_225_600_000
# Cards, thousandths of each, and how common that is. With the sizes below, 42 shapes.
_GPUS = (
    (0, 0, 30),
    (1, 250, 22),
    (1, 500, 22),
    (1, 1000, 20),
    (2, 1000, 3),
    (4, 1000, 2),
    (8, 1000, 1),
)
_CPUS = (1000, 2000, 4000)
_MEMORIES = (4 * GIB, 16 * GIB)


class Cluster:
    def __init__(self, nodes: int, queues: int, policy: Policy, seed: int = 0) -> None:
        self.simulation = Simulation(policy, START_MS)
        self.state, self._chance = self.simulation.state, random.Random(seed)
        self._serials = count()
        departments = queues // (TEAMS_PER_DEPARTMENT + 1)
        self._teams = [f"team-{i}" for i in range(departments * TEAMS_PER_DEPARTMENT)]
        self._turns = cycle(self._teams), cycle(self._teams)
        quota = nodes * GPUS_PER_NODE * 1000 // len(self._teams)
        self.simulation.create(
            _queue(f"department-{i}", None, quota * TEAMS_PER_DEPARTMENT)
            for i in range(departments)
        )
        self.simulation.create(
            _queue(name, f"department-{i // TEAMS_PER_DEPARTMENT}", quota)
            for i, name in enumerate(self._teams)
        )
        self.simulation.create(map(_node, range(nodes)))

    def mixed_pods(self, number: int) -> Iterator[Pod]:
        """They ask for 0.61 GPUs on average."""
        chance = self._chance
        for cards, milli, _ in chance.choices(_GPUS, [each[2] for each in _GPUS], k=number):
            yield self.pod(cards, milli, chance.choice(_CPUS), chance.choice(_MEMORIES))

    def pod(self, cards: int, milli: int = 1000, cpu: int = 1000, memory: int = 4 * GIB) -> Pod:
        """The teams take turns, so that none falls below its share by chance."""
        serial, team = next(self._serials), next(self._turns[cards > 0])
        return Pod(
            namespace=team,
            name=f"worker-{serial}",
            uid=f"{serial:036}",
            resource_version=str(serial),
            created_ms=self.simulation.now_ms,
            labels={"app": f"app-{serial % 100}", "team": team},
            scheduler_name="headrace",
            needs=Needs(
                requests={"cpu": cpu, "memory": memory},
                gpus=GpuRequest(count=cards, milli=milli) if cards else None,
            ),
            membership=Membership(wishes=Wishes(queue=team)),
        )


def _queue(name: str, parent: str | None, quota: int) -> Queue:
    free = Allowance(quota=-1, limit=-1, weight_milli=1000)
    gpu = Allowance(quota=quota, limit=-1, weight_milli=1000)
    return Queue(name=name, uid=name, parent=parent, gpu=gpu, cpu=free, memory=free)


def _node(index: int) -> Node:
    name = f"node-{index:05}"
    return Node(
        name=name,
        uid=name,
        labels={"kubernetes.io/hostname": name, "topology.kubernetes.io/zone": f"zone-{index % 3}"},
        allocatable={"cpu": 128_000, "memory": 1024 * GIB, "pods": 110},
        cards=(Card(model="A100", memory_mib=81_920),) * GPUS_PER_NODE,
    )
