import pytest

from headrace.history.audit.findings import MAX_KEPT_OF_A_KIND
from headrace.history.audit.pod_usage import usage
from headrace_schemas import (
    Card,
    ContainerGpus,
    Portion,
    Seat,
)
from tests.core.devices import gear
from tests.core.fold.stories import append, cluster, fail, node, pod
from tests.history.audit.planting import (
    bind,
    decision,
    evict,
    notices,
    plant,
    report_of,
    the_violation,
    violations,
)

SLICE = "nvidia.com/mig-1g.5gb"


def node_with(*cards, **fields):
    return gear.gpu_node("n", cards, **fields)


def share(name, *containers):
    """Each container is its MiB, its cores and whether it passes. Returns a pod and its bind."""
    asks = [{"memory_mib": mib, "cores": cores, "passing": init} for mib, cores, init in containers]
    needs = gear.shares(*(ContainerGpus(count=1, **ask) for ask in asks))
    portions = [Portion(container=i, card=1, card_id="GPU-1", **ask) for i, ask in enumerate(asks)]
    return pod(name, needs=needs), bind(name, 1, portions=portions)


def hami_node(slots):
    cards = [gear.hami_card(f"GPU-{index}", 10_000, slots=slots) for index in range(2)]
    return gear.hami_node("n", cards=cards)


def assert_overcommit(sim, offset, card, resource, used, capacity):
    found = the_violation(sim)
    assert (found.offset, found.kind, found.subject) == (offset, "Overcommit", "n")
    figures = {"card": card, "resource": resource, "used": used, "capacity": capacity}
    assert found.figures == {"pod": "ns/b"} | figures


@pytest.mark.usefixtures("any_fold")
@pytest.mark.parametrize(
    ("asks", "cards", "excess"),
    [
        ({"gpus": 0, "cpu": 3000}, (), (None, "cpu", 6000, 4000)),
        ({}, (0,), (0, "gpu_milli", 2000, 1000)),
        ({"milli": 501}, (1,), (1, "gpu_milli", 1002, 1000)),
        ({"needs": gear.fraction(mib=5001)}, (0,), (0, "memory_mib", 10_002, 10_000)),
        ({"needs": gear.slices("1g.5gb", 2)}, (), (None, SLICE, 4, 3)),
    ],
)
def test_a_bind_to_what_is_taken(asks, cards, excess):
    allocatable = {"cpu": 4000, "pods": 9, SLICE: 3}
    host = node_with(
        *[Card(memory_mib=10_000)] * 2, allocatable=allocatable, slice_milli={SLICE: 142}
    )
    sim = cluster(host, pod("a", **asks), pod("b", **asks))
    plant(sim, bind("a", *cards))

    assert_overcommit(sim, plant(sim, bind("b", *cards)), *excess)


@pytest.mark.usefixtures("any_fold")
def test_a_bind_to_a_card_that_is_not_there():
    sim = cluster(node("n", gpus=2), pod("b"))

    assert_overcommit(sim, plant(sim, bind("b", 2)), 2, "gpu_milli", 1000, 0)


@pytest.mark.usefixtures("any_fold")
def test_another_schedulers_pod_counts_though_its_card_is_unknown():
    sim = cluster(node("n"), pod("a", node="n", scheduler_name="other"), pod("b", milli=100))

    assert_overcommit(sim, plant(sim, bind("b", 0)), None, "gpu_milli", 1100, 1000)


@pytest.mark.usefixtures("any_fold")
def test_an_evicted_pod_keeps_its_room_until_it_has_gone():
    sim = cluster(node("n"), pod("a"), pod("b"))
    plant(sim, bind("a", 0))
    plant(sim, evict("a"), action="preempt")

    assert_overcommit(sim, plant(sim, bind("b", 0)), 0, "gpu_milli", 2000, 1000)


