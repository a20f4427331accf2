"""Large made-up clusters for the core alone: two levels of queues, and pods of mixed shapes."""

import random
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count, cycle

from headrace.core.ledger.pods import PodState
from headrace.simulation.cluster import Simulation
from headrace.simulation.objects import gpu_queue
from headrace_schemas import (
    Card,
    GpuRequest,
    Membership,
    Needs,
    Node,
    ObjectDeleted,
    Pod,
    Policy,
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
_NODES_PER_BATCH = 50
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
            gpu_queue(f"department-{i}", quota * TEAMS_PER_DEPARTMENT) for i in range(departments)
        )
        self.simulation.create(
            gpu_queue(name, quota, f"department-{i // TEAMS_PER_DEPARTMENT}")
            for i, name in enumerate(self._teams)
        )
        self.nodes = list(map(_node, range(nodes)))
        self.simulation.create(self.nodes)

    def fill(self, pods_per_node: int, gpus_per_node: int) -> None:
        """With running pods of one GPU or none, as an informer's first list would."""
        for start in range(0, len(self.nodes), _NODES_PER_BATCH):
            self.simulation.create(
                self.pod(int(index < gpus_per_node), node=node.name)
                for node in self.nodes[start : start + _NODES_PER_BATCH]
                for index in range(pods_per_node)
            )

    def replace(self, pods: Sequence[PodState]) -> list[Pod]:
        """Delete these, and create pending ones like them."""
        successors = [self._pod(pod.namespace, pod.shape.needs) for pod in pods]
        self.simulation.publish([ObjectDeleted(kind="Pod", key=p.key, uid=p.uid) for p in pods])
        self.simulation.create(successors)
        return successors

    def mixed_pods(self, number: int) -> Iterator[Pod]:
        """They ask for 0.61 GPUs on average."""
        for cards, milli, _ in self._chance.choices(_GPUS, [each[2] for each in _GPUS], k=number):
            yield self.pod(cards, milli)

    def pod(self, cards: int, milli: int = 1000, node: str | None = None) -> Pod:
        """The teams take turns, so that none falls below its share by chance."""
        needs = _needs(cards, milli, self._chance.choice(_CPUS), self._chance.choice(_MEMORIES))
        return self._pod(next(self._turns[cards > 0]), needs, node)

    def _pod(self, team: str, needs: Needs, node: str | None = None) -> Pod:
        serial = next(self._serials)
        return Pod(
            namespace=team,
            name=f"worker-{serial}",
            uid=f"{serial:036}",
            resource_version=str(serial),
            created_ms=self.simulation.now_ms,
            labels={"app": f"app-{serial % 100}", "team": team},
            scheduler_name="headrace",
            node=node,
            phase="Running" if node else "Pending",
            needs=needs,
            membership=_membership(team),
        )


@cache
def _needs(cards: int, milli: int, cpu: int, memory: int) -> Needs:
    gpus = GpuRequest(count=cards, milli=milli) if cards else None
    return Needs(requests={"cpu": cpu, "memory": memory}, gpus=gpus)


@cache
def _membership(team: str) -> Membership:
    return Membership(wishes=Wishes(queue=team))


def _node(index: int) -> Node:
    name = f"node-{index:05}"
    return Node(
        name=name,
        uid=name,
        labels={"kubernetes.io/hostname": name, "topology.kubernetes.io/zone": f"zone-{index % 3}"},
        allocatable={"cpu": 128_000, "memory": 1024 * GIB, "pods": 110},
        cards=(Card(model="A100", memory_mib=81_920),) * GPUS_PER_NODE,
    )
