"""A way to the API server that a test can cut, while the server and other clients go on."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

from testbed.control_plane import ControlPlane
from testbed.ports import HOST

CHUNK_BYTES = 2**16


class Relay:
    def __init__(self, server_port: int | None, kubeconfig: Path) -> None:
        self.kubeconfig = kubeconfig
        self.refused = 0
        self._server_port = server_port
        self._is_cut = False
        self._writers: list[asyncio.StreamWriter] = []

    def cut(self) -> None:
        self._is_cut = True
        while self._writers:
            self._writers.pop().transport.abort()

    def mend(self) -> None:
        self._is_cut = False

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection(HOST, self._server_port)
        self._writers += writer, to_server
        if self._is_cut:
            self.refused += 1
            self.cut()
        await asyncio.gather(_copy(reader, to_server), _copy(from_server, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(ConnectionError), closing(writer):
        while chunk := await reader.read(CHUNK_BYTES):
            writer.write(chunk)


@asynccontextmanager
async def relay_to(plane: ControlPlane, user: str, folder: Path) -> AsyncIterator[Relay]:
    relay = Relay(urlsplit(plane.url).port, folder / "relayed.kubeconfig")
    async with await asyncio.start_server(relay.serve, HOST, 0) as server:
        url = f"https://{HOST}:{server.sockets[0].getsockname()[1]}"
        relay.kubeconfig.write_text(plane.kubeconfig_for(user).read_text().replace(plane.url, url))
        try:
            yield relay
        finally:
            relay.cut()
