"""A Lease, by which replicas choose the one that works. The log's epochs remain the fence.

`kubernetes.leaderelection` times a Lease by the wall clock, never releases it, lets an outage of
the API server count against the holder, and needs the typed client.
"""

import asyncio
import os
import re
import socket
import time
import uuid
from datetime import UTC, datetime
from hashlib import sha256
from http import HTTPStatus

from headrace.errors import HeadraceError
from headrace.kube.api import MERGE, Api, ApiError, Json, namespaced
from headrace.kube.permissions import Permission

GROUP = "coordination.k8s.io"
DURATION_S = 8


class Lease:
    def __init__(self, api: Api, namespace: str, name: str, identity: str | None = None) -> None:
        self._api, self.name = api, name
        self._path = namespaced("leases", f"{namespace}/{name}", f"{GROUP}/v1")
        self.identity = identity or f"{socket.gethostname()}_{os.getpid()}_{uuid.uuid4().hex[:8]}"
        self._seen: Json | None = None
        self._seen_at = 0.0
        """When `_seen` was first seen. The holder's own time stamps are from another clock."""
        self.holder_is_alive = False
        """Another has been seen to write the Lease."""

    @property
    def holder(self) -> str:
        return _holder(self._seen)

    async def take(self) -> bool:
        """Acquire or renew it. False means that another has it, or was quicker."""
        before = self._seen
        try:
            found = await self._api.find(self._path)
        except (ApiError, asyncio.CancelledError):
            # The holder could not have renewed it either, and is not to lose it for that.
            self._seen_at = time.monotonic()
            raise
        if found is None:
            return await self._create()
        self._seen = found
        if before is None or _spec(before) != _spec(found):
            self._seen_at, self.holder_is_alive = time.monotonic(), before is not None
        free = (
            self.holder in ("", self.identity)
            or time.monotonic() - self._seen_at >= _spec(found).get("leaseDurationSeconds", 0)
            or (before is None and _was_killed_here(self.holder))
        )
        changes = {"spec": self._ours(_spec(found))}
        return free and await self._api.patch(self._path, found, changes, MERGE)

    async def is_still_ours(self) -> bool:
        """Only look. What keeps us from taking it may keep its holder from renewing it, too."""
        self._seen_at = time.monotonic()
        return _holder(await self._api.find(self._path)) == self.identity

    async def release(self) -> None:
        # Read again, since a renewal that was cut short may have landed.
        found = await self._api.find(self._path)
        if found and _holder(found) == self.identity:
            await self._api.patch(self._path, found, {"spec": {"holderIdentity": ""}}, MERGE)

    async def _create(self) -> bool:
        body = {"metadata": {"name": self.name}, "spec": self._ours({})}
        reply = await self._api.post(self._path.rpartition("/")[0], body)
        if reply.status == HTTPStatus.NOT_FOUND:
            raise HeadraceError(
                f"cannot create the Lease {self.name}: {reply.message}",
                "Give --lease-namespace a namespace that exists.",
            )
        if reply.status != HTTPStatus.CONFLICT:
            self._seen = reply.json()
        return reply.ok

    def _ours(self, old: Json) -> Json:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {
            "holderIdentity": self.identity,
            "leaseDurationSeconds": DURATION_S,
            "renewTime": now,
        }
        if old.get("holderIdentity") == self.identity:
            return spec
        return spec | {"acquireTime": now, "leaseTransitions": old.get("leaseTransitions", -1) + 1}


def _spec(lease: Json | None) -> Json:
    return (lease or {}).get("spec") or {}


def _holder(lease: Json | None) -> str:
    return str(_spec(lease).get("holderIdentity", ""))


def _was_killed_here(holder: str) -> bool:
    """Whether an earlier run on this host held it. A wrong yes costs only a takeover."""
    match = re.fullmatch(r"(.*)_([0-9]{1,9})_[0-9a-f]+", holder)
    if not match or match[1] != socket.gethostname():
        return False
    try:
        os.kill(int(match[2]), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    # In a container, each run has the same process id.
    return int(match[2]) == os.getpid()


def lease_needs(namespace: str, name: str) -> list[Permission]:
    return [
        Permission(verb, "leases", GROUP, namespace, "" if verb == "create" else name)
        for verb in ("get", "create", "patch")
    ]


def lease_name(prefix: str, role: str) -> str:
    """A topic's prefix may have letters that a name may not. Prefixes never share a name."""
    plain = re.sub(r"[^a-z0-9]+", "-", prefix.lower()).strip("-")
    mark = "" if plain == prefix else sha256(prefix.encode()).hexdigest()[:8]
    return "-".join(filter(None, (plain, mark, role)))
