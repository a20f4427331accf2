"""Record logs with a release, and what it says of them. See docs/contributing.md."""

import asyncio
import json
import sys
import tarfile
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import headrace_schemas as schemas
from headrace.cli import logs
from headrace.core.engine.decide import decide
from headrace.log import snapshot_writer
from headrace.log.fresh_starts import state_before
from headrace.log.interface import Entry, Message
from headrace.log.records import new_claim
from headrace.simulation.cluster import Simulation
from testbed.workload.history import generate
from tests.core.fold import stories
from tests.core.fold.stories import node, pod
from tests.core.snapshot.rarities import RARITIES
from tests.core.worlds.features import DEVICES, EVERY_PLUGIN_SEEDS, MIXED
from tests.core.worlds.generator import RandomWorld
from tests.core.worlds.objects import edited
from tests.golden import answers

ROUNDS = 150
SNAPSHOTS = 4
DAY_MS = 86_400_000
UNREADABLE = (b"", b"not JSON", b'{"type":"EventBatch","version":1}', b'{"type":"order.created"}')


class LogFaults:
    """Fenced writers, resends, strangers on the topic and wrong clocks, each in its turn."""

    def __init__(self, world):
        self.world, self.sim, self.make = world, world.sim, world.make

    def in_turn(self):
        return (
            self.resent_decision,
            self.queue_with_missing_limits,
            self.fenced_decision,
            self.unreadable_record,
            self.batch_with_no_epoch,
            self.other_schedulers_pods,
            self.clock_a_day_ahead,
            self.fenced_batch,
            self.deleted_queue,
            self.outcome_a_day_ahead,
        )

    def resent_decision(self):
        decision = self._next_decision()
        stories.append(self.sim, decision)
        stories.append(self.sim, decision)

    def fenced_decision(self):
        decision = self._next_decision()
        claim(self.sim, "allocator")
        stories.append(self.sim, decision)

    def fenced_batch(self):
        epoch = self.sim.state.chain.informer.epoch
        claim(self.sim, "informer")
        self._batch(epoch, schemas.ObjectUpserted(object=self.make.single_pod()))
        for kind in ("Node", "Pod"):
            listed = [each for each in self.world.objects.values() if each.collection == kind]
            stories.relist(self.sim, kind, *listed)

    def unreadable_record(self):
        self.sim.append(Message("EventBatch", self.make.pick(*UNREADABLE)))
        # A release that waits for a new list after such a record gets one.
        if not self.sim.state.current:
            self.fenced_batch()

    def batch_with_no_epoch(self):
        policy = schemas.PolicyChanged(policy=self.make.policy())
        self._batch(None, schemas.ObjectUpserted(object=self.make.node("n0")), policy)

    def queue_with_missing_limits(self):
        queue = self.make.queue(self.make.pick(*self.make.parents))
        unnamed = schemas.Allowance()
        change = self.make.pick({"cpu": unnamed}, {"gpu": schemas.Allowance(quota=4000)})
        self.world.put(edited(queue, **change))

    def deleted_queue(self):
        self.world.drop(*[each for each in self.world.objects.values() if each.name == "q1"])

    def other_schedulers_pods(self):
        other = {"scheduler_name": "other", "phase": "Running"}
        amd = schemas.Needs(requests={"amd.com/gpu": 1})
        self.world.put(
            pod("placeholder", node="n1", priority=-10, **other),
            pod("amd", node="n0", needs=amd, **other),
        )

    def clock_a_day_ahead(self):
        stories.tick(self.sim, DAY_MS)
        stories.tick(self.sim, 3000 - DAY_MS)

    def outcome_a_day_ahead(self):
        stories.append(self.sim, self._next_decision())
        self.sim.now_ms += 2 * DAY_MS
        for command in self.sim.state.open_commands():
            if isinstance(command, schemas.BindPod):
                stories.fail(self.sim, command)
        self.sim.now_ms -= 2 * DAY_MS

    def _next_decision(self):
        while not (decision := decide(self.sim.state)):
            self.world.change()
        return decision

    def _batch(self, epoch, *events):
        batch = schemas.EventBatch(epoch=epoch, time_ms=self.sim.now_ms, events=events)
        stories.append(self.sim, batch)


def claim(sim, role, **fields):
    owner = f"{role}-after-{sim.state.chain.offset}"
    return stories.append(sim, edited(new_claim(role), owner=owner, **fields))


