import pytest

from headrace_schemas import NEVER, Policy, PolicyChanged, Seat, Subgroup
from tests.core.fold.stories import append, cluster, node, tick
from tests.history.audit.planting import (
    HOUR_MS,
    bind,
    decision,
    evict,
    gang,
    hold,
    notices,
    plant,
    queue,
    queued,
    the_violation,
    violations,
)


@pytest.mark.parametrize("place", [bind, hold])
def test_a_parents_limit_is_passed_by_two_children(place):
    queues = queue("top", limit=1500), queue("x", parent="top"), queue("y", parent="top")
    sim = cluster(node("n", gpus=4), *queues, queued("a", "x"), queued("b", "y", milli=501))
    plant(sim, bind("a", 0))

    offset = plant(sim, place("b", 1))

    found = the_violation(sim)
    assert (found.offset, found.kind, found.subject) == (offset, "PassedLimit", "top")
    assert found.figures == {"pod": "ns/b", "resource": "gpu", "used": 1501, "limit": 1500}


def test_only_non_preemptible_work_has_to_stay_within_the_quota():
    pods = queued("a", "q", False), queued("spot", "q"), queued("b", "q", False)
    sim = cluster(node("n", gpus=4), queue("q", quota=1000), *pods)
    plant(sim, bind("spot", 0), bind("a", 1))

    offset = plant(sim, bind("b", 2))

    found = the_violation(sim)
    assert (found.offset, found.kind, found.subject) == (offset, "PassedQuota", "q")
    assert found.figures == {"pod": "ns/b", "resource": "gpu", "used": 2000, "quota": 1000}


def test_a_pod_counts_in_the_queue_that_its_group_names_now():
    group, member = gang(1)
    wishes = queued("", "x").membership.wishes
    sim = cluster(node("n", gpus=2), queue("x", limit=1000), queue("default-queue"), group, member)
    sim.schedule()
    sim.create([group.model_copy(update={"wishes": wishes}), queued("b", "x")])

    offset = plant(sim, bind("b", 1))

    assert violations(sim) == [(offset, "PassedLimit", "x")]


def test_a_lowered_limit_is_no_violation_even_while_a_decision_is_in_flight():
    sim = cluster(node("n", gpus=4), queue("q", limit=2000), queued("a", "q"), queued("b", "q"))
    plant(sim, bind("a", 0))
    late = decision(sim, bind("b", 1))
    sim.create([queue("q", limit=0), queued("no-gpu", "q", gpus=0)])
    append(sim, late)
    raced = sim.state.chain.offset
    plant(sim, bind("no-gpu"))

    assert notices(sim) == [(raced, "PassedLimit", "q")]


def test_a_gang_is_started_without_its_minimum():
    sim = cluster(node("n", gpus=4), *gang(3))

    offset = plant(sim, bind("g0", 0), bind("g1", 1), hold("g2", 2))

    found = the_violation(sim)
    assert (found.offset, found.kind, found.subject) == (offset, "PartialGang", "ns/g")
    assert found.figures == {"subgroup": None, "present": 2, "minimum": 3}


def test_each_subgroup_needs_its_own_minimum():
    group, *pods = gang(2)
    parts = Subgroup(name="x"), Subgroup(name="y")
    in_x = pods[0].membership.model_copy(update={"subgroup": "x"})
    pods = [each.model_copy(update={"membership": in_x}) for each in pods]
    sim = cluster(node("n", gpus=2), group.model_copy(update={"subgroups": parts}), *pods)
    plant(sim, bind("g0", 0), bind("g1", 1))

    assert the_violation(sim).figures == {"subgroup": "y", "present": 0, "minimum": 1}


@pytest.mark.parametrize("moved", [False, True])
def test_an_eviction_may_break_a_gang_only_to_move_its_pod(moved):
    sim = cluster(node("n", gpus=3), *gang(2))
    sim.schedule()

    seat = Seat(node="n", cards=(2,)) if moved else None
    offset = plant(sim, evict("g1", move_to=seat), action="consolidate")

    assert violations(sim) == ([] if moved else [(offset, "PartialGang", "ns/g")])


def test_a_minimum_that_rises_while_the_decision_is_in_flight_is_shown_apart():
    sim = cluster(node("n", gpus=4), *gang(2))
    late = decision(sim, bind("g0", 0), bind("g1", 1))
    sim.create(gang(3)[:1])
    append(sim, late)

    assert notices(sim) == [(sim.state.chain.offset, "PartialGang", "ns/g")]


@pytest.mark.parametrize("grace_ms", [60_000, NEVER])
def test_a_gang_is_left_below_its_minimum(grace_ms):
    sim = cluster(node("n", gpus=2), *(objects := gang(2)))
    sim.publish([PolicyChanged(policy=Policy(stale_gang_grace_ms=grace_ms))])
    sim.schedule()
    sim.delete(objects[-1:])
    expected = [(sim.state.chain.offset, "PartialGang", "ns/g")]
    tick(sim, 120_000)
    assert notices(sim) == []

    tick(sim, HOUR_MS)

    assert (notices if grace_ms == NEVER else violations)(sim) == expected
