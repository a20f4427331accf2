"""A server that has frozen loses its watches, and one that is only quiet or slow does not."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from headrace.kube import liveness
from headrace.kube.api import ApiError, connect
from testbed.manifests import pod
from testbed.waiting import background, soon
from tests.kube.test_api import kubeconfig_text
from tests.kube.test_reflector import reflecting


async def test_a_frozen_server_loses_its_watch_and_is_listed_again(
    api, plane, tmp_path, monkeypatch
):
    async with reflecting(plane, tmp_path) as (seen, _):
        await seen.take_through("SyncFinished")
        api.create(pod("watched"))
        await seen.take_through("ObjectUpserted watched")
        monkeypatch.setattr(liveness, "TICK_S", 0.01)
        os.kill(plane.apiserver_pid, signal.SIGSTOP)
        try:
            # The watch's own limit is 35 s.
            await soon(lambda: seen == ["WatchLost"], 30)
            monkeypatch.undo()
        finally:
            os.kill(plane.apiserver_pid, signal.SIGCONT)

        assert "ObjectUpserted watched" in await seen.take_through("SyncFinished")


@asynccontextmanager
async def overloaded_server(folder):
    """It opens watches and tells nothing, holds up every call, and fails its health check."""
    pings, news = [], asyncio.Event()

    async def answer(request):
        if request.path == "/livez":
            pings.append(request)
            return web.Response(status=500)
        response = web.StreamResponse()
        if "watch" in request.query:
            await response.prepare(request)
        await news.wait()
        await response.prepare(request)
        await response.write(b'{"type":"BOOKMARK"}\n')
        return response

    async with RawTestServer(answer) as server:
        (folder / "config").write_text(kubeconfig_text({"server": str(server.make_url(""))}))
        async with connect(str(folder / "config"), None) as client:
            yield client, pings, news


async def test_a_server_that_is_slow_and_quiet_keeps_its_watch(tmp_path, monkeypatch):
    for name, value in {"TICK_S": 0.001, "PING_AFTER_TICKS": 2, "FROZEN_AFTER_TICKS": 100}.items():
        monkeypatch.setattr(liveness, name, value)
    async with (
        overloaded_server(tmp_path) as (client, pings, news),
        client.watch("/pods", 600) as changes,
        background(client.get("/nodes")),
    ):
        # There is at most one to a tick.
        await soon(lambda: len(pings) > 2 * liveness.FROZEN_AFTER_TICKS)
        news.set()

        assert await anext(changes) == {"type": "BOOKMARK"}


async def test_a_watch_that_overruns_is_lost_although_others_are_answered(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.kube.api.WATCH_OVERRUN_S", 0.1)
    async with overloaded_server(tmp_path) as (client, _, _):
        with pytest.raises(ApiError, match="Timeout"):
            async with client.watch("/pods", 0) as changes:
                await anext(changes)
