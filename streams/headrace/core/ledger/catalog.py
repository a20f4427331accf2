"""The objects other than nodes and pods, just as the informer reported them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from headrace_schemas.groups import DisruptionBudget, Workload
from headrace_schemas.objects import AnyObject, Namespace, StorageClass, Volume, VolumeClaim
from headrace_schemas.queues import PriorityClass, Queue, Topology


class Catalog:
    def __init__(self, pods: Mapping[str, object]) -> None:
        self._pods = pods
        self.collections: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self.namespaces: dict[str, Namespace] = self.collections["Namespace"]
        self.claims: dict[str, VolumeClaim] = self.collections["VolumeClaim"]
        self.volumes: dict[str, Volume] = self.collections["Volume"]
        self.storage_classes: dict[str, StorageClass] = self.collections["StorageClass"]
        self.queues: dict[str, Queue] = self.collections["Queue"]
        self.priority_classes: dict[str, PriorityClass] = self.collections["PriorityClass"]
        self.topologies: dict[str, Topology] = self.collections["Topology"]
        self.budgets: dict[str, DisruptionBudget] = self.collections["DisruptionBudget"]
        self.budget_offsets: dict[str, int] = {}
        """When each last changed. Evictions decided since are not in its status yet."""
        self.progressed: dict[str, dict[str, Workload]] = {}
        """By the UID of a JobSet, those of its Jobs that have pods that succeeded."""

    def put(self, item: AnyObject) -> AnyObject | None:
        """Return the object that it replaces."""
        before: AnyObject | None = self.collections[item.collection].get(item.key)
        self._unindex(before)
        self.collections[item.collection][item.key] = item
        if isinstance(item, Workload) and item.succeeded and item.part and item.owner:
            self.progressed.setdefault(item.owner.uid, {})[item.key] = item
        return before

    def remove(self, collection: str, key: str) -> AnyObject:
        item: AnyObject = self.collections[collection].pop(key)
        self._unindex(item)
        return item

    def _unindex(self, item: AnyObject | None) -> None:
        if isinstance(item, Workload) and item.succeeded and item.part and item.owner:
            del self.progressed[item.owner.uid][item.key]
            if not self.progressed[item.owner.uid]:
                del self.progressed[item.owner.uid]

    def find(self, collection: str, key: str) -> object | None:
        """Pods can be found too, since they may own things."""
        return (self._pods if collection == "Pod" else self.collections.get(collection, {})).get(
            key
        )

    def namespace_labels(self, name: str) -> Mapping[str, str]:
        namespace = self.namespaces.get(name)
        return namespace.labels if namespace else {}
