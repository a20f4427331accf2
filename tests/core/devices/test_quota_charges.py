"""What shares and slices cost their queues, and how limits, gangs and reclaim follow from that."""

import pytest

from headrace.core.table_rows import queue_rows
from headrace_schemas import Allowance, Membership, Needs, Owner, PodGroup, Queue, Reference, Wishes
from tests.core.devices import gear
from tests.core.devices.gear import ask, fraction, shares, slices, whole
from tests.core.fold.stories import cluster, places, pod, tick, told, tracked

FREE = Allowance(quota=-1, limit=-1, weight_milli=1000)
GROUPS = "PodGroup.scheduling.run.ai"
HALVES = [
    pytest.param(gear.plain_node("n1"), fraction(500), id="fraction"),
    pytest.param(gear.plain_node("n1"), fraction(mib=8000), id="memory"),
    pytest.param(gear.sliced_node("n1", replicas=2), whole(), id="replica"),
    pytest.param(gear.hami_node("n1"), shares(ask(8000, 10)), id="hami"),
    pytest.param(gear.tke_node("n1"), shares(ask(1024, 50), dialect="tke"), id="tke"),
    pytest.param(gear.mig_node("n1", {}), slices("3g.20gb"), id="mig"),
    pytest.param(gear.mps_node("n1", {}, mib=32_800), slices("16gb"), id="mps"),
]


def queue(name, quota=0, limit=-1):
    gpu = Allowance(quota=quota, limit=limit, weight_milli=1000)
    return Queue(name=name, uid=name, gpu=gpu, cpu=FREE, memory=FREE)


def member(name, needs, queue="q", **fields):
    owner = Owner(collection="ReplicaSet.apps", name=name, uid=name)
    membership = Membership(owner=owner, wishes=Wishes(queue=queue))
    return pod(name, needs=needs, membership=membership, **fields)


def gang(name, *members, queue="q"):
    wishes, joins = Wishes(queue=queue), Membership(group=Reference(collection=GROUPS, name=name))
    yield PodGroup(
        source=GROUPS, namespace="ns", name=name, uid=name, min_member=len(members), wishes=wishes
    )
    yield from (pod(f"{name}-{i}", needs=each, membership=joins) for i, each in enumerate(members))


@pytest.mark.parametrize(
    ("node", "needs", "gpus"),
    [
        (gear.plain_node("n1", 2), fraction(250, count=2), 0.5),
        (gear.plain_node("n1", mib=46_068), fraction(mib=2000), 0.043),
        (gear.sliced_node("n1"), whole(2), 0.5),
        (gear.hami_node("n1", 2), whole(2), 2),
        (gear.hami_node("n1", mib=46_068), shares(ask(percent=40)), 0.4),
        (gear.hami_node("n1"), shares(ask(1600, 30)), 0.3),
        (gear.hami_node("n1"), shares(ask(8000, 30)), 0.5),
        (gear.hami_node("n1"), shares(ask(8000, passing=True), ask(1600), ask(1600)), 0.5),
        (gear.hami_node("n1"), shares(ask(4000), ask(8000, passing=True), ask(1600)), 0.75),
        (gear.hami_node("n1"), shares(ask(1)), 0.001),
        (gear.mig_node("n1", {}), slices("2g.10gb", 2), 0.57),
        (gear.mps_node("n1", {}), slices("8gb"), 0.25),
    ],
)
def test_a_queue_pays_for_the_part_of_the_card_that_its_pod_gets(node, needs, gpus):
    sim = cluster(node, queue("q"), member("p", needs))

    sim.schedule()

    assert (places(sim), queue_rows(sim.state)["q"].allocated.gpu) == ({"p": "n1"}, gpus)


def test_a_pending_pod_asks_for_what_it_would_cost_on_the_smallest_card_that_holds_it():
    sim = cluster(queue("q"), member("p", fraction(mib=4000)))
    asked = []
    for name, mib in (("large", 40_000), ("small", 8000), ("tiny", 2000)):
        sim.create([gear.plain_node(name, mib=mib)])
        asked.append(queue_rows(sim.state)["q"].request.gpu)

    assert asked == [0.1, 0.5, 0.5]


def test_a_pod_goes_to_the_cards_on_which_its_queue_can_afford_it():
    nodes = gear.hami_node("large", mib=40_000), gear.hami_node("small", 4, mib=8000)
    sim = cluster(*nodes, queue("q", limit=400), *gang("g", *[shares(ask(4000))] * 4))

    sim.schedule()

    assert set(places(sim).values()) == {"large"}
    assert queue_rows(sim.state)["q"].allocated.gpu == 0.4


