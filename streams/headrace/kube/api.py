"""Raw calls to the API server, and the paths of its objects.

The `kubernetes` package's typed calls cost several times the CPU, and its bind raises on success.
"""

import asyncio
import copy
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import aiohttp
import orjson

from headrace.kube.credentials import Access, Credentials, Kubeconfig
from headrace.kube.liveness import Liveness

Json = dict[str, Any]

CONNECT_TIMEOUT_S = 10
# Above the server's own limit on a call.
CALL_TIMEOUT_S = 75
# A watch is given up once it has been silent for this much longer than it was to last.
WATCH_OVERRUN_S = 5
MAX_MESSAGE_CHARS = 500
# A watch's line is a whole object, and JSON may take six bytes for each of etcd's 1.5 MiB.
READ_BUFFER_BYTES = 16 * 2**20

JSON = "application/json"
STRATEGIC = "application/strategic-merge-patch+json"
# The only one of the two that custom resources take. It replaces lists whole.
MERGE = "application/merge-patch+json"
PROTOBUF = "application/vnd.kubernetes.protobuf"

_CALL_TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, total=CALL_TIMEOUT_S)
_TRY_AGAIN = (401, 429)


class ApiError(Exception):
    """The server could not be reached, or gave an answer that the caller has no use for."""

    def __init__(self, message: str, status: int | None = None, details: Json | None = None):
        super().__init__(message)
        self.status, self.details = status, details or {}

    def cause(self, reason: str) -> str | None:
        """What the server says of this cause, if it gives it."""
        for each in self.details.get("causes") or ():
            if each.get("reason") == reason:
                return str(each.get("message", reason))[:MAX_MESSAGE_CHARS]
        return None

    @property
    def is_outage(self) -> bool:
        """It says nothing of the call itself, which is worth making again."""
        return self.status is None or self.status in _TRY_AGAIN

    @property
    def is_refusal(self) -> bool:
        return not self.is_outage and (self.status or 0) < 500


class Reply(NamedTuple):
    status: int
    body: bytes
    date: str = ""

    @property
    def date_ms(self) -> int | None:
        """The server's clock as it answered, to the second below."""
        parts = parsedate_tz(self.date)
        return mktime_tz(parts) * 1000 if parts else None

    @property
    def ok(self) -> bool:
        return self.status < 300

    @property
    def message(self) -> str:
        """What a refusal says."""
        return str(self._refusal.get("message", f"HTTP {self.status}"))[:MAX_MESSAGE_CHARS]

    @property
    def _refusal(self) -> Json:
        try:
            return _decode(self.body)
        except ApiError:
            # A proxy's is not a Status object.
            return {}

    def raise_for_status(self) -> None:
        if not self.ok:
            details = self._refusal.get("details")
            raise ApiError(self.message, self.status, details if isinstance(details, dict) else {})

    def json(self) -> Json:
        self.raise_for_status()
        return _decode(self.body)


