"""A small synchronous Kubernetes client on plain dicts, independent of the code under test."""

import builtins
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus

import orjson

from testbed.control_plane import ADMIN, ControlPlane
from testbed.manifests import Json

REQUESTS_IN_FLIGHT = 16
# No kubelet is there to end a graceful deletion.
AT_ONCE = {"gracePeriodSeconds": 0}
WIPED_KINDS = (
    "Pod",
    "PodDisruptionBudget",
    "PersistentVolumeClaim",
    "PersistentVolume",
    "StorageClass",
    "Node",
    "Event",
)
BUILT_IN_NAMESPACES = {"default", "kube-system", "kube-public", "kube-node-lease"}


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Resource:
    api_version: str
    plural: str
    namespaced: bool

    def path(self, namespace: str | None = None, *rest: str) -> str:
        scope = ("namespaces", namespace) if self.namespaced and namespace else ()
        return "/".join((_group_path(self.api_version), *scope, self.plural, *filter(None, rest)))


class Api:
    """Knows every kind that the server does. `namespace` is ignored for cluster-wide kinds."""

    def __init__(self, plane: ControlPlane, user: str = ADMIN) -> None:
        self._http = plane.connect(user, REQUESTS_IN_FLIGHT)

    def create(self, *objects: Json, ordered: bool = False) -> builtins.list[Json]:
        """Create objects, many at a time unless `ordered`, and return them as stored."""
        paths = [self._resources[item["kind"]].path(_namespace(item)) for item in objects]
        with ThreadPoolExecutor(1 if ordered else REQUESTS_IN_FLIGHT) as pool:
            return [*pool.map(lambda path, item: self.request("POST", path, item), paths, objects)]

    def get(self, kind: str, name: str, namespace: str = "default") -> Json:
        return self.request("GET", self._resources[kind].path(namespace, name))

    def list(self, kind: str) -> builtins.list[Json]:
        """Every object of a kind, in all namespaces."""
        resource = self._resources[kind]
        header = {"apiVersion": resource.api_version, "kind": kind}  # Lists leave these out.
        return [header | item for item in self.request("GET", resource.path())["items"]]

    def patch(
        self, kind: str, name: str, body: Json, namespace: str = "default", subresource: str = ""
    ) -> Json:
        """Apply a JSON merge patch."""
        return self.request("PATCH", self._resources[kind].path(namespace, name, subresource), body)

    def delete(self, kind: str, name: str, namespace: str = "default", grace: int = 0) -> None:
        """Delete an object. With some `grace`, a bound pod stays terminating."""
        path = self._resources[kind].path(namespace, name)
        self.request("DELETE", path, {"gracePeriodSeconds": grace})

    def wipe(self) -> None:
        """Remove whatever a scheduler would see, so that one server can serve many tests."""
        for kind in WIPED_KINDS:
            self._delete_all(kind)
        for name in self._names("PriorityClass"):
            if not name.startswith("system-"):
                self.delete("PriorityClass", name)
        for name in self._names("Namespace") - BUILT_IN_NAMESPACES:
            self._delete_namespace(name)

    def request(self, method: str, path: str, body: Json | None = None) -> Json:
        media_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        reply = self._http.request(
            method,
            path,
            body=None if body is None else orjson.dumps(body),
            headers={**self._http.headers, "Content-Type": media_type},
        )
        if reply.status >= HTTPStatus.BAD_REQUEST:
            raise ApiError(reply.status, f"{method} {path}: {reply.status} {reply.data.decode()}")
        document: Json = orjson.loads(reply.data)
        return document

    @cached_property
    def _resources(self) -> dict[str, Resource]:
        groups = self.request("GET", "/apis")["groups"]
        # The core group goes last, so that its Event wins over the one in events.k8s.io.
        api_versions = [*(group["preferredVersion"]["groupVersion"] for group in groups), "v1"]
        return {
            found["kind"]: Resource(api_version, found["name"], found["namespaced"])
            for api_version in api_versions
            for found in self.request("GET", _group_path(api_version))["resources"]
            if "/" not in found["name"]
        }

    def _names(self, kind: str) -> set[str]:
        return {item["metadata"]["name"] for item in self.list(kind)}

    def _delete_all(self, kind: str) -> None:
        items = self.list(kind)
        for item in items:
            if item["metadata"].get("finalizers"):
                release = {"metadata": {"finalizers": None}}
                self.patch(kind, item["metadata"]["name"], release, _namespace(item))
        for namespace in {_namespace(item) for item in items}:
            self.request("DELETE", self._resources[kind].path(namespace), AT_ONCE)

    def _delete_namespace(self, name: str) -> None:
        self.delete("Namespace", name)
        # The namespace controller would do this, and none is running.
        emptied: Json = self.get("Namespace", name) | {"spec": {"finalizers": []}}
        self.request("PUT", self._resources["Namespace"].path(None, name, "finalize"), emptied)


def _group_path(api_version: str) -> str:
    return "/api/v1" if api_version == "v1" else f"/apis/{api_version}"


def _namespace(item: Json) -> str:
    return str(item["metadata"].get("namespace", "default"))
