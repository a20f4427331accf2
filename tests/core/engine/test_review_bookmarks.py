"""A review that is too long for one decision goes on in the next, and reaches every job."""

import pytest

from headrace.core.engine import work_limits
from headrace.core.engine.decide import decide
from headrace.core.snapshot import encode, restore
from testbed.manifests import node
from testbed.sharing import disruption_budget, queue
from tests.core.engine.world import World, pending, running

HOPELESS = 4


@pytest.fixture(autouse=True)
def one_turn_a_decision(monkeypatch):
    monkeypatch.setattr(work_limits, "MAX_REVIEW_EFFORT", 1)
    monkeypatch.setattr(work_limits, "MAX_NEWCOMER_EFFORT", 1)


@pytest.fixture
def world():
    """The jobs that no eviction can help come before the one that an eviction can."""
    world = World(node("n", 4), queue("q", quota=-1), starvation_ms=-1)
    world.job("firm", "q", running("n", gpus=2), priority=100)
    world.job("low", "q", running("n", 2), priority=10)
    for index in range(HOPELESS):
        world.job(f"hopeless{index}", "q", pending(gpus=4), priority=90 - index)
    world.job("last", "q", pending())
    return world


def test_hopeless_jobs_do_not_starve_the_one_behind_them(world):
    world.sim.cycle()
    assert world.evicted() == []

    world.sim.schedule()

    assert (world.evicted(), world.names("waiting")) == (["low-1"], ["last-0"])
    assert decide(world.state) is None


def test_nor_does_a_stream_of_newcomers(world):
    for index in range(8 * HOPELESS):
        world.sim.cycle()
        world.tick(1)
        world.job(f"new{index}", "q", pending(gpus=4), priority=80)

    assert world.evicted() == ["low-1"]


def test_a_job_that_is_put_off_is_told_so_until_the_review_ends(world):
    while world.pod("last-0").report is None:
        world.sim.cycle()
    assert "insufficient GPUs" in world.told("hopeless0-0").message
    assert "still being sought" in world.told("hopeless0-0").message

    for _ in range(3):
        world.sim.schedule()
        world.tick(10)

    assert not any("sought" in world.told(name).message for name in world.names("pending"))


def test_a_new_job_is_placed_or_evicted_for_in_the_next_decision(world, monkeypatch):
    monkeypatch.setattr(work_limits, "MAX_NEWCOMER_EFFORT", 100)
    world.sim.schedule()
    world.tick(10)
    world.add(node("changed", 0))
    world.sim.cycle()
    assert world.state.pause.bookmark
    world.job("fits", "q", pending(gpus=0))
    world.job("urgent", "q", pending(), priority=95)

    world.sim.cycle()

    assert (world.pod("fits-0").stage, world.pod("urgent-0").stage) == ("reserved", "waiting")


def test_a_gang_that_costs_more_than_the_budget_is_served_whole():
    world = World(*(node(f"n{i}", 2) for i in range(4)), queue("a"), queue("b", quota=8))
    for index in range(8):
        world.job(f"small{index}", "a", running(f"n{index // 2}"))
    world.job("gang", "b", pending(4, gpus=2), minimum=4)

    world.sim.schedule()

    assert (len(world.evicted()), len(world.names("waiting"))) == (8, 4)


def test_what_an_earlier_decision_found_in_the_way_is_told_at_the_end():
    budget = disruption_budget("web", {"app": "web"}, maxUnavailable=0)
    world = World(node("n", 1), queue("q", quota=-1), budget)
    world.job("web", "q", running("n", labels={"app": "web"}))
    world.job("first", "q", pending(), priority=80)
    world.job("second", "q", pending(), priority=75)

    for _ in range(3):
        world.sim.schedule()
        world.tick(10)

    assert all("too few evictions" in world.told(n).message for n in ("first-0", "second-0"))


def test_a_timer_that_an_earlier_decision_found_still_wakes_the_allocator():
    world = World(node("n", 1), queue("q", quota=-1, preemptMinRuntime="5m"), starvation_ms=-1)
    world.job("young", "q", pending())
    world.sim.schedule()
    due_ms = world.state.now_ms + 300_000
    world.job("first", "q", pending(), priority=80)

    for _ in range(4):
        world.sim.schedule()
        world.tick(10)

    assert world.state.wake_ms == due_ms


def test_a_restored_state_goes_on_from_the_same_place(world):
    resumed = 0
    while decision := decide(world.state):
        assert decide(restore(encode(world.state))) == decision
        resumed += bool(world.state.pause and world.state.pause.bookmark)
        world.sim.cycle()

    assert resumed > HOPELESS


def test_a_review_with_too_much_to_remember_goes_on_instead(world, monkeypatch):
    monkeypatch.setattr(work_limits, "MAX_BOOKMARK_BYTES", 0)

    world.sim.cycle()

    assert (world.evicted(), world.state.pause) == (["low-1"], None)


def test_a_whole_cycle_gives_every_turn(world):
    world.cycle()

    assert (world.evicted(), world.state.pause) == (["low-1"], None)
