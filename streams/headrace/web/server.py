"""Serving the page and its API over HTTP, to this machine alone or to whoever has the token."""

import re
from base64 import b64decode
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from hashlib import sha256
from hmac import compare_digest
from http import HTTPStatus
from ipaddress import ip_address
from pathlib import Path

import orjson
from aiohttp import web

from headrace.errors import HeadraceError
from headrace.history.explain.log_search import UnknownNameError
from headrace.listening import listening
from headrace.log.interface import MissingRecordError, TrimmedError
from headrace.web.api import ROUTES
from headrace.web.pools import Pools, open_pools
from headrace.web.queries import RefusalError, report_bug
from headrace.web.workers import Opener
from headrace_schemas.records import NewerFormatError

PAGE_FOLDER = Path(__file__).parent / "page"
MIN_COMPRESSED_BYTES = 4096

# Not from the system's table of types, in which a wrong entry would stop modules from loading.
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".txt": "text/plain",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

_HOST = re.compile(r"(?:\[(.*)\]|([^:]*))(?::[0-9]*)?")


@asynccontextmanager
async def serving(
    opener: Opener, host: str, port: int, token: str | None, pool: str | None = None
) -> AsyncIterator[str]:
    """Yield the page's URL. It shows all the log's pools, unless one is named."""
    async with open_pools(opener, pool) as pools:
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", partial(_respond, pools, _page_files(), token))
        async with listening(app, host, port, "--host and --port") as url:
            yield url


def _page_files() -> dict[str, tuple[bytes, str]]:
    files = {
        f"/{path.relative_to(PAGE_FOLDER).as_posix()}": (path.read_bytes(), _TYPES[path.suffix])
        for path in PAGE_FOLDER.rglob("*")
        if path.suffix in _TYPES
    }
    return files | {"/": files["/index.html"], "/healthz": (b"ok\n", "text/plain")}


async def _respond(
    pools: Pools, files: dict[str, tuple[bytes, str]], token: str | None, call: web.Request
) -> web.Response:
    status, headers, kind = HTTPStatus.OK, _HEADERS, "application/json"
    try:
        _admit(call, token)
        if call.path == "/healthz" and not pools.is_healthy:
            # Anybody may ask, so the cause is left to the other routes.
            raise HeadraceError("the log cannot be read", "/api/log says why.")
        if call.path in files:
            body, kind = files[call.path]
        elif call.path in ROUTES:
            body = await pools.answer(call.path, call.query.items())
        else:
            routes = ", ".join(ROUTES)
            raise RefusalError(HTTPStatus.NOT_FOUND, "there is no such route", f"Try {routes}.")
    except (HeadraceError, NewerFormatError) as error:
        status, body = _status_of(error), orjson.dumps({"error": str(error)})
        if status == HTTPStatus.UNAUTHORIZED:
            headers = headers | {"WWW-Authenticate": 'Basic realm="Headrace"'}
    except Exception as error:
        status, body = HTTPStatus.INTERNAL_SERVER_ERROR, orjson.dumps({"error": report_bug(error)})
    response = web.Response(
        status=status, body=body, content_type=kind, charset="utf-8", headers=headers
    )
    if len(body) >= MIN_COMPRESSED_BYTES:
        response.enable_compression()
    return response


def _admit(call: web.Request, token: str | None) -> None:
    if call.path != "/healthz":
        _check_site(call.headers.get("Sec-Fetch-Site", ""), call.headers.get("Sec-Fetch-Dest", ""))
        if token is None:
            _check_host(call.headers.get("Host", ""))
        else:
            _check_token(call.headers.get("Authorization", ""), token)
    if call.method not in ("GET", "HEAD"):
        raise RefusalError(HTTPStatus.METHOD_NOT_ALLOWED, "the dashboard is read-only", "Use GET.")


def _status_of(error: Exception) -> HTTPStatus:
    match error:
        case RefusalError():
            return error.status
        case UnknownNameError():
            return HTTPStatus.NOT_FOUND
        case MissingRecordError() | TrimmedError():
            return HTTPStatus.GONE
    return HTTPStatus.SERVICE_UNAVAILABLE


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"


def _check_host(header: str) -> None:
    """Any site can point a name of its own at 127.0.0.1, and its pages could then read ours."""
    parts = _HOST.fullmatch(header)
    if not (parts and is_loopback(parts[1] or parts[2] or "")):
        raise RefusalError(
            HTTPStatus.FORBIDDEN,
            "without a token, the dashboard answers only to localhost and loopback addresses",
            "Open it at 127.0.0.1, or start it with --token-file.",
        )


def _check_site(site: str, destination: str) -> None:
    """Another site's page cannot read our answers, but could time them, or keep us busy.

    Browsers say where a request comes from and what it is for. A link may lead here from anywhere.
    """
    if site in ("cross-site", "same-site") and destination != "document":
        raise RefusalError(
            HTTPStatus.FORBIDDEN, "other sites' pages may not call the dashboard", "Link to it."
        )


def _check_token(header: str, token: str) -> None:
    scheme, _, given = header.encode(errors="replace").partition(b" ")
    offered = b""
    if scheme.lower() == b"bearer":
        offered = given.strip()
    elif scheme.lower() == b"basic":
        with suppress(ValueError):
            offered = b64decode(given).partition(b":")[2]
    # Hashes, so that the time taken does not give the token's length away either.
    if not compare_digest(sha256(offered).digest(), sha256(token.encode()).digest()):
        raise RefusalError(
            HTTPStatus.UNAUTHORIZED,
            "the token is missing or wrong",
            "Give it as the password, with any user name, or as `Authorization: Bearer TOKEN`.",
        )
