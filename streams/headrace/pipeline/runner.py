"""Starting the roles in one process, and stopping them."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Set
from contextlib import AsyncExitStack, ExitStack
from functools import partial

import structlog
import uvloop

from headrace.errors import BAD_INPUT, HeadraceError
from headrace.log.address import Address, KafkaAddress
from headrace.log.interface import Log
from headrace.log.sqlite import SqliteLog
from headrace.pipeline.allocator import SharedFollowers, run_allocator
from headrace.pipeline.concurrency import BindLimiter, Loop, until_first_ends
from headrace.pipeline.health import HEALTH
from headrace.pipeline.metrics import serving
from headrace.pipeline.processor import run_processor
from headrace.pipeline.recovery import run_on_log
from headrace.pipeline.settings import Role, RunSettings
from headrace_schemas.records import NewerFormatError

# Within the 10 s that Docker allows before SIGKILL.
STOP_DEADLINE_S = 8
MIN_COLLECTION_PAUSE_S = 60
# Nothing else runs during a collection, which takes a second or two in the largest clusters.
PAUSE_PER_COLLECTION = 1000

logger = structlog.get_logger()


def run_process(settings: RunSettings) -> None:
    """Returns or raises soon after the roles have ended, or else ends the process itself."""
    deadlines = ExitStack()

    async def run() -> None:
        try:
            await run_until_signalled(settings)
        except Exception as error:
            failure = _unwrapped(error)
            # The loop is yet to wait for the tasks that are left.
            deadlines.callback(_start_deadline(failure).cancel)
            raise failure from failure.__cause__

    # The modules stay for good, so no search for garbage need look at them.
    gc.freeze()
    with deadlines:
        uvloop.run(run())


async def run_until_signalled(settings: RunSettings) -> None:
    stop = asyncio.Event()

    def on_signal() -> None:
        stop.set()
        _start_deadline(None)

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    await until_first_ends(_run_with_probes(settings), keep_collecting_garbage(), stop.wait())
    if not stop.is_set():
        raise AssertionError("a role ended although nobody stopped it")
    logger.info("stopped")


async def keep_collecting_garbage() -> None:
    """Python goes by counts of objects, and would leave old connections' buffers for days."""
    pause_s: float = MIN_COLLECTION_PAUSE_S
    while True:
        await asyncio.sleep(pause_s)
        began_s = time.thread_time()
        gc.collect()
        pause_s = max(MIN_COLLECTION_PAUSE_S, PAUSE_PER_COLLECTION * (time.thread_time() - began_s))


def _start_deadline(failure: Exception | None) -> threading.Timer:
    # Faust's consumer thread raises if it is stopped while the broker is down.
    threading.excepthook = _log_only_if_verbose
    deadline = threading.Timer(STOP_DEADLINE_S, _abandon, [failure])
    deadline.daemon = True
    deadline.start()
    return deadline


def _abandon(failure: Exception | None) -> None:
    """Faust's threads wait for a dead broker for ever. Nothing is lost: the log has it all."""
    logger.warning("gave up waiting for the connections to close")
    if isinstance(failure, HeadraceError | NewerFormatError):
        print(f"headrace: {failure}", file=sys.stderr)
    elif failure:
        traceback.print_exception(failure)
    os._exit(BAD_INPUT if failure else 0)


def _unwrapped(error: Exception) -> Exception:
    """Task groups wrap what the command line would show as one line."""
    return _unwrapped(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


async def _run_with_probes(settings: RunSettings) -> None:
    async with AsyncExitStack() as stack:
        HEALTH.roles = {Role.INFORMER, Role.PROCESSOR} if settings.shadow else settings.roles
        if settings.metrics_address:
            await stack.enter_async_context(serving(*settings.metrics_address))
        await run_roles(settings)


def _log_only_if_verbose(death: threading.ExceptHookArgs) -> None:
    logging.error("a thread failed while stopping", exc_info=death.exc_value)


async def run_roles(settings: RunSettings) -> None:
    roles, address = settings.roles, settings.log
    # Each client library takes a second to import, so a role loads only its own.
    if settings.shadow:
        from headrace.pipeline.shadow import run_shadow

        return await run_shadow(settings, partial(_folding_loops, address, {Role.PROCESSOR}))
    if not isinstance(address, KafkaAddress) and roles != set(Role):
        raise HeadraceError(
            "an SQLite log has one writer, so its roles cannot run apart",
            "Leave out --role, or use a kafka:// log.",
        )
    folding = partial(_folding_loops, address, roles)
    if not roles & {Role.INFORMER, Role.BINDER}:
        return await run_on_log(
            address, settings.pools, lambda log: until_first_ends(*folding(log, BindLimiter(), {}))
        )
    from headrace.kube.api import connect
    from headrace.pipeline import cluster_roles

    async def serve(log: Log) -> None:
        limiter = BindLimiter()
        pools = log.pools if Role.ALLOCATOR in roles else ()
        shared: SharedFollowers = {pool: asyncio.Future() for pool in pools}
        loops = await cluster_roles.start(api, log, settings, elections, limiter, shared)
        await until_first_ends(*loops, *folding(log, limiter, shared))

    # The cluster comes first, so that a wrong kubeconfig leaves no empty log behind.
    async with connect(settings.kubeconfig, settings.context) as api:
        elections = await cluster_roles.check(api, settings)
        return await run_on_log(address, settings.pools, serve)


def _folding_loops(
    address: Address, roles: Set[Role], log: Log, limiter: BindLimiter, shared: SharedFollowers
) -> Iterator[Loop]:
    if isinstance(log, SqliteLog):
        if Role.ALLOCATOR in roles:
            yield run_allocator(log, shared)
        yield run_processor(log, limiter)
    elif isinstance(address, KafkaAddress) and roles & {Role.ALLOCATOR, Role.PROCESSOR}:
        from headrace.log.kafka import KafkaLog
        from headrace.pipeline import faust_apps

        assert isinstance(log, KafkaLog)
        if Role.ALLOCATOR in roles:
            yield faust_apps.run_allocator(address, log, shared)
        if Role.PROCESSOR in roles:
            yield faust_apps.run_processor(address, log, limiter)
