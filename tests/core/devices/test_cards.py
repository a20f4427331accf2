"""Which cards pods get, and which those that came already bound are taken to have."""

from itertools import permutations

import pytest

from headrace.core.table_rows import node_rows
from headrace_schemas import Policy, PolicyChanged, Portion
from tests.core.devices import gear
from tests.core.devices.gear import ask, fraction, hami_card, hami_node, shares, whole
from tests.core.fold import stories
from tests.core.fold.stories import cluster, places, pod, told, tracked


def bound(name, needs, *portions, **fields):
    return pod(name, needs=needs, node="n1", portions=portions or None, **fields)


def tenant(name, card_id, mib, cores=0, **fields):
    portion = Portion(card_id=card_id, memory_mib=mib, cores=cores)
    return bound(name, shares(ask(mib, cores)), portion, **fields)


def used_milli(sim):
    return [card.used_milli for card in node_rows(sim.state)["n1"].cards]


def test_each_request_goes_only_to_nodes_that_understand_it():
    nodes = [gear.plain_node("plain"), hami_node("hami"), gear.tke_node("tke")]
    wants = {
        "plain": fraction(100),
        "hami": shares(ask(100)),
        "tke": shares(ask(256, 1), dialect="tke"),
    }
    sim = cluster(*nodes, gear.sliced_node("sliced"), *(pod(k, needs=v) for k, v in wants.items()))

    binds = {bind.node: (bind.pod, bind.dialect) for bind in sim.reserve()}

    assert binds == {
        "plain": ("ns/plain", "fraction"),
        "hami": ("ns/hami", "hami"),
        "tke": ("ns/tke", "tke"),
    }


def test_a_bare_count_takes_plain_cards_then_hamis_and_replicas_last():
    nodes = gear.sliced_node("a"), hami_node("b"), gear.plain_node("c"), gear.tke_node("d")
    sim = cluster(*nodes, *(pod(name, needs=whole()) for name in "pqr"))

    binds = sim.reserve()

    assert [(bind.node, bind.dialect) for bind in binds] == [
        ("c", None),
        ("b", "hami"),
        ("a", None),
    ]
    assert [(each.memory_mib, each.cores) for each in binds[1].portions] == [(16_000, 100)]


@pytest.mark.parametrize(
    ("cards", "needs", "phrase"),
    [
        ([hami_card("a", 1000)], shares(ask(1001)), "memory (1001 MiB needed, at most 900 MiB"),
        ([hami_card("a")], shares(ask(1, 91)), "GPU cores (91 needed, at most 90 free)"),
        ([hami_card("a", slots=1)], shares(ask(1)), "insufficient free slots"),
        ([hami_card("a")], shares(ask(1), idle_only=True), "no idle card"),
        ([hami_card("a")], whole(), "insufficient GPUs (1 needed, at most 0 free)"),
        ([hami_card("a")], shares(ask(1, count=2)), "insufficient GPUs (2 needed, at most 1 free)"),
        ([hami_card("a", fault="unhealthy")], shares(ask(1)), "too few healthy cards"),
        ([hami_card("a")], shares(ask(1), barred_ids=("a",)), "model, UUID or mode"),
        (
            [hami_card("a"), hami_card("b", numa=1)],
            shares(ask(1, count=2), one_numa_node=True),
            "one NUMA",
        ),
        ([hami_card("a")], fraction(100), "without plain whole cards"),
    ],
)
def test_a_pod_is_told_what_the_cards_lack(cards, needs, phrase):
    sim = cluster(hami_node("n1", cards=cards), tenant("t", "a", 100, 10), pod("p", needs=needs))

    assert sim.reserve() == []
    assert phrase in told(sim, "p").message


def test_rules_hold_on_a_plain_node_only_if_any_card_would_do():
    wants = {
        "any": whole(barred_models=("T4",)),
        "this": whole(ids=("a",)),
        "not": whole(barred_ids=("a",)),
    }
    sim = cluster(gear.plain_node("n1", 4), *(pod(k, needs=v) for k, v in wants.items()))

    assert [bind.pod for bind in sim.reserve()] == ["ns/any"]


def test_nvidias_mps_gives_a_container_one_replica():
    sim = cluster(
        gear.sliced_node("n1", dialect="nvidia-mps"),
        pod("a", needs=whole(2)),
        pod("b", needs=whole()),
    )

    assert [bind.pod for bind in sim.reserve()] == ["ns/b"]


def test_an_init_container_reuses_the_card_that_its_pod_has():
    sim = cluster(hami_node("n1", 4), pod("p", needs=shares(ask(9000, passing=True), ask(9000))))

    (bind,) = sim.reserve()

    assert [(each.container, each.card) for each in bind.portions] == [(0, 0), (1, 0)]


