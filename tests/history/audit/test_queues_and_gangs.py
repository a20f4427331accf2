import pytest

from headrace.log.interface import Message
from headrace_schemas import (
    NEVER,
    Claimed,
    EventBatch,
    ObjectUpserted,
    Policy,
    PolicyChanged,
    Seat,
    Subgroup,
)
from tests.core.fold.stories import append, cluster, node, pod, tick
from tests.history.audit.planting import (
    HOUR_MS,
    auditor_of,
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


def test_a_pod_that_changes_queues_while_its_decision_is_in_flight_is_shown_apart():
    group, member = gang(1)
    sim = cluster(node("n"), queue("x", limit=0), queue("default-queue"), group, member)
    late = decision(sim, bind("g0", 0))
    sim.create([group.model_copy(update={"wishes": queued("", "x").membership.wishes})])
    append(sim, late)

    assert notices(sim) == [(sim.state.chain.offset, "PassedLimit", "x")]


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


def test_a_broken_gang_that_nobody_waits_for_is_shown_apart():
    sim = cluster(node("n", gpus=2), *(objects := gang(2)))
    sim.schedule()
    sim.delete(objects[-1:])
    expected = [(sim.state.chain.offset, "PartialGang", "ns/g")]
    tick(sim, 120_000)
    assert notices(sim) == []

    tick(sim, HOUR_MS)

    assert notices(sim) == expected


@pytest.mark.parametrize("grace_ms", [60_000, NEVER])
def test_at_level_1_a_gang_may_not_be_left_below_its_minimum(grace_ms):
    group, first, _ = gang(2, node="n")
    policy = PolicyChanged(policy=Policy(stale_gang_grace_ms=grace_ms))
    upserts = (ObjectUpserted(object=each) for each in (node("n", gpus=2), group, first))
    records = (
        Claimed(role="informer", owner="released"),
        EventBatch(epoch=0, time_ms=1, events=(policy, *upserts)),
        EventBatch(epoch=0, time_ms=HOUR_MS, events=()),
    )

    report = auditor_of(map(Message.of, records)).finish().report

    found = report.notices if grace_ms == NEVER else report.violations
    assert found.counts == {"PartialGang": 1}


def test_a_running_gang_is_judged_by_the_minimum_that_it_started_with():
    sim = cluster(node("n", gpus=3), *gang(2))
    sim.schedule()
    group, _, _, *more = gang(5)
    sim.create([group, *more])
    plant(sim, bind("g2", 2))
    sim.schedule()
    tick(sim, HOUR_MS)
    assert notices(sim) == []

    offset = plant(sim, evict("g1"), evict("g2"), action="preempt")

    found = the_violation(sim)
    assert (found.offset, found.figures["present"], found.figures["minimum"]) == (offset, 1, 2)


def test_a_gangs_succeeded_pods_count_after_they_are_collected():
    sim = cluster(node("n", gpus=3), *(objects := gang(3)))
    sim.schedule()
    _, done, lost, _ = objects
    sim.create([done.model_copy(update={"node": "n", "phase": "Succeeded"})])
    sim.delete([done, lost])
    tick(sim, HOUR_MS)
    sim.create([lost])

    assert [each.pod for each in sim.schedule()] == ["ns/g1"]
    assert notices(sim) == []


@pytest.mark.usefixtures("lax_fold")
@pytest.mark.parametrize("priority", [-1, 0])
def test_another_schedulers_pod_may_be_evicted_only_if_its_priority_is_negative(priority):
    sim = cluster(node("n"), pod("theirs", node="n", scheduler_name="other", priority=priority))

    offset = plant(sim, evict("theirs", rule="negative_priority"), action="preempt")

    assert violations(sim) == [(offset, "ForbiddenEviction", "ns/theirs")] * (priority == 0)
