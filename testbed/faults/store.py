"""The API server's objects, their versions and their history."""

import time
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from headrace.clock import timestamp
from headrace.core.ledger.ledger import DEFAULT_POOL
from headrace.kube.objects.metadata import POOL_LABEL
from testbed.faults.network import Server
from testbed.manifests import Json

ENDED = ("Succeeded", "Failed")
QUEUE_LABEL = "kai.scheduler/queue"
# Marks a pod of ours that was made with a `nodeName`, and so never bound.
PINNED = "pinned"
CLAIMS = "resourceclaims"
# How many GPUs a node's slice has, or a pod's claim asks for. The referee then counts as ever.
DRA_GPUS = "dra-gpus"
# For `etcdutl snapshot restore --bump-revision`: past any version that a client has seen.
REVISION_BUMP = 1_000_000_000


class Change(NamedTuple):
    version: int
    resource: str
    old: Json | None
    new: Json | None
    restored: bool = False
    """A restore made it, so no watch tells of it."""


class Backup(NamedTuple):
    version: int
    objects: dict[str, dict[str, Json]]


class Store(Server):
    """Objects are found by their resource and name, and never changed in place."""

    def __init__(self) -> None:
        super().__init__()
        self.objects: defaultdict[str, dict[str, Json]] = defaultdict(dict)
        self.history: defaultdict[str, list[Change]] = defaultdict(list)
        self.version = self.oldest_version = 1
        self.expired_watches = 0
        self.observers: list[Callable[[Change], None]] = []
        self.skew_s = 0.0
        """How far its clock is ahead of the true time."""
        self.lost_successes: set[str] = set()
        """The jobs of pods that have succeeded, although a restore has erased that."""
        self._uids = count(1)

    @property
    def pods(self) -> dict[str, Json]:
        return self.objects["pods"]

    @property
    def nodes(self) -> dict[str, Json]:
        return self.objects["nodes"]

    def create(self, manifest: Json, resource: str | None = None) -> Json:
        resource = resource or _plural(manifest["kind"])
        born = {"uid": f"uid-{next(self._uids)}", "creationTimestamp": self._timestamp()}
        status = {"status": {"phase": "Pending"}} if resource == "pods" else {}
        return self.put(resource, merged(status | manifest, {"metadata": born}))

    def update(self, resource: str, name: str, changes: Json) -> Json:
        return self.put(resource, merged(self.objects[resource][name], changes))

    def put(self, resource: str, item: Json) -> Json:
        old = self.objects[resource].get(name_of(item))
        if item == old:
            return old
        self.version += 1
        new = merged(item, {"metadata": {"resourceVersion": str(self.version)}})
        self.objects[resource][name_of(item)] = new
        self._record(resource, old, new)
        return new

    def remove(self, resource: str, name: str) -> None:
        self.version += 1
        self._record(resource, self.objects[resource].pop(name), None)

    def delete_pod(self, name: str) -> None:
        """Gracefully: a pod that may be running stays until its kubelet removes it."""
        if not is_leaving(pod := self.pods[name]):
            self.update("pods", name, {"metadata": {"deletionTimestamp": self._timestamp()}})
        if not node_of(pod) or pod["status"]["phase"] in ENDED:
            self.remove("pods", name)

    def compact(self) -> None:
        """A watch that starts from an earlier version is told that it is too late."""
        self.oldest_version = self.version

    def back_up(self) -> Backup:
        return Backup(self.version, {key: dict(items) for key, items in self.objects.items()})

    def restore(self, backup: Backup, bump: bool = False) -> None:
        """As etcd is restored while the API servers are stopped. Versions are then used again."""
        before = self.objects
        self.objects = defaultdict(dict, {key: dict(each) for key, each in backup.objects.items()})
        self.version = self.oldest_version = backup.version + REVISION_BUMP * bump
        self.history = defaultdict(list)
        self.restart()
        for resource, items in before.items():
            for name in sorted(items.keys() | self.objects[resource].keys()):
                old, new = items.get(name), self.objects[resource].get(name)
                if old is not new:
                    if resource == "pods" and old and old["status"].get("phase") == "Succeeded":
                        self.lost_successes.add(job_of(old))
                    self._tell(Change(self.version, resource, old, new, restored=True))

    def now_s(self) -> int:
        return int(time.time() + self.skew_s)

    def _timestamp(self) -> str:
        return timestamp(self.now_s() * 1000)

    def _record(self, resource: str, old: Json | None, new: Json | None) -> None:
        self.history[resource].append(change := Change(self.version, resource, old, new))
        self.announce(resource)
        self._tell(change)

    def _tell(self, change: Change) -> None:
        for observe in self.observers:
            observe(change)


def merged(item: Json, changes: Json) -> Json:
    """A JSON merge patch."""
    result = dict(item)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(item.get(key, {}), value) if isinstance(value, dict) else value
    return result


def name_of(item: Json) -> str:
    return item["metadata"]["name"]


def uid_of(item: Json) -> str:
    return item["metadata"]["uid"]


def node_of(pod: Json | None) -> str | None:
    return pod["spec"].get("nodeName") if pod else None


def pool_of(item: Json) -> str:
    return item["metadata"].get("labels", {}).get(POOL_LABEL, DEFAULT_POOL)


def group_of(pod: Json) -> str | None:
    return pod["metadata"].get("annotations", {}).get("pod-group-name")


def job_of(pod: Json) -> str:
    return group_of(pod) or name_of(pod)


def queue_of(pod: Json) -> str:
    """As its label says. A PodGroup names that of its pods."""
    return pod["metadata"].get("labels", {}).get(QUEUE_LABEL, "")


def priority_of(pod: Json) -> int:
    return pod["spec"].get("priority", 0)


def quota_of(queue: Json | None) -> float:
    return queue["spec"]["resources"]["gpu"]["quota"] if queue else 0


def is_ours(pod: Json) -> bool:
    return pod["spec"]["schedulerName"] == "headrace"


def is_leaving(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def _plural(kind: str) -> str:
    return kind.lower() + ("es" if kind.endswith("s") else "s")
