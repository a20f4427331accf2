"""After a long review that got nowhere, only new pods cost anything until the pause is over."""

import pytest

from headrace.core.engine import work_limits
from headrace.core.engine.decide import decide
from headrace.core.engine.preemption.search import VictimSearch
from testbed.manifests import node
from testbed.sharing import queue
from tests.core.engine.world import World, pending, running


@pytest.fixture
def searched(monkeypatch):
    """The job of every search for victims."""
    jobs, solve = [], VictimSearch.solve

    def noting(self):
        jobs.append(self._preemptor.job.spec.name)
        return solve(self)

    monkeypatch.setattr(VictimSearch, "solve", noting)
    return jobs


@pytest.fixture
def world(monkeypatch, searched):
    """Paused, with a job that waits for room which it may not take."""
    monkeypatch.setattr(work_limits, "MIN_EFFORT_FOR_PAUSE", 1)
    monkeypatch.setattr(work_limits, "EFFORT_PER_MS", 1)
    world = World(node("n", 2), queue("q", quota=-1), starvation_ms=-1)
    world.job("equal", "q", running("n"))
    world.job("low", "q", running("n"), priority=10)
    world.job("old", "q", pending(gpus=2))
    world.sim.schedule()
    assert world.state.pause
    searched.clear()
    return world


def test_a_small_cluster_never_pauses():
    world = World(node("n", 1), queue("q", quota=-1))
    world.job("a", "q", running("n"))
    world.job("b", "q", pending(20))

    world.sim.schedule()

    assert (world.told("b-0").reason, world.state.pause) == ("PodSchedulingErrors", None)


def test_a_new_job_is_placed_told_or_evicted_for_at_once(world, searched):
    world.job("fits", "q", pending(gpus=0))
    world.job("huge", "q", pending(gpus=9))
    world.job("urgent", "q", pending(), priority=75)

    world.sim.schedule()

    assert (world.pod("fits-0").stage, world.evicted()) == ("bound", ["low-0"])
    assert "9 needed" in world.told("huge-0").message
    assert set(searched) == {"urgent"}


def test_an_old_job_is_placed_as_soon_as_it_fits(world):
    world.remove("equal-0", "low-0")

    assert [bind.pod for bind in world.sim.schedule()] == ["default/old-0"]


def test_an_old_job_gets_its_victims_when_the_pause_ends(world):
    world.remove("equal-0")
    world.sim.schedule()
    assert (world.evicted(), world.state.wake_ms) == ([], world.state.pause.until_ms)

    world.tick((world.state.wake_ms - world.state.now_ms) / 1000)
    world.sim.schedule()

    assert world.evicted() == ["low-0"]


def test_nothing_is_reviewed_again_while_nothing_changes(world, searched):
    world.tick(3600)

    assert (decide(world.state), searched, world.state.wake_ms) == (None, [], None)


def test_a_whole_cycle_ignores_the_pause(world):
    world.remove("equal-0")

    world.cycle()

    assert world.evicted() == ["low-0"]
