"""Answering the API server's admission reviews. No pod is ever denied."""

import asyncio
import signal
from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import orjson
import structlog
from aiohttp import web

from headrace.kube.objects.validation import Raw
from headrace.listening import listening
from headrace.webhook.certificate import Certificate
from headrace.webhook.mutation import Mutation

# The API server takes bodies of up to 3 MiB, and adds its defaults.
MAX_REVIEW_BYTES = 8 * 2**20

logger = structlog.get_logger()


async def serve_until_signalled(
    mutation: Mutation, certificate: Certificate, host: str, port: int
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(mutation, certificate, host, port):
        await stop.wait()
    logger.info("stopped")


@asynccontextmanager
async def serving(
    mutation: Mutation, certificate: Certificate, host: str, port: int
) -> AsyncIterator[None]:
    app = web.Application(client_max_size=MAX_REVIEW_BYTES)
    app.add_routes([web.get("/healthz", _health), web.post("/mutate", partial(_review, mutation))])
    async with listening(app, host, port, "--host and --port", certificate.context):
        logger.info("webhook is listening", host=host, port=port)
        yield


async def _health(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _review(mutation: Mutation, call: web.Request) -> web.Response:
    try:
        review = orjson.loads(await call.read())
    except orjson.JSONDecodeError as error:
        raise web.HTTPBadRequest(text=f"the body is not JSON: {error}\n") from None
    match review:
        case {"kind": "AdmissionReview", "request": {"uid": str(uid)} as request}:
            response: Raw = {"uid": uid, "allowed": True}
        case _:
            raise web.HTTPBadRequest(text="the body is not an AdmissionReview\n")
    if patch := _patch(mutation, request):
        response |= {"patchType": "JSONPatch", "patch": b64encode(orjson.dumps(patch)).decode()}
    answer = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    return web.json_response(body=orjson.dumps(answer))


def _patch(mutation: Mutation, request: Raw) -> list[Raw]:
    match request:
        case {"operation": "CREATE", "kind": {"group": "", "kind": "Pod"}, "object": dict(pod)}:
            try:
                return mutation.patch(pod)
            except (AttributeError, LookupError, TypeError, ValueError):
                # Mutation comes before validation, which will tell the user what is wrong.
                logger.warning("left an invalid pod as it was")
    return []
