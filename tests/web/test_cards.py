"""How each way of sharing a GPU is drawn."""

import pytest

from headrace.core.table_rows import node_row
from headrace.simulation.cluster import Simulation
from headrace.web.nodes import drawings
from headrace_schemas import Card, Pod, Policy
from tests.core.devices import gear
from tests.core.worlds.features import DEVICES, EVERY_PLUGIN_SEEDS
from tests.core.worlds.generator import RandomWorld


def placed(node, *needs):
    sim = Simulation(Policy())
    sim.create([node])
    for number, each in enumerate(needs):
        name = f"p{number}"
        sim.create(
            [Pod(namespace="ns", name=name, uid=name, scheduler_name="headrace", needs=each)]
        )
        sim.reserve()
    return drawings(sim.state.nodes[node.name], named=True)


def sizes(cards):
    return [[(part.milli, part.pod) for part in card.parts] for card in cards]


@pytest.mark.parametrize(
    ("node", "needs", "drawn"),
    [
        (gear.plain_node("n", 2), [gear.whole()], [[(1000, "ns/p0")], []]),
        (
            gear.plain_node("n"),
            [gear.fraction(300), gear.fraction(mib=8000)],
            [[(300, "ns/p0"), (500, "ns/p1")]],
        ),
        (
            gear.hami_node("n"),
            [gear.shares(gear.ask(4000, cores=10)), gear.shares(gear.ask(1000, cores=60))],
            [[(250, "ns/p0"), (600, "ns/p1")]],
        ),
        (
            gear.sliced_node("n", count=2, replicas=2),
            [gear.whole()],
            [[(500, "ns/p0"), (500, None)], [(500, None), (500, None)]],
        ),
        (
            gear.mig_node("n", {"3g.20gb": 1, "1g.5gb": 2}),
            [gear.slices("1g.5gb")],
            [[(428, None), (142, "ns/p0"), (142, None)]],
        ),
        (
            gear.mps_node("n", {"8gb": 2}),
            [gear.slices("8gb")],
            [[(250, "ns/p0"), (250, None)]],
        ),
        (
            gear.gpu_node(
                "n",
                (),
                allocatable={f"{gear.MIG}3g.20gb": 3},
                slice_milli={f"{gear.MIG}3g.20gb": 428},
            ),
            [gear.slices("3g.20gb")],
            [[(428, "ns/p0"), (428, None)], [(428, None)]],
        ),
    ],
    ids=["whole", "fractions", "hami", "replicas", "mig", "mps", "fixed mig"],
)
def test_parts_are_drawn_to_size(node, needs, drawn):
    assert sizes(placed(node, *needs)) == drawn


def test_a_card_that_is_being_cut_shows_the_slices_to_come():
    (card,) = placed(gear.mig_node("n", {"7g.40gb": 1}), gear.slices("3g.20gb"))

    assert card.cutting
    assert [(part.profile, part.pod) for part in card.parts if part.state == "held"] == [
        ("3g.20gb", "ns/p0")
    ]


def test_a_faulty_card_says_so():
    cards = placed(gear.gpu_node("n", (Card(), Card(fault="unhealthy"))))

    assert [card.fault for card in cards] == [None, "unhealthy"]


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"ready": False}, "not ready"),
        ({"cordoned": True}, "cordoned"),
        ({"problem": "bad"}, "unreadable"),
        ({"gpu_problem": "bad"}, "GPU fault"),
    ],
)
def test_no_card_of_a_node_that_takes_no_pods_is_free(change, fault):
    cards = placed(gear.plain_node("n", 2).model_copy(update=change))

    assert [card.fault for card in cards] == [fault] * 2


def test_every_pod_with_gpus_is_drawn_in_every_dialect():
    worlds = [RandomWorld(seed, DEVICES) for seed in EVERY_PLUGIN_SEEDS]

    for node in (each for world in worlds for each in world.state.nodes.values()):
        cards = drawings(node, named=True)
        drawn = {part.pod for card in cards for part in card.parts} - {None}
        assert drawn == {key for key, pod in node.pods.items() if pod.shape.wants_gpus}
        # A time-sliced card is drawn once, and has a row for each of its replicas.
        replicas = 2 if node.object.dialect == "time-slicing" else 1
        assert len(cards) * replicas == len(node_row(node, node.object).cards)
