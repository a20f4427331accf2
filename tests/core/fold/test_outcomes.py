"""From a reservation to its end."""

from headrace.core.engine.decide import decide, wake_is_due
from headrace_schemas import BindFailed, EventBatch
from tests.core.fold.stories import (
    append,
    cluster,
    fail,
    node,
    places,
    pod,
    succeed,
    tick,
    told,
    tracked,
)


def test_stale_pending_never_undoes_a_reservation():
    sim = cluster(node("n1"), pod("train"))
    (bind,) = sim.reserve()

    sim.create([pod("train", labels={"edited": "meanwhile"}), pod("rival", created_ms=-1)])

    assert sim.reserve() == []
    assert (tracked(sim, "train").command, places(sim)) == (bind, {"train": "n1"})


def test_stale_pending_never_undoes_a_finished_bind():
    sim = cluster(node("n1"), node("n2"), pod("train"))
    sim.schedule()

    sim.create([pod("train", resource_version="2")])

    assert (sim.reserve(), tracked(sim, "train").stage) == ([], "bound")


def test_time_alone_frees_nothing():
    sim = cluster(node("n1"), pod("a"), pod("b"))
    (bind,) = sim.reserve()

    tick(sim, 2 * (bind.expires_ms - sim.now_ms))

    assert (sim.reserve(), places(sim)) == ([], {"a": "n1"})


def test_repeated_success_changes_nothing():
    sim = cluster(node("n1"), pod("train"))
    (bind,) = sim.schedule()
    digest = sim.state.digest.hex()

    succeed(sim, bind)

    assert sim.state.digest.hex() == digest


def test_failure_after_the_pod_was_seen_on_its_node_frees_nothing():
    sim = cluster(node("n1"), pod("train"))
    (bind,) = sim.reserve()
    sim.create([pod("train", node="n1")])

    fail(sim, bind)

    assert (tracked(sim, "train").stage, places(sim)) == ("bound", {"train": "n1"})


def test_late_outcomes_of_an_earlier_bind_leave_the_later_one_outstanding():
    sim = cluster(node("n1"), pod("train"))
    (first,) = sim.reserve()
    fail(sim, first)
    tick(sim, 1000)
    (second,) = sim.reserve()

    fail(sim, first)
    succeed(sim, first)

    assert (tracked(sim, "train").command, places(sim)) == (second, {"train": "n1"})


def test_outcome_for_a_deleted_pod_does_not_bring_it_back():
    sim = cluster(node("n1"), pod("train"))
    (bind,) = sim.reserve()
    sim.delete([pod("train")])

    succeed(sim, bind)

    assert (sim.state.pods, sim.state.outstanding) == ({}, {})


def test_pod_bound_elsewhere_by_another_hand_gives_up_its_reservation():
    sim = cluster(node("n1"), node("n2"), pod("a"))
    sim.reserve()

    sim.create([pod("a", node="n2"), pod("b")])
    sim.reserve()

    assert places(sim) == {"a": "n2", "b": "n1"}


def test_failed_bind_is_retried_at_the_wake_time_and_no_sooner():
    sim = cluster(node("n1"), pod("train"))
    failed_ms = sim.now_ms
    fail(sim, *sim.reserve())

    assert sim.reserve() == []
    assert (told(sim, "train").reason, sim.state.wake_ms) == ("BindFailed", failed_ms + 1000)
    tick(sim, 999)
    assert (wake_is_due(sim.state, failed_ms), decide(sim.state)) == (False, None)
    tick(sim, 1)
    assert wake_is_due(sim.state, failed_ms)
    assert (len(sim.reserve()), sim.state.wake_ms) == (1, None)


def test_the_time_on_an_outcome_moves_no_timer():
    sim = cluster(node("n1"), pod("train"))
    (bind,) = sim.reserve()
    failure = BindFailed(command=bind.id, pod=bind.pod, cause="refused")

    append(sim, EventBatch(time_ms=sim.now_ms + 86_400_000, events=(failure,)))
    tick(sim, 1000)

    assert [each.pod for each in sim.reserve()] == ["ns/train"]


def test_back_off_doubles_up_to_a_limit():
    sim = cluster(node("n1"), pod("train"))
    pauses_s = []
    for _ in range(8):
        fail(sim, *sim.reserve())
        sim.reserve()
        pauses_s.append((sim.state.wake_ms - sim.now_ms) // 1000)
        tick(sim, pauses_s[-1] * 1000)

    assert pauses_s == [1, 2, 4, 8, 16, 32, 64, 64]


def test_retry_prefers_another_node():
    sim = cluster(node("n1"), node("n2"), pod("train"))
    (first,) = sim.reserve()
    fail(sim, first)
    tick(sim, 1000)

    (second,) = sim.reserve()

    assert (first.node, second.node) == ("n1", "n2")
