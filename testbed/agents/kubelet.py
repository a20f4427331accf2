"""The part of a kubelet that device plugins see. An emulated agent is a subclass."""

import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from http import HTTPStatus

from testbed.api import Api, ApiError
from testbed.manifests import Json

ROUND_SECONDS = 0.05


class AllocateError(Exception):
    """The plugin's refusal, which fails the pod for good."""


class Kubelet:
    """Runs the pods of one node, which the test or the subclass creates.

    By itself it serves whole cards, replicas and static MIG, which need only counting.
    """

    def __init__(self, api: Api, node: str) -> None:
        self.api, self.node = api, node
        self.violations: list[str] = []
        """What the scheduler did wrong. Tests assert that there is nothing."""
        self.grants: dict[str, dict[str, Json]] = {}
        """What `allocate` returned, by the names of the pod and the container."""
        self.admitted: dict[str, Json] = {}
        """The pods that hold devices, by UID."""
        self.paused = False
        """New pods wait, as on a slow node. They are then admitted in order of creation."""
        self.rejects: set[str] = set()
        """The names of pods to turn away before any plugin is called, as under disk pressure."""
        self.pulling: set[str] = set()
        """The names of pods that are admitted, but do not start yet."""
        self._seen: set[str] = set()
        self._started: set[str] = set()

    def serves(self, resource: str) -> bool:
        """Whether a device plugin has registered this resource."""
        return resource.startswith("nvidia.com/")

    def allocate(self, resource: str, count: int) -> Json:
        """The plugin's Allocate, which is not told the pod. It may raise `AllocateError`."""
        return {resource: count}

    def start(self, pod: Json) -> None:
        """Called just before an admitted pod runs. It may raise `AllocateError`."""

    def release(self, pod: Json) -> None:
        """Called when an admitted pod has ended or gone."""

    def tick(self) -> None:
        """Called in every round, for an agent's own loops. It must not wait for anything."""

    def violation(self, what: str) -> AllocateError:
        """Record it. The result is for a caller that must also fail the pod."""
        self.violations.append(what)
        return AllocateError(what)

    def pods(self) -> list[Json]:
        path = f"/api/v1/pods?fieldSelector=spec.nodeName%3D{self.node}"
        return list(self.api.request("GET", path)["items"])

    def annotate(self, pod: Json, annotations: Json) -> None:
        self._patch(pod, {"metadata": {"annotations": annotations}})

    def step(self, pods: list[Json] | None = None) -> None:
        """One round. A test may call it by hand, in the place of `kubelets`."""
        pods = self.pods() if pods is None else pods
        live = {_uid(pod): pod for pod in pods if _is_live(pod)}
        for uid in self.admitted.keys() - live.keys():
            self.release(self.admitted.pop(uid))
        for pod in pods:
            if "deletionTimestamp" in pod["metadata"]:
                self._finish_deleting(pod)
        self.tick()
        for pod in sorted(live.values(), key=lambda pod: pod["metadata"]["creationTimestamp"]):
            with unless_gone():
                self._advance(pod)

    def _advance(self, pod: Json) -> None:
        uid, name = _uid(pod), pod["metadata"]["name"]
        try:
            if uid not in self._seen and not self.paused:
                self._seen.add(uid)
                self._admit(pod)
            if uid in self.admitted.keys() - self._started and name not in self.pulling:
                self._started.add(uid)
                self.start(pod)
                ready = [{"type": kind, "status": "True"} for kind in ("PodScheduled", "Ready")]
                # A kubelet keeps the conditions that are not its own.
                others = [c for c in pod["status"].get("conditions", ()) if "/" in c["type"]]
                self._set_status(pod, phase="Running", conditions=ready + others)
        except AllocateError as error:
            message = f"Allocate failed due to {error}, which is unexpected"
            self._set_status(
                pod, phase="Failed", reason="UnexpectedAdmissionError", message=message
            )

    def _admit(self, pod: Json) -> None:
        name = pod["metadata"]["name"]
        if name in self.rejects:
            self._set_status(pod, phase="Failed", reason="Evicted", message="DiskPressure")
            return
        self._check_room(pod)
        grants = self.grants[name] = {}
        for container in containers(pod):
            for resource, count in limits(container).items():
                if self.serves(resource):
                    grant = self.allocate(resource, count)
                    grants[container["name"]] = grants.get(container["name"], {}) | grant
        self.admitted[_uid(pod)] = pod
        self._set_status(pod, startTime=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"))

    def _check_room(self, pod: Json) -> None:
        allocatable = self.api.get("Node", self.node)["status"]["allocatable"]
        used = sum(map(devices, self.admitted.values()), Counter[str]())
        for resource, count in devices(pod).items():
            free = quantity(allocatable.get(resource, "0")) - used[resource]
            if self.serves(resource) and count > free:
                shortage = (
                    f"{pod['metadata']['name']} wants {count} {resource}, and {free} are free"
                )
                raise self.violation(shortage)

    def _finish_deleting(self, pod: Json) -> None:
        metadata = pod["metadata"]
        path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": _uid(pod)}}
        with unless_gone():
            self.api.request("DELETE", path, options)

    def _set_status(self, pod: Json, **status: object) -> None:
        self._patch(pod, {"status": status}, "status")

    def _patch(self, pod: Json, body: Json, subresource: str = "") -> None:
        metadata = pod["metadata"]
        self.api.patch("Pod", metadata["name"], body, metadata["namespace"], subresource)


@contextmanager
def kubelets(*agents: Kubelet) -> Iterator[None]:
    """Run these in one thread for the length of a block, which fails if one of them did."""
    stop = threading.Event()

    def run() -> None:
        while not stop.wait(ROUND_SECONDS):
            pods = agents[0].api.list("Pod")
            for agent in agents:
                agent.step([pod for pod in pods if pod["spec"].get("nodeName") == agent.node])

    with ThreadPoolExecutor(1) as pool:
        rounds = pool.submit(run)
        try:
            yield
        finally:
            stop.set()
            rounds.result()


def containers(pod: Json) -> list[Json]:
    """In the order in which a kubelet allocates their devices."""
    return [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]


def limits(container: Json) -> Counter[str]:
    """Its extended resources."""
    stated = container.get("resources", {}).get("limits", {})
    return +Counter({name: quantity(text) for name, text in stated.items() if "/" in name})


def devices(pod: Json) -> Counter[str]:
    """What a pod holds at its peak: later containers reuse an ended init container's devices."""
    lasting, peak = Counter[str](), Counter[str]()
    for container in pod["spec"].get("initContainers", ()):
        peak |= lasting + limits(container)
        if container.get("restartPolicy") == "Always":
            lasting += limits(container)
    return peak | sum(map(limits, pod["spec"]["containers"]), lasting)


def quantity(text: str) -> int:
    """A count, which the API server writes as `3k` if it is 3000."""
    return int(text.replace("k", "000"))


def _uid(pod: Json) -> str:
    return str(pod["metadata"]["uid"])


def _is_live(pod: Json) -> bool:
    ended = pod["status"]["phase"] in ("Succeeded", "Failed")
    return not ended and "deletionTimestamp" not in pod["metadata"]


@contextmanager
def unless_gone() -> Iterator[None]:
    """Pass over a write to an object that is no longer there, or no longer as it was read."""
    try:
        yield
    except ApiError as error:
        if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            raise
