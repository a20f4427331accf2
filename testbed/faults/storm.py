"""One seed's story: a busy cluster under faults of every kind, and then the calm."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import fields
from hashlib import sha256
from typing import NamedTuple
from unittest.mock import patch

from headrace.core.ledger.ledger import DEFAULT_POOL
from headrace.log import decision_parts
from headrace.log.interface import Message
from headrace_schemas.events import Policy
from testbed.faults.api_server import Request
from testbed.faults.loop import Process
from testbed.faults.mishaps import KINDS, Mishaps
from testbed.faults.network import Server, Weather, spread
from testbed.faults.probe import probe
from testbed.faults.roles import ROLES
from testbed.faults.workload import Workload
from testbed.faults.world import Trace, World, simulate

TWO_POOLS_EVERY = 4
# The seeds that the tests run must be quick. Later ones go on for longer.
QUICK_SEEDS = 100
QUICK_STEPS, STEPS = 11, 25
# In one of so many later seeds, nearly every decision spans records.
SMALL_PARTS_EVERY = 5
SMALL_PART_BYTES = 256
MEAN_STEP_S = 2
FAULT_CHANCE = 0.25
MISHAP_CHANCE = 0.35
MISDELIVERY = 0.05
BROKEN_LINK_CHANCE = 0.2
LONG_S = 15
# Past the lifetime of every command, and of HAMi's lock.
VERY_LONG_S = 330
VERY_LONG_CHANCE = 0.01


class Report(NamedTuple):
    log_hash: str
    counts: Counter[str]
    """Of each kind of fault, and of what the scheduler did."""


def run_seed(
    seed: int, trace: Trace | None = None, only: Collection[str] | None = None, claims: bool = False
) -> Report:
    """`only` names the kinds of mishap. With `claims`, DRA serves all the GPUs.

    What it raises has a note on how to see it again.
    """
    pools = (DEFAULT_POOL, "other") if seed % TWO_POOLS_EVERY == 0 else (DEFAULT_POOL,)
    steps = QUICK_STEPS if seed < QUICK_SEEDS else STEPS
    has_small_parts = seed >= QUICK_SEEDS and seed % SMALL_PARTS_EVERY == 0
    part_bytes = SMALL_PART_BYTES if has_small_parts else decision_parts.MAX_PART_BYTES
    try:
        with patch.object(decision_parts, "MAX_PART_BYTES", part_bytes):
            return simulate(lambda world: Storm(world).run(steps, only, claims), seed, pools, trace)
    except Exception as error:
        options = f"--seed {seed}" + ("" if only is None else " ".join(["", "--only", *only]))
        options += " --claims" * claims
        error.add_note(f"Seed {seed} failed. Reproduce it: python -m testbed.faults {options}")
        raise


class Storm:
    def __init__(self, world: World) -> None:
        self._world, self._chance, self._loop = world, world.chance, world.loop
        self._calm_at = 0.0
        self._denial = self._chance.choice((0, 0.1, 0.3))

    async def run(self, steps: int, only: Collection[str] | None, claims: bool) -> Report:
        world, chance = self._world, self._chance
        if claims:
            world.serve_dra().failure_chance = BROKEN_LINK_CHANCE
        world.policy = Policy(
            placement=chance.choice(("binpack", "spread")),
            stale_gang_grace_ms=10_000,
            starvation_ms=10_000,
        )
        world.leases, world.misdelivery = chance.random() < 0.5, MISDELIVERY
        workload = Workload(world)
        workload.fill()
        world.start_all()
        # Most seeds begin with a full cluster, and the others with faults in the roles' start.
        await asyncio.sleep(chance.choice((0, 1, 1, 1, 1)))
        workload.submit("high", sizes=(0,))
        # Each seed lacks some kinds of fault, since one kind can hide what another would show.
        risks = {each.name: chance.choice((0, 0.01, 0.04)) for each in fields(Weather)}
        world.network.weather, world.network.strike = Weather(**risks), self._strike
        world.api_server.webhook = self._deny
        kinds = [kind for kind in KINDS if chance.random() < 0.5]
        kinds = kinds if only is None else only
        self._mishaps = mishaps = Mishaps(world, workload, kinds, self._later)
        for _ in range(steps):
            await asyncio.sleep(chance.expovariate(1 / MEAN_STEP_S))
            if world.running and chance.random() < FAULT_CHANCE:
                self._do_harm()
            if chance.random() < MISHAP_CHANCE:
                mishaps.strike()
            workload.act()
        mishaps.stop()
        world.network.weather, self._denial = None, 0
        while (left_s := max(self._calm_at, world.network.quiet_at) - self._loop.time()) > 0:
            world.note(f"waiting {left_s:.2f} s for the last fault to end")
            await asyncio.sleep(left_s + 0.001)
        world.note("the faults have stopped")
        await world.settle()
        counts = _counts(world)
        await probe(world, chance.choice(world.pools))
        return Report(_log_hash(world), counts)

    def _do_harm(self) -> None:
        world, chance = self._world, self._chance
        process = chance.choice(list(world.running))
        harms = (
            lambda: self._strike(process),
            lambda: self._add_rival(chance.choice(ROLES), self._duration_s()),
            lambda: self._cut("log outage", world.broker, chance.choice((None, process))),
            lambda: self._cut("API outage", world.store, chance.choice((None, process))),
            self._repeat_commands,
        )
        chance.choice(harms)()

    def _strike(self, process: Process) -> None:
        if process.frozen:
            return
        world, role, seconds = self._world, self._world.running[process], self._duration_s()
        if self._chance.random() < 0.5:
            world.kill(process)
            self._later(spread(self._chance, 0.01, 3), world.replace, role)
        else:
            world.freeze(process, seconds)
            # As a standby takes over from a process that has fallen silent.
            overlap_s = spread(self._chance, 0.1, 10)
            self._later(seconds / 2, self._add_rival, role, seconds / 2 + overlap_s)

    def _add_rival(self, role: str, seconds: float) -> None:
        if len(self._world.of_role(role)) < 2:
            self._world.note_fault(f"second {role}")
            self._world.start(role)
        self._later(seconds, self._thin_out, role)

    def _thin_out(self, role: str) -> None:
        """Kafka leaves a pool with one allocator in the end. Other rivals may stay."""
        rivals = self._world.of_role(role)
        if len(rivals) > 1 and (role == "allocator" or self._chance.random() < 0.5):
            self._world.kill(self._chance.choice(rivals))

    def _cut(self, kind: str, server: Server, process: Process | None) -> None:
        seconds, store = self._duration_s(), self._world.store
        self._world.note_fault(kind, f"of {process.name if process else 'all'}, {seconds:.2f} s")
        server.cut(process)
        if self._chance.random() < 0.5:
            # The watches cannot resume, so only a list shows what was deleted meanwhile.
            self._later(seconds, store.compact)
        self._later(seconds, server.mend, process)

    def _repeat_commands(self) -> None:
        for partition in self._world.broker.partitions.values():
            sent = partition.commands
            if again := self._chance.sample(sent, min(len(sent), 5)):
                self._world.note_fault("repeated commands")
                partition.append(sent, [Message(each.type, each.value) for each in again])

    def _deny(self, request: Request) -> str | None:
        if self._chance.random() >= self._denial and request.name not in self._mishaps.denied:
            return None
        self._world.note_fault(f"denied {request.part}", request.name)
        return "a webhook denied the request"

    def _duration_s(self) -> float:
        if self._chance.random() < VERY_LONG_CHANCE:
            return VERY_LONG_S
        return spread(self._chance, 0.1, LONG_S)

    def _later(self, seconds: float, act: Callable[..., None], *arguments: object) -> None:
        self._calm_at = max(self._calm_at, self._loop.time() + seconds + 0.001)
        self._loop.after(seconds, act, *arguments)


def _counts(world: World) -> Counter[str]:
    referee = world.referee
    done = {
        "records": sum(len(each.history) for each in world.broker.partitions.values()),
        "binds": referee.binds.total(),
        "evictions": referee.evictions.total(),
        "expired watches": world.store.expired_watches,
    }
    return world.faults + referee.counts + Counter(done)


def _log_hash(world: World) -> str:
    partitions = world.broker.partitions.values()
    return sha256(b"\n".join(each.value for one in partitions for each in one.history)).hexdigest()
