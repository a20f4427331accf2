"""Each quick way to an answer agrees with the plain way, in whatever state a random world has."""

import gc
import weakref
from itertools import product

import pytest

from headrace.core.engine.cycle_state import Cycle
from headrace.core.engine.demand import queue_tree
from headrace.core.engine.placement.node_resources import (
    UNFIT,
    Costs,
    costs,
    gpu_checks,
    resource_checks,
)
from headrace.core.engine.queue_order import ServingOrder, classes_that_fit
from headrace.core.ledger.allocations import ROWS_PER_BLOCK
from headrace.core.ledger.device_model import allocation_of_cards
from headrace.core.ledger.devices.selection import allocate_devices
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.projections.node_columns import Columns
from headrace.core.projections.node_masks import passing
from headrace_schemas import Needs
from tests.core.devices import gear
from tests.core.fold import stories
from tests.core.worlds.features import DEVICES, MIXED
from tests.core.worlds.generator import RandomWorld

WORLDS = pytest.mark.parametrize(("profile", "seed"), list(product([MIXED, DEVICES], range(4))))
ROUNDS = 6
CHANGES_PER_ROUND = 8
MOST_SHAPES = 6


def states_of(world):
    for _ in range(ROUNDS):
        for _ in range(CHANGES_PER_ROUND):
            world.change()
        yield world.state
        world.sim.cycle()


def assert_costs_are_right(state, shape, view):
    plain = Columns(state.allocations, state.policy)
    expected = costs(plain, shape, view).tolist()
    checks = [*gpu_checks(plain, shape, view), *resource_checks(plain, shape, view)]
    fitting = [
        (cost, plain.nodes[row].name, row) for row, cost in enumerate(expected) if cost != UNFIT
    ]
    kept = Costs.of(state.columns, shape, view)

    assert [cost != UNFIT for cost in expected] == list(
        passing(plain.admission(shape).passes, checks)
    )
    assert kept.can_fit() == bool(fitting)
    assert kept.cheapest_row() == (min(fitting)[-1] if fitting else None)
    assert kept.by_row().tolist() == expected


@WORLDS
def test_costs_kept_node_by_node_equal_those_of_all_nodes_at_once(profile, seed):
    world = RandomWorld(seed, profile)
    shapes = list(dict.fromkeys(pod.shape for pod in world.state.pods.values()))[:MOST_SHAPES]

    for state in states_of(world):
        for shape, view in product(shapes, View):
            assert_costs_are_right(state, shape, view)


def test_a_node_that_keeps_its_cards_while_they_cannot_be_read_has_no_room():
    sim = stories.cluster(stories.node("n1"))
    shape = sim.state.shapes.of(gear.whole())
    assert Costs.of(sim.state.columns, shape, View.NOW).can_fit()

    sim.create([stories.node("n1", gpu_problem="garbled")])

    assert not Costs.of(sim.state.columns, shape, View.NOW).can_fit()


@WORLDS
def test_counters_that_are_not_reconciled_give_the_same_fit(profile, seed, monkeypatch):
    def answers(state):
        shapes = [state.shapes.of(gear.fraction(milli)) for milli in (300, 500, 1000)]
        return [
            node.can_fit(shape, allocation_of_cards(node.cards, node.rates, shape, (card,)), view)
            for node, shape, view in product(state.nodes.values(), shapes, View)
            for card in range(node.card_count + 1)
        ]

    for state in states_of(RandomWorld(seed, profile)):
        with monkeypatch.context() as patch:
            patch.setattr(NodeState, "used", lambda n, view: n._reconciled(n._booked(view)))
            expected = answers(state)
        assert answers(state) == expected


@WORLDS
def test_fronts_give_the_turns_that_a_look_at_every_line_would(profile, seed):
    for state in states_of(RandomWorld(seed, profile)):
        cycle = Cycle(state, queue_tree(state))
        looked_at = classes_that_fit(cycle, cycle.job_classes.values(), View.NOW)

        assert list(ServingOrder(cycle, fitting=View.NOW)) == list(ServingOrder(cycle, looked_at))


@pytest.mark.parametrize(
    ("placement", "own", "card"), [("binpack", "spread", 0), ("spread", "binpack", 1)]
)
def test_a_pods_own_order_of_nodes_does_not_choose_among_plain_cards(placement, own, card):
    sim = stories.cluster(stories.node("n1", 2), stories.pod("a", milli=300), placement=placement)
    sim.schedule()
    share = gear.whole(node_order=own).gpus.model_copy(update={"milli": 300})
    shape = sim.state.shapes.of(gear.whole().model_copy(update={"gpus": share}))

    assert allocate_devices(sim.state.nodes["n1"], shape, sim.state.policy, View.NOW).cards == (
        card,
    )


def test_a_line_of_gated_pods_is_passed_over_without_a_look_at_each(monkeypatch):
    gated = Needs(gates=("example.com/admission",))
    sim = stories.cluster(stories.node("n1"), *(stories.pod(name, needs=gated) for name in "abc"))
    looked_at = []
    monkeypatch.setattr(Cycle, "batch_of", lambda _, job: looked_at.append(job))

    assert (
        list(ServingOrder(Cycle(sim.state, queue_tree(sim.state)), fitting=View.NOW))
        == looked_at
        == []
    )


def test_what_was_known_of_the_nodes_is_freed_without_the_garbage_collector():
    sim = stories.cluster(stories.node("n1"), stories.pod("a"))
    sim.schedule()
    known = weakref.ref(sim.state.columns.facts), weakref.ref(sim.state.columns.facts.labels)

    gc.disable()
    try:
        sim.create([*(stories.node(f"m{n}") for n in range(ROWS_PER_BLOCK)), stories.pod("b")])
        sim.schedule()
        assert [each() for each in known] == [None, None]
    finally:
        gc.enable()
