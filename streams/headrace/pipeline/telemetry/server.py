"""/metrics, /healthz and /readyz. They share the roles' event loop, so a hung one fails them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, REGISTRY, generate_latest

from headrace.listening import listening
from headrace.pipeline.telemetry.gauges import Gauges
from headrace.pipeline.telemetry.vitals import VITALS

logger = structlog.get_logger()


@asynccontextmanager
async def serving(host: str, port: int) -> AsyncIterator[None]:
    app = web.Application()
    app.add_routes(
        [web.get("/metrics", _metrics), web.get("/healthz", _alive), web.get("/readyz", _ready)]
    )
    async with listening(app, host, port, "--metrics-address") as url:
        logger.info("serving metrics", url=f"{url}metrics")
        yield


async def _metrics(_: web.Request) -> web.Response:
    gauges = Gauges(VITALS, await VITALS.log_ends())
    return web.Response(
        body=generate_latest(REGISTRY) + generate_latest(gauges),
        headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4},
    )


async def _alive(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _ready(request: web.Request) -> web.Response:
    cause = await VITALS.why_not_ready(in_rollout="rollout" in request.query)
    return web.Response(status=503 if cause else 200, text=f"{cause or 'ok'}\n")
