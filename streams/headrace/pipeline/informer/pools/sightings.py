"""The objects that routing depends on, as the informer last saw them."""

from collections import defaultdict
from typing import Any

from headrace.core.projections.grouping import MAX_OWNER_DEPTH, Source
from headrace.core.state import DEFAULT_POOL
from headrace_schemas.groups import Collected, Reference, Workload
from headrace_schemas.objects import Kind, Node, Pod


class Sightings:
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
        if pod.node:
            self._depend(pod, ("Node", pod.node))
        if (membership := pod.membership) is None:
            return DEFAULT_POOL
        pool, owner = membership.wishes and membership.wishes.pool, membership.owner
        for _ in range(MAX_OWNER_DEPTH):
            found = self._find(pod, owner)
            if not (owner and isinstance(found, Workload | Pod) and found.uid == owner.uid):
                break
            if isinstance(found, Pod):
                owner = found.membership.owner if found.membership else None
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
