"""The API server's clock and its store's revision, from one call that costs it next to nothing."""

import time
from typing import NamedTuple

from headrace.clock import now_ms
from headrace.kube.api import Api

# A list of one name is the read of one key, and still says which revision it was made at.
_PODS = "/api/v1/namespaces/default/pods"
_NO_POD = "metadata.name=headrace-probe"
# The Date header counts whole seconds.
_DATE_RESOLUTION_MS = 1000


class Probe(NamedTuple):
    earliest_ms: int
    latest_ms: int
    """The server's clock is between these now. If it does not tell the time, they are ours."""
    revision: int | None


async def probe(api: Api) -> Probe:
    asked = time.monotonic()
    reply = await api.get(_PODS, fieldSelector=_NO_POD)
    # A refusal tells the time too.
    revision = as_revision(reply.json()["metadata"].get("resourceVersion")) if reply.ok else None
    if reply.date_ms is None:
        return Probe(now_ms(), now_ms(), revision)
    took_ms = round((time.monotonic() - asked) * 1000)
    return Probe(reply.date_ms, reply.date_ms + _DATE_RESOLUTION_MS + took_ms, revision)


def as_revision(resource_version: str | None) -> int | None:
    return int(resource_version) if resource_version and resource_version.isdecimal() else None
