"""Headrace's processes on one log, the load, and the checks that follow each fault."""

import asyncio
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

import urllib3

from headrace.log.address import parse_address
from headrace.log.opening import open_log
from testbed.api import Api
from testbed.chaos.kafka import Kafka
from testbed.chaos.load import NODE_GPUS, Load, nodes_of
from testbed.chaos.verdicts import check_history, check_tables
from testbed.chaos.watch import PodWatch
from testbed.chart import USER
from testbed.control_plane import ControlPlane
from testbed.headrace_run import headrace_run, stop_cleanly
from testbed.placement import Placement
from testbed.processes import Process
from testbed.sharing import install_crds
from testbed.waiting import eventually

T = TypeVar("T")

# Far more than any recovery needs, and far less than a hang.
PATIENCE_S = 120
WORKER = ("allocator", "processor")
FALSE_ALARMS = ("trimmed or lost", "changed beneath the roles")


class Trial:
    def __init__(
        self,
        plane: ControlPlane,
        log: str,
        folder: Path,
        pools: Sequence[str],
        evicts: bool,
        cleanup: ExitStack,
    ) -> None:
        self.api, self.log, self.pools = Api(plane), log, pools
        self._kubeconfig, self._folder, self._cleanup = plane.kubeconfig_for(USER), folder, cleanup
        install_crds(self.api)
        self.gpus = {name: NODE_GPUS for pool in pools for name in nodes_of(pool)}
        self.watch = PodWatch(plane, self.gpus)
        self.load = Load(self.api, self.watch, pools, evicts)
        self.kafka = Kafka(parse_address(log))
        self.alive: list[Process] = []

    def start(self, *roles: str) -> Process:
        """One process, with the first role's account. With no roles named, it has them all."""
        options = [f"--pools={','.join(self.pools)}", "--metrics-address=0"]
        # No controller replaces a moved pod here, so its room would be held for a minute.
        options.append("--max-moved-jobs=0")
        options += (f"--role={each}" for each in roles[1:])
        run = headrace_run(self.log, self._kubeconfig, self._folder, *roles[:1], options=options)
        (process,) = self._cleanup.enter_context(run)
        self.alive.append(process)
        return process

    def kill(self, *processes: Process) -> None:
        for process in processes:
            process.check_alive()
            process.kill()
            self.alive.remove(process)

    def stop(self, *processes: Process) -> None:
        stop_cleanly(*processes)
        for process in processes:
            self.alive.remove(process)

    def until(self, check: Callable[[], T | None]) -> T:
        """Fails at once if a process exits by itself."""

        def check_while_all_live() -> T | None:
            for process in self.alive:
                process.check_alive()
            return check()

        return eventually(check_while_all_live, PATIENCE_S)

    def at_work(self, role: str) -> Process:
        """Wait until one process, and no other, says that it has the role's turn."""

        def the_only_one() -> Process | None:
            working = [each for each in self.alive if _has_turn(each, role, self.pools[0])]
            return working[0] if len(working) == 1 else None

        return self.until(the_only_one)

    def until_workers(self, count: int) -> None:
        self.until(lambda: all(self.kafka.members(role) == count for role in WORKER))

    def until_scheduling(self) -> None:
        """Until each pool has bound a job that did not exist yet."""
        submitted, served = self.load.submitted, set()

        def all_are_served() -> bool:
            served.update(self.load.pools_served_since(submitted))
            return served == set(self.pools)

        self.until(all_are_served)

    def check(self, *, tables: bool = True) -> None:
        """Work has resumed, and nothing went wrong on the way."""
        self.until_scheduling()
        with self.load.pause:
            self.until(lambda: not self.load.owed())
            asyncio.run(self._check_log(tables))
        assert not self.watch.overcommits, self.watch.overcommits
        assert not Placement(self.api).overcommitted()
        for process in self.alive:
            process.check_alive()
            assert not any(words in process.output() for words in FALSE_ALARMS), process.log_tail()

    async def _check_log(self, tables: bool) -> None:
        async with open_log(parse_address(self.log)) as log:
            for pool in map(log.pool, self.pools):
                await check_history(pool)
                if tables:
                    await check_tables(pool, PATIENCE_S)


def _has_turn(process: Process, role: str, pool: str) -> bool:
    if not (url := re.search(r"http://\S+/metrics", process.output())):
        return False
    metrics = urllib3.request("GET", url[0], timeout=PATIENCE_S).data.decode()
    return f'headrace_active{{pool="{pool}",role="{role}"}} 1.0' in metrics


@contextmanager
def under_load(
    plane: ControlPlane,
    log: str,
    folder: Path,
    pools: Sequence[str] = ("default",),
    evicts: bool = False,
) -> Iterator[Trial]:
    """The plane must be empty, and have the chart's accounts."""
    stop = threading.Event()
    with ExitStack() as cleanup, ThreadPoolExecutor() as threads:
        trial = Trial(plane, log, folder, pools, evicts, cleanup)
        loops = [threads.submit(each.run, stop) for each in (trial.watch, trial.load)]
        try:
            yield trial
        finally:
            stop.set()
            for loop in loops:
                loop.result()
