"""Among many nodes, a search goes by estimates for all of them. Here it has nothing else."""

import pytest

from headrace.core.engine.preemption import node_ranking, search, victim_placer
from headrace.core.engine.preemption.victim_sets import VictimSets
from testbed.manifests import node
from testbed.sharing import queue
from tests.core.engine.world import World, pending, running

NODES = 6


@pytest.fixture(autouse=True)
def trust_the_estimates(monkeypatch):
    monkeypatch.setattr(victim_placer, "MAX_UNRANKED_NODES", 0)
    monkeypatch.setattr(victim_placer, "MAX_COMPARED_DOMAINS", 0)
    monkeypatch.setattr(node_ranking, "MAX_COMPARED_NODES", 1)
    monkeypatch.setattr(search, "MAX_EFFORT_TO_IMPROVE", 0)


def striped(*queues, firm_on=()):
    """Each node runs two jobs of queue `a`, and each is younger than those of the node before."""
    nodes = (node(f"n{i}", 2, labels={"host": f"n{i}"}) for i in range(NODES))
    world = World(*nodes, *queues, starvation_ms=-1)
    for layer in range(2):
        for i in range(NODES):
            priority = 100 if layer == 0 and i in firm_on else 50
            pods = running(f"n{i}", labels={"app": f"app{i}"})
            world.job(f"small{layer}{i}", "a", pods, priority=priority)
    return world


def test_among_equals_the_youngest_go():
    world = striped(queue("a"), queue("b", quota=2), firm_on=[5])
    world.job("large", "b", pending(gpus=2))

    world.cycle()

    assert world.evicted() == ["small04-0", "small14-0"]


def test_the_queue_that_is_furthest_over_its_share_pays():
    world = World(*(node(f"n{i}", 2) for i in range(5)), *(queue(q, quota=2) for q in "abc"))
    for i, owner in enumerate("bbbaa"):
        world.job(f"{owner}{i}", owner, running(f"n{i}", gpus=2))
    world.job("large", "c", pending(gpus=2))

    world.cycle()

    assert world.evicted() == ["b2-0"]


def test_a_search_that_no_node_would_serve_lifts_nobody(monkeypatch):
    world = striped(queue("a"), queue("b", quota=2), firm_on=range(NODES))
    world.job("large", "b", pending(gpus=2))
    monkeypatch.setattr(VictimSets, "on", lambda *_: pytest.fail("a node was tried"))

    world.cycle()

    assert "insufficient GPUs" in world.told("large-0").message


def test_a_pod_that_claims_absurdly_many_gpus_stops_nothing():
    world = striped(queue("a"), queue("b", quota=2))
    world.job("absurd", "a", running("n0", gpus=2**60))
    assert world.pod("absurd-0").frees[0] > 2**63
    world.job("large", "b", pending(gpus=2))

    world.cycle()

    assert world.names("waiting") == ["large-0"]


def test_later_searches_of_a_cycle_take_other_nodes():
    world = striped(queue("a"), queue("b", quota=6))
    for index in range(3):
        world.job(f"large{index}", "b", pending(gpus=2))

    world.cycle()

    assert (world.nodes_of("large"), len(world.evicted())) == (["n3", "n4", "n5"], 6)


def test_nodes_that_its_affinity_rules_out_are_not_among_those_sampled(monkeypatch):
    monkeypatch.setattr(node_ranking, "MAX_FAILED_NODES", 0)
    world = striped(queue("a"), queue("b", quota=1))
    term = {"labelSelector": {"matchLabels": {"app": "app1"}}, "topologyKey": "host"}
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    world.job("near", "b", pending(affinity=affinity))

    world.cycle()

    assert world.evicted() == ["small11-0"]


def test_young_jobs_are_spared_until_their_minimum_runtime_is_over(monkeypatch):
    world = World(node("n", 2), queue("q", quota=-1, preemptMinRuntime="5m"), starvation_ms=-1)
    world.job("young", "q", pending(2))
    world.sim.schedule()
    world.job("urgent", "q", pending(gpus=2), priority=75)

    with monkeypatch.context() as patch:
        patch.setattr(VictimSets, "on", lambda *_: pytest.fail("a node was tried"))
        world.sim.schedule()
    assert (world.evicted(), world.state.wake_ms) == ([], world.state.now_ms + 300_000)
    assert "minimum runtime" in world.told("urgent-0").message
    world.tick(300)
    world.sim.schedule()

    assert world.evicted() == ["young-0", "young-1"]