@pytest.mark.usefixtures("any_fold")
@pytest.mark.parametrize(
    ("slots", "containers", "excess"),
    [
        (10, [(6001, 10, False)], ("memory_mib", 10_001, 10_000)),
        (10, [(100, 61, False)], ("cores", 101, 100)),
        (2, [(100, 10, False)] * 2, ("slots", 3, 2)),
        # A sidecar runs beside the init container that follows it.
        (10, [(2000, 0, False), (4001, 0, True), (1, 0, False)], ("memory_mib", 10_001, 10_000)),
    ],
)
def test_a_share_that_its_card_has_no_room_for(slots, containers, excess):
    (a, bind_a), (b, bind_b) = share("a", (4000, 40, False)), share("b", *containers)
    sim = cluster(hami_node(slots), a, b)
    plant(sim, bind_a)

    assert_overcommit(sim, plant(sim, bind_b), 1, *excess)


def test_init_containers_take_turns():
    b, bind_b = share("b", (9000, 90, True), (8000, 80, True), (5000, 50, False), (5000, 50, False))
    sim = cluster(hami_node(slots=2), b)
    plant(sim, bind_b)

    assert (violations(sim), sim.state.pods["ns/b"].node) == ([], "n")


def test_a_failed_bind_and_a_finished_pod_give_their_room_back():
    sim = cluster(node("n"), pod("a"), pod("b"), pod("c"))
    fail(sim, *append(sim, decision(sim, bind("a", 0))).commands)
    plant(sim, bind("b", 0))
    sim.create([pod("b", node="n", phase="Succeeded")])
    plant(sim, bind("c", 0))

    assert notices(sim) == []


def test_a_bind_that_a_race_made_the_fold_refuse_is_no_fault():
    sim = cluster(node("n"), pod("b"))
    late = decision(sim, bind("b", 0))
    sim.create([pod("a", node="n", scheduler_name="other")])

    assert append(sim, late).refused_groups == (0,)
    assert notices(sim) == []


def test_a_group_that_is_refused_with_no_race_is_the_allocators_fault():
    sim = cluster(node("n"))

    offset = plant(sim, bind("nobody", 0), job="ns/nobody")

    assert violations(sim) == [(offset, "RefusedGroup", "ns/nobody")]


def test_overcommit_by_others_or_by_a_shrinking_node_is_shown_apart():
    sim = cluster(node("n", gpus=2), pod("a", gpus=2))
    sim.schedule()
    sim.create([node("n", gpus=1)])
    shrank = sim.state.chain.offset
    sim.create([pod("b", node="n", scheduler_name="other")])
    sim.create([pod("b", node="n", scheduler_name="other", terminating=True)])

    assert notices(sim) == [(shrank, "Overcommit", "n"), (shrank + 1, "Overcommit", "n")]


def test_a_flood_is_counted_in_full_and_kept_in_part():
    sim = cluster(node("n", gpus=0), *(pod(f"p{i}", node="n") for i in range(150)))

    found = report_of(sim).notices

    assert (found.counts, len(found.in_order())) == ({"Overcommit": 150}, MAX_KEPT_OF_A_KIND)


T4 = Card(memory_mib=15_109, cores=100)


@pytest.mark.parametrize(
    ("host", "needs", "portions", "milli"),
    [
        (node_with(T4, T4), gear.whole(2), None, 2000),
        (node_with(Card(milli=250)), gear.whole(), None, 250),
        (node_with(T4, T4), gear.fraction(300, count=2), None, 600),
        (node_with(T4), gear.fraction(mib=4000), None, 264),
        (node_with(T4), gear.fraction(mib=4532), None, 300),
        (node_with(T4), gear.fraction(mib=4531), None, 299),
        (node_with(T4), gear.fraction(mib=1), None, 1),
        (node_with(T4), gear.placeholder(), None, 0),
        (node_with(slice_milli={SLICE: 142}), gear.slices("1g.5gb", 3), None, 426),
        (node_with(T4, dialect="nos-mps"), gear.slices("4gb"), None, 271),
        (
            node_with(T4, T4, dialect="hami"),
            gear.shares(gear.ask(count=2)),
            [Portion(card=0, memory_mib=1000, cores=40), Portion(card=1, cores=40)],
            1400,
        ),
        (node_with(T4, dialect="hami"), gear.shares(gear.ask(cores=10, percent=30)), None, 300),
    ],
)
def test_what_a_pod_costs_its_queue(host, needs, portions, milli):
    cards = range(needs.gpus.count if needs.gpus else 0)

    assert usage(needs, Seat(node="n", cards=cards, portions=portions), host).charge[0] == milli
