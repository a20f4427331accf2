"""Who may read the dashboard: this machine alone, or whoever has the token."""

import re
from base64 import b64decode
from contextlib import suppress
from hashlib import sha256
from hmac import compare_digest
from http import HTTPStatus
from ipaddress import ip_address

from headrace.web.refusals import RefusalError

_HOST = re.compile(r"(?:\[(.*)\]|([^:]*))(?::[0-9]*)?")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"


def check_host(header: str) -> None:
    """Any site can point a name of its own at 127.0.0.1, and its pages could then read ours."""
    parts = _HOST.fullmatch(header)
    if not (parts and is_loopback(parts[1] or parts[2] or "")):
        raise RefusalError(
            HTTPStatus.FORBIDDEN,
            "without a token, the dashboard answers only to localhost and loopback addresses",
            "Open it at 127.0.0.1, or start it with --token-file.",
        )


def check_site(site: str, destination: str) -> None:
    """Another site's page cannot read our answers, but could time them, or keep us busy.

    Browsers say where a request comes from and what it is for. A link may lead here from anywhere.
    """
    if site in ("cross-site", "same-site") and destination != "document":
        raise RefusalError(
            HTTPStatus.FORBIDDEN, "other sites' pages may not call the dashboard", "Link to it."
        )


def check_token(header: str, token: str) -> None:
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
