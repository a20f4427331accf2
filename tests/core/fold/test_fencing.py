import pytest

from headrace.core.engine.decide import decide
from headrace.core.ledger.epochs_and_hashes import Rejection
from headrace.core.ledger.fold import fold
from headrace.log.interface import Message
from headrace_schemas import EventBatch, NewerFormatError, ObjectUpserted
from tests.core.fold.stories import (
    append,
    claim,
    cluster,
    fail,
    node,
    places,
    pod,
    relist,
    succeed,
    tracked,
)


def test_paused_allocator_cannot_bind_after_takeover():
    sim = cluster(node("n1"), pod("train"))
    late = decide(sim.state)
    claim(sim, "allocator")

    folded = append(sim, late)

    assert (folded.rejection, folded.commands, places(sim)) == (Rejection.FENCED, (), {})
    assert [bind.pod for bind in sim.reserve()] == ["ns/train"]


def test_resent_decision_does_nothing_even_if_it_would_fit_again():
    sim = cluster(node("n1"), pod("train"))
    decision = decide(sim.state)
    (bind,) = append(sim, decision).commands
    fail(sim, bind)

    folded = append(sim, decision)

    assert (folded.rejection, folded.commands, places(sim)) == (Rejection.STALE_PARENT, (), {})


@pytest.mark.parametrize("change", [{"seq": 2}, {"prev_hash": "f" * 64}])
def test_decision_must_follow_the_last_accepted_one(change):
    sim = cluster(node("n1"), pod("train"))

    folded = append(sim, decide(sim.state).model_copy(update=change))

    assert (folded.rejection, places(sim)) == (Rejection.STALE_PARENT, {})


def test_old_informers_batch_changes_neither_objects_nor_time():
    sim = cluster(node("n1"))
    old_epoch = sim.state.chain.informer.epoch
    claim(sim, "informer")
    events = (ObjectUpserted(object=pod("ghost")),)

    folded = append(sim, EventBatch(epoch=old_epoch, time_ms=sim.now_ms + 5000, events=events))

    assert folded.rejection is Rejection.FENCED
    assert (sim.state.pods, sim.state.now_ms) == ({}, sim.now_ms)


def test_new_informer_must_list_before_anything_is_decided():
    sim = cluster(node("n1"), pod("train"))
    claim(sim, "informer")
    assert decide(sim.state) is None

    relist(sim, "Node", node("n1"))

    assert len(sim.reserve()) == 1


def test_outcome_holds_across_takeovers():
    sim = cluster(node("n1"), pod("train"))
    (bind,) = sim.reserve()
    claim(sim, "informer")
    claim(sim, "allocator")

    succeed(sim, bind)

    assert tracked(sim, "train").stage == "bound"


@pytest.mark.parametrize("value", [b"", b"\xff", b"[]", b'{"type":"Decision","version":1}'])
def test_unreadable_record_is_hashed_and_passed_over(value):
    sim = cluster(node("n1"), pod("train"))
    log_hash = sim.state.chain.log_hash

    assert sim.append(Message("Decision", value)).rejection is Rejection.UNREADABLE
    assert sim.state.chain.log_hash != log_hash
    assert len(sim.reserve()) == 1


def test_newer_format_stops_the_fold_where_it_is():
    state = cluster().state
    offset = state.chain.offset

    with pytest.raises(NewerFormatError):
        fold(state, offset + 1, b'{"type":"Claimed","version":3}')

    assert state.chain.offset == offset


@pytest.mark.parametrize("step", [0, 2])
def test_repeated_or_skipped_offset_stops_the_process(step):
    sim = cluster()

    with pytest.raises(AssertionError, match="was folded after"):
        fold(sim.state, sim.state.chain.offset + step, sim.log[-1].value)
