"""Jobs that cannot be helped must not each pay for a walk over the whole cluster."""

import pytest

from headrace.clock import timestamp
from headrace.core.engine.decide import decide
from headrace.core.engine.preemption.victim_sets import VictimSets
from testbed.manifests import node, pod
from testbed.sharing import disruption_budget, queue
from tests.core.engine.world import World, pending, running

NODES = 48


@pytest.fixture
def looked_at(monkeypatch):
    """Every node whose victims any search has worked out."""
    nodes, on = [], VictimSets.on
    monkeypatch.setattr(
        VictimSets, "on", lambda self, node, *rest: nodes.append(node.name) or on(self, node, *rest)
    )
    return nodes


def test_no_node_is_looked_at_for_the_jobs_that_a_budget_keeps_out(looked_at):
    budget = disruption_budget("web", {"app": "web"}, maxUnavailable=0)
    world = World(*(node(f"n{i}", 1) for i in range(NODES)), queue("q", quota=-1), budget)
    for index in range(NODES):
        world.job(f"web{index}", "q", running(f"n{index}", labels={"app": "web"}))
    for cores in range(1, 5):
        world.job(f"urgent{cores}", "q", pending(cpu=str(cores)), priority=75)

    world.cycle()

    assert looked_at == []
    assert "allows too few evictions" in world.told("urgent4-0").message


def test_each_search_looks_only_at_the_placeholders_that_it_needs(looked_at):
    world = World(*(node(f"n{i}", 1) for i in range(NODES)))
    for index in range(NODES):
        spare = pod(f"spare{index}", nodeName=f"n{index}", scheduler="other", priority=-1)
        world.add(spare, pod(f"new{index}"))

    world.cycle()

    assert len(world.evicted()) == len(looked_at) == NODES


def test_a_cycle_looks_at_one_of_the_pods_that_are_not_yet_stuck():
    world = World(*(node(f"n{i}", 2) for i in range(NODES)))
    for index in range(NODES):
        leaving = pod(f"old{index}", nodeName=f"n{index}")
        leaving["metadata"]["deletionTimestamp"] = timestamp(world.state.now_ms + 1000 * index)
        world.add(leaving)
    world.add(pod("new"))
    world.state.allocations.deadlines = unseen = iter(world.state.allocations.deadlines)

    assert decide(world.state).groups
    assert len(list(unseen)) == NODES - 1
