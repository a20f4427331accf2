"""The objects other than nodes and pods, just as the informer reported them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from headrace_schemas.groups import DisruptionBudget
from headrace_schemas.objects import Namespace, StorageClass, Volume, VolumeClaim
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

    def find(self, collection: str, key: str) -> object | None:
        """Pods can be found too, since they may own things."""
        return (self._pods if collection == "Pod" else self.collections.get(collection, {})).get(
            key
        )

    def namespace_labels(self, name: str) -> Mapping[str, str]:
        namespace = self.namespaces.get(name)
        return namespace.labels if namespace else {}
