"""A dashboard on a thread of its own, since Playwright keeps the test's thread to itself."""

import asyncio
import json
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from threading import Thread
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from headrace.log.address import parse_address
from headrace.log.opening import open_log
from headrace.web.server import serving
from testbed.ports import HOST
from testbed.waiting import eventually


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.status, self.json["error"]


def fetch(url, path, method="GET", **headers):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=120)
    try:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return Answer(response.status, dict(response.headers), response.read())
    finally:
        connection.close()


class Dashboard:
    """Of the last of the log's pools, unless it is to show them all."""

    def __init__(self, loop, address, token, pools, all_pools):
        self._loop, self._address, self._token = loop, str(address), token
        self._writer, self._server = AsyncExitStack(), AsyncExitStack()
        opening = open_log(parse_address(self._address), write=True, pools=pools)
        whole = self.run(self._writer.enter_async_context(opening))
        self.log = whole.pool(whole.pools[-1])
        self._only = None if all_pools else self.log.name
        self.url = f"http://{HOST}:0/"

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def start(self):
        """On the port that it had, if it had one."""
        port = urlsplit(self.url).port
        server = serving(
            partial(open_log, parse_address(self._address)), HOST, port, self._token, self._only
        )
        self.url = self.run(self._server.enter_async_context(server))

    def stop(self):
        self.run(self._server.aclose())

    def close(self):
        self.stop()
        self.run(self._writer.aclose())

    def remove_file(self):
        self.run(self._writer.aclose())
        for file in Path(self._address).parent.glob(f"{Path(self._address).name}*"):
            file.unlink()

    def write_anew(self, messages):
        """Make the log again, once it has been removed."""
        self.run(self._writer.aclose())
        opening = open_log(parse_address(self._address), write=True)
        self.log = self.run(self._writer.enter_async_context(opening))
        self.record(messages)

    def record(self, messages):
        """Bring the log up to these, which begin with what it holds."""
        if news := messages[self.run(self.log.history.end()) :]:
            self.run(self.log.history.append(news))

    def ask(self, route, **query):
        return fetch(self.url, f"/api/{route}?{urlencode(query)}")

    def get(self, route, **query):
        answer = self.ask(route, **query)
        assert answer.status == 200, answer.body
        return json.loads(answer.body)

    def indexed(self):
        eventually(lambda: (log := self.get("log"))["surveyed"] == log["last"])
        return self


@contextmanager
def dashboard(address, messages=(), token=None, pools=None, all_pools=False):
    loop = asyncio.new_event_loop()
    thread = Thread(target=loop.run_forever)
    thread.start()
    try:
        served = Dashboard(loop, address, token, pools, all_pools)
        try:
            served.record(messages)
            served.start()
            yield served
        finally:
            served.close()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
