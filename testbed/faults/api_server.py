"""The calls that the roles make, answered as a real API server would. It has one namespace."""

import re
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import lru_cache
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import parse_qsl

from testbed import dra
from testbed.faults.store import CLAIMS, ENDED, Store, is_leaving, merged, name_of, node_of
from testbed.manifests import Json

CUSTOM_RESOURCES = {"scheduling.run.ai/v2": "queues", "scheduling.run.ai/v2alpha2": "podgroups"}

_PATH = re.compile(
    r"/(?:api/v1|apis/(?P<version>[^/]+/[^/]+))(?:/namespaces/[^/]+(?=/))?"
    r"(?:/(?P<resource>[^/]+))?(?:/(?P<name>[^/]+))?(?:/(?P<part>[^/]+))?"
)

Answer = tuple[int, Json]


class Request(NamedTuple):
    method: str
    query: dict[str, str]
    body: Json
    version: str | None = None
    resource: str | None = None
    name: str | None = None
    part: str | None = None

    @classmethod
    def of(cls, method: str, url: str, body: Json | None) -> "Request":
        query, parts = _parsed(url)
        return cls(method, query, body or {}, **parts)

    def selects(self, item: Json) -> bool:
        """The binder asks for pods that have some label, and for the live pods of a node."""
        if label := self.query.get("labelSelector"):
            return label in item["metadata"].get("labels", {})
        if fields := self.query.get("fieldSelector"):
            on_node = fields.startswith(f"spec.nodeName={node_of(item)},")
            return on_node and item["status"]["phase"] not in ENDED
        return True


class ApiServer:
    def __init__(self, store: Store, on_eviction: Callable[[Json], None]) -> None:
        self.store, self._on_eviction = store, on_eviction
        self.webhook: Callable[[Request], str | None] = lambda _: None
        """Why a Binding, an Eviction or an allocation is denied, if it is."""
        self.broken = Counter[str]()
        """The custom resources that cannot be read for now. Open watches go on."""
        self.intercept: Callable[[Request], Awaitable[None]] | None = None
        """May hold a process up as it is about to send one."""

    def answer(self, request: Request) -> Answer:
        if request.resource is None:
            has_dra = bool(self.store.objects["deviceclasses"])
            return _discovery(request.version, has_dra)
        if self.broken[request.resource]:
            return _refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "its conversion webhook is down")
        stored = self.store.objects[request.resource]
        if request.name is None:
            return self._create(request) if request.method == "POST" else self._list(request)
        allocates = request.method == "PUT" and "allocation" in request.body["status"]
        if (request.method == "POST" or allocates) and (denial := self.webhook(request)):
            return _refusal(HTTPStatus.FORBIDDEN, denial)
        if (item := stored.get(request.name)) is None:
            return _refusal(HTTPStatus.NOT_FOUND, f'"{request.name}" not found')
        if request.method == "GET":
            return HTTPStatus.OK, item
        if not _meets_preconditions(item, request.body):
            return _refusal(HTTPStatus.CONFLICT, "the object has been modified")
        return self._change(request, item)

    def _change(self, request: Request, item: Json) -> Answer:
        match request.method, request.part:
            case "POST", "binding":
                return self._bind(item, request.body)
            case "POST", "eviction":
                self._on_eviction(item)
                target = {"type": "DisruptionTarget", "status": "True"}
                self.store.update("pods", request.name, {"status": {"conditions": [target]}})
                self.store.delete_pod(request.name)
                return HTTPStatus.CREATED, {}
            case "PUT", "status":
                return self._put_claim_status(item, merged({}, request.body["status"]))
            case "DELETE", None if not item["metadata"].get("finalizers"):
                self.store.remove(request.resource, request.name)
                return HTTPStatus.OK, {}
            case "DELETE", None:
                changes = {"metadata": {"deletionTimestamp": item["metadata"]["creationTimestamp"]}}
                return HTTPStatus.OK, self.store.put(request.resource, merged(item, changes))
            case "PATCH", _:
                return HTTPStatus.OK, self.store.put(request.resource, merged(item, request.body))
        raise NotImplementedError(f"the simulation has no answer to {request}")

    def _put_claim_status(self, claim: Json, status: Json) -> Answer:
        """Whether its devices are free, or even exist, is not asked."""
        old, new = claim.get("status", {}).get("allocation"), status.get("allocation")
        if (old and new and old != new) or (status.get("reservedFor") and not new):
            return _refusal(HTTPStatus.UNPROCESSABLE_ENTITY, "the status is invalid")
        return HTTPStatus.OK, self.store.put(CLAIMS, claim | {"status": status})

    def _list(self, request: Request) -> Answer:
        if int(request.query.get("resourceVersion") or 0) > self.store.version:
            status, body = _refusal(HTTPStatus.GATEWAY_TIMEOUT, "Too large resource version")
            return status, body | {"details": {"causes": [{"reason": "ResourceVersionTooLarge"}]}}
        stored = self.store.objects[request.resource]
        items = [item for _, item in sorted(stored.items()) if request.selects(item)]
        metadata = {"resourceVersion": str(self.store.version)}
        return HTTPStatus.OK, {"metadata": metadata, "items": items}

    def _create(self, request: Request) -> Answer:
        if name_of(request.body) in self.store.objects[request.resource]:
            return _refusal(HTTPStatus.CONFLICT, "it already exists")
        return HTTPStatus.CREATED, self.store.create(request.body, request.resource)

    def _bind(self, pod: Json, binding: Json) -> Answer:
        """Whether the node has room, or even exists, is not asked."""
        if node_of(pod) or is_leaving(pod):
            return _refusal(HTTPStatus.CONFLICT, "the pod has a node, or is being deleted")
        changes = {
            "metadata": {"annotations": binding["metadata"].get("annotations", {})},
            "spec": {"nodeName": binding["target"]["name"]},
        }
        self.store.update("pods", name_of(pod), changes)
        return HTTPStatus.CREATED, {}


@lru_cache(maxsize=1024)
def _parsed(url: str) -> tuple[dict[str, str], dict[str, str]]:
    path, _, query = url.partition("?")
    return dict(parse_qsl(query)), {} if path == "/apis" else _PATH.fullmatch(path).groupdict()


def _meets_preconditions(item: Json, body: Json) -> bool:
    stated = body.get("deleteOptions", body).get("preconditions") or body.get("metadata", {})
    actual = item["metadata"]
    return all(stated.get(key) in (None, "", actual[key]) for key in ("uid", "resourceVersion"))


def _discovery(version: str | None, has_dra: bool) -> Answer:
    if has_dra and version == dra.VERSION:
        served = (CLAIMS, "deviceclasses", "resourceslices")
        return HTTPStatus.OK, {"resources": [{"name": each} for each in served]}
    if version is None:
        versions = [{"groupVersion": each} for each in CUSTOM_RESOURCES]
        return HTTPStatus.OK, {"groups": [{"name": "scheduling.run.ai", "versions": versions}]}
    if version not in CUSTOM_RESOURCES:
        return _refusal(HTTPStatus.NOT_FOUND, "no such group")
    return HTTPStatus.OK, {"resources": [{"name": CUSTOM_RESOURCES[version]}]}


def _refusal(status: int, message: str) -> Answer:
    return status, {"kind": "Status", "message": message}
