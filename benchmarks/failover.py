"""How long scheduling stops when an allocator dies: `python -m benchmarks.failover --help`."""

import asyncio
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
from testbed.chart import authorize
from testbed.control_plane import control_plane
from testbed.headrace_run import headrace_run, pools_of
from testbed.notices import node_of
from testbed.processes import Process
from testbed.waiting import eventually

LARGE, SMALL = POOLS = ("default", "a100")
GPUS_PER_NODE = 8
MAX_PODS_PER_NODE = 90
TARGET_S = 15
PATIENCE_S = 300
CREATED_AT_ONCE = 5000


class Deployment:
    """An informer, a binder and two allocators, each a process."""

    def __init__(self, api: Api, log: str, kubeconfig: Path, stack: ExitStack) -> None:
        self._api, self._log, self._kubeconfig, self._stack = api, log, kubeconfig, stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="failover-")))
        self._informer, _ = self._start("informer", "binder")
        self._allocators = self._start("allocator")

    def lengthen(self, copies: int) -> None:
        """No informer runs meanwhile, since only one may write."""
        self._informer.stop()
        asyncio.run(lengthen(self._log, copies))
        (self._informer,) = self._start("informer")

    def add_standby(self) -> None:
        """Return when each allocator has one pool, and is binding in it."""
        self._allocators += self._start("allocator")
        self._allocators[-1].wait_until(
            lambda: sorted(map(sorted, map(pools_of, self._allocators))) == [[SMALL], [LARGE]],
            PATIENCE_S,
        )
        self._first_binds(time.monotonic())

    def kill_owner_of(self, pool: str) -> dict[str, float]:
        """Seconds from the SIGKILL to the bind of a pod made just after it, for each pool."""
        (owner,) = (each for each in self._allocators if pool in pools_of(each))
        self._allocators.remove(owner)
        killed = time.monotonic()
        owner.kill()
        waits = self._first_binds(killed)
        assert pools_of(self._allocators[0]) == set(POOLS)
        return waits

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
    longer: Annotated[int, Option(min=2, help="Times that the long log holds each pod.")] = 4,
) -> None:
    """Kill one of two allocators that have a pool each, and time the other's first binds.

    Fails if a pool waits for more than 15 s. No processor runs, so there are no snapshots.
    """
    if pods > nodes * MAX_PODS_PER_NODE:
        raise typer.BadParameter(f"a node takes at most {MAX_PODS_PER_NODE} of the pods")
    began = time.monotonic()

    def say(news: str) -> None:
        print(f"[{time.monotonic() - began:4.0f} s] {news}", flush=True)

    print(*(f"{key}: {value}" for key, value in machine.describe().items()), sep="\n")
    with control_plane() as plane, ExitStack() as stack:
        api, objects, longest_s = Api(plane), [*cluster(nodes, pods)], 0.0
        for start in range(0, len(objects), CREATED_AT_ONCE):
            say(f"creating nodes and pods: {start:,} of {len(objects):,}")
            api.create(*objects[start : start + CREATED_AT_ONCE])
        log = f"kafka://{stack.enter_context(kafka_broker()).address}"
        deployment = Deployment(api, log, authorize(plane), stack)
        for victim, copies in ((LARGE, 0), (SMALL, 0), (LARGE, longer - 1)):
            if copies:
                say("lengthening the log")
                deployment.lengthen(copies)
            say("starting a second allocator")
            deployment.add_standby()
            size = asyncio.run(megabytes_in(log))
            say(f"each allocator has one pool; the log of {LARGE} holds {size:.1f} MB")
            waits = deployment.kill_owner_of(victim)
            binds = ", ".join(f"in {pool} after {waits[pool]:.1f} s" for pool in POOLS)
            say(f"killed the owner of {victim}; the other has both, and bound {binds}")
            longest_s = max(longest_s, *waits.values())
    say(f"{nodes:,} nodes, {pods:,} pods: the longest wait was {longest_s:.1f} s")
    if longest_s > TARGET_S:
        raise SystemExit(f"That is over the target of {TARGET_S} s.")


if __name__ == "__main__":
    # A terminated run unwinds like an interrupted one, and so stops its servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    typer.run(main)
