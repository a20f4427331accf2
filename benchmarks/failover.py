"""How long scheduling stops when a role is lost: `python -m benchmarks.failover --help`."""

import asyncio
import os
import signal
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from benchmarks import machine
from headrace.kube.objects.metadata import POOL_LABEL
from headrace.log.address import parse_address
from headrace.log.opening import open_log
from headrace.log.records import batches
from headrace.pipeline.informer.pool_writer import claim_epoch
from headrace_schemas.events import Event
from headrace_schemas.records import EventBatch, decode_record
from testbed import manifests
from testbed.api import Api
from testbed.broker import kafka_broker
from testbed.chaos.kafka import Kafka
from testbed.chart import authorize
from testbed.control_plane import control_plane
from testbed.headrace_run import headrace_run, pools_of
from testbed.notices import node_of
from testbed.processes import Process
from testbed.waiting import eventually

LARGE, SMALL = POOLS = ("default", "a100")
GPUS_PER_NODE = 8
MAX_PODS_PER_NODE = 90
TARGETS_S = {signal.SIGKILL: 4, signal.SIGTERM: 1}
LOST_PODS = "lost the watch of Pod "
PATIENCE_S = 300
CREATED_AT_ONCE = 5000


class Deployment:
    """An informer, a binder and two allocators, each a process."""

    def __init__(self, api: Api, log: str, kubeconfig: Path, stack: ExitStack) -> None:
        self._api, self._log, self._kubeconfig, self._stack = api, log, kubeconfig, stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="failover-")))
        self._kafka = Kafka(parse_address(log))
        self._informer, _ = self._start("informer", "binder")
        self._allocators = self._start("allocator")

    def lengthen(self, copies: int) -> None:
        """No informer runs meanwhile, since only one may write."""
        self._informer.stop()
        asyncio.run(lengthen(self._log, copies))
        (self._informer,) = self._start("informer")

    def add_standby(self) -> None:
        """Return when each allocator has one pool, and is binding in it."""
        # One that was killed stays in the group for a while, and would be given a pool.
        eventually(lambda: self._kafka.members("allocator") == 1, PATIENCE_S)
        self._allocators += self._start("allocator")
        self._allocators[-1].wait_until(
            lambda: sorted(map(sorted, map(pools_of, self._allocators))) == [[SMALL], [LARGE]],
            PATIENCE_S,
        )
        self._first_binds(time.monotonic())

    def end_owner_of(self, pool: str, how: signal.Signals) -> dict[str, float]:
        """Seconds from the signal to the bind of a pod made just after it, for each pool."""
        (owner,) = (each for each in self._allocators if pool in pools_of(each))
        self._allocators.remove(owner)
        waits = self._end(owner, how)
        assert pools_of(self._allocators[0]) == set(POOLS)
        return waits

    def end_informer(self, how: signal.Signals) -> dict[str, float]:
        active, (self._informer,) = self._informer, self._start("informer")
        self._informer.wait_until(lambda: "standing by" in self._informer.output(), PATIENCE_S)
        return self._end(active, how)

    def freeze(self, pid: int) -> float:
        """Seconds until the informer has given up its watch of pods."""
        before, frozen = self._informer.output().count(LOST_PODS), time.monotonic()
        os.kill(pid, signal.SIGSTOP)
        try:
            eventually(lambda: self._informer.output().count(LOST_PODS) > before, PATIENCE_S)
            return time.monotonic() - frozen
        finally:
            os.kill(pid, signal.SIGCONT)

    def _end(self, process: Process, how: signal.Signals) -> dict[str, float]:
        ended = time.monotonic()
        process.send_signal(how)
        # One that is stopping could still bind the pods itself.
        process.wait(PATIENCE_S)
        return self._first_binds(ended)

    def _first_binds(self, since: float) -> dict[str, float]:
        probes = {pool: f"probe-{uuid.uuid4().hex[:8]}" for pool in POOLS}
        self._api.create(*(manifests.pod(probes[p], 0, labels={POOL_LABEL: p}) for p in POOLS))
        waits: dict[str, float] = {}

        def all_are_bound() -> bool:
            for pool, name in probes.items():
                if pool not in waits and node_of(self._api, name):
                    waits[pool] = time.monotonic() - since
            return len(waits) == len(probes)

        eventually(all_are_bound, PATIENCE_S)
        return waits

    def _start(self, *roles: str) -> list[Process]:
        options = ("--pools", ",".join(POOLS))
        run = headrace_run(self._log, self._kubeconfig, self._folder, *roles, options=options)
        return self._stack.enter_context(run)