class Api:
    _last_date = "", 0
    """The last answer's `Date`, and the second that this host's clock then showed."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials, access = credentials, credentials.current()
        self.host, self.namespace = access.host, access.namespace
        self.transport = aiohttp.ClientSession(
            # The binder bounds its own calls, and a watch must never wait for a free connection.
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=READ_BUFFER_BYTES,
        )
        self._slot: AbstractAsyncContextManager[None] = nullcontext()
        self.liveness = Liveness()

    def limited(self, calls: int) -> "Api":
        """A client on the same connections that makes no more than so many calls at once."""
        limited = copy.copy(self)
        limited._slot = asyncio.Semaphore(calls)
        return limited

    def server_time_ns(self) -> int:
        """Within a second or two of the server's clock, if it has just answered a call."""
        date, local_s = self._last_date
        ahead_s = mktime_tz(parts) - local_s if (parts := parsedate_tz(date)) else 0
        return time.time_ns() + ahead_s * 10**9

    async def get(self, path: str, **query: str | int) -> Reply:
        return await self.call("GET", f"{path}?{urlencode(query)}" if query else path)

    async def find(self, path: str) -> Json | None:
        reply = await self.get(path)
        return None if reply.status == 404 else reply.json()

    async def items(self, path: str, **query: str | int) -> list[Json]:
        """A list in one piece, so for selections that are known to be short."""
        return (await self.get(path, **query)).json().get("items") or []

    async def post(self, path: str, body: Json) -> Reply:
        return await self.call("POST", path, body)

    async def patch(self, path: str, seen: Json, changes: Json, style: str = STRATEGIC) -> bool:
        """Change the object if it is still as it was seen. False means that it is not."""
        unchanged = {key: seen["metadata"][key] for key in ("uid", "resourceVersion")}
        body = changes | {"metadata": changes.get("metadata", {}) | unchanged}
        return _took_effect(await self.call("PATCH", path, body, style))

    async def delete(self, path: str, uid: str) -> bool:
        """Delete this very object, and never a namesake. False means that it is gone."""
        return _took_effect(await self.call("DELETE", path, {"preconditions": {"uid": uid}}))

    @asynccontextmanager
    async def watch(
        self, path: str, seconds: int, **query: str | int
    ) -> AsyncIterator[AsyncGenerator[Json]]:
        """The server ends it after so many `seconds`."""

        async def events() -> AsyncGenerator[Json]:
            async for line in response.content:
                self.liveness.note_answer()
                yield _decode(line)

        query = {"watch": 1, **query, "timeoutSeconds": seconds}
        silence_s = seconds + WATCH_OVERRUN_S
        limit = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=silence_s)
        with _translated():
            response = await self._send("GET", f"{path}?{urlencode(query)}", limit)
            async with response:
                if response.status != 200:
                    Reply(response.status, await response.read()).raise_for_status()
                with self.liveness.guarding(lambda error: response.content.set_exception(error)):
                    yield events()

    async def call(
        self, method: str, path: str, body: Json | bytes | None = None, content: str = JSON
    ) -> Reply:
        """`content` is the type of the body, or for a GET that of the answer."""
        with _translated():
            async with (
                self._slot,
                await self._send(method, path, _CALL_TIMEOUT, body, content) as response,
            ):
                date = response.headers.get("Date", "")
                self._last_date = date, int(time.time())
                reply = Reply(response.status, await response.read(), date)
        if reply.status in _TRY_AGAIN:
            reply.raise_for_status()
        return reply

    async def _send(
        self,
        method: str,
        path: str,
        limit: aiohttp.ClientTimeout,
        body: Json | bytes | None = None,
        content: str = JSON,
    ) -> aiohttp.ClientResponse:
        headers = {"User-Agent": "headrace", "Accept-Encoding": "identity", "Content-Type": content}
        if content == PROTOBUF:
            headers["Accept"] = content if method == "GET" else JSON

        async def attempt(access: Access) -> aiohttp.ClientResponse:
            return await self.transport.request(
                method,
                self.host + path,
                headers=[*headers.items(), *access.headers],
                data=orjson.dumps(body) if isinstance(body, dict) else body,
                timeout=limit,
                proxy=access.proxy,
                ssl=access.tls,
                server_hostname=access.tls_server_name,
            )

        response = await attempt(access := self._credentials.current())
        self.liveness.note_answer()
        if response.status == 401:
            await response.read()
            # The call was refused before it had any effect, so making it again is safe.
            if await self._credentials.replace(access):
                return await attempt(self._credentials.current())
        return response


@asynccontextmanager
async def connect(kubeconfig: str | None, context: str | None) -> AsyncIterator[Api]:
    api = Api(Credentials(Kubeconfig(kubeconfig, context)))

    async def ping() -> None:
        # Flow control exempts this path, so an overloaded server answers too. Any status will do.
        with suppress(ApiError):
            await api.get("/livez")

    monitor = asyncio.create_task(api.liveness.run(ping))
    try:
        yield api
    finally:
        monitor.cancel()
        await api.transport.close()


def group_version(api_version: str) -> str:
    return f"/{'apis' if '/' in api_version else 'api'}/{api_version}"


def collection(api_version: str, resource: str) -> str:
    return f"{group_version(api_version)}/{resource}"


def cluster_scoped(resource: str, name: str, api_version: str = "v1") -> str:
    return f"{collection(api_version, resource)}/{quote(name, safe='')}"


def namespaced(resource: str, key: str, api_version: str = "v1") -> str:
    """`key` is `namespace/name`."""
    namespace, _, name = key.partition("/")
    scope = cluster_scoped("namespaces", namespace, api_version)
    return f"{scope}/{resource}/{quote(name, safe='')}"


async def pods_on(api: Api, node: str) -> list[Json]:
    """Those that are bound to it and have not ended. Terminating ones are among them."""
    selector = f"spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed"
    return await api.items(collection("v1", "pods"), fieldSelector=selector)


async def patch_pod_status(api: Api, pod: Json, changes: Json, style: str = STRATEGIC) -> bool:
    """The subresource takes labels, annotations and finalizers too, but no change to the spec."""
    key = f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
    return await api.patch(f"{namespaced('pods', key)}/status", pod, changes, style)


def _took_effect(reply: Reply) -> bool:
    if reply.status not in (404, 409):
        reply.raise_for_status()
    return reply.ok


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError) as error:
        raise ApiError(str(error) or "it did not answer in time") from None


def _decode(body: bytes) -> Json:
    try:
        decoded = orjson.loads(body)
    except orjson.JSONDecodeError:
        decoded = None
    if not isinstance(decoded, dict):
        raise ApiError("its answer was cut short, or is not a JSON object")
    return decoded
