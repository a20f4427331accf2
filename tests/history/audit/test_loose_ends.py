import pytest

from headrace.history.audit.invariants import PATIENCE_MS
from headrace_schemas import Release, Seat
from tests.core.fold.stories import cluster, fail, node, pod, succeed, tick
from tests.history.audit.planting import (
    HOUR_MS,
    bind,
    evict,
    hold,
    notices,
    plant,
    the_violation,
    violations,
)


@pytest.mark.parametrize(
    ("found_on", "step", "command"),
    [(None, bind("a", 0), "BindPod"), ("n", evict("a"), "EvictPod")],
)
def test_a_command_with_no_outcome_is_a_violation_only_once_it_is_old(found_on, step, command):
    sim = cluster(node("n"), pod("a", node=found_on))
    offset = plant(sim, step)
    tick(sim, PATIENCE_MS)
    assert violations(sim) == []

    tick(sim, 1)

    found = the_violation(sim)
    assert (found.offset, found.kind, found.subject) == (offset, "NoOutcome", "ns/a")
    assert found.figures == {"command": command, "seq": 1, "age_ms": PATIENCE_MS + 1}


def test_an_earlier_commands_outcome_does_not_answer_a_later_one():
    sim = cluster(node("n"), pod("a"))
    fail(sim, first := sim.reserve()[0])
    offset = plant(sim, bind("a", 0))
    fail(sim, first)
    tick(sim, HOUR_MS)

    assert violations(sim) == [(offset, "NoOutcome", "ns/a")]


def test_a_late_outcome_is_shown_apart_and_a_command_that_events_settled_not_at_all():
    sim = cluster(node("n", gpus=3), pod("a"), pod("b"), pod("c"))
    late = sim.reserve()[0]
    offset = sim.state.chain.offset
    tick(sim, HOUR_MS)
    succeed(sim, late)
    sim.create([pod("b", node="n")])
    sim.delete([pod("c")])

    assert notices(sim) == [(offset, "LateOutcome", "ns/a")]


def test_room_is_kept_for_a_pod_that_turns_out_not_to_be_bound():
    sim = cluster(node("n"), pod("a"))
    sim.schedule()
    offset = sim.state.chain.offset - 1
    sim.create([pod("a", resource_version="stale")])
    tick(sim, HOUR_MS)
    assert violations(sim) == []

    sim.create([pod("a", resource_version="restored")])

    assert violations(sim) == [(offset, "LeakedReservation", "ns/a")]


def test_a_fold_that_keeps_a_failed_binds_room_is_found(monkeypatch):
    sim = cluster(node("n"), pod("a"))
    (command,) = sim.reserve()
    offset = sim.state.chain.offset
    fail(sim, command)
    assert violations(sim) == []

    monkeypatch.setattr("headrace.core.ledger.decisions.apply_outcome", lambda *_: None)

    assert violations(sim) == [(offset, "LeakedReservation", "ns/a")]


@pytest.mark.parametrize("moved", [False, True])
def test_a_hold_leaks_once_there_is_nothing_to_wait_for(moved):
    sim = cluster(node("n"), node("m"), pod("a", node="n"), pod("b"))
    steps = (
        [evict("a", move_to=Seat(node="m", cards=(0,)))] if moved else [evict("a"), hold("b", 0)]
    )
    offset = plant(sim, *steps, action="preempt")
    sim.create([pod("a", node="n", terminating=True)])
    tick(sim, HOUR_MS)
    assert [kind for _, kind, _ in violations(sim)] == ["NoOutcome"]
    sim.delete([pod("a")])
    tick(sim, PATIENCE_MS)
    assert violations(sim) == []

    tick(sim, 1)

    key, uid = ("ns/a#uid-a", "uid-a") if moved else ("ns/b", "uid-b")
    assert violations(sim) == [(offset, "LeakedHold", key)]
    plant(sim, Release(pod=key, uid=uid), action="release")
    assert violations(sim) == []
