"""The `value` policy: what it makes of the pods that it has seen."""

import math
from hashlib import sha256

import pytest

from headrace.core.ledger.nodes import View
from headrace.core.projections.value import learner, node_values
from headrace.core.projections.value.card_prices import ONE, STEPS_PER_DOUBLING, logarithm, power
from headrace_schemas import Needs, NodeRules, Policy, PolicyChanged, Requirement
from tests.core.devices import gear
from tests.core.fold.stories import cluster, node, pod


def seen(count, name="seen", **fields):
    """Pods that count in the mix, and hold no room."""
    return [pod(f"{name}-{number}", phase="Succeeded", **fields) for number in range(count)]


def place(sim, newcomer):
    sim.create([newcomer])
    (bind,) = sim.schedule()
    return bind.node, bind.cards


def choices(objects, newcomer):
    """Under binpack, and under value."""
    return [place(cluster(*objects, placement=each), newcomer) for each in ("binpack", "value")]


def only_on(model):
    rules = NodeRules(selector=(Requirement(key="model", operator="In", values=(model,)),))
    return Needs(gpus=gear.whole().gpus, node_rules=rules)


@pytest.mark.parametrize("steps", [-500, -1, 0, 1, 63, 64, 1000, 12_345])
def test_fixed_point_agrees_with_floats(steps):
    assert power(steps) == pytest.approx(
        ONE * math.pow(2, steps / STEPS_PER_DOUBLING), abs=1, rel=1e-7
    )
    assert steps - 1 <= logarithm(power(steps)) <= steps


@pytest.mark.parametrize(
    "needs", [gear.fraction(200), gear.fraction(mib=3200)], ids=["thousandths", "memory"]
)
def test_a_share_leaves_the_remainder_that_later_shares_can_use(needs):
    running = [pod(f"at-{milli}", milli=milli, node="n1") for milli in (700, 500)]
    objects = [gear.plain_node("n1", 2), *running, *seen(40, milli=300)]

    assert choices(objects, pod("new", needs=needs)) == [("n1", (0,)), ("n1", (1,))]


@pytest.mark.parametrize("history", [0, 40])
def test_work_without_gpus_leaves_cards_their_cpu_even_before_any_pod_has_asked(history):
    nodes = [node("lean", 2, cpu=16_000), node("rich", 2, cpu=96_000)]

    chosen = choices([*nodes, *seen(history, cpu=8000)], pod("new", gpus=0, cpu=15_000))

    assert chosen == [("lean", ()), ("rich", ())]


def test_nodes_that_other_pods_insist_on_are_spared():
    nodes = [node(name, labels={"model": name}) for name in ("a-sought", "b-other")]
    objects = [*nodes, *seen(10), *seen(10, "picky", needs=only_on("a-sought"))]

    assert [name for name, _ in choices(objects, pod("new"))] == ["a-sought", "b-other"]


def test_room_for_a_large_pod_is_spared():
    objects = [node("four", 4), node("six", 6), node("spare", 8), *seen(10, gpus=4)]

    assert [name for name, _ in choices(objects, pod("new"))] == ["four", "six"]


def test_the_largest_node_stays_whole_before_any_pod_needs_it():
    objects = [node("large", 8, cpu=128_000), node("usual", 8, cpu=96_000), *seen(500, cpu=2000)]

    assert place(cluster(*objects, placement="value"), pod("new"))[0] == "usual"


def test_where_pods_leave_a_nearly_free_node_is_let_alone():
    def choice(departures):
        busy = [pod("one", node="freer"), pod("six", gpus=6, cpu=50_000, node="fuller")]
        sim = cluster(node("freer", 8), node("fuller", 8), *busy, placement="value")
        for number in range(20):
            passing = pod(f"passing-{number}", cpu=8000)
            sim.create([passing.model_copy(update={"node": "freer"})] if departures else [])
            sim.create([passing.model_copy(update={"phase": "Succeeded"})])
        return place(sim, pod("new", cpu=10_000))[0]

    assert (choice(departures=False), choice(departures=True)) == ("freer", "fuller")


