import pytest

from headrace_schemas import (
    GpuRequest,
    Needs,
    NodePreference,
    NodeRules,
    NodeTerm,
    Requirement,
    Slice,
    Taint,
)
from testbed import manifests, sharing
from testbed.workload.fleet import make_nodes
from tests.core.devices import gear
from tests.core.devices.test_mig_instances import mig_node, tenant
from tests.core.engine.world import World, pending, running
from tests.core.fold.stories import cluster, fail, node, pod, tick
from tests.history.explain.sharing import share, shared

MIG = "nvidia.com/mig-3g.20gb"


def ranking(found):
    return [(option.node, option.lost_on) for option in found.placement.options]


async def test_nodes_are_as_the_earlier_steps_of_the_same_decision_left_them(ask):
    tainted = node("n4", 8, taints=(Taint(key="k", effect="NoSchedule"),))
    nodes = node("n0", 1), node("n1", 4), node("n2", 4), node("n3", 2, cpu=500), tainted
    sim = cluster(*nodes, pod("a", gpus=2), pod("b", gpus=2))
    sim.schedule()

    first, second = await ask(sim, "ns/a"), await ask(sim, "ns/b")

    assert first.placement.offset == second.placement.offset
    assert ranking(first) == [("n1", None), ("n2", "name")]
    assert second.placement.message == (
        "n1 was chosen because binpack takes the fewest free GPUs: 2, against 4 on n2"
    )
    assert second.placement.queues[0].allocated.gpu == 2
    assert [(each.nodes, each.message) for each in second.placement.nodes.failed] == [
        (1, "with the untolerated taint k:NoSchedule"),
        (1, "with insufficient GPUs (2 needed, at most 1 free)"),
        (1, "with insufficient cpu (1 needed, at most 500m free)"),
    ]


async def test_each_runner_up_has_the_measure_that_it_lost_on(ask):
    fast = NodeTerm(labels=(Requirement(key="fast", operator="Exists"),))
    rules = NodeRules(preferences=(NodePreference(weight=1, term=fast),))
    sizes = {"n1": (4, 8000), "n2": (4, 9000), "n3": (2, 9000)}
    liked = (node(name, *size, labels={"fast": ""}) for name, size in sizes.items())
    wanted = pod("a", needs=Needs(gpus=GpuRequest(count=1), node_rules=rules))
    sim = cluster(node("n0", 8), *liked, wanted, placement="spread")
    sim.schedule()

    assert ranking(await ask(sim, "ns/a")) == [
        ("n2", None),
        ("n1", "free_cpu"),
        ("n3", "free_gpus"),
        ("n0", "preferences"),
    ]


async def test_a_node_whose_bind_failed_comes_last(ask):
    sim = cluster(node("n1"), node("n2"), pod("a"))
    fail(sim, *sim.reserve())
    tick(sim, 5000)
    sim.schedule()

    assert ranking(await ask(sim, "ns/a")) == [("n2", None), ("n1", "failed_bind")]


async def test_a_gang_is_compared_within_the_domain_that_it_was_given(ask):
    racks = {"n1": ("a", 1), "n2": ("b", 2), "n3": ("b", 2)}
    nodes = (manifests.node(n, gpus, labels={"rack": rack}) for n, (rack, gpus) in racks.items())
    world = World(*nodes, sharing.topology("t", "rack"))
    rule = {"topology": "t", "requiredTopologyLevel": "rack"}
    world.job("g", None, pending(3), minimum=3, topologyConstraint=rule)
    world.settle()

    found = await ask(world.sim, "default/g")

    assert ranking(found) == [("n2", None), ("n3", "name")]
    assert found.placement.nodes.failed[0].message == "outside the job's domain of rack"


async def test_a_pod_that_waited_is_explained_by_its_nomination(ask):
    world = World(manifests.node("n1", 1))
    world.job("low", None, running("n1"), priority=10)
    world.job("high", None, pending(), priority=90)
    world.settle()

    placement = (await ask(world.sim, "default/high-0")).placement

    assert (placement.held, placement.decided_by, placement.nodes.fitting) == (True, "eviction", 0)
    assert placement.message == "n1 was cleared for it by evicting default/low-0 (preempt)"


