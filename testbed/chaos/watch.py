"""Every state that the API server's pods pass through, judged without Headrace's code."""

import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import orjson
from urllib3.exceptions import HTTPError

from testbed.api import Api, ApiError
from testbed.control_plane import ControlPlane
from testbed.manifests import GPU, Json
from testbed.waiting import POLL_SECONDS

PODS = "/api/v1/namespaces/default/pods"
# So that the thread soon sees that it is to stop.
WATCH_S = 1


class SeenPod(NamedTuple):
    node: str | None
    gpus: int


class PodWatch:
    def __init__(self, plane: ControlPlane, gpus: Mapping[str, int]) -> None:
        """`gpus` is what each node has."""
        self._api, self._http, self._gpus = Api(plane), plane.connect(), gpus
        self.pods: dict[str, SeenPod] = {}
        """It is replaced and never changed, so other threads may read it."""
        self.overcommits: list[str] = []
        self.is_live = False
        """While it is not, only a deletion could hide an overcommit from the next list."""

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(POLL_SECONDS):
            with suppress(ApiError, HTTPError):
                listed = self._api.request("GET", PODS)
                self._judge({pod["metadata"]["name"]: _seen(pod) for pod in listed["items"]})
                version = listed["metadata"]["resourceVersion"]
                while version and not stop.is_set():
                    version = self._follow(version)
            self.is_live = False

    def _follow(self, version: str) -> str | None:
        """The version to go on from, or None if the server has lost what came after it."""
        query = f"watch=true&resourceVersion={version}&timeoutSeconds={WATCH_S}"
        reply = self._http.request("GET", f"{PODS}?{query}", preload_content=False)
        self.is_live = True
        for line in reply:
            event = orjson.loads(line)
            if event.get("type", "ERROR") == "ERROR":
                reply.drain_conn()
                return None
            pod = event["object"]
            name, version = pod["metadata"]["name"], pod["metadata"]["resourceVersion"]
            pods = self.pods | {name: _seen(pod)}
            if event["type"] == "DELETED":
                del pods[name]
            self._judge(pods)
        return version

    def _judge(self, pods: dict[str, SeenPod]) -> None:
        self.pods = pods
        for node in used_gpus(pods) - Counter(self._gpus):
            tenants = sorted(name for name, pod in pods.items() if pod.node == node)
            self.overcommits.append(f"{node}: {', '.join(tenants)}")


def used_gpus(pods: Mapping[str, SeenPod]) -> Counter[str]:
    return Counter(pod.node for pod in pods.values() if pod.node for _ in range(pod.gpus))


def _seen(pod: Json) -> SeenPod:
    (container,) = pod["spec"]["containers"]
    return SeenPod(pod["spec"].get("nodeName"), int(container["resources"]["limits"][GPU]))
