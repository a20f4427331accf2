"""One scheduler, one workload, on servers that nothing else has used."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from benchmarks import judge, machine
from benchmarks.contenders import Contender
from benchmarks.course import Course
from headrace.log.address import parse_address
from headrace.log.opening import open_log
from testbed import manifests
from testbed.api import REQUESTS_IN_FLIGHT, Api
from testbed.broker import Broker, kafka_broker
from testbed.control_plane import ControlPlane
from testbed.headrace_run import table
from testbed.processes import Process

POLL_SECONDS = 0.1
SETTLE_SECONDS = 1
WIND_DOWN_SECONDS = 4
IDLE_SECONDS = 10
QUIET_SECONDS, QUIET_LOAD = 1, 0.1

Figures = dict[str, float]


class HeatError(Exception):
    """The scheduler did not do the whole job, so its speed means nothing."""


def run_heat(contender: Contender, course: Course) -> Figures:
    with kafka_broker() if contender.needs_broker else nullcontext() as broker:
        if contender.warm_broker:
            _warm_up(contender, course, broker)
        with course.afresh() as plane:
            return _Heat(contender, course, plane, broker).run()


def _warm_up(contender: Contender, course: Course, broker: Broker) -> None:
    """Schedule on another log until its tables are written, and create the heat's own topics."""

    async def create_topics() -> None:
        async with open_log(parse_address(f"kafka://{broker.address}"), write=True):
            pass

    other = f"kafka://{broker.address}/warm-up"
    with course.afresh() as plane:
        watch = judge.BindWatch(plane)
        with contender.start(plane, other) as (process, *_):
            process.wait_until(
                lambda: watch.count() and table(other, "nodes"), course.workload.timeout_s
            )
    asyncio.run(create_topics())


class _Heat:
    def __init__(
        self, contender: Contender, course: Course, plane: ControlPlane, broker: Broker | None
    ) -> None:
        self._contender = contender
        self._course, self._workload = course, course.workload
        self._plane = plane
        self._broker = broker
        self._api = Api(plane)
        self._schedulers: list[Process] = []
        self._peak_mib = 0.0

    def run(self) -> Figures:
        rate, pods = self._workload.steady_pods_per_s, self._workload.total_pods
        watch = judge.BindWatch(self._plane)
        log = self._broker and f"kafka://{self._broker.address}"

        before, started = self._cpu_seconds(), time.monotonic()
        with self._contender.start(self._plane, log) as self._schedulers:
            self._wait_for(len(self._course.backlog), "binds", watch.count)
            if rate:
                time.sleep(SETTLE_SECONDS)
                before = self._cpu_seconds()
                sent_at = self._submit(self._course.arrivals, rate)
                self._wait_for(pods, "binds", watch.count)
            # Events may trail the binds, but their cost counts.
            self._wait_for(pods, "Events", lambda: judge.count_events(self._api))
            finished, after = time.monotonic(), self._cpu_seconds_once_quiet()
            # That count included Events of any reason.
            self._wait_for(pods, "Events", lambda: judge.count_scheduled_events(self._api))
            idle = self._idle_load() if rate else {}

        if rate:
            figures = latency([watch.bound_at[name] - sent for name, sent in sent_at.items()])
        else:
            figures = throughput([bound - started for bound in watch.bound_at.values()])
            figures["last_event_s"] = finished - started
        # The kernel's counters are sampled, so on a quiet machine "other" can dip below zero.
        figures |= {f"{name}_cpu_s": max(0, after[name] - before[name]) for name in after}
        return figures | idle | self._inspect_placement() | {"scheduler_peak_mib": self._peak_mib}

    def _submit(self, pods: list[manifests.Json], rate: float) -> dict[str, float]:
        """Create pods on a fixed schedule, so that a slow reply delays no later pod."""
        start, sent_at, replies = time.monotonic(), {}, []
        with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
            for index, pod in enumerate(pods):
                time.sleep(max(0, start + index / rate - time.monotonic()))
                sent_at[pod["metadata"]["name"]] = time.monotonic()
                replies.append(pool.submit(self._api.request, "POST", judge.PODS, pod))
        for reply in replies:
            reply.result()
        return sent_at

    def _idle_load(self) -> Figures:
        """Percent of one core, once the last pod has been dealt with."""
        time.sleep(WIND_DOWN_SECONDS)
        before = self._cpu_seconds()
        time.sleep(IDLE_SECONDS)
        after = self._cpu_seconds()
        return {
            f"{name}_idle_percent": 100 * (after[name] - before[name]) / IDLE_SECONDS
            for name in ("scheduler", "broker")
        }

    def _wait_for(self, wanted: int, what: str, count: Callable[[], int]) -> None:
        deadline = time.monotonic() + self._workload.timeout_s
        while True:
            self._check_schedulers()
            if (seen := count()) >= wanted:
                return
            if time.monotonic() > deadline:
                logs = "\n".join(process.log_tail() for process in self._schedulers)
                raise HeatError(f"only {seen} of {wanted} {what} in time; {logs}")
            time.sleep(POLL_SECONDS)

    def _check_schedulers(self) -> None:
        for process in self._schedulers:
            if process.poll() is not None:
                raise HeatError(f"exit status {process.returncode}; {process.log_tail()}")
        resident = machine.resident_mib(process.pid for process in self._schedulers)
        self._peak_mib = max(self._peak_mib, resident)

    def _cpu_seconds(self) -> Figures:
        pids = {
            "scheduler": [process.pid for process in self._schedulers],
            "broker": [self._broker.process.pid] if self._broker else [],
            "apiserver": [self._plane.apiserver_pid],
            "etcd": [self._plane.etcd_pid],
            "judge": [os.getpid()],
        }
        used = {name: machine.cpu_seconds(group) for name, group in pids.items()}
        return used | {
            "scheduler_and_broker": used["scheduler"] + used["broker"],
            "other": machine.busy_seconds() - sum(used.values()),
        }

    def _cpu_seconds_once_quiet(self) -> Figures:
        """Headrace's tables and snapshots trail its Events, and their cost counts too."""
        used = self._cpu_seconds()
        while True:
            time.sleep(QUIET_SECONDS)
            self._check_schedulers()
            before, used = used, self._cpu_seconds()
            if used["scheduler"] - before["scheduler"] < QUIET_LOAD * QUIET_SECONDS:
                return used

    def _inspect_placement(self) -> Figures:
        used = judge.gpus_used(pods := self._api.list("Pod"))
        faulty = judge.badly_allocated(pods, self._api.list("ResourceClaim"))
        return {
            "nodes_used": len(used),
            "overcommitted_nodes": len(
                faulty.union(judge.overcommitted(self._api.list("Node"), used))
            ),
        }


def throughput(bound_after_s: list[float]) -> Figures:
    first, last = min(bound_after_s), max(bound_after_s)
    return {
        "pods_per_s": (len(bound_after_s) - 1) / (last - first),
        "first_bind_s": first,
        "last_bind_s": last,
    }


def latency(waits_s: list[float]) -> Figures:
    """Percentiles by nearest rank."""
    ranked = sorted(waits_s)
    return {f"p{p}_ms": 1000 * ranked[math.ceil(len(ranked) * p / 100) - 1] for p in (50, 99)}