async def test_a_pod_that_the_cycle_displaced_later_still_counts_where_it_first_was(ask):
    world = World(manifests.node("n1", 1), manifests.node("n2", 2), sharing.queue("q", quota=3))
    world.job("first", "q", pending())
    world.job("second", "q", pending())
    world.job("picky", "q", pending(nodeSelector={"kubernetes.io/hostname": "n1"}))
    world.cycle()

    second, first = await ask(world.sim, "default/second"), await ask(world.sim, "default/first")

    assert (second.placement.seat.node, second.placement.decided_by) == ("n2", "only_fit")
    assert "n2 was where it went to make way for job default/picky" in first.placement.message


async def test_a_pod_that_a_search_placed_is_told_that_its_gang_decided(ask):
    world = World(manifests.node("n1"), manifests.node("n2"))
    world.job("gang", None, *(pending(gpus=size) for size in (2, 3, 5, 6)), minimum=4)
    world.cycle()

    found = (await ask(world.sim, "default/gang-1")).placement

    assert (found.seat.node, found.decided_by) == ("n2", "gang")
    assert found.message.startswith("n2 was chosen because its whole gang fitted that way")


async def test_a_fraction_goes_by_the_fullest_card(ask):
    sim = cluster(node("n1", 2), node("n2", 1), pod("a", milli=600), pod("b", milli=300))
    sim.schedule()

    found = await ask(sim, "ns/b")

    assert ranking(found) == [("n2", None), ("n1", "free_on_card")]
    assert [(each.chosen, each.free_milli) for each in found.placement.cards] == [(True, 400)]


async def test_a_mig_instance_is_named_beside_those_that_were_there(ask):
    new = pod("new", needs=gear.shares(gear.ask(9000)))
    sim = cluster(mig_node(), tenant("old", "1g.5gb", 1), new)
    sim.schedule()

    placement = (await ask(sim, "ns/new")).placement

    assert [(each.profile, each.start) for each in placement.cards[0].card.instances] == [
        ("1g.5gb", 1)
    ]
    assert placement.card_message.endswith("with enough memory and room gave 2g.10gb at 2")


async def test_hami_nodes_and_cards_go_by_their_scores(ask):
    sim = cluster(
        shared("h1", "hami"), shared("h2", "hami"), share("a", "hami"), share("b", "hami")
    )
    sim.schedule()

    placement = (await ask(sim, "ns/b")).placement

    # 10 x (1 of 20 slots + 25 of 200 cores + 4 of 32 GiB), and twice that for one card.
    assert [each.figures for each in placement.options] == [{"hami_score": 3}, {"hami_score": 0}]
    assert placement.decided_by == "hami_score"
    assert [(each.chosen, each.score) for each in placement.cards] == [(False, 6), (True, 0)]
    assert placement.card_message.endswith("spread goes by the lowest score")


@pytest.mark.parametrize(
    ("nodes", "wanted", "lost_on"),
    [
        ((shared("a", "tke", 3), shared("b", "tke")), share("p", "tke"), "free_gpu_cores"),
        ((shared("a", "hami", 1), node("b", 8)), pod("p"), "kind_of_gpu"),
        ((node("a", 1), node("b", 0)), pod("p", gpus=0), "has_gpus"),
    ],
)
async def test_other_measures_are_named(ask, nodes, wanted, lost_on):
    sim = cluster(*nodes, wanted)
    sim.schedule()

    assert ranking(await ask(sim, "ns/p")) == [("b", None), ("a", lost_on)]


async def test_a_slice_waits_for_its_node_to_be_repartitioned(ask):
    (mig,) = (each for each in make_nodes(5) if each.dialect == "nos-mig")
    needs = Needs(requests={MIG: 1}, slices=(Slice(resource=MIG, count=1),))
    sim = cluster(mig, pod("a", needs=needs))
    sim.reserve()
    assert "partitioned anew" in (await ask(sim, "ns/a")).waiting.message
    sim.schedule()

    found = await ask(sim, "ns/a")

    assert [each.event for each in found.timeline] == ["created", "held", "placed", "bound"]
    assert found.timeline[1].message.endswith("while its cards are repartitioned")
    assert found.placement.options[0].figures["needs_partition"] == 1


async def test_value_says_how_much_worth_each_node_would_lose(ask):
    nodes = node("lean", 2, cpu=16_000), node("rich", 2, cpu=96_000)
    sim = cluster(*nodes, pod("a", gpus=0, cpu=15_000), placement="value")
    sim.schedule()

    found = await ask(sim, "ns/a")

    assert ranking(found) == [("rich", None), ("lean", "worth_lost")]
    assert "value takes the node that loses the least worth" in found.placement.message