def with_log_faults(profile, seed):
    world = RandomWorld(seed, profile)
    faults = LogFaults(world).in_turn()
    for number in range(ROUNDS):
        world.change()
        if number % 12 == 11:
            faults[number // 12 % len(faults)]()
        if decision := decide(world.state):
            for _ in range(world.make.pick(0, 1, 3)):
                world.change()
            stories.append(world.sim, decision)
    return world.sim.log


def every_dialect_under_value():
    messages = []
    generate(messages.append, seed=2, nodes=5, events=900, policy=schemas.Policy(placement="value"))
    return messages


def a_late_bind_on_a_filled_node():
    sim = stories.cluster(node("n1", gpus=8), pod("late", gpus=8))
    (bind,) = sim.reserve()
    sim.create([pod("other", gpus=8, node="n1", scheduler_name="other")])
    stories.tick(sim, 20_000)
    stories.succeed(sim, bind)
    sim.create([pod("late", gpus=8, node="n1", phase="Running"), pod("next")])
    stories.tick(sim, 3_600_000)
    sim.schedule()
    return sim.log


def a_fresh_start():
    sim = Simulation(schemas.Policy(), stories.START_MS, keep_log=True)
    sim.create([node("n1", gpus=2), pod("before")])
    sim.schedule()
    fresh = Message.of(edited(new_claim("informer"), owner="after", afresh=True, cause="a loss"))
    sim.state = state_before(Entry(len(sim.log), fresh.type, fresh.value), sim.state.pool)
    sim.append(fresh)
    claim(sim, "informer")
    claim(sim, "allocator")
    stories.relist(sim, "Node", node("n1", gpus=2))
    stories.relist(sim, "Pod", pod("before", node="n1"), pod("after"))
    sim.schedule()
    stories.tick(sim, 3_600_000)
    return sim.log


STORIES = {
    **{f"mixed-{seed}": partial(with_log_faults, MIXED, seed) for seed in (8, 9, 12)},
    **{f"devices-{seed}": partial(with_log_faults, DEVICES, seed) for seed in EVERY_PLUGIN_SEEDS},
    **{
        story.__name__.replace("_", "-"): story
        for story in (*RARITIES, a_late_bind_on_a_filled_node, a_fresh_start)
    },
}


def store(messages):
    snapshot_writer.LOG_BYTES_PER_SNAPSHOT_BYTE = 0
    size = sum(len(each.value) + snapshot_writer.RECORD_OVERHEAD_BYTES for each in messages)
    snapshot_writer.MIN_SPACING_BYTES = size // (SNAPSHOTS + 1)
    asyncio.run(logs.record("log.db", messages))


def said_of(log):
    effects = answers.effects(log)
    offsets, snapshots = [int(each) for each in effects], answers.snapshot_offsets(log)
    chosen = {*snapshots, *offsets[len(offsets) // 7 :: len(offsets) // 7 or 1], offsets[-1]}
    return {
        "effects": effects,
        "snapshots": snapshots,
        "placements": {offset: answers.placements(log, offset) for offset in sorted(chosen)},
        "gpu_hours": answers.listing(log, "gpu-hours"),
        "gpu_hours_since_snapshot": answers.listing(log, "gpu-hours", "--since", snapshots[-2] + 1),
        "decisions": answers.listing(log, "decisions"),
        "audit": answers.audit(log),
        "replay": answers.ask("replay", "--log", log)[1],
    }


def record(target, story, trim=False):
    with TemporaryDirectory() as folder, chdir(folder):
        store(story())
        if trim:
            Path("whole.json").write_text(json.dumps(whole := said_of("log.db")))
            times = [each["time_ms"] for each in whole["placements"].values()]
            half = f"{(times[-1] - times[0]) // 2000}s"
            answers.ask("trim", "--log", "log.db", "--archive", "archive", "--keep", half)
        Path("said.json").write_text(json.dumps(said_of("log.db")))
        with tarfile.open(target, "x:xz") as packed:
            for name in ("log.db", "archive", "said.json", "whole.json"):
                if Path(name).exists():
                    packed.add(name)


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    out.mkdir()
    for name, story in STORIES.items():
        record(out / f"{name}.tar.xz", story)
    record(out / "trimmed.tar.xz", every_dialect_under_value, trim=True)
