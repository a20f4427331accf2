"""Every feature at once, under every disturbance. HEADRACE_TEST_STORMS=2000 tries more seeds."""

import os
from collections import Counter

import pytest

from headrace.core.engine import reviews
from headrace.core.engine.decide import decide
from headrace.core.ledger.fold import fold
from headrace.core.projections.node_columns import Columns
from headrace.core.rows import job_row, node_rows, queue_rows
from headrace.core.state import ClusterState
from tests.core.engine.world import as_if_large
from tests.core.fold import stories
from tests.core.storms.books import assert_indexes_match_rebuilt_ones, reverse_indexes
from tests.core.storms.devices import DeviceStorm
from tests.core.storms.storm import Storm
from tests.core.storms.weather import weather

SEEDS = range(int(os.environ.get("HEADRACE_TEST_STORMS", "10")))
MAX_WAVES_OF_EVICTIONS = 40
PAST_EVERY_TIMER_MS = 700_000
# The replay decides less often than the allocator did, so it shows any trace that deciding leaves.
REPLAYED_ONE_IN = 3
# These pause between reviews, as only a large cluster otherwise would. As many search like one.
PAUSED_ONE_IN = 3


def assert_comes_to_rest(allocator):
    storm, state = allocator.storm, allocator.state
    for _ in range(MAX_WAVES_OF_EVICTIONS):
        stories.tick(storm.sim, PAST_EVERY_TIMER_MS)
        allocator.finish()
        if not (storm.let_all_exit() or state.replacements):
            allocator.finish()
            if not state.open_commands():
                assert not state.job_index.nominated, "room is held for ever"
                return
    pytest.fail("it never stops evicting")


def assert_replays(allocator):
    state = ClusterState()
    sampled = dict(list(allocator.decisions.items())[::REPLAYED_ONE_IN])
    for offset, message in enumerate(allocator.storm.sim.log):
        fold(state, offset, message.value)
        if offset in sampled:
            state.columns = Columns(state.allocations, state.policy)
            reverse_indexes(state)
            assert decide(state) == sampled[offset]


def assert_nothing_is_left(allocator):
    storm, state = allocator.storm, allocator.state
    storm.drop(*storm.objects.values())
    stories.tick(storm.sim, PAST_EVERY_TIMER_MS)
    allocator.finish()
    assert_indexes_match_rebuilt_ones(state)
    assert state.job_index.jobs == state.nodes == state._dependents == state.sources == {}
    assert [name for name, _ in state.digest.hashes()] == ["Ledger"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [Storm, DeviceStorm])
def test_promises_hold_through_a_storm(kind, seed, monkeypatch):
    if seed % PAUSED_ONE_IN == 1:
        monkeypatch.setattr(reviews, "MIN_EFFORT_FOR_PAUSE", 1)
        monkeypatch.setattr(reviews, "EFFORT_PER_MS", 1)
    if seed % PAUSED_ONE_IN == 2:
        as_if_large(monkeypatch)
    allocator = weather(seed, kind)
    state = allocator.state

    assert all(job_row(job).pods or state.replacements for job in state.job_index.jobs.values())
    assert node_rows(state).keys() <= state.nodes.keys()
    assert queue_rows(state)
    assert_comes_to_rest(allocator)
    assert_replays(allocator)
    assert_nothing_is_left(allocator)


def test_storms_reach_evictions_and_races():
    seen = sum((weather(seed).seen for seed in range(8, 14)), Counter())

    assert {"consolidate", "reclaim", "preempt", "release", "refused"} <= set(+seen)


def test_device_storms_reach_partitions_and_evictions():
    seen = sum((weather(seed, DeviceStorm).seen for seed in range(6)), Counter())

    assert {"partition", "reclaim", "preempt", "release", "refused"} <= set(+seen)
