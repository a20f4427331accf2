"""Putting an HTTP application on a port, for the dashboard, the webhook and the metrics."""

import errno
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from ssl import SSLContext

from aiohttp import web

from headrace.errors import HeadraceError

STOP_DEADLINE_S = 1


class PortInUseError(HeadraceError):
    """Another program listens there."""


@asynccontextmanager
async def listening(
    app: web.Application, host: str, port: int, flags: str, tls: SSLContext | None = None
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
