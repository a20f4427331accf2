"""Over random trees and workloads. HEADRACE_TEST_WORLDS=5000 tries more of them."""

import os
from collections import Counter

import pytest

from headrace.core.engine.decide import decide
from headrace.history.replay import replay
from tests.core.engine.play import come_to_rest, play
from tests.core.engine.world import as_if_large
from tests.history.stored import read_with

# Worlds in which the rules alone lead in a circle, and those where one eviction outdoes another.
KNOWN_HARD = [148, 169, 470, 569, 594, 657, 843]
SEEDS = sorted({*range(int(os.environ.get("HEADRACE_TEST_WORLDS", "50"))), *KNOWN_HARD})
AS_IF_LARGE_ONE_IN = 3


@pytest.mark.parametrize("seed", SEEDS)
def test_promises_hold_and_a_steady_workload_settles(seed, monkeypatch):
    if seed % AS_IF_LARGE_ONE_IN == 2 and seed not in KNOWN_HARD:
        as_if_large(monkeypatch)
    referee = play(seed)
    world = referee.world
    # Past every timer, such as that of a starving gang.
    world.tick(600)
    come_to_rest(referee)
    evictions = world.evictions.total()

    for _ in range(3):
        world.tick(600)
        come_to_rest(referee)

    assert world.evictions.total() == evictions
    assert world.names("waiting") == []
    unbounded = decide(world.state, whole_cycle=True)
    assert not (unbounded and unbounded.groups), "a job never had its turn"
    assert all(world.told(name).message for name in world.names("pending"))
    for queue in world.state.queue_tree().queues.values():
        assert all(
            share <= limit
            for share, limit in zip(queue.fair_share.basic, queue.limit.basic, strict=True)
        )


@pytest.mark.parametrize("seed", SEEDS[:10])
async def test_the_history_replays(seed, tmp_path):
    world = play(seed).world

    result = await read_with(replay, tmp_path / "log.db", world.sim.log)
    assert (result.diverged, result.decisions > 0) == (0, True)


def test_the_worlds_reach_every_action():
    seen = sum((play(seed).seen for seed in SEEDS[:15]), Counter())

    assert {"allocate", "consolidate", "reclaim", "preempt", "move", "victim"} <= seen.keys()
