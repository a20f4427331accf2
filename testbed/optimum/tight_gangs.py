"""Worlds of any size whose one gang takes nearly all that is free, and is known to fit.

Pods are laid out on the nodes until no more will go, and those pods are the gang. So no solver is
needed, and the worlds can be far larger than a solver could take.
"""

from collections import Counter
from itertools import count
from random import Random

from testbed.optimum.world import (
    GPU,
    Job,
    Node,
    Outcome,
    Place,
    Pod,
    Term,
    World,
    holds,
    placement_violations,
)

KINDS = ("gpus", "cpu-and-memory", "shares", "selectors", "pod-rules", "spread", "subgroups")
NODES_PER_RACK, RACKS_PER_ZONE = 2, 2


def draw_tight_gang(seed: int, kind: str, node_count: int) -> World:
    layout = _Layout(Random(f"{kind} {seed}"), kind, node_count)
    subgroups = layout.fill_by_rack() if kind == "subgroups" else layout.fill()
    layout.random.shuffle(layout.pods)
    job = Job("first", "", 50, tuple(layout.pods), len(layout.pods), subgroups=subgroups)
    world = World(layout.nodes, (), (), {}, job)
    assert not any(placement_violations(world, Outcome(layout.places)))
    return world


class _Layout:
    def __init__(self, random: Random, kind: str, node_count: int) -> None:
        self.random, self._kind = random, kind
        self.nodes = tuple(map(self._node, range(node_count)))
        self.pods: list[Pod] = []
        self.places: dict[str, Place] = {}
        self._on: dict[Node, list[tuple[Pod, int | None]]] = {node: [] for node in self.nodes}

    def fill(self) -> tuple[()]:
        roles = [self._role(f"role{index}") for index in range(self.random.randint(2, 4))]
        nodes = {role: [node for node in self.nodes if role.selects(node)] for role in roles}
        for role in roles:
            if role.affinity:
                zone = self.random.choice(self.nodes).zone
                nodes[role] = [node for node in nodes[role] if node.zone == zone]
        while roles:
            if not self._put(role := self.random.choice(roles), nodes[role]):
                roles.remove(role)
        return ()

    def fill_by_rack(self) -> tuple[tuple[str, str], ...]:
        """In half of the worlds, subgroups differ only in how many pods they have."""
        size = self.random.choice(({}, {"gpu": 2 * GPU}))
        apps = (f"part{index}" for index in count())
        for rack in sorted({node.rack for node in self.nodes}):
            nodes = [node for node in self.nodes if node.rack == rack]
            for _ in range(3):
                role = self._role(next(apps))._replace(**size)
                for _ in range(self.random.randint(2, 5)):
                    self._put(role, nodes)
        return tuple((app, "rack") for app in sorted({pod.app for pod in self.pods}))

    def _node(self, index: int) -> Node:
        gpus = self.random.choice((1, 2, 2) if self._kind == "shares" else (4, 6, 8, 8, 8))
        rack, model = index // NODES_PER_RACK, self.random.choice("xy")
        cpu, memory = self.random.choice((48, 64, 96)), self.random.choice((64, 128))
        zone = f"z{rack // RACKS_PER_ZONE}"
        return Node(f"n{index}", gpus * GPU, cpu, memory, zone, f"r{rack}", model)

    def _role(self, app: str) -> Pod:
        choice, number = self.random.choice, self.random.randint
        pod = Pod("", app, choice((1, 2, 2, 3, 3, 4, 5, 6)) * GPU, 1, 1)
        near, apart = {"affinity": Term(app, "zone")}, {"anti_affinity": Term(app, "host")}
        fields = {
            "cpu-and-memory": {"gpu": GPU, "cpu": number(4, 40), "memory": number(4, 56)},
            "shares": {"gpu": choice((200, 250, 300, 400, 500, 600, 700, GPU))},
            "selectors": {"model": choice((None, "x", "y"))},
            "pod-rules": choice((near, apart, apart, {})),
            "spread": {"spread": choice((None, "zone", "rack", "host"))},
        }
        return pod._replace(**fields.get(self._kind, {}))

    def _put(self, role: Pod, nodes: list[Node]) -> bool:
        pod = role._replace(name=f"first-{len(self.pods)}")
        if level := role.spread:
            peers = Counter({node.domain(level): 0 for node in nodes})
            peers.update(n.domain(level) for n in nodes for p, _ in self._on[n] if p.app == pod.app)
            nodes = [node for node in nodes if peers[node.domain(level)] == min(peers.values())]
        for node in self.random.sample(nodes, len(nodes)):
            if role.anti_affinity and any(other.app == pod.app for other, _ in self._on[node]):
                continue
            for card in range(node.gpu // GPU) if pod.is_share else (None,):
                if holds(node, [*self._on[node], (pod, card)]):
                    self._on[node].append((pod, card))
                    self.pods.append(pod)
                    self.places[pod.name] = Place(node.name, card)
                    return True
        return False
