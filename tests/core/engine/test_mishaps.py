"""Random worlds in which queues go, gangs break, pods stick and other schedulers' pods come.

HEADRACE_TEST_MISHAPS=500 tries more of them.
"""

import os
from collections import Counter
from copy import deepcopy
from functools import cache

import pytest

from headrace.core.engine.decide import decide
from headrace.history.explain.explanation import explain
from headrace.log.opening import open_log
from headrace_schemas import decode_record
from testbed import manifests, sharing
from tests.core.engine.random_worlds import RandomWorld, job_name
from tests.core.engine.test_guarantees import start_deleting, with_cpu
from tests.core.engine.world import as_if_large
from tests.core.snapshot.test_restore import assert_restores
from tests.history.audit.planting import auditor_of
from tests.history.stored import no_progress, store

SEEDS = range(int(os.environ.get("HEADRACE_TEST_MISHAPS", "8")))
WAVES = 10
MAX_ROUNDS = 200


class TroubledWorld(RandomWorld):
    def __init__(self, seed):
        super().__init__(seed, starvation_ms=60_000)
        self.stuck, self.seen, self.present = set(), Counter(), set(self.queues)
        if seed % 4 == 0:
            self.world.remove(*map(sharing.queue, self.queues))
            self.present.clear()

    def delete_a_queue(self):
        if self.present:
            self.present.remove(name := self.chance.choice(sorted(self.present)))
            self.world.remove(sharing.queue(name))

    def govern_cpu(self):
        if self.present:
            facts = self.queues[name := self.chance.choice(sorted(self.present))]
            queue = sharing.queue(name, facts.parent, facts.quota, facts.limit)
            self.world.add(with_cpu(queue, quota=self.chance.choice([0, 2000, 8000])))

    def add_a_foreign_pod(self):
        node_name, priority = self.chance.choice(list(self.nodes)), self.chance.choice([-1, -1, 0])
        node = self.world.state.nodes[node_name]
        if sum(pod.amounts[0] for pod in node.pods.values()) < self.nodes[node_name] * 1000:
            name = f"foreign-{len(self.world.sim.log)}"
            details = {"nodeName": node_name, "priority": priority}
            self.world.add(manifests.pod(name, cpu="0", scheduler="other", **details))

    def lose_a_pod(self):
        if name := self._a_running_pod():
            self.world.remove(name)

    def finish_a_pod(self):
        if name := self._a_running_pod():
            self.world.add(deepcopy(self.world.pods[name]) | {"status": {"phase": "Succeeded"}})
            if self.chance.random() < 0.5:
                self.world.remove(name)

    def stick_a_pod(self):
        if name := self._a_running_pod():
            self.stuck.add(name)
            start_deleting(self.world, name, self.world.sim.now_ms)

    def resize_a_gang(self):
        facts = self.jobs[name := self.chance.choice(list(self.jobs))]
        minimum = self.chance.randint(1, 4)
        self.world.add(sharing.pod_group(name, facts.queue, minimum, f"p{facts.priority}"))

    def _a_running_pod(self):
        names = self.world.names("bound")
        return self.chance.choice(names) if names else None

    def come_to_rest(self):
        world = self.world
        for _ in range(MAX_ROUNDS):
            if self._cycle():
                continue
            world.sim.schedule()
            leaving = [name for name in world.names("terminating") if name not in self.stuck]
            if not leaving:
                return
            for name in self.chance.sample(leaving, self.chance.randint(1, len(leaving))):
                world.exit(name, recreate=world.pod(name).ours)
        pytest.fail(f"it never comes to rest: {world.evictions}")

    def _cycle(self):
        state = self.world.state
        if (decision := decide(state)) is None:
            return False
        steps = [step for group in decision.groups for step in group.steps]
        gainers = {job_name(step.pod) for step in steps if step.step == "hold"}
        for group in decision.groups:
            for step in (step for step in group.steps if step.step == "evict"):
                assert job_name(group.job) in gainers, "somebody was evicted for nobody"
                self._check(state.pods[step.pod], step, group)
        self.world.sim.cycle()
        assert decode_record(self.world.sim.log[-1].value) == decision
        return True

    def _check(self, victim, step, group):
        self.seen[step.rule or group.action] += 1
        if not victim.ours:
            assert (victim.priority < 0, step.move_to) == (True, None)
            return
        theirs, ours = self.jobs[job_name(victim.key)], self.jobs[job_name(group.job)]
        if step.rule == "stale_gang":
            stuck = (pod.deletion_ms for pod in victim.job.pods.values() if pod.name in self.stuck)
            assert self.world.state.now_ms >= (victim.job.stale_since_ms or min(stuck)) + 60_000
            assert self.present or theirs.priority <= ours.priority
        elif not self.present:
            assert (theirs.priority < ours.priority, step.move_to) == (True, None)
        else:
            assert theirs.priority < 100
            if theirs.gpus and theirs.queue != ours.queue and not step.move_to:
                leaf = self.world.state.queue_tree().charged_for(victim.job)
                asks_too_much = (each.request[0] > each.deserved[0] for each in leaf.path)
                assert any(asks_too_much), "GPUs within their quota were taken"


MISHAPS = [
    TroubledWorld.delete_a_queue,
    TroubledWorld.govern_cpu,
    *[TroubledWorld.add_a_foreign_pod, TroubledWorld.lose_a_pod] * 3,
    TroubledWorld.finish_a_pod,
    TroubledWorld.stick_a_pod,
    TroubledWorld.resize_a_gang,
]


@cache
def play(seed):
    case = TroubledWorld(seed)
    with pytest.MonkeyPatch.context() as monkeypatch:
        if seed % 3 == 2:
            as_if_large(monkeypatch)
        for _ in range(WAVES):
            for _ in range(case.chance.randint(1, 2)):
                case.submit()
            for mishap in case.chance.choices(MISHAPS, k=2):
                mishap(case)
            case.world.tick(case.chance.choice([1, 40, 200]))
            case.come_to_rest()
        counts = []
        for _ in range(5):
            case.world.tick(600)
            case.come_to_rest()
            counts.append(case.world.evictions.total())
        assert counts[-1] == counts[2], "a steady workload goes on evicting"
        assert_restores(case.world.sim.log, 25)
    return case


@pytest.mark.parametrize("seed", SEEDS)
async def test_every_eviction_has_its_rule_and_nobody_is_left_waiting(seed, tmp_path):
    world = play(seed).world

    assert world.names("waiting") == []
    assert all(world.told(name).message for name in world.names("pending"))
    assert auditor_of(world.sim.log).finish().report.violations.in_order() == []
    await store(tmp_path / "log.db", world.sim.log)
    async with open_log(tmp_path / "log.db") as log:
        for name in sorted(+world.evictions)[:3]:
            found = await explain(log, f"default/{name}", None, no_progress)
            assert found.eviction is None or found.eviction.rule != "unknown"


def test_the_worlds_reach_every_rule():
    seen = sum((play(seed).seen for seed in SEEDS), Counter())

    assert {"negative_priority", "stale_gang", "reclaim", "preempt"} <= seen.keys()
