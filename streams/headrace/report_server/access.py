"""Who is asking, and in which namespaces they may list pods.

The API server has authenticated the user, and forwards the request with its own client certificate
and the user's name in headers. So those are believed from that certificate alone.
"""

import asyncio
import json
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import unquote

from aiohttp import web

from headrace.errors import HeadraceError
from headrace.kube.api import Api, ApiError

_SETTINGS = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication"
_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
MAX_REVIEWS_AT_ONCE = 16

User = dict[str, Any]
"""The fields of a SubjectAccessReview that say whom it is about."""


class FrontProxy(NamedTuple):
    """How the API server makes itself known to its extensions."""

    authority: str
    allowed_names: list[str]
    """Empty allows any certificate of the authority."""
    user_headers: list[str]
    uid_headers: list[str]
    group_headers: list[str]
    extra_prefixes: list[str]

    @classmethod
    async def read(cls, api: Api) -> "FrontProxy":
        try:
            data = ((await api.find(_SETTINGS)) or {}).get("data") or {}
        except ApiError as error:
            raise HeadraceError(
                f"cannot read {_SETTINGS}: {error}",
                "Bind this account to the Role extension-apiserver-authentication-reader.",
            ) from None
        if not (authority := data.get("requestheader-client-ca-file")):
            raise HeadraceError(
                "this cluster's API server cannot forward requests to extensions",
                "Start it with --requestheader-client-ca-file and --proxy-client-cert-file.",
            )
        lists = "allowed-names", "username-headers", "uid-headers", "group-headers"
        read = [json.loads(data.get(f"requestheader-{name}") or "[]") or [] for name in lists]
        prefixes = json.loads(data.get("requestheader-extra-headers-prefix") or "[]") or []
        return cls(authority, read[0], read[1], read[2], read[3], prefixes)

    def user_of(self, request: web.Request) -> User | None:
        # TLS has checked any certificate against the authority.
        if not (certificate := request.get_extra_info("peercert")):
            return None
        names = {v for part in certificate["subject"] for k, v in part if k == "commonName"}
        if self.allowed_names and names.isdisjoint(self.allowed_names):
            return None

        def values(headers: list[str]) -> list[str]:
            return [value for name in headers for value in request.headers.getall(name, ())]

        extra: dict[str, list[str]] = {}
        for name, value in request.headers.items():
            for prefix in self.extra_prefixes:
                if name.lower().startswith(prefix.lower()):
                    extra.setdefault(unquote(name[len(prefix) :].lower()), []).append(value)
        if not (user := values(self.user_headers)):
            return None
        uid = next(iter(values(self.uid_headers)), "")
        return {"user": user[0], "uid": uid, "groups": values(self.group_headers), "extra": extra}


async def listable(api: Api, user: User, namespaces: Iterable[str]) -> set[str]:
    """Those in which the user may list pods. Nothing is cached, so a change holds at once."""
    limit, names = asyncio.Semaphore(MAX_REVIEWS_AT_ONCE), sorted(set(namespaces))

    async def may_list(namespace: str) -> bool:
        pods = {"verb": "list", "group": "", "resource": "pods", "namespace": namespace}
        async with limit:
            reply = await api.post(_REVIEWS, {"spec": user | {"resourceAttributes": pods}})
        return reply.json().get("status", {}).get("allowed") is True

    if len(names) > 1 and await may_list(""):
        return set(names)
    answers = await asyncio.gather(*map(may_list, names))
    return {name for name, allowed in zip(names, answers, strict=True) if allowed}
