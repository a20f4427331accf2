"""Events that land between a decision's basis and the decision itself."""

import pytest

from headrace.core.engine.decide import decide
from headrace_schemas import Bind, Group, HostPort, Needs
from tests.core.fold.stories import append, cluster, node, places, pod, tracked

WEB = Needs(host_ports=(HostPort(port=80),))


def intruder(**fields):
    return pod("intruder", scheduler_name="other", node="n1", **fields)


def as_one_group(decision):
    steps = tuple(step for group in decision.groups for step in group.steps)
    return decision.model_copy(update={"groups": (Group(steps=steps),)})


OVERTAKING = {
    "card taken": lambda sim: sim.create([intruder()]),
    "part of the card taken": lambda sim: sim.create([intruder(milli=1)]),
    "cpu taken": lambda sim: sim.create([intruder(gpus=0, cpu=63_001)]),
    "node changed": lambda sim: sim.create([node("n1", gpus=2, cordoned=True)]),
    "node gone": lambda sim: sim.delete([node("n1")]),
    "pod changed": lambda sim: sim.create([pod("train", labels={"new": "label"})]),
    "pod deleted": lambda sim: sim.delete([pod("train")]),
    "pod recreated": lambda sim: sim.create([pod("train", uid="second")]),
    "pod terminating": lambda sim: sim.create([pod("train", terminating=True)]),
}


@pytest.mark.parametrize("what", OVERTAKING)
def test_overtaken_bind_is_refused(what):
    sim = cluster(node("n1", gpus=2), pod("train"))
    decision = decide(sim.state)
    OVERTAKING[what](sim)

    folded = append(sim, decision)

    assert (folded.rejection, folded.refused_groups, folded.commands) == (None, (0,), ())
    assert "train" not in places(sim)


def test_host_port_taken_meanwhile_refuses_the_bind():
    sim = cluster(node("n1"), pod("web", needs=WEB))
    decision = decide(sim.state)
    sim.create([intruder(needs=WEB)])

    assert append(sim, decision).refused_groups == (0,)


def test_events_that_leave_just_enough_room_refuse_nothing():
    sim = cluster(node("n1"), pod("train"))
    decision = decide(sim.state)
    sim.create([node("n2"), pod("later"), intruder(gpus=0, cpu=63_000)])

    assert append(sim, decision).refused_groups == ()
    assert places(sim)["train"] == "n1"


def test_refused_group_spares_the_others_and_its_pod_is_placed_next():
    sim = cluster(node("n1"), node("n2"), node("n3"), pod("a"), pod("b"))
    decision = decide(sim.state)
    sim.delete([node("n1")])

    assert append(sim, decision).refused_groups == (0,)
    assert places(sim) == {"b": "n2"}
    assert [(bind.pod, bind.node) for bind in sim.reserve()] == [("ns/a", "n3")]


def test_group_is_reserved_whole():
    sim = cluster(node("n1", gpus=2), pod("a"), pod("b"))

    commands = append(sim, as_one_group(decide(sim.state))).commands

    assert [(bind.id.index, bind.cards) for bind in commands] == [(0, (0,)), (1, (1,))]


@pytest.mark.parametrize("lost", ["n1", "n2"])
def test_group_with_one_overtaken_step_reserves_nothing(lost):
    sim = cluster(node("n1"), node("n2"), pod("a"), pod("b"))
    decision = as_one_group(decide(sim.state))
    sim.delete([node(lost)])

    assert append(sim, decision).commands == ()
    assert places(sim) == {}
    assert len(sim.reserve()) == 1


def test_steps_of_a_group_must_fit_beside_each_other():
    sim = cluster(node("n1", cpu=2000), pod("a", gpus=0), pod("b", gpus=0))
    decision = as_one_group(decide(sim.state))
    sim.create([intruder(gpus=0)])

    assert append(sim, decision).refused_groups == (0,)
    assert places(sim) == {"intruder": "n1"}


@pytest.mark.parametrize("cards", [(), (0,), (0, 0), (0, 4), (0, 1, 2)])
def test_bind_must_name_as_many_real_cards_as_the_pod_wants(cards):
    sim = cluster(node("n1", gpus=4), pod("train", gpus=2))
    group = Group(steps=(Bind(pod="ns/train", uid="uid-train", node="n1", cards=cards),))

    folded = append(sim, decide(sim.state).model_copy(update={"groups": (group,)}))

    assert folded.refused_groups == (0,)


def test_recreated_pod_is_not_given_its_namesakes_reason():
    sim = cluster(node("n1"), pod("train", gpus=8))
    decision = decide(sim.state)
    sim.create([pod("train", uid="second")])

    assert append(sim, decision).commands == ()
    assert tracked(sim, "train").report is None
