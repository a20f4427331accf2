"""The command that serves the dashboard: `ui`."""

import asyncio
import os
import re
import signal
import threading
import webbrowser
from functools import partial
from pathlib import Path
from typing import Annotated

from headrace.cli import options
from headrace.cli.options import option
from headrace.cli.terminal import complain, say
from headrace.errors import HeadraceError
from headrace.log.address import MAX_PORT, parse_address
from headrace.log.opening import open_log

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8642
LOG_POLL_S = 0.5
# No flag gives the token itself, since anybody on the machine can read a command line.
TOKEN_VARIABLE = "HEADRACE_TOKEN"
MIN_TOKEN_CHARS = 16
MAX_TOKEN_CHARS = 1024
MAX_TOKEN_FILE_BYTES = 4096


def ui(
    log: options.Log,
    pool: Annotated[
        str | None, option("pool", "Show only this pool. Default: all.", "NAME")
    ] = None,
    host: Annotated[
        str, option("host", "The address to listen on. Any but loopback needs a token.")
    ] = LOOPBACK,
    port: Annotated[
        int, option("port", "The port to listen on. 0 picks a free one.", min=0, max=MAX_PORT)
    ] = DEFAULT_PORT,
    token_file: Annotated[
        Path | None, option("token-file", f"Holds the token. Or set {TOKEN_VARIABLE}.", "FILE")
    ] = None,
    open_browser: Annotated[bool, option("open", "Open the page in a browser.")] = False,
    wait: Annotated[bool, option("wait", "Wait for a log that cannot be opened yet.")] = False,
) -> None:
    from headrace.web.server import is_loopback

    token = _token(token_file)
    if token is None and not is_loopback(host):
        raise HeadraceError(
            f"other machines could reach --host {host!r}, so it needs a token",
            f"Give --token-file or set {TOKEN_VARIABLE}; `openssl rand -hex 16` makes one.",
        )
    if wait and not asyncio.run(_wait_for_log(log, pool)):
        return
    asyncio.run(_serve(log, pool, host, port, token, open_browser))


def serve_dashboard(log: str, *, open_browser: bool) -> None:
    """On loopback until it is interrupted, and on any port if the usual one is in use."""
    from headrace.listening import PortInUseError

    try:
        asyncio.run(_serve(log, None, LOOPBACK, DEFAULT_PORT, None, open_browser))
    except PortInUseError:
        asyncio.run(_serve(log, None, LOOPBACK, 0, None, open_browser))


async def _wait_for_log(log: str, pool: str | None) -> bool:
    """False if a signal comes first. A log that is half made fails in many ways, so any will do."""
    address, stop, said = parse_address(log), _stop_signal(), ""
    while not stop.is_set():
        try:
            async with open_log(address) as opened:
                opened.pool(pool or opened.name)
                return not stop.is_set()
        except HeadraceError as error:
            if error.cause != said:
                complain(f"Waiting for the log: {(said := error.cause)}")
        await asyncio.sleep(LOG_POLL_S)
    return False


def _stop_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def _serve(
    log: str, pool: str | None, host: str, port: int, token: str | None, open_browser: bool
) -> None:
    from headrace.web.server import serving

    stop = _stop_signal()
    async with serving(partial(open_log, parse_address(log)), host, port, token, pool) as url:
        say(f"The dashboard is at {url}", "bold")
        if token:
            say("Sign in with any name, and the token as the password.")
        say("Ctrl-C stops it.")
        if open_browser:
            # Some browsers do not return until they are closed.
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        await stop.wait()


def _token(file: Path | None) -> str | None:
    from headrace.kube.documents import read_bytes

    text = os.environ.get(TOKEN_VARIABLE, "")
    if file is not None:
        content = read_bytes(file.expanduser(), MAX_TOKEN_FILE_BYTES, "Check --token-file.")
        text = content.decode("utf-8-sig", "replace")
    elif not text:
        return None
    if not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_CHARS},{MAX_TOKEN_CHARS}}}", text.strip()):
        raise HeadraceError(
            f"{file or TOKEN_VARIABLE} does not hold a token",
            f"Give one line of {MIN_TOKEN_CHARS} to {MAX_TOKEN_CHARS} ASCII characters without "
            "spaces, saved as UTF-8.",
        )
    return text.strip()
