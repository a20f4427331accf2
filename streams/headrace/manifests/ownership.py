"""Which workloads already have pods in the input."""

from collections import defaultdict
from collections.abc import Sequence

from headrace.kube.objects.validation import Findings, Shape, salvage
from headrace.manifests.entries import Entry
from headrace_schemas import Requirement
from headrace_schemas.rules import Selector

REPLICA_SET = "ReplicaSet"


class _Owner(Shape):
    kind: str
    name: str


class _OwnedMetadata(Shape):
    labels: dict[str, str] | None = None
    owner_references: tuple[_Owner, ...] = ()


class _Owned(Shape):
    metadata: _OwnedMetadata


class Ownership:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self._owners: set[tuple[str, str, str]] = set()
        # The labels of pods whose workload is not known, by namespace and by each of their labels.
        self._strays: dict[tuple[str, ...], list[dict[str, str]]] = defaultdict(list)
        self._replica_sets = {
            (entry.namespace, entry.name): _metadata(entry).owner_references
            for entry in entries
            if entry.source.api_kind == REPLICA_SET
        }
        for entry in entries:
            if entry.kind == "Pod":
                self._add_pod(entry.namespace, _metadata(entry))

    def owns_pods(self, workload: Entry) -> bool:
        return (workload.source.api_kind, workload.namespace, workload.name) in self._owners

    def selects_pods(self, namespace: str, selector: Selector) -> bool:
        """Whether the selector matches a pod that belongs to no other workload."""
        places = next(
            (
                [(namespace, each.key, value) for value in each.values]
                for each in selector
                if each.operator == "In"
            ),
            [(namespace,)],
        )
        return any(
            all(_holds(each, labels) for each in selector)
            for place in places
            for labels in self._strays.get(place, ())
        )

    def _add_pod(self, namespace: str, pod: _OwnedMetadata) -> None:
        labels = pod.labels or {}
        owners = [
            (kind, namespace, name)
            for owner in pod.owner_references
            for kind, name in self._workloads(namespace, owner)
        ]
        self._owners.update(owners)
        if not owners:
            self._strays[(namespace,)].append(labels)
            for key, value in labels.items():
                self._strays[namespace, key, value].append(labels)

    def _workloads(self, namespace: str, owner: _Owner) -> list[tuple[str, str]]:
        if owner.kind != REPLICA_SET:
            return [(owner.kind, owner.name)]
        above = self._replica_sets.get((namespace, owner.name), ())
        return [(each.kind, each.name) for each in above]


def _metadata(entry: Entry) -> _OwnedMetadata:
    return salvage(_Owned, entry.raw, Findings()).metadata


def _holds(requirement: Requirement, labels: dict[str, str]) -> bool:
    if requirement.operator in ("Exists", "DoesNotExist"):
        return (requirement.key in labels) == (requirement.operator == "Exists")
    return (labels.get(requirement.key) in requirement.values) == (requirement.operator == "In")