@pytest.mark.parametrize(("scoring", "card"), [("2.10", 0), ("classic", 1)])
def test_the_classic_score_is_a_setting(scoring, card):
    cards = [hami_card("a"), hami_card("b", numa=1)]
    sim = cluster(
        hami_node("n1", cards=cards), tenant("t", "b", 8000), pod("p", needs=shares(ask(1)))
    )
    sim.publish([PolicyChanged(policy=Policy(hami_scoring=scoring))])

    assert [bind.cards for bind in sim.reserve()] == [(card,)]


def test_a_tke_share_is_never_put_where_the_agent_would_not():
    def share(name, cores, card=None, **fields):
        needs = shares(ask(256, cores), dialect="tke")
        if card is None:
            return pod(name, needs=needs, **fields)
        return bound(name, needs, Portion(card=card, cores=cores, memory_mib=256), **fields)

    sim = cluster(gear.tke_node("n1", 2), share("old", 60, 0, terminating=True), share("b", 50, 1))
    sim.create([share("large", 90, created_ms=1), share("small", 30, created_ms=2)])

    # Card 1 has room for it, but the agent would take card 0, which is promised.
    assert sim.reserve() == []
    assert [tracked(sim, name).cards for name in ("large", "small")] == [(0,), (1,)]


def test_a_garbled_node_keeps_its_bookings_and_takes_other_pods():
    garbled = gear.gpu_node("n1", (), "hami", gpu_problem="the annotation is garbled")
    sim = cluster(hami_node("n1"), tenant("t", "n1-0", 12_000), garbled)
    sim.create([pod("cpu", gpus=0), pod("gpu", needs=shares(ask(8000)))])
    assert [bind.pod for bind in sim.reserve()] == ["ns/cpu"]
    assert "1 whose GPUs could not be read" in told(sim, "gpu").message

    sim.create([hami_node("n1")])

    assert (sim.reserve(), used_milli(sim)) == ([], [750])


def test_bookings_follow_a_cards_id_when_another_card_goes():
    sim = cluster(hami_node("n1", 2), pod("p", needs=shares(ask(8000), ids=("n1-1",))))
    sim.reserve()

    sim.create([hami_node("n1", cards=[hami_card("n1-1")])])

    assert used_milli(sim) == [500]


def test_our_own_annotations_coming_back_wake_nobody():
    needs = shares(ask(8000, 20))
    sim = cluster(hami_node("n1"), pod("p", needs=needs))
    (bind,) = sim.schedule()
    revision = sim.state.revision

    sim.create([tenant("p", bind.portions[0].card_id, 8000, 20)])

    assert (sim.state.revision, used_milli(sim)) == (revision, [500])


def test_a_pod_without_annotations_is_booked_even_on_a_full_node():
    sim = cluster(hami_node("n1"), tenant("t", "n1-0", 8000), bound("stray", whole()))

    assert used_milli(sim) == [1500]


def test_the_same_bookings_are_rebuilt_in_whatever_order_the_lists_come():
    objects = [
        gear.plain_node("n1", 3),
        bound("ours", fraction(mib=4000), Portion(card=0)),
        bound("kai-a", fraction(300), Portion(card_id="group")),
        bound("kai-b", fraction(400), Portion(card_id="group")),
        bound("whole", whole()),
    ]

    for order in permutations(objects):
        first, *others = used_milli(cluster(*order))
        assert (first, sorted(others)) == (250, [700, 1000])


def test_a_fraction_that_joins_another_schedulers_card_is_told_its_group():
    sim = cluster(gear.plain_node("n1"), bound("kai", fraction(300), Portion(card_id="group")))
    sim.create([pod("p", needs=fraction(500))])

    assert [bind.portions for bind in sim.reserve()] == [
        (Portion(card=0, card_id="group", memory_mib=8000),)
    ]


def test_a_reservation_admits_fractions_and_makes_a_whole_card_wait():
    reservation = bound(
        "r", gear.placeholder(), Portion(card=0), scheduler_name="default-scheduler"
    )
    halves, one = (
        cluster(gear.plain_node("n1"), reservation),
        cluster(gear.plain_node("n1"), reservation),
    )
    halves.create(pod(name, needs=fraction(500)) for name in "ab")
    one.create([pod("p", needs=whole())])

    assert (len(halves.reserve()), one.reserve(), tracked(one, "p").stage) == (2, [], "waiting")
    one.delete([reservation])
    stories.cycle(one)
    assert places(one) == {"p": "n1"}


def test_an_init_containers_share_is_freed_once_it_has_ended():
    needs = shares(ask(8000, passing=True))
    sim = cluster(hami_node("n1"), pod("p", needs=needs))
    sim.schedule()

    sim.create([pod("p", needs=needs, node="n1", phase="Running", portions=())])

    assert (used_milli(sim), tracked(sim, "p").charge.gpu) == ([0], 0)


def test_a_fraction_on_a_card_that_the_node_has_lost_still_takes_one():
    sim = cluster(gear.plain_node("n1", 2), bound("f", fraction(mib=7000), Portion(card=2)))
    sim.create([pod("two", needs=whole(2)), pod("one", needs=whole())])

    assert [bind.pod for bind in sim.reserve()] == ["ns/one"]
