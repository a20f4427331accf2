"""The API group reports.headrace.io: a list of jobs, and an explanation of each pod."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import orjson
import structlog
from aiohttp import web

from headrace.api import LogReader
from headrace.errors import HeadraceError
from headrace.history.explain.log_search import UnknownNameError
from headrace.kube.api import Api, ApiError
from headrace.listening import Certificate, listening
from headrace.log.cursor import no_progress
from headrace.report_server.access import FrontProxy, User, listable
from headrace.report_server.paths import GROUP_VERSION, ROOT
from headrace.report_server.redaction import namespaces_in, redacted, visible_jobs

# One is answered at a time, since each holds a whole state in memory.
MAX_WAITING_REQUESTS = 16

_RESOURCES = [
    {"name": "joblists", "singularName": "joblist", "kind": "JobList", "namespaced": False},
    {
        "name": "explanations",
        "singularName": "explanation",
        "kind": "Explanation",
        "namespaced": True,
    },
]

_Result = TypeVar("_Result")
logger = structlog.get_logger()


class RefusalError(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Reports:
    def __init__(self, address: str, api: Api, proxy: FrontProxy) -> None:
        self._address, self._api, self._proxy = address, api, proxy
        self._log = LogReader(address, None, no_progress)
        self._thread, self._waiting = ThreadPoolExecutor(1), 0

    def routes(self) -> list[web.RouteDef]:
        handlers = {
            ROOT: self._discovery,
            f"{ROOT}/joblists/all": self._jobs,
            f"{ROOT}/namespaces/{{namespace}}/explanations/{{name}}": self._explanation,
        }
        return [web.get(path, partial(self._answer, each)) for path, each in handlers.items()]

    async def _answer(
        self, handler: Callable[[web.Request, User], Awaitable[object]], request: web.Request
    ) -> web.Response:
        try:
            if (user := self._proxy.user_of(request)) is None:
                raise RefusalError(HTTPStatus.UNAUTHORIZED, "ask through the Kubernetes API server")
            return web.json_response(body=orjson.dumps(await handler(request, user)))
        except RefusalError as refusal:
            return _status(refusal.status, str(refusal))
        except HeadraceError as error:
            return _status(HTTPStatus.BAD_REQUEST, redacted(str(error), ()))
        except ApiError as error:
            logger.warning("could not review a user's access", cause=str(error))
            return _status(HTTPStatus.SERVICE_UNAVAILABLE, "your access could not be checked")

    async def _discovery(self, request: web.Request, user: User) -> object:
        return {
            "apiVersion": "v1",
            "kind": "APIResourceList",
            "groupVersion": GROUP_VERSION,
            "resources": [each | {"verbs": ["get"]} for each in _RESOURCES],
        }

    async def _jobs(self, request: web.Request, user: User) -> object:
        query = request.query
        name, namespaces = query.get("name"), query.getall("namespace", [])
        await self._require(user, [*namespaces, *([name.partition("/")[0]] if name else ())])
        queues, since, ended = query.getall("queue", []), query.get("since"), "all" in query
        rows = await self._read(
            lambda: self._log.jobs(name, all=ended, queue=queues, namespace=namespaces, since=since)
        )
        named = namespaces_in([row["message"] for row in rows]) | {r["namespace"] for r in rows}
        visible = await listable(self._api, user, named)
        rows = visible_jobs(rows, visible)
        for each in (part for row in rows for part in (row, *row.get("jobs", ()))):
            each["message"] = redacted(each["message"], visible)
        return {"jobs": rows}

    async def _explanation(self, request: web.Request, user: User) -> object:
        namespace, query = request.match_info["namespace"], request.query
        await self._require(user, [namespace])
        name = f"{namespace}/{request.match_info['name']}"
        found = await self._read(partial(self._explain, name, query.get("at"), "job" in query))
        visible = await listable(self._api, user, namespaces_in(found))
        return redacted(found, visible, _resources_in(found))

    def _explain(self, name: str, at: str | None, as_job: bool) -> dict[str, Any]:
        for pool in self._log.pools():
            try:
                return LogReader(self._address, pool, no_progress).explain(name, at, job=as_job)
            except UnknownNameError:
                continue
        # Without the near names, which may be from any namespace.
        raise RefusalError(HTTPStatus.NOT_FOUND, f"the log has no pod, job or workload {name}")

    async def _require(self, user: User, namespaces: list[str]) -> None:
        for namespace in sorted(set(namespaces) - await listable(self._api, user, namespaces)):
            message = f'User "{user["user"]}" cannot list pods in the namespace "{namespace}"'
            raise RefusalError(HTTPStatus.FORBIDDEN, message)

    async def _read(self, question: Callable[[], _Result]) -> _Result:
        if self._waiting >= MAX_WAITING_REQUESTS:
            message = f"{MAX_WAITING_REQUESTS} questions are waiting already; try again shortly"
            raise RefusalError(HTTPStatus.TOO_MANY_REQUESTS, message)
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, question)
        finally:
            self._waiting -= 1


def _resources_in(explanation: dict[str, Any]) -> set[str]:
    """Those that the pod lacks, whose names may look like a pod's."""
    counts = (explanation.get(part, {}).get("nodes", {}) for part in ("waiting", "placement"))
    failures = (failure for each in counts for failure in each.get("failed", ()))
    return {each["subject"] for each in failures if each["constraint"] == "Resource"}


def _status(status: HTTPStatus, message: str) -> web.Response:
    """As kubectl expects an error."""
    reason = status.phrase.replace(" ", "")
    fields = {"status": "Failure", "message": message, "reason": reason, "code": status.value}
    return web.json_response({"apiVersion": "v1", "kind": "Status", **fields}, status=status)


async def _health(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


@asynccontextmanager
async def serving(
    address: str, api: Api, tls_files: tuple[Path, Path], host: str, port: int
) -> AsyncIterator[None]:
    proxy = await FrontProxy.read(api)
    certificate, app = Certificate(*tls_files, client_authority=proxy.authority), web.Application()
    app.add_routes([web.get("/healthz", _health), *Reports(address, api, proxy).routes()])
    async with listening(app, host, port, "--host and --port", certificate.context):
        logger.info("serving reports", host=host, port=port)
        yield
