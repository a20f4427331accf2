"""Asking the API server what no watch tells: the time, and whether etcd has gone back."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import structlog

from headrace.backoff import Backoff
from headrace.kube.api import Api, ApiError
from headrace.kube.discovery import Probe, as_revision, probe
from headrace.kube.reflector import Reflector
from headrace.pipeline.informer.feed import MustListAgainError
from headrace_schemas.events import Event, WatchLost

PROBE_S = 5

logger = structlog.get_logger()


async def first_probe(api: Api) -> Probe:
    backoff = Backoff()
    while True:
        try:
            return await probe(api)
        except ApiError as error:
            logger.warning("cannot reach the API server", cause=str(error))
        await backoff.pause()


async def keep_probing(
    api: Api,
    pods: Reflector,
    on_probe: Callable[[Probe], None],
    emit: Callable[[Event], Awaitable[None]],
) -> None:
    """Raises `MustListAgainError`.

    An API server that runs on through a restore keeps its watches open, and they show nothing until
    etcd has passed their revision again. A new watch would replay what the restore has undone.
    """
    watch, highest, is_behind = pods.watching_since, 0, False
    while True:
        await asyncio.sleep(PROBE_S)
        if pods.watching_since != watch:
            if is_behind:
                raise MustListAgainError("the API server has restarted after a restore")
            watch, highest = pods.watching_since, 0
        if pods.is_watching:
            highest = max(highest, as_revision(pods.version) or 0)
        # The watches report an outage.
        with suppress(ApiError):
            on_probe(found := await probe(api))
            if found.revision is None or not pods.is_watching or pods.watching_since != watch:
                continue
            if found.revision >= highest:
                if is_behind:
                    raise MustListAgainError("etcd has caught up after a restore")
                highest = found.revision
            elif not is_behind:
                is_behind = True
                cause = (
                    f"etcd has gone back from revision {highest} to {found.revision}, "
                    "as after a restore; restart every API server"
                )
                logger.error(cause)
                await emit(WatchLost(kind="Pod", cause=cause))
