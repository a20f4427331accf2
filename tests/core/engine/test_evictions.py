"""What becomes of an eviction, where a file in stories/ would say it less clearly."""

import pytest

from headrace.core.engine.decide import decide
from headrace_schemas.commands import EvictPod
from testbed.manifests import node
from testbed.sharing import disruption_budget, queue
from tests.core.engine.world import World, pending, running
from tests.core.fold.stories import append


def evictions(commands):
    return [command for command in commands if isinstance(command, EvictPod)]


@pytest.mark.parametrize("overtaken", ["first-0", "second-0", "large-0"])
def test_evictions_that_serve_two_jobs_fall_with_either_hold_and_leave_the_rest(overtaken):
    world = World(node("n1", 5), node("n2", 8), queue("over", weight=0), queue("under", quota=13))
    world.job("large", "over", running("n1", gpus=4), priority=20)
    world.job("small", "over", running("n1"), priority=10)
    world.job("elsewhere", "over", running("n2", gpus=8))
    world.job("first", "under", pending())
    world.job("second", "under", pending(gpus=2))
    world.job("third", "under", pending(gpus=8))
    decision = decide(world.state)
    world.remove(overtaken)

    folded = append(world.sim, decision)

    assert [command.pod for command in evictions(folded.commands)] == ["default/elsewhere-0"]
    assert world.names("waiting") == ["third-0"]


def test_job_that_keeps_being_evicted_stops_evicting_until_something_changes():
    world = World(node("n1", 1), queue("q", quota=1))
    world.job("pawn", "q", running("n1"), priority=10)
    world.job("knight", "q", pending(), priority=50)
    for _ in range(3):
        world.settle()
        assert world.names("bound") == ["knight-0"]
        world.job("queen", "q", pending(), priority=90)
        world.settle()
        # The pawn slips back in before the knight does.
        world.remove("queen-0", "knight-0")
        world.settle()
        world.job("knight", "q", pending(), priority=50)

    world.settle()
    assert "keeps being evicted" in world.told("knight-0").message

    world.tick(600)
    world.settle()
    assert world.names("bound") == ["knight-0"]


def test_a_bind_that_succeeds_wakes_the_allocator_since_a_budget_counts_it():
    budget = disruption_budget("web", {"app": "web"}, minAvailable=1)
    world = World(node("n", 2), queue("q", quota=-1), budget)
    world.job("web", "q", pending(2, labels={"app": "web"}))
    world.sim.reserve()
    world.job("urgent", "q", pending(), priority=75)
    world.sim.reserve()
    assert world.evicted() == []
    revision = world.state.revision

    world.sim.schedule()

    assert world.state.revision > revision
    world.cycle()
    assert world.evicted() == ["web-1"]
