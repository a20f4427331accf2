"""Faults that users of other schedulers have reported. The outcomes are model-labelled."""

from testbed.manifests import node
from testbed.sharing import disruption_budget, queue, topology
from tests.core.engine.world import World, pending, running, terminating

GIB = 2**30


def with_allowance(made, resource, quota=-1, limit=-1):
    made["spec"]["resources"][resource] = {"quota": quota, "limit": limit, "overQuotaWeight": 1}
    return made


def test_terminating_pod_is_not_free_and_causes_no_further_eviction():
    world = World(node("n1", 2, memory="32Gi"), queue("q", quota=2))
    world.job("old", "q", terminating("n1", memory="30Gi"))
    world.job("bystander", "q", running("n1", memory="1Gi"), priority=10)
    world.job("new", "q", pending(memory="4Gi"))

    world.sim.schedule()
    assert (world.names("waiting"), world.evicted()) == (["new-0"], [])

    world.exit("old-0", recreate=False)
    world.sim.schedule()
    assert world.names("bound") == ["bystander-0", "new-0"]


def test_reclaim_does_not_loop():
    world = World(node("n1", 0, cpu="8"))
    world.add(with_allowance(queue("q1"), "cpu", 3000), with_allowance(queue("q2"), "cpu", 5000))
    world.job("over", "q1", running("n1", gpus=0, cpu="4"))
    world.job("small", "q2", running("n1", gpus=0, cpu="1"))
    world.job("large", "q2", pending(gpus=0, cpu="4"))

    world.settle()

    assert world.names("bound") == ["large-0", "small-0"]
    assert +world.evictions == {"over-0": 1}


def test_exactly_one_pod_of_an_elastic_job_goes():
    world = World(node("n1", 0, cpu="11"), queue("q"))
    world.job("elastic", "q", running("n1", 11, gpus=0), priority=10)
    world.job("urgent", "q", pending(gpus=0), priority=100)

    world.cycle()

    assert (world.evicted(), world.names("waiting")) == (["elastic-10"], ["urgent-0"])


def test_cap_on_one_resource_does_not_freeze_the_share_of_another():
    world = World(node("n1", 0, cpu="100", memory="100Gi"))
    for name, cores, gib in (("a", 80, 40), ("b", 20, 60)):
        capped = with_allowance(queue(name), "cpu", 0, cores * 1000)
        world.add(with_allowance(capped, "memory", 0, gib * GIB / 10**6))
        world.job(name, name, pending(2, gpus=0, cpu="100", memory="100Gi"))

    shares = {name: each.fair_share[1:] for name, each in world.state.queue_tree().queues.items()}

    assert shares == {"a": (80_000, 40 * GIB), "b": (20_000, 60 * GIB)}


def test_disruption_budget_is_not_bypassed_and_is_named():
    world = World(node("n1", 4), queue("over"), queue("under", quota=2))
    world.add(disruption_budget("keep-three", {"app": "web"}, minAvailable=3))
    for index in range(4):
        world.job(f"web{index}", "over", running("n1", labels={"app": "web"}))
    world.job("train", "under", pending(gpus=2))

    world.cycle()

    assert world.evicted() == []
    assert "PodDisruptionBudget (PDB) default/keep-three" in world.told("train-0").message


def test_finishing_gang_is_not_mistaken_for_a_broken_one():
    world = World(node("n1", 4), queue("q", quota=4))
    world.job("gang", "q", running("n1", 3), running("n1", phase="Succeeded"), minimum=4)
    world.job("next", "q", pending())

    world.tick(90)
    world.sim.schedule()

    assert world.names("bound") == ["gang-0", "gang-1", "gang-2", "next-0"]


def test_gangs_that_arrive_interleaved_do_not_deadlock():
    world = World(node("n1", 8), queue("q", quota=8))
    for job, part in (("one", "a"), ("two", "c"), ("one", "b"), ("two", "d")):
        halves = "ab" if job == "one" else "cd"
        arrived = [pending(4, subgroup=half) for half in halves[: halves.index(part) + 1]]
        world.job(job, "q", *arrived, subGroups=[{"name": h, "minMember": 4} for h in halves])
        world.sim.schedule()

    assert world.placed() == [f"one-{index}" for index in range(8)]


def test_topology_search_finds_the_domain_that_fits():
    nodes = node("n1", 1, labels={"rack": "1"}), node("n2", 2, labels={"rack": "2"})
    world = World(*nodes, topology("dc", "rack"), queue("q", quota=2))
    rule = {"topology": "dc", "requiredTopologyLevel": "rack"}
    world.job("pair", "q", pending(2), minimum=2, topologyConstraint=rule)

    world.cycle()

    assert world.nodes_of("pair") == ["n2", "n2"]


def test_reason_is_the_lack_of_gpus_and_not_the_minimum():
    world = World(node("n1", 7), queue("q", quota=7))
    world.job("sweep", "q", running("n1", 7), pending(89))

    world.cycle()

    assert {world.told(name).message for name in world.names("pending")} == {
        "0/1 nodes fit: 1 with insufficient GPUs (1 needed, at most 0 free)"
    }


def test_freed_room_is_not_stolen_while_victims_exit_at_different_speeds():
    world = World(node("n1", 8), queue("q", quota=8))
    world.job("a", "q", running("n1", gpus=4))
    world.job("b", "q", running("n1", gpus=4))
    world.job("p", "q", pending(gpus=8), priority=75)
    world.sim.schedule()

    world.tick(1)
    world.exit("a-0")
    world.sim.schedule()
    assert world.placed() == ["p-0"] == world.names("waiting")

    world.tick(59)
    world.exit("b-0")
    world.settle()
    assert world.names("bound") == ["p-0"]
    assert world.evictions == {"a-0": 1, "b-0": 1}