@pytest.mark.parametrize("needs", [gear.whole(), gear.shares(gear.ask(4000))])
def test_agents_keep_their_own_orders(needs):
    nodes = [gear.hami_node("h1", 2), gear.hami_node("h2", 2), gear.sliced_node("parts")]
    running = pod("running", needs=gear.shares(gear.ask(4000)), node="h2")

    under_binpack, under_value = choices([*nodes, running, *seen(5)], pod("new", needs=needs))

    assert under_value == under_binpack
    assert under_value[0] == "h2"


def test_a_switch_starts_from_the_pods_that_are_there_and_a_switch_back_forgets():
    sim = cluster(node("n1", 8), pod("a", milli=250), pod("b", gpus=2), pod("c", gpus=0))
    assert sim.state.learner is None

    sim.publish([PolicyChanged(policy=Policy(placement="value"))])
    assert (sim.state.learner.mix.demand, sim.state.learner.mix.shares) == (2250, {25: 1000})

    sim.publish([PolicyChanged(policy=Policy())])
    assert sim.state.learner is None


def varied(count):
    return [
        pod(f"p{n}", needs=only_on(f"m{n}"))
        if n % 3 == 0
        else pod(f"p{n}", gpus=n % 3, milli=1000 if n % 3 == 2 else 1 + n * 37 % 999, cpu=n * 97)
        for n in range(count)
    ]


def test_the_model_is_the_same_on_every_machine_however_events_are_batched():
    nodes = [node("n1", 8, labels={"model": "m0"}), node("n2", 4)]
    at_once, singly = (cluster(*nodes, placement="value") for _ in range(2))

    at_once.create(varied(40))
    for each in varied(40):
        singly.create([each])

    model = at_once.state.learner.model
    assert model.text() == singly.state.learner.model.text()
    # Level 1 logs hold digests of this text, so a change here is a change of their format.
    assert sha256(model.text().encode()).hexdigest()[:16] == "fba6945355ed583d"


def test_one_node_at_a_time_and_all_at_once_lose_the_same(monkeypatch):
    nodes = [node(f"n{n}", n, cpu=9000 * n, labels={"model": f"m{n}"}) for n in range(20)]
    others = [gear.hami_node("hami"), gear.plain_node("sized", 3), gear.sliced_node("parts")]
    sim = cluster(*nodes, *others, *varied(90), placement="value")
    sim.schedule()
    sim.delete(varied(30))
    sim.create(seen(90, gpus=4))
    state = sim.state
    asks = [pod("none", gpus=0).needs, gear.fraction(mib=4000), gear.fraction(300, count=2)]
    shapes = [state.shapes.of(needs) for needs in (*asks, *(each.needs for each in varied(12)))]

    def computed(few_nodes):
        monkeypatch.setattr(node_values, "FEW_NODES", few_nodes)
        values = node_values.NodeValues(state.learner.model, state.columns)
        return [values.losses(shape, View.NOW).tolist() for shape in shapes]

    at_once = computed(0)
    assert at_once == computed(1000)
    assert len({loss for column in at_once for loss in column}) > 50


def test_what_is_learned_stays_bounded_and_fades(monkeypatch):
    monkeypatch.setattr(learner, "HALF_LIFE_PODS", 16)
    sim = cluster(node("n1", 8), pod("early", milli=995), *varied(600))

    sim.publish([PolicyChanged(policy=Policy(placement="value"))])

    learned = sim.state.learner.mix
    assert learned.pods < 16
    assert len(learned.rules) <= learner.MAX_RULES
    assert len(learned.large) <= learner.MAX_LARGE_SHAPES
    assert 0 < len(learned.shares) < 50


def test_absurd_requests_are_counted_without_harm():
    absurd = [
        *seen(4, cpu=2**62 - 1),
        *seen(4, "wide", gpus=1024, cpu=2**62 - 1),
        *seen(4, "tiny", milli=1),
    ]
    sim = cluster(*absurd, node("huge", 64, cpu=2**62 - 1), node("none", 0), placement="value")

    assert place(sim, pod("new", milli=999)) == ("huge", (0,))
