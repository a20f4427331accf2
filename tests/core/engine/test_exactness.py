"""Trials and restores leave a job's pods in another order, and no decision may show it."""

from itertools import permutations

import pytest

from headrace.core.engine.decide import decide
from headrace_schemas import EventBatch, EvictionFailed
from testbed.manifests import node
from testbed.sharing import disruption_budget, queue
from tests.core.engine.world import World, pending, running
from tests.core.fold.stories import append


@pytest.fixture
def world():
    """Only the first node would do for `urgent`, but the whole gang would have to go."""
    world = World(node("n0", 2), node("n1", 1), node("n2", 1), queue("q", quota=-1))
    members = (running(f"n{i}", labels={"app": f"app{i}"}) for i in range(3))
    world.job("gang", "q", *members, minimum=3)
    world.job("urgent", "q", pending(gpus=2), priority=75)
    return world


def decision_in_every_order(world):
    pods, decisions = world.pod("gang-0").job.only_set, []
    for order in permutations(list(pods.placed.items())):
        pods.placed = dict(order)
        decisions.append(decide(world.state))
    assert all(each == decisions[0] for each in decisions)
    return decisions[0]


def test_the_same_budget_is_named(world):
    world.add(*(disruption_budget(app, {"app": app}, maxUnavailable=0) for app in ("app1", "app2")))

    (deferral,) = decision_in_every_order(world).deferrals

    assert "default/app1 allows too few" in deferral.verdict.note


def test_the_same_refused_eviction_is_named_and_waited_for(world):
    world.cycle()
    for command in world.state.open_commands():
        world.tick(11 if command.pod == "default/gang-1" else 1)
        refusal = EvictionFailed(command=command.id, pod=command.pod, cause="no")
        append(world.sim, EventBatch(time_ms=world.sim.now_ms, events=(refusal,)))
    world.sim.cycle()

    decision = decision_in_every_order(world)

    assert "Evicting default/gang-1 failed" in decision.deferrals[0].verdict.note
    assert decision.wake_ms == world.pod("gang-1").eviction_backoff.retry_ms
