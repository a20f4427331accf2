"""Which pool may place each pod, and place on each node: never two at once.

Pools' logs have no order between them. So what is to change pool is first closed where it is, and
moves only when that pool's log shows that nothing is under way for it. The fold refuses a decision
about a node or pod that was described after the decision's basis, so nothing can start later.
All of this is rebuilt from the logs, so an informer may die at any step.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import structlog

from headrace.core.ledger.ledger import DEFAULT_POOL
from headrace.core.ledger.nodes import NodeState
from headrace.core.projections.grouping import MAX_OWNER_DEPTH, Source
from headrace.core.state import ClusterState
from headrace.kube.event_recorder import MOVING
from headrace_schemas.events import Event, ObjectDeleted, ObjectUpserted
from headrace_schemas.groups import Collected, Membership, Reference, Workload
from headrace_schemas.objects import AnyObject, Kind, Node, Obstacle, Pod
from headrace_schemas.queues import Queue
from headrace_schemas.reservations import Reservation

WithSettings = TypeVar("WithSettings", bound=Collected | Membership)

Send = Callable[[str, Event], None]
Move = tuple[Literal["Node", "Pod"], str]

logger = structlog.get_logger()


class PoolView(NamedTuple):
    owning_pool: str | None = None
    """The pool that has the pod's job. Here it only uses resources, like another scheduler's."""
    blocked_by: str | None = None
    """Why the pod may not be placed here."""


PLAIN = PoolView()


def shown_pod(pod: Pod, pool_view: PoolView) -> Pod:
    changes: dict[str, object] = {}
    if pod.membership:
        changes["membership"] = _without_pool(pod.membership)
    if pool_view.owning_pool:
        changes["scheduler_name"] = f"{pod.scheduler_name}/{pool_view.owning_pool}"
    if pool_view.blocked_by and not pod.needs.obstacle:
        obstacle = Obstacle(reason="Unsupported", detail=pool_view.blocked_by)
        changes["needs"] = pod.needs.model_copy(update={"obstacle": obstacle})
    return pod.model_copy(update=changes) if changes else pod


def shown_to(pool: str, item: AnyObject) -> AnyObject:
    """For the kinds that every pool is told of."""
    if isinstance(item, Queue | Reservation):
        its = item.pool or DEFAULT_POOL
        return item.model_copy(update={"pool": None if its == pool else its})
    return _without_pool(item) if isinstance(item, Collected) else item


def _without_pool(item: WithSettings) -> WithSettings:
    if item.wishes and item.wishes.pool:
        wishes = item.wishes.model_copy(update={"pool": None})
        return item.model_copy(update={"wishes": wishes})  # type: ignore[return-value]
    return item


class KnownObjects:
    def __init__(self) -> None:
        self.collections: defaultdict[Kind, dict[str, Any]] = defaultdict(dict)
        self.nodes: dict[str, Node] = self.collections["Node"]
        self.pods: dict[str, Pod] = self.collections["Pod"]
        self._sources: dict[str, set[Source]] = {}
        self._dependents: dict[Source, set[str]] = {}

    def dependents(self, kind: Kind, key: str) -> list[str]:
        """The pods on this node, or those whose pool this group or owner has a say in."""
        return sorted(self._dependents.get((kind, key), ()))

    def trace(self, pod: Pod) -> str:
        """Note what the pod depends on. Return the pool that its group, owners or labels name."""
        self.forget(pod.key)
        if node := pod.node or pod.nominated_node:
            self._depend(pod, ("Node", node))
        if (membership := pod.membership) is None:
            return DEFAULT_POOL
        pool, owner = membership.wishes and membership.wishes.pool, membership.owner
        for _ in range(MAX_OWNER_DEPTH):
            found = self._find(pod, owner)
            if not (owner and isinstance(found, Workload | Pod) and found.uid == owner.uid):
                break
            if isinstance(found, Pod):
                above = found.membership or Membership()
                # A pod that owns others may well be in another pool, so theirs comes first.
                pool, owner = pool or (above.wishes and above.wishes.pool), above.owner
            else:
                pool, owner = found.wishes.pool or pool, found.owner
        group = self._find(pod, membership.group)
        return (isinstance(group, Collected) and group.wishes.pool) or pool or DEFAULT_POOL

    def forget(self, key: str) -> None:
        for source in self._sources.pop(key, ()):
            self._dependents[source].remove(key)
            if not self._dependents[source]:
                del self._dependents[source]

    def _find(self, pod: Pod, reference: Reference | None) -> object:
        if reference is None:
            return None
        kind, key = reference.collection, f"{pod.namespace}/{reference.name}"
        self._depend(pod, (kind, key))
        return self.collections.get(kind, {}).get(key)

    def _depend(self, pod: Pod, source: Source) -> None:
        self._sources.setdefault(pod.key, set()).add(source)
        self._dependents.setdefault(source, set()).add(pod.key)


class Ownership:
    def __init__(
        self,
        states: Mapping[str, ClusterState],
        names: Sequence[str],
        seen: KnownObjects,
        send: Send,
    ) -> None:
        """`states` are from after the informer's claims, and before its lists."""
        self._pools, self._scheduler_names = tuple(states), names
        self._seen, self._send = seen, send
        self._node_pools: defaultdict[str, set[str]] = defaultdict(set)
        """By node. They outlast its deletion, since a bind would land on a namesake."""
        self._pod_pools: defaultdict[str, set[str]] = defaultdict(set)
        """By UID, the pools that have a pod as their own."""
        self._shown: dict[str, dict[str, PoolView]] = {}
        self.moves: dict[Move, object] = {}
        """What is closed and waits to move, each with a token that is new each time it closes."""
        for pool, state in states.items():
            for name, node in state.nodes.items():
                if node.object or _is_busy(node):
                    self._node_pools[name].add(pool)
            for pod in state.pods.values():
                if pod.ours or pod.scheduler_name in names:
                    self._pod_pools[pod.uid].add(pool)

    def place_node(self, node: Node) -> None:
        wanted, node_pools = node.pool or DEFAULT_POOL, self._node_pools[node.name]
        target = self._serving(wanted)
        if not node_pools:
            node_pools.add(target)
            # Its pods go first, or it would look empty.
            self.place_dependents("Node", node.name)
        stays = self._note_move(("Node", node.name), node_pools == {target})
        shown = node.model_copy(update={"pool": None if stays and wanted == target else wanted})
        for pool in sorted(node_pools):
            self._send(pool, ObjectUpserted(object=shown))

    def drop_node(self, node: Node) -> None:
        self.moves.pop(("Node", node.name), None)
        for pool in sorted(self._node_pools[node.name]):
            self._send(pool, _deletion(node))

    def place_pod(self, pod: Pod, *, changed: bool) -> None:
        pool_views, before = self._pool_views(pod), self._shown.get(pod.uid, {})
        self._shown[pod.uid] = pool_views
        for pool in sorted(before.keys() - pool_views.keys()):
            self._send(pool, _deletion(pod))
        for pool, pool_view in pool_views.items():
            if changed or pool_view != before.get(pool):
                self._send(pool, ObjectUpserted(object=shown_pod(pod, pool_view)))

    def drop_pod(self, pod: Pod) -> None:
        self.moves.pop(("Pod", pod.key), None)
        self._pod_pools.pop(pod.uid, None)
        self._seen.forget(pod.key)
        for pool in self._shown.pop(pod.uid):
            self._send(pool, _deletion(pod))

    def place_dependents(self, kind: str, key: str) -> None:
        for dependent in self._seen.dependents(kind, key):
            self.place_pod(self._seen.pods[dependent], changed=False)

    def pools_to_leave(self, move: Move) -> set[str]:
        kind, key = move
        if kind == "Node":
            return self._node_pools[key] - {
                self._serving(self._seen.nodes[key].pool or DEFAULT_POOL)
            }
        pod = self._seen.pods[key]
        return self._pod_pools[pod.uid] - {self._serving(self._seen.trace(pod))}

    def release(self, pool: str, state: ClusterState, closed: Mapping[Move, object]) -> None:
        """`closed` is a copy of `moves`. `state` has all that was sent before it was made."""
        for move, token in closed.items():
            if self.moves.get(move) is token and pool in self.pools_to_leave(move):
                kind, key = move
                if kind == "Node":
                    self._release_node(pool, state, self._seen.nodes[key])
                else:
                    self._release_pod(pool, state, self._seen.pods[key])

    def _release_node(self, pool: str, state: ClusterState, described: Node) -> None:
        node = state.nodes.get(described.name)
        if node and (_is_busy(node) or self._has_unseen_bind(node)):
            return
        logger.info("a node has left its pool", node=described.name, left=pool)
        self._node_pools[described.name].remove(pool)
        self._send(pool, _deletion(described))
        self.place_dependents("Node", described.name)
        self.place_node(described)

    def _release_pod(self, pool: str, state: ClusterState, pod: Pod) -> None:
        known = state.pods.get(pod.key)
        if known is None or known.node is None:
            self._pod_pools[pod.uid].remove(pool)
            self.place_pod(pod, changed=False)

    def _has_unseen_bind(self, node: NodeState) -> bool:
        """The binder may be ahead of the informer, which must name every pod to the next pool."""
        return any(
            (seen := self._seen.pods.get(key)) and seen.uid == pod.uid and seen.node is None
            for key, pod in node.pods.items()
        )

    def _pool_views(self, pod: Pod) -> dict[str, PoolView]:
        wanted, pod_pools = self._seen.trace(pod), self._pod_pools[pod.uid]
        node = pod.node or pod.nominated_node or ""
        target, node_pools = self._serving(wanted), sorted(self._node_pools.get(node, ()))
        if pod.scheduler_name not in self._scheduler_names:
            return dict.fromkeys(
                [*node_pools, *sorted(pod_pools)] or [self._serving(DEFAULT_POOL)], PLAIN
            )
        if pod.node:
            # It stays with the rest of its job, wherever its node or its labels go.
            owning_pool = min(pod_pools.intersection(node_pools) or pod_pools or {target})
            self._pod_pools[pod.uid] = {owning_pool}
            self.moves.pop(("Pod", pod.key), None)
            return dict.fromkeys(node_pools, PoolView(owning_pool=owning_pool)) | {
                owning_pool: PLAIN
            }
        if not pod_pools:
            pod_pools.add(target)
        stays = self._note_move(("Pod", pod.key), pod_pools == {target})
        blocked_by = None if stays else f'{MOVING} "{wanted}"'
        if wanted != target:
            blocked_by = f'It is for node pool "{wanted}", which is not served'
        return dict.fromkeys(sorted(pod_pools), PoolView(blocked_by=blocked_by))

    def _note_move(self, move: Move, stays: bool) -> bool:
        if stays:
            self.moves.pop(move, None)
        else:
            self.moves.setdefault(move, object())
        return stays

    def _serving(self, wanted: str) -> str:
        """What names a pool that is not served is kept, unused, by the first."""
        return wanted if wanted in self._pools else self._pools[0]


def _is_busy(node: NodeState) -> bool:
    repartitioning = node.partitioning is not None and node.partitioning.wanted is not None
    return repartitioning or any(
        pod.nominated or pod.command or pod.eviction for pod in node.pods.values()
    )


def _deletion(item: Node | Pod) -> ObjectDeleted:
    return ObjectDeleted(kind=item.collection, key=item.key, uid=item.uid)
