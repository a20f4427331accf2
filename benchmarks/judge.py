"""What a scheduler did, as the API server saw it. Nothing here trusts the scheduler."""

import threading
import time
from collections import Counter

import orjson

from testbed import dra
from testbed.api import Api
from testbed.control_plane import ControlPlane
from testbed.manifests import GPU, Json

PODS = "/api/v1/namespaces/default/pods"
EVENTS = "/api/v1/namespaces/default/events"


class BindWatch:
    """Notes when each pod is first seen with a node, from now until the API server stops."""

    def __init__(self, plane: ControlPlane) -> None:
        self.bound_at: dict[str, float] = {}
        self._failure: Exception | None = None
        self._http = plane.connect()
        page = self._http.request("GET", f"{PODS}?limit=1").json()
        self._version = page["metadata"]["resourceVersion"]
        threading.Thread(target=self._watch, daemon=True).start()

    def count(self) -> int:
        if self._failure:
            raise RuntimeError("the watch on pods failed") from self._failure
        return len(self.bound_at)

    def _watch(self) -> None:
        try:
            # The server closes a watch that falls behind, so resume it.
            while True:
                path = f"{PODS}?watch=1&resourceVersion={self._version}"
                for line in self._http.request("GET", path, preload_content=False, timeout=None):
                    self._note(orjson.loads(line))
        except Exception as failure:
            self._failure = failure

    def _note(self, change: Json) -> None:
        if change["type"] == "ERROR":
            raise RuntimeError(change["object"]["message"])
        pod = change["object"]
        self._version = pod["metadata"]["resourceVersion"]
        if pod["spec"].get("nodeName"):
            self.bound_at.setdefault(pod["metadata"]["name"], time.monotonic())


def count_events(api: Api) -> int:
    """Count with a page of one, which is cheap enough to poll during a heat."""
    page = api.request("GET", f"{EVENTS}?limit=1")
    return len(page["items"]) + int(page["metadata"].get("remainingItemCount", 0))


def count_scheduled_events(api: Api) -> int:
    """The number of pods that have a `Scheduled` Event."""
    events = api.request("GET", f"{EVENTS}?fieldSelector=reason=Scheduled")["items"]
    return len({event["involvedObject"]["name"] for event in events})


def gpus_used(pods: list[Json]) -> Counter[str]:
    used: Counter[str] = Counter()
    for pod in pods:
        if node := pod["spec"].get("nodeName"):
            for container in pod["spec"]["containers"]:
                used[node] += int(container["resources"]["requests"].get(GPU, 0))
    return used


def badly_allocated(pods: list[Json], claims: list[Json]) -> set[str]:
    """Nodes with a device in two claims, or a pod whose claim holds no device of theirs for it."""
    by_name = {claim["metadata"]["name"]: claim for claim in claims}
    nodes = {pool for _, pool, *_ in dra.doubled(claims)}
    for pod in pods:
        for claim in map(by_name.get, dra.claim_names(pod)):
            node, is_reserved = (
                pod["spec"]["nodeName"],
                pod["metadata"]["uid"] in dra.consumers(claim),
            )
            if not is_reserved or [each["pool"] for each in dra.results(claim)] != [node]:
                nodes.add(node)
    return nodes


def overcommitted(nodes: list[Json], used: Counter[str]) -> list[str]:
    """Nodes that were given more GPUs than they have. A node that does not exist has none."""
    room = {
        node["metadata"]["name"]: int(node["status"]["allocatable"].get(GPU, 0)) for node in nodes
    }
    return sorted(name for name, gpus in used.items() if gpus > room.get(name, 0))
