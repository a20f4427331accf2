"""What the informer reports, in whatever order it comes."""

import pytest

from headrace.core.engine.decide import decide
from headrace.core.table_rows import node_rows
from headrace_schemas import (
    EventBatch,
    ObjectsConfirmed,
    ObjectUpserted,
    Policy,
    PolicyChanged,
    SyncFinished,
    SyncStarted,
    WatchLost,
    WatchResumed,
)
from tests.core.fold.stories import START_MS, append, cluster, node, places, pod, relist, tick, told

LOST = WatchLost(kind="Pod", cause="timed out")


def test_nothing_is_decided_during_a_list():
    sim = cluster(node("n1"))
    sim.publish([SyncStarted(kind="Pod"), ObjectUpserted(object=pod("train"))])
    assert decide(sim.state) is None

    sim.publish([SyncFinished(kind="Pod")])

    assert len(sim.reserve()) == 1


def test_nothing_is_decided_until_the_lost_watch_itself_resumes():
    sim = cluster(node("n1"), pod("train"))
    sim.publish([LOST, WatchResumed(kind="Node")])
    assert decide(sim.state) is None

    sim.publish([WatchResumed(kind="Pod")])

    assert len(sim.reserve()) == 1


def test_resumed_watch_does_not_finish_a_broken_list():
    sim = cluster(node("n1"), pod("train"))

    sim.publish([SyncStarted(kind="Pod"), LOST, WatchResumed(kind="Pod")])

    assert decide(sim.state) is None


def test_relist_drops_what_it_neither_upserted_nor_confirmed():
    sim = cluster(node("n1"), pod("changed"), pod("same"), pod("unseen"))
    seen = [ObjectUpserted(object=pod("changed")), ObjectsConfirmed(kind="Pod", keys=("ns/same",))]

    sim.publish([SyncStarted(kind="Pod"), *seen, SyncFinished(kind="Pod")])

    assert set(sim.state.pods) == {"ns/changed", "ns/same"}
    assert list(node_rows(sim.state)) == ["n1"]


def test_restarted_list_forgets_what_its_first_attempt_saw():
    sim = cluster()
    sim.publish([SyncStarted(kind="Node"), ObjectUpserted(object=node("n1"))])

    relist(sim, "Node", node("n2"))

    assert list(node_rows(sim.state)) == ["n2"]


def test_pod_that_arrives_before_its_node_holds_its_room():
    sim = cluster(pod("early", node="n1", scheduler_name="other"), pod("a"), pod("b"))
    sim.reserve()
    assert told(sim, "a").message == "The cluster has no nodes"

    sim.create([node("n1", gpus=2)])

    assert [(bind.pod, bind.cards) for bind in sim.reserve()] == [("ns/a", (1,))]


def test_node_that_comes_back_is_still_full():
    sim = cluster(node("n1"), pod("a"), pod("b"))
    sim.schedule()

    sim.delete([node("n1")])
    sim.create([node("n1", uid="second")])

    assert (sim.reserve(), places(sim)) == ([], {"a": "n1"})


def test_late_deletion_spares_the_namesake():
    sim = cluster(pod("train", uid="second"))

    sim.delete([pod("train", uid="first")])

    assert list(sim.state.pods) == ["ns/train"]


@pytest.mark.parametrize(
    ("ending", "holder"),
    [({"terminating": True}, "old"), ({"phase": "Succeeded"}, "new"), ({"phase": "Failed"}, "new")],
)
def test_pod_holds_its_room_until_it_has_finished(ending, holder):
    sim = cluster(node("n1"), pod("old", node="n1"), pod("new"))

    sim.create([pod("old", node="n1", **ending)])
    sim.reserve()

    assert places(sim) == {holder: "n1"}


def test_new_scheduler_names_apply_to_pods_already_seen():
    sim = cluster(node("n1", gpus=2), pod("a"), pod("b", scheduler_name="other"))

    sim.publish([PolicyChanged(policy=Policy(scheduler_names=("other",)))])
    sim.reserve()

    assert places(sim) == {"b": "n1"}


def test_log_time_never_goes_back_though_the_events_count():
    sim = cluster()
    tick(sim, -60_000)

    sim.create([pod("train")])

    assert (sim.state.now_ms, list(sim.state.pods)) == (START_MS, ["ns/train"])


def test_binders_clock_does_not_move_log_time():
    sim = cluster()

    append(sim, EventBatch(time_ms=START_MS + 60_000, events=()))

    assert sim.state.now_ms == START_MS
