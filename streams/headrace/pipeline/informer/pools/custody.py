"""Which pool may place each pod, and place on each node: never two at once.

Pools' logs have no order between them. So what is to change pool is first closed where it is, and
moves only when that pool's log shows that nothing is under way for it. The fold refuses a decision
about a node or pod that was described after the decision's basis, so nothing can start later.
All of this is rebuilt from the logs, so an informer may die at any step.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import structlog

from headrace.core.ledger.nodes import NodeState
from headrace.core.state import DEFAULT_POOL, ClusterState
from headrace.kube.notices import MOVING
from headrace.pipeline.informer.pools.guises import PLAIN, Guise, shown_pod
from headrace.pipeline.informer.pools.sightings import Sightings
from headrace_schemas.events import Event, ObjectDeleted, ObjectUpserted
from headrace_schemas.objects import Node, Pod

Send = Callable[[str, Event], None]
Move = tuple[Literal["Node", "Pod"], str]

logger = structlog.get_logger()


class Custody:
    def __init__(
        self, states: Mapping[str, ClusterState], names: Sequence[str], seen: Sightings, send: Send
    ) -> None:
        """`states` are from after the informer's claims, and before its lists."""
        self._pools, self._scheduler_names = tuple(states), names
        self._seen, self._send = seen, send
        self._holders: defaultdict[str, set[str]] = defaultdict(set)
        """By node. They outlast its deletion, since a bind would land on a namesake."""
        self._homes: defaultdict[str, set[str]] = defaultdict(set)
        """By UID, the pools that have a pod as their own."""
        self._shown: dict[str, dict[str, Guise]] = {}
        self.moves: dict[Move, object] = {}
        """What is closed and waits to move, each with a token that is new each time it closes."""
        for pool, state in states.items():
            for name, host in state.ledger.nodes.items():
                if host.node or _is_busy(host):
                    self._holders[name].add(pool)
            for pod in state.pods.values():
                if pod.ours or pod.scheduler_name in names:
                    self._homes[pod.uid].add(pool)

    def place_node(self, node: Node) -> None:
        wanted, holders = node.pool or DEFAULT_POOL, self._holders[node.name]
        target = self._serving(wanted)
        if not holders:
            holders.add(target)
            # Its pods go first, or it would look empty.
            self.place_dependents("Node", node.name)
        stays = self._note_move(("Node", node.name), holders == {target})
        shown = node.model_copy(update={"pool": None if stays and wanted == target else wanted})
        for pool in sorted(holders):
            self._send(pool, ObjectUpserted(object=shown))

    def drop_node(self, node: Node) -> None:
        self.moves.pop(("Node", node.name), None)
        for pool in sorted(self._holders[node.name]):
            self._send(pool, _deletion(node))

    def place_pod(self, pod: Pod, *, changed: bool) -> None:
        guises, before = self._guises(pod), self._shown.get(pod.uid, {})
        self._shown[pod.uid] = guises
        for pool in sorted(before.keys() - guises.keys()):
            self._send(pool, _deletion(pod))
        for pool, guise in guises.items():
            if changed or guise != before.get(pool):
                self._send(pool, ObjectUpserted(object=shown_pod(pod, guise)))

    def drop_pod(self, pod: Pod) -> None:
        self.moves.pop(("Pod", pod.key), None)
        self._homes.pop(pod.uid, None)
        self._seen.forget(pod.key)
        for pool in self._shown.pop(pod.uid):
            self._send(pool, _deletion(pod))

    def place_dependents(self, kind: str, key: str) -> None:
        for dependent in self._seen.dependents(kind, key):
            self.place_pod(self._seen.pods[dependent], changed=False)

    def pools_to_leave(self, move: Move) -> set[str]:
        kind, key = move
        if kind == "Node":
            return self._holders[key] - {self._serving(self._seen.nodes[key].pool or DEFAULT_POOL)}
        pod = self._seen.pods[key]
        return self._homes[pod.uid] - {self._serving(self._seen.trace(pod))}

    def release(self, pool: str, state: ClusterState, closed: Mapping[Move, object]) -> None:
        """`closed` is a copy of `moves`. `state` has all that was sent before it was made."""
        for move, token in closed.items():
            if self.moves.get(move) is token and pool in self.pools_to_leave(move):
                kind, key = move
                if kind == "Node":
                    self._release_node(pool, state, self._seen.nodes[key])
                else:
                    self._release_pod(pool, state, self._seen.pods[key])

    def _release_node(self, pool: str, state: ClusterState, node: Node) -> None:
        host = state.ledger.nodes.get(node.name)
        if host and (_is_busy(host) or self._has_unseen_bind(host)):
            return
        logger.info("a node has left its pool", node=node.name, left=pool)
        self._holders[node.name].remove(pool)
        self._send(pool, _deletion(node))
        self.place_dependents("Node", node.name)
        self.place_node(node)

    def _release_pod(self, pool: str, state: ClusterState, pod: Pod) -> None:
        known = state.pods.get(pod.key)
        if known is None or known.node is None:
            self._homes[pod.uid].remove(pool)
            self.place_pod(pod, changed=False)

    def _has_unseen_bind(self, host: NodeState) -> bool:
        """The binder may be ahead of the informer, which must name every pod to the next pool."""
        return any(
            (seen := self._seen.pods.get(key)) and seen.uid == pod.uid and seen.node is None
            for key, pod in host.pods.items()
        )

    def _guises(self, pod: Pod) -> dict[str, Guise]:
        wanted, homes = self._seen.trace(pod), self._homes[pod.uid]
        target, holders = self._serving(wanted), sorted(self._holders.get(pod.node or "", ()))
        if pod.scheduler_name not in self._scheduler_names:
            return dict.fromkeys([*holders, *sorted(homes)] or [self._serving(DEFAULT_POOL)], PLAIN)
        if pod.node:
            # It stays with the rest of its job, wherever its node or its labels go.
            home = min(homes.intersection(holders) or homes or {target})
            self._homes[pod.uid] = {home}
            self.moves.pop(("Pod", pod.key), None)
            return dict.fromkeys(holders, Guise(guest_from=home)) | {home: PLAIN}
        if not homes:
            homes.add(target)
        stays = self._note_move(("Pod", pod.key), homes == {target})
        barred = None if stays else f'{MOVING} "{wanted}"'
        if wanted != target:
            barred = f'It is for node pool "{wanted}", which is not served'
        return dict.fromkeys(sorted(homes), Guise(barred=barred))

    def _note_move(self, move: Move, stays: bool) -> bool:
        if stays:
            self.moves.pop(move, None)
        else:
            self.moves.setdefault(move, object())
        return stays

    def _serving(self, wanted: str) -> str:
        """What names a pool that is not served is kept, unused, by the first."""
        return wanted if wanted in self._pools else self._pools[0]


def _is_busy(host: NodeState) -> bool:
    being_cut = host.partitioning is not None and host.partitioning.wanted is not None
    return being_cut or any(pod.held or pod.command or pod.eviction for pod in host.pods.values())


def _deletion(item: Node | Pod) -> ObjectDeleted:
    return ObjectDeleted(kind=item.collection, key=item.key, uid=item.uid)
