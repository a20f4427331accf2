"""The servers, the cluster and the roles together, and what a story can do to them."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from random import Random
from typing import TypeVar

import orjson
import structlog

from headrace.core.ledger.fold import fold
from headrace.core.ledger.ledger import DEFAULT_POOL
from headrace.core.state import ClusterState
from headrace.history.audit.auditor import audit
from headrace.history.audit.findings import Finding
from headrace.history.replay import replay
from headrace.log.interface import Entry
from headrace_schemas.events import Policy
from testbed.faults.api_client import SimulatedApi
from testbed.faults.api_server import ApiServer
from testbed.faults.claims import ClaimControllers, ClaimReferee
from testbed.faults.cluster import Cluster
from testbed.faults.log import Broker, MemoryLog
from testbed.faults.loop import PROCESS, Period, Process, VirtualLoop, sealed_off
from testbed.faults.loose_ends import loose_ends
from testbed.faults.network import Network
from testbed.faults.referee import Referee, Violation
from testbed.faults.roles import ROLES, run_allocator, run_informer_or_binder
from testbed.faults.store import Backup, Change, Store, is_leaving, name_of, node_of, uid_of
from testbed.manifests import Json

# Past the longest back-off, which is that of a pod whose evictions were refused.
SETTLE_LIMIT_S = 1500
LOOK_INTERVAL_S = 2

Trace = Callable[[str], None]
Result = TypeVar("Result")


class World:
    def __init__(self, loop: VirtualLoop, seed: int, pools: Sequence[str], trace: Trace | None):
        self.loop, self.chance, self._trace = loop, Random(seed), trace
        self.policy, self.pools, self.leases = Policy(), pools, False
        self.misdelivery = 0.0
        self.store = Store()
        if trace:
            self.store.observers.append(self._trace_change)
        self.referee = Referee(loop, self.store)
        self.api_server = ApiServer(self.store, self.referee.see_eviction)
        self.broker = Broker(pools, self._see_record)
        self.broker.on_fetch = self._see_fetch
        self.partition = self.broker.partitions[DEFAULT_POOL]
        self.cluster = Cluster(loop, self.chance, self.store, self.referee)
        self.claims: ClaimControllers | None = None
        self.network = Network(loop, self.chance, self.note_fault)
        self.faults = Counter[str]()
        self.running: dict[Process, str] = {}
        """Each living process, with its role."""
        self.skews_s: dict[str, float] = {}
        """By role, how far the clock of the host that its next process starts on is ahead."""
        self.strays: set[bytes] = set()
        """Values in the topics that no role wrote, or not as they stand."""
        self._started = Counter[str]()
        self._states = {pool: ClusterState() for pool in pools}

    def state(self, pool: str = DEFAULT_POOL) -> ClusterState:
        """The fold of the pool's whole log."""
        return self._states[pool]

    def connect(self) -> tuple[SimulatedApi, MemoryLog]:
        return SimulatedApi(self.api_server, self.network), MemoryLog(self.broker, self.network)

    def serve_dra(self) -> ClaimControllers:
        """Call before the roles start."""
        ClaimReferee(self.store, self.referee)
        self.claims = ClaimControllers(self.loop, self.chance, self.store)
        return self.claims

    def create(self, *manifests: Json) -> None:
        for manifest in manifests:
            self.store.create(manifest)

    def places(self) -> dict[str, str | None]:
        return {name: node_of(pod) for name, pod in self.store.pods.items()}

    def start(self, role: str) -> Process:
        self._started[role] += 1
        process = Process(f"{role}-{self._started[role]}")
        self.running[process], process.skew_s = role, self.skews_s.get(role, 0)
        self.note(f"{process.name} starts")
        api, log = self.connect()
        if role == "allocator":
            main = run_allocator(log, self.chance, self.misdelivery)
        else:
            candidate = process.name if self.leases else None
            main = run_informer_or_binder(role, api, log, self.policy, candidate)
        self.loop.spawn(process, main)
        return process

    def start_all(self) -> dict[str, Process]:
        return {role: self.start(role) for role in ROLES}

    def replace(self, role: str) -> None:
        if not self.of_role(role):
            self.start(role)

    def of_role(self, role: str) -> list[Process]:
        return [process for process, its in self.running.items() if its == role]

    def kill(self, process: Process) -> None:
        process.frozen = process.killed = True
        process.delays.append(Period(self.loop.time()))
        self.note_fault(f"killed {self.running.pop(process)}", process.name)

    def freeze(self, process: Process, seconds: float) -> None:
        process.frozen = True
        process.delays.append(Period(self.loop.time(), self.loop.time() + seconds))
        self.note_fault(f"frozen {self.running[process]}", f"{process.name} for {seconds:.2f} s")
        self.loop.after(seconds, self.loop.thaw, process)

    def restore(self, backup: Backup, bump: bool = False) -> None:
        self.note_fault("restore", f"to version {backup.version}" + ", bumped" * bump)
        self.store.restore(backup, bump)
        self.cluster.resync()

    async def settle(self, limit_s: float = SETTLE_LIMIT_S) -> None:
        """Wait until nothing is left to do at two looks in a row."""
        deadline, quiet_looks = self.loop.time() + limit_s, 0
        while quiet_looks < 2:
            await asyncio.sleep(LOOK_INTERVAL_S)
            left = "; ".join(loose_ends(self.store, [self.state(pool) for pool in self.pools]))
            quiet_looks = 0 if left else quiet_looks + 1
            if left and self.loop.time() > deadline:
                raise Violation(f"after {limit_s} s without faults, {left}")

    async def check_logs(self) -> None:
        for pool in self.pools:
            log = MemoryLog(self.broker, None, pool)
            strays = {each.offset for each in log.partition.history if each.value in self.strays}
            found = (await audit(log, None, lambda *_: None)).report.violations.in_order()
            # The audit cannot see that a binder was frozen between its last look and its write.
            found = [each for each in found if not self.referee.excuses(each)]
            found = [each for each in found if not _lacks_a_damaged_part(each, strays)]
            if findings := [each for each in found if each.offset not in strays]:
                raise Violation(f"the audit of the pool {pool} finds {findings}")
            replayed = await replay(log, lambda *_: None)
            if replayed.unreadable > len(strays) or replace(replayed, unreadable=0).found_a_fault:
                raise Violation(f"the replay of the pool {pool} is not exact: {replayed}")

    def note_fault(self, kind: str, detail: str = "") -> None:
        self.faults[kind] += 1
        self.note(f"FAULT {kind} {detail}")

    def note(self, text: str) -> None:
        if self._trace:
            process = PROCESS.get()
            self._trace(f"{self.loop.time():9.3f} {process.name if process else '':12} {text}")

    def _see_record(self, pool: str, entry: Entry) -> None:
        if self._trace:
            self.note(f"log {pool} {entry.offset}: {entry.value.decode(errors='replace')}")
        fold(self._states[pool], entry.offset, entry.value)
        record = None if entry.value in self.strays else orjson.loads(entry.value)
        writer = self.broker.serving and self.broker.serving.process
        self.referee.see_record(pool, record, writer, self._states[pool])

    def _see_fetch(self, entry: Entry) -> None:
        if entry.type in ("BindPod", "EvictPod") and entry.value not in self.strays:
            reader = self.broker.serving and self.broker.serving.process
            self.referee.see_fetch(orjson.loads(entry.value), reader)

    def _trace_change(self, change: Change) -> None:
        item = change.new or change.old
        what = "stored" if change.new else "removed"
        if change.resource == "pods" and change.new:
            what = f"{item['status']['phase']} on {node_of(item)}" + ", leaving" * is_leaving(item)
        self.note(f"api {change.version}: {change.resource}/{name_of(item)} {uid_of(item)} {what}")


def _lacks_a_damaged_part(finding: Finding, strays: set[int]) -> bool:
    return finding.kind == "MissingPart" and any(
        finding.figures["basis_offset"] < offset < finding.offset for offset in strays
    )


def simulate(
    story: Callable[[World], Awaitable[Result]],
    seed: int = 0,
    pools: Sequence[str] = (DEFAULT_POOL,),
    trace: Trace | None = None,
) -> Result:
    """Run the story, then audit and replay its log. Raises `Violation` at the first fault."""

    async def main() -> Result:
        result = await story(world)
        await world.check_logs()
        return result

    loop = VirtualLoop()
    world = World(loop, seed, pools, trace)
    with sealed_off(loop, seed), _messages_to(world.note):
        return loop.run(main())


@contextmanager
def _messages_to(note: Trace) -> Iterator[None]:
    def divert(_logger: object, _level: str, message: Json) -> Json:
        note(str(message))
        raise structlog.DropEvent

    before = structlog.get_config()
    structlog.configure(processors=[divert])
    try:
        yield
    finally:
        structlog.configure(**before)
