"""Putting an HTTP application on a port, for each of the servers."""

import asyncio
import errno
import signal
import ssl
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path

import structlog
from aiohttp import web

from headrace.errors import HeadraceError

STOP_DEADLINE_S = 1

logger = structlog.get_logger()


class PortInUseError(HeadraceError):
    """Another program listens there."""


class Certificate:
    """The server's certificate, read again whenever its files change."""

    def __init__(
        self, certificate_file: Path, key_file: Path, client_authority: str | None = None
    ) -> None:
        """A client may show a certificate, if that is of this authority, which is in PEM."""
        self._files, self._client_authority = (certificate_file, key_file), client_authority
        self._stamps = self._read_stamps()
        self.context = self._load()

    def _read_stamps(self) -> list[tuple[int, int]]:
        with suppress(OSError):
            return [(each.st_ino, each.st_mtime_ns) for each in map(Path.stat, self._files)]
        return []

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            # Without a password, an encrypted key would prompt for one.
            context.load_cert_chain(*self._files, password="")
        except OSError as error:
            raise HeadraceError(
                f"cannot use the certificate {self._files[0]} and the key {self._files[1]}: "
                f"{error.strerror}",
                "Give --tls-cert and --tls-key a matching pair of unencrypted PEM files.",
            ) from None
        if self._client_authority:
            context.verify_mode = ssl.CERT_OPTIONAL
            context.load_verify_locations(cadata=self._client_authority)
        context.sni_callback = self._on_handshake
        return context

    def _on_handshake(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        if self._stamps != (stamps := self._read_stamps()):
            self._stamps = stamps
            try:
                self.context = self._load()
                logger.info("loaded a new certificate")
            except HeadraceError as error:
                # Such as between the writing of the two files.
                logger.warning("kept the old certificate", cause=str(error))
        connection.context = self.context


async def until_signalled(server: AbstractAsyncContextManager[object]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with server:
        await stop.wait()
    logger.info("stopped")


@asynccontextmanager
async def listening(
    app: web.Application, host: str, port: int, flags: str, tls: ssl.SSLContext | None = None
) -> AsyncIterator[str]:
    """Yield the URL. `flags` are those by which the user chose the address."""
    # When a caller gives up on a request, the work for it stops too.
    runner = web.AppRunner(
        app, access_log=None, shutdown_timeout=STOP_DEADLINE_S, handler_cancellation=True
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls).start()
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                raise PortInUseError(
                    f"port {port} of {host} is in use", f"Choose another with {flags}."
                ) from None
            raise HeadraceError(
                f"cannot listen on {host} port {port}: {error}", f"Check {flags}."
            ) from None
        bound, port = runner.addresses[0][:2]
        yield f"{'https' if tls else 'http'}://{f'[{bound}]' if ':' in bound else bound}:{port}/"
    finally:
        await runner.cleanup()
