"""Headrace as its users run it: child processes, with no more rights than it ships with."""

import asyncio
import json
import os
import re
import subprocess
import sysconfig
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from headrace.log.address import parse_address
from headrace.log.interface import Table
from headrace.log.opening import open_log
from testbed.cache import cache_root
from testbed.chart import kubeconfig_of
from testbed.manifests import Json
from testbed.processes import Process, running

ROLES = ("informer", "processor", "allocator", "binder")
PROGRAM = Path(sysconfig.get_path("scripts")) / "headrace"
# Where the environment forbids bytecode, compiling would take most of each child's life.
BYTECODE = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache_root() / "bytecode")}


@contextmanager
def headrace_run(
    log: str, kubeconfig: Path, folder: Path, *roles: str, options: Sequence[str] = ()
) -> Iterator[list[Process]]:
    """Start one process for each of `roles`, or else one that takes them all."""
    command = [str(PROGRAM), "run", "--log", log, *options, "--kubeconfig"]
    commands = {
        role: [*command, str(kubeconfig_of(role, kubeconfig)), "--role", role] for role in roles
    } or {"headrace": [*command, str(kubeconfig)]}
    run_id = uuid.uuid4().hex[:6]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(running(words, folder / f"{name}-{run_id}.out", BYTECODE))
            for name, words in commands.items()
        ]
        try:
            yield processes
        except Exception as failure:
            for process in processes:
                failure.add_note(f"status {process.poll()}; {process.log_tail()}")
            raise


def pools_of(process: Process) -> set[str]:
    """Those that its allocator says it has claimed, and has not given up."""
    news = re.findall(r"(allocator is active|pool has moved).* pool='?([\w.-]+)", process.output())
    latest = {pool: what for what, pool in news}
    return {pool for pool, what in latest.items() if what == "allocator is active"}


def stop_cleanly(*processes: Process) -> None:
    """Send SIGTERM, and fail unless each exits with status 0 and has only ever logged."""
    for process in processes:
        process.terminate()
    for process in processes:
        assert process.wait(60) == 0, process.log_tail()
        # Each of Headrace's own lines starts with the date.
        noise = [line for line in process.output().splitlines() if not line[:4].isdecimal()]
        assert not noise, process.log_tail()


def report(command: str, log: str, *options: str) -> Json:
    """What `headrace COMMAND --json` prints, whether or not it found a fault."""
    words = [str(PROGRAM), command, "--log", log, "--json", *options]
    result = subprocess.run(words, capture_output=True, env=os.environ | BYTECODE)
    assert result.stdout, result.stderr.decode()
    document: Json = json.loads(result.stdout)
    return document


def table(log: str, name: Table, pool: str | None = None) -> dict[str, Json]:
    async def read() -> dict[str, bytes]:
        async with open_log(parse_address(log)) as opened:
            return await opened.pool(pool or opened.name).rows(name)

    return {key: json.loads(value) for key, value in asyncio.run(read()).items()}
