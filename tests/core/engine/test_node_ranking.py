"""Among many nodes, a search goes by estimates for all of them. Here it has nothing else."""

import pytest

from headrace.core.engine.preemption import node_ranking, search, victim_placer
from headrace.core.engine.preemption.victim_sets import VictimSets
from testbed.manifests import node
from testbed.sharing import queue, topology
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


def cluster_of(*nodes):
    """Each node is a list of its jobs' GPUs. Its jobs are younger than those of the one before."""
    world = World(queue("q", quota=-1), starvation_ms=-1, max_moved_jobs=0)
    for index, sizes in enumerate(nodes):
        world.add(node(f"n{index}", 8, labels={"rack": f"r{index // 2}"}))
        for each, gpus in enumerate(sizes):
            world.job(f"n{index}j{each}", "q", running(f"n{index}", gpus=gpus))
    return world


def test_the_node_whose_victims_add_up_exactly_is_found():
    world = cluster_of([4, 4], [1, 5, 2], [4, 4], [2, 2, 2, 2])
    world.job("urgent", "q", pending(gpus=5), priority=75)

    world.cycle()

    assert world.evicted() == ["n1j1-0"]


@pytest.mark.parametrize(("pods", "evicted"), [(1, "n0j0"), (3, "gang")])
def test_a_gang_costs_all_its_gpus_and_is_worth_all_the_nodes_that_it_clears(pods, evicted):
    world = cluster_of([5], [6], [6], [], [], [])
    world.job("gang", "q", *(running(f"n{i}", gpus=4) for i in (3, 4, 5)), minimum=3)
    world.job("urgent", "q", pending(pods, gpus=8), minimum=pods, priority=75)

    world.cycle()

    assert {name.partition("-")[0] for name in world.evicted()} == {evicted}


def test_an_elastic_job_costs_only_the_pods_above_its_minimum_until_those_are_gone():
    world = cluster_of([], [], [], [7])
    world.job("elastic", "q", *(running(f"n{i}", gpus=5) for i in range(3)), minimum=2)
    world.job("urgent", "q", pending(2, gpus=8), minimum=2, priority=75)

    world.cycle()

    assert world.evicted() == ["elastic-2", "n3j0-0"]


def test_the_rack_that_costs_least_is_found_though_another_has_more_free():
    world = cluster_of([5], [5], [3], [8], [6], [6])
    world.add(topology("dc", "rack"))
    rule = {"topology": "dc", "requiredTopologyLevel": "rack"}
    world.job("urgent", "q", pending(gpus=8), priority=75, topologyConstraint=rule)

    world.cycle()

    assert world.evicted() == ["n2j0-0"]


def test_the_user_of_a_host_port_that_loses_least_goes():
    def with_port(pods):
        pods[0]["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80}]
        return pods

    world = cluster_of([], [1], [])
    for index, gpus in enumerate((3, 2, 4)):
        world.job(f"web{index}", "q", with_port(running(f"n{index}", gpus=gpus)))
    world.job("urgent", "q", with_port(pending()), priority=75)

    world.cycle()

    assert world.evicted() == ["web1-0"]


def test_a_gang_takes_from_each_queue_no_more_than_it_has_too_much():
    queues = [queue(name, quota=2, weight=0) for name in "abc"]
    world = World(*(node(f"n{i}", 1) for i in range(12)), *queues, queue("owner", quota=6))
    for index in range(12):
        world.job(f"{'abc'[index % 3]}{index}", "abc"[index % 3], running(f"n{index}"))
    world.job("gang", "owner", pending(6), minimum=6)

    world.cycle()

    assert "".join(name[0] for name in world.evicted()) == "aabbcc"
