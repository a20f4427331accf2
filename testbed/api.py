"""A small synchronous Kubernetes client on plain dicts, independent of the code under test."""

import builtins
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus

import orjson

from testbed.control_plane import ADMIN, ControlPlane
from testbed.manifests import Json

REQUESTS_IN_FLIGHT = 16
# Where several groups have a kind, its bare name means the one in these.
USUAL_GROUPS = ("", "scheduling.run.ai")


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Resource:
    kind: str
    api_version: str
    plural: str
    namespaced: bool

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def path(self, namespace: str | None = None, *rest: str) -> str:
        scope = ("namespaces", namespace) if self.namespaced and namespace else ()
        return "/".join((_group_path(self.api_version), *scope, self.plural, *filter(None, rest)))


class Api:
    """Knows every kind that the server does. `namespace` is ignored for cluster-wide kinds.

    A kind may be given with its group, as in `PodGroup.scheduling.volcano.sh`.
    """

    def __init__(self, plane: ControlPlane, user: str = ADMIN) -> None:
        self._http = plane.connect(user, REQUESTS_IN_FLIGHT)
        self._known: builtins.list[Resource] = []

    def create(self, *objects: Json, ordered: bool = False) -> builtins.list[Json]:
        """Create objects, many at a time unless `ordered`, and return them as stored."""
        paths = [
            self._resource(item["kind"], item.get("apiVersion")).path(_namespace(item))
            for item in objects
        ]
        with ThreadPoolExecutor(1 if ordered else REQUESTS_IN_FLIGHT) as pool:
            return [*pool.map(lambda path, item: self.request("POST", path, item), paths, objects)]

    def get(self, kind: str, name: str, namespace: str = "default") -> Json:
        return self.request("GET", self._resource(kind).path(namespace, name))

    def list(self, kind: str) -> builtins.list[Json]:
        """Every object of a kind, in all namespaces."""
        resource = self._resource(kind)
        header = {
            "apiVersion": resource.api_version,
            "kind": resource.kind,
        }  # Lists leave these out.
        return [header | item for item in self.request("GET", resource.path())["items"]]

    def patch(
        self, kind: str, name: str, body: Json, namespace: str = "default", subresource: str = ""
    ) -> Json:
        """Apply a JSON merge patch."""
        return self.request("PATCH", self._resource(kind).path(namespace, name, subresource), body)

    def delete(self, kind: str, name: str, namespace: str = "default", grace: int = 0) -> None:
        """Delete an object. With some `grace`, a bound pod stays terminating."""
        path = self._resource(kind).path(namespace, name)
        self.request("DELETE", path, {"gracePeriodSeconds": grace})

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

    def discover(self) -> builtins.list[Resource]:
        """Ask again what is served. Each group's preferred version comes first."""
        groups = self.request("GET", "/apis")["groups"]
        versions = ["v1", *(each["groupVersion"] for group in groups for each in group["versions"])]
        found = [resource for version in versions for resource in self._served_in(version)]
        self._known = sorted(found, key=lambda resource: resource.group not in USUAL_GROUPS)
        return self._known

    def _served_in(self, api_version: str) -> builtins.list[Resource]:
        try:
            listed = self.request("GET", _group_path(api_version))["resources"]
        except ApiError as error:
            # The list of groups lags behind a CRD that is being removed.
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return []
        return [
            Resource(each["kind"], api_version, each["name"], each["namespaced"])
            for each in listed
            if "/" not in each["name"]
        ]

    def _resource(self, kind: str, api_version: str | None = None) -> Resource:
        for known in (lambda: self._known, self.discover):
            for each in known():
                named = kind in (each.kind, f"{each.kind}.{each.group}")
                if named and api_version in (None, each.api_version):
                    return each
        raise KeyError(f"the server does not serve {kind}")


def _group_path(api_version: str) -> str:
    return "/api/v1" if api_version == "v1" else f"/apis/{api_version}"


def _namespace(item: Json) -> str:
    return str(item["metadata"].get("namespace", "default"))