def cluster(nodes: int, pods: int) -> Iterator[manifests.Json]:
    yield manifests.node("node-of-the-small-pool", GPUS_PER_NODE, labels={POOL_LABEL: SMALL})
    for index in range(nodes):
        yield manifests.node(f"node-{index}", GPUS_PER_NODE)
    for index in range(pods):
        gpus = int(index // nodes < GPUS_PER_NODE)
        yield manifests.pod(f"pod-{index}", gpus, nodeName=f"node-{index % nodes}")


async def lengthen(address: str, copies: int) -> None:
    """Log the running pods again, as updates that change nothing."""
    async with open_log(parse_address(address), write=True) as log:
        epoch = await claim_epoch(log.history, log.name)
        async for entry in log.history.read(0, epoch):
            if isinstance(batch := decode_record(entry.value), EventBatch):
                running = [event for event in batch.events if _is_of_a_bound_pod(event)]
                for message in batches(running * copies, epoch, batch.time_ms):
                    await log.history.append([message])


def _is_of_a_bound_pod(event: Event) -> bool:
    return event.type == "ObjectUpserted" and event.object.kind == "Pod" and bool(event.object.node)


async def megabytes_in(address: str) -> float:
    async with open_log(parse_address(address)) as log:
        entries = log.history.read(0, await log.history.end())
        return sum([len(entry.value) async for entry in entries]) / 1e6


def main(
    nodes: Annotated[int, Option(min=1, help=f"Nodes of the pool {LARGE}.")] = 5000,
    pods: Annotated[int, Option(min=0, help="Pods that already run on them.")] = 50_000,
    longer: Annotated[int, Option(min=1, help="Times that the long log holds each pod.")] = 4,
) -> None:
    """End one of two allocators that have a pool each, and time the other's first binds.

    Then the same for one of two informers, and last the API server is frozen. Fails if an
    allocator's pool waits for over 4 s after SIGKILL, or 1 s after SIGTERM. No processor runs.
    """
    if pods > nodes * MAX_PODS_PER_NODE:
        raise typer.BadParameter(f"a node takes at most {MAX_PODS_PER_NODE} of the pods")
    began = time.monotonic()

    def say(news: str) -> None:
        print(f"[{time.monotonic() - began:4.0f} s] {news}", flush=True)

    print(*(f"{key}: {value}" for key, value in machine.describe().items()), sep="\n")
    with control_plane() as plane, ExitStack() as stack:
        api, objects, is_late = Api(plane), [*cluster(nodes, pods)], False
        for start in range(0, len(objects), CREATED_AT_ONCE):
            say(f"creating nodes and pods: {start:,} of {len(objects):,}")
            api.create(*objects[start : start + CREATED_AT_ONCE])
        log = f"kafka://{stack.enter_context(kafka_broker()).address}"
        deployment = Deployment(api, log, authorize(plane), stack)
        for victim, how, copies in (
            (LARGE, signal.SIGTERM, 0),
            (LARGE, signal.SIGKILL, 0),
            (SMALL, signal.SIGKILL, 0),
            *([(LARGE, signal.SIGKILL, longer - 1)] if longer > 1 else []),
        ):
            if copies:
                say("lengthening the log")
                deployment.lengthen(copies)
            say("starting a second allocator")
            deployment.add_standby()
            size = asyncio.run(megabytes_in(log))
            say(f"each allocator has one pool; the log of {LARGE} holds {size:.1f} MB")
            waits = deployment.end_owner_of(victim, how)
            say(f"{how.name} to the owner of {victim}: {_spell(waits)}")
            is_late |= max(waits.values()) > TARGETS_S[how]
        for how in TARGETS_S:
            say(f"{how.name} to the informer: {_spell(deployment.end_informer(how))}")
        say(f"a frozen API server was noticed after {deployment.freeze(plane.apiserver_pid):.1f} s")
    if is_late:
        raise SystemExit("An allocator's takeover was over its target.")


def _spell(waits: dict[str, float]) -> str:
    return "bound " + ", ".join(f"in {pool} after {waits[pool]:.1f} s" for pool in POOLS)


if __name__ == "__main__":
    # A terminated run unwinds like an interrupted one, and so stops its servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    typer.run(main)
