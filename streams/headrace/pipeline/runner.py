"""Starting the roles in one process, and stopping them."""

import asyncio
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Set
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from functools import partial

import structlog
import uvloop

from headrace.errors import BAD_INPUT, HeadraceError
from headrace.log.address import Address, KafkaAddress
from headrace.log.interface import Log
from headrace.log.sqlite import SqliteLog
from headrace.pipeline import allocator, processor
from headrace.pipeline.allocator import NONE_SHARED, SharedFollowers
from headrace.pipeline.concurrency import Lanes, Loop, until_first_ends
from headrace.pipeline.health import VITALS
from headrace.pipeline.recovery import run_on_log
from headrace.pipeline.settings import Role, RunSettings
from headrace_schemas.records import NewerFormatError

# Within the 10 s that Docker allows before SIGKILL.
STOP_DEADLINE_S = 8

logger = structlog.get_logger()


def run_process(settings: RunSettings) -> None:
    """Returns or raises soon after the roles have ended, or else ends the process itself."""
    deadlines = ExitStack()

    async def run() -> None:
        try:
            await run_until_signalled(settings)
        except Exception as error:
            failure = _first_in(error)
            # The loop is yet to wait for the tasks that are left.
            deadlines.callback(_start_deadline(failure).cancel)
            raise failure from failure.__cause__

    with deadlines:
        uvloop.run(run())


async def run_until_signalled(settings: RunSettings) -> None:
    stop = asyncio.Event()

    def on_signal() -> None:
        stop.set()
        _start_deadline(None)

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    await until_first_ends(_run_in_view(settings), stop.wait())
    if not stop.is_set():
        raise AssertionError("a role ended although nobody stopped it")
    logger.info("stopped")


def _start_deadline(failure: Exception | None) -> threading.Timer:
    # Faust's consumer thread raises if it is stopped while the broker is down.
    threading.excepthook = _tell_only_if_verbose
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


def _first_in(error: Exception) -> Exception:
    """Task groups wrap what the command line would show as one line."""
    return _first_in(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


async def _run_in_view(settings: RunSettings) -> None:
    async with AsyncExitStack() as stack:
        VITALS.roles = {Role.INFORMER, Role.PROCESSOR} if settings.shadow else settings.roles
        if settings.metrics_address:
            from headrace.pipeline.metrics import serving

            await stack.enter_async_context(serving(*settings.metrics_address))
        await (run_shadow if settings.shadow else run_roles)(settings)


def _tell_only_if_verbose(death: threading.ExceptHookArgs) -> None:
    logging.error("a thread failed while stopping", exc_info=death.exc_value)


async def run_roles(settings: RunSettings) -> None:
    roles, address = settings.roles, settings.log
    if not isinstance(address, KafkaAddress) and roles != set(Role):
        raise HeadraceError(
            "an SQLite log has one writer, so its roles cannot run apart",
            "Leave out --role, or use a kafka:// log.",
        )
    if not roles & {Role.INFORMER, Role.BINDER}:
        await run_on_log(
            address,
            settings.pools,
            lambda log: until_first_ends(*_folding_loops(address, log, roles, Lanes())),
        )
        return
    # Each client library takes a second to import, so a role loads only its own.
    from headrace.kube.api import connect
    from headrace.pipeline import cluster_roles

    async def serve(log: Log) -> None:
        lanes = Lanes()
        pools = log.pools if Role.ALLOCATOR in roles else ()
        shared: SharedFollowers = {pool: asyncio.Future() for pool in pools}
        loops = await cluster_roles.start(api, log, settings, elections, lanes, shared)
        await until_first_ends(*loops, *_folding_loops(address, log, roles, lanes, shared))

    # The cluster comes first, so that a wrong kubeconfig leaves no empty log behind.
    async with connect(settings.kubeconfig, settings.context) as api:
        elections = await cluster_roles.check(api, settings)
        await run_on_log(address, settings.pools, serve)


async def run_shadow(settings: RunSettings) -> None:
    """Only the informer is given the API server, and no allocator runs: there are no commands."""
    from headrace.history.shadow_policy import marked
    from headrace.kube import permissions
    from headrace.kube.api import connect
    from headrace.pipeline.informer.role import Informer
    from headrace.pipeline.shadow import comment, refuse_foreign_log

    policy, needs = marked(settings.policy), [permissions.informer_needs]

    async def serve(log: Log) -> None:
        await refuse_foreign_log(log)
        start = await log.history.end()
        agents = replace(settings.agents, delivers_fractions=False)
        informer = Informer(api, log.history, policy, agents)
        await informer.claim()
        logger.info("shadowing", schedulers=",".join(settings.policy.scheduler_names))
        tables = _folding_loops(settings.log, log, {Role.PROCESSOR}, Lanes())
        await until_first_ends(informer.run(), comment(log.history, start), *tables)

    async with connect(settings.kubeconfig, settings.context) as api:
        await permissions.require(api, policy, needs, "deploy/rbac-shadow.yaml")
        await run_on_log(settings.log, None, serve)


def _folding_loops(
    address: Address,
    log: Log,
    roles: Set[Role],
    lanes: Lanes,
    shared: SharedFollowers = NONE_SHARED,
) -> list[Loop]:
    if not roles & {Role.ALLOCATOR, Role.PROCESSOR}:
        return []
    loops: dict[Role, Callable[[], Loop]]
    if isinstance(log, SqliteLog):
        loops = {
            Role.ALLOCATOR: partial(allocator.run_allocator, log, shared),
            Role.PROCESSOR: partial(processor.run_processor, log, lanes),
        }
    else:
        from headrace.pipeline import faust_apps

        assert isinstance(address, KafkaAddress)
        loops = {
            Role.ALLOCATOR: partial(faust_apps.run_allocator, address, log, shared),
            Role.PROCESSOR: partial(faust_apps.run_processor, address, log, lanes),
        }
    return [run() for role, run in loops.items() if role in roles]