@pytest.mark.parametrize("worker", [shares(ask(4000)), Needs()], ids=["smaller", "without GPUs"])
def test_a_gang_of_unlike_pods_may_use_all_of_its_limit(worker):
    members = gang("g", shares(ask(8000)), worker, worker)
    sim = cluster(gear.hami_node("n1", 2), queue("q", limit=1000), *members)

    sim.schedule()

    assert len(places(sim)) == 3


def test_a_pod_is_told_when_only_dear_cards_are_free():
    nodes = gear.sliced_node("shared", replicas=2), gear.plain_node("whole")
    others = [pod(name, needs=whole(), node="shared", scheduler_name="other") for name in "ab"]
    sim = cluster(*nodes, *others, queue("q", limit=500), member("p", whole()))

    assert sim.reserve() == []
    assert "1 whose GPUs would take its queue past its limit or quota" in told(sim, "p").message


@pytest.mark.parametrize(("node", "half"), HALVES)
def test_a_gang_of_shares_starts_whole_or_not_at_all(node, half):
    sim = cluster(node, queue("q"), *gang("three", half, half, half), *gang("two", half, half))

    sim.schedule()

    assert places(sim) == {"two-0": "n1", "two-1": "n1"}


@pytest.mark.parametrize(("node", "half"), HALVES)
def test_a_queue_reclaims_just_its_share_of_a_card(node, half):
    greedy = [member(name, half, "greedy") for name in ("a", "b")]
    sim = cluster(node, queue("greedy", quota=500), queue("q", quota=500), *greedy)
    sim.schedule()
    sim.create([member("p", half)])
    sim.schedule()

    assert [tracked(sim, name).stage for name in "abp"] == ["bound", "terminating", "waiting"]
    sim.delete(greedy[1:])
    sim.schedule()
    assert places(sim) == {"a": "n1", "p": "n1"}


@pytest.mark.parametrize("node", [gear.hami_node("n1", 2), gear.plain_node("n1", 2)])
def test_a_whole_card_is_cleared_of_shares_and_no_other(node):
    third = shares(ask(5000)) if node.dialect else fraction(mib=5000)
    greedy = [member(name, third, "greedy") for name in "abcdef"]
    sim = cluster(node, queue("greedy", quota=1000), queue("q", quota=1000), *greedy)
    sim.schedule()
    sim.create([member("p", whole())])

    sim.schedule()

    victims = [tracked(sim, name) for name in "abcdef" if tracked(sim, name).evicted]
    assert [victim.cards for victim in victims] == [tracked(sim, "p").cards] * 3


@pytest.mark.parametrize("share_first", [True, False])
def test_a_gang_of_unlike_pods_stays_within_its_limit(share_first):
    nodes = gear.hami_node("small", mib=8000), gear.hami_node("tall", 2)
    members = [shares(ask(7000)), whole()][:: 1 if share_first else -1]
    sim = cluster(*nodes, queue("q", limit=1500), *gang("g", *members))

    sim.schedule()

    assert queue_rows(sim.state)["q"].allocated.gpu == 1.437


@pytest.mark.parametrize("node", [gear.hami_node("n1", 2), gear.plain_node("n1", 2)])
def test_a_share_moves_to_another_card_of_its_node_to_free_a_whole_one(node):
    quarter = shares(ask(4000)) if node.dialect else fraction(250)
    running = [member(name, quarter) for name in "ab"]
    sim = cluster(node, queue("q", quota=2000), *running, placement="spread")
    sim.schedule()
    sim.create([member("p", whole())])

    sim.schedule()

    (moved,) = sim.state.replacements.values()
    assert [tracked(sim, name).stage for name in "abp"] == ["bound", "terminating", "waiting"]
    assert moved.cards == tracked(sim, "a").cards != tracked(sim, "p").cards


@pytest.mark.parametrize(
    ("node", "half"), [each for each in HALVES if each.id in ("fraction", "hami", "mig")]
)
def test_a_stream_of_shares_does_not_starve_a_pod_that_needs_the_whole_card(node, half):
    entire = slices("7g.40gb") if node.partitioning else whole()
    stream = [member(f"s{index}", half, created_ms=index) for index in range(5)]
    sim = cluster(node, queue("q", quota=1000), *stream[:2])
    sim.schedule()
    sim.create([member("p", entire, created_ms=1)])
    sim.schedule()

    for ending, coming in zip(stream, stream[2:], strict=False):
        tick(sim, sim.state.policy.starvation_ms)
        sim.delete([ending])
        sim.create([coming])
        sim.schedule()

    assert tracked(sim, "p").node == "n1"


def test_a_pod_whose_slice_is_free_is_told_that_it_waits_for_its_gang():
    nodes = gear.mig_node("cut", {"7g.40gb": 1}), gear.mig_node("free", {"3g.20gb": 2})
    sim = cluster(*nodes, queue("q"), *gang("g", *[slices("3g.20gb")] * 3))

    sim.reserve()

    assert told(sim, "g-0").message.endswith("to free, until the rest of its gang can start")
