"""What the API server says of itself: the kinds that it serves, its clock and its revision."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from headrace.clock import now_ms
from headrace.kube.api import Api, ApiError, group_version
from headrace.kube.objects.kinds import Source
from headrace_schemas.objects import Kind

POLL_S = 5.0
ANSWER_PATIENCE_S = 10.0

# A list of one name is the read of one key, and still says which revision it was made at.
_PODS = "/api/v1/namespaces/default/pods"
_NO_POD = "metadata.name=headrace-probe"
# The Date header counts whole seconds.
_DATE_RESOLUTION_MS = 1000


async def served_versions(api: Api, sources: Sequence[Source]) -> dict[Kind, str]:
    """The best version of each kind that is served.

    Each group is asked directly: a server that is starting then says to come back later, where
    its list of groups would just be short.
    """
    asked = sorted({name for each in sources if each.optional for name in each.api_versions})
    answers = await asyncio.gather(*(_resources(api, version) for version in asked))
    resources = dict(zip(asked, answers, strict=True))
    return {
        source.kind: version
        for source in sources
        for version in reversed(source.api_versions)
        if not source.optional or source.resource in resources[version]
    }


async def discover(api: Api, sources: Sequence[Source]) -> tuple[dict[Kind, str], dict[Kind, str]]:
    """The version of each kind that is served, and for each that may be, why that is not known."""
    served: dict[Kind, str] = {}
    failures: dict[Kind, str] = {}

    async def ask(of_group: list[Source]) -> None:
        try:
            async with asyncio.timeout(ANSWER_PATIENCE_S):
                served.update(await served_versions(api, of_group))
        except (ApiError, TimeoutError) as error:
            cause = str(error) or "the API server did not answer in time"
            failures.update((each.kind, cause) for each in of_group)

    # PriorityClasses share their group with kinds that are behind a feature gate.
    groups = sorted({(each.group, each.optional) for each in sources})
    await asyncio.gather(*(ask([s for s in sources if (s.group, s.optional) == g]) for g in groups))
    return served, failures


async def _resources(api: Api, api_version: str) -> set[str]:
    found = await api.find(group_version(api_version)) or {}
    return {resource["name"] for resource in found.get("resources") or ()}


class CrdWatcher:
    """One poll for all the kinds that are not served."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._awaited: dict[Source, asyncio.Event] = {}

    async def until_served(self, source: Source) -> None:
        await self._awaited.setdefault(source, asyncio.Event()).wait()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            # The watches report an outage, and the next poll makes up for this one.
            with suppress(ApiError):
                await self._poll()

    async def _poll(self) -> None:
        listed = (await self._api.get("/apis")).json().get("groups") or ()
        versions = {each["groupVersion"] for group in listed for each in group["versions"]}
        likely = [each for each in self._awaited if versions.intersection(each.api_versions)]
        served, _ = await discover(self._api, likely)
        for source in likely:
            if source.kind in served:
                self._awaited.pop(source).set()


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
