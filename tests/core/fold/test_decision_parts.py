"""A decision that spans records takes effect whole, or not at all."""

import pytest

from headrace.core.engine.decide import decide
from headrace.core.fork import fork
from headrace.core.ledger import decisions, epochs_and_hashes
from headrace.core.ledger.epochs_and_hashes import Rejection
from headrace.core.ledger.fold import fold
from headrace.core.snapshot import encode, restore
from headrace.log import decision_parts
from headrace.log.decision_parts import decision_messages
from headrace.log.interface import Message
from headrace_schemas import EvictPod
from testbed.manifests import node
from testbed.sharing import queue
from tests.core.engine.world import World, pending, running
from tests.core.fold.stories import claim

SIZE = 8
PART_BYTES = 400


def reclaiming():
    """A gang that needs every GPU, and one pod that fits nowhere."""
    world = World(node("n1", SIZE), queue("rich"), queue("owed", quota=SIZE))
    world.job("hog", "rich", running("n1", SIZE))
    world.job("gang", "owed", pending(SIZE), minimum=SIZE)
    world.job("vast", "rich", pending(gpus=2 * SIZE))
    return world


def evictions(folded):
    return [each for each in folded.commands if isinstance(each, EvictPod)]


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(decision_parts, "MAX_PART_BYTES", PART_BYTES)
    return reclaiming()


@pytest.fixture
def messages(world):
    return decision_messages(decide(world.state))


@pytest.mark.parametrize("part_bytes", [1, 90, 250, PART_BYTES, 2000])
def test_the_parts_add_up_to_the_decision_wherever_it_is_cut(monkeypatch, part_bytes):
    monkeypatch.setattr(decision_parts, "MAX_PART_BYTES", part_bytes)
    world, twin = reclaiming(), reclaiming()
    decision = decide(world.state)

    folded = world.sim.append_decision(decision)

    assert len(folded.record.parts) > 1
    assert folded.record.model_copy(update={"parts": None}) == decision
    assert folded.commands == twin.sim.append(Message.of(decision)).commands
    assert (len(evictions(folded)), world.state.chain.parts) == (SIZE, {})


def test_its_digest_is_compared_like_any_other(world):
    decision = decide(world.state).model_copy(update={"state_digest": "0" * 32})

    folded = [world.sim.append(each) for each in decision_messages(decision)]

    assert folded[-1].record.parts
    assert folded[-1].diverged


def test_a_level_1_decision_has_no_parts(world):
    decision = decide(world.state).model_copy(update={"version": 1})

    assert decision_messages(decision) == [Message.of(decision)]


def test_parts_change_nothing_and_may_come_twice_or_among_batches(world, messages):
    *parts, last = messages
    for part in parts:
        before = world.state.digest.hex(), world.state.revision
        assert [world.sim.append(part).rejection for _ in range(2)] == [None, Rejection.RESENT]
        assert (world.state.digest.hex(), world.state.revision) == before
        world.tick(1)

    assert len(evictions(world.sim.append(last))) == SIZE
    assert {world.sim.append(each).rejection for each in messages} == {Rejection.STALE_PARENT}
    assert world.state.chain.parts == {}


def test_an_event_between_the_parts_refuses_the_whole_gang(world, messages):
    for part in messages[:-1]:
        world.sim.append(part)
    world.remove(f"gang-{SIZE - 1}")

    folded = world.sim.append(messages[-1])

    assert (folded.refused_groups, world.evicted(), world.names("waiting")) == ((0,), [], [])


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"{}", lambda value: value[:-9], lambda value: value.replace(b"hog-", b"dog-")],
    ids=["lost", "cut short", "altered"],
)
def test_without_one_part_nothing_takes_effect_until_it_is_decided_again(world, messages, damage):
    messages[0] = messages[0]._replace(value=damage(messages[0].value))

    *_, folded = map(world.sim.append, messages)

    assert (folded.rejection, world.evicted()) == (Rejection.INCOMPLETE, [])
    assert (world.state.chain.seq, world.state.chain.parts) == (0, {})
    world.sim.schedule()
    assert len(world.evicted()) == SIZE


@pytest.mark.parametrize("sent", [1, -1])
def test_a_takeover_drops_the_parts_and_fences_the_rest(world, messages, sent):
    for part in messages[:sent]:
        world.sim.append(part)

    claim(world.sim, "allocator")

    assert {world.sim.append(each).rejection for each in messages[sent:]} == {Rejection.FENCED}
    assert (world.state.chain.parts, world.evicted()) == ({}, [])


def test_attempts_that_lose_their_last_record_do_not_pile_up(world, messages, monkeypatch):
    monkeypatch.setattr(epochs_and_hashes, "MAX_DECISION_PARTS", len(messages))
    for _ in range(3):
        for part in decision_messages(decide(world.state))[:-1]:
            world.sim.append(part)

    assert len(world.state.chain.parts) == len(messages)
    assert len(evictions(world.sim.append_decision(decide(world.state)))) == SIZE


@pytest.mark.parametrize("copy", [fork, lambda state: restore(encode(state))])
def test_a_state_that_is_copied_between_the_parts_completes_the_decision(world, messages, copy):
    for message in messages:
        state = copy(world.state)
        folded = world.sim.append(message)

        assert fold(state, state.chain.offset + 1, message.value) == folded
    assert len(evictions(folded)) == SIZE


@pytest.mark.parametrize(("strict_steps", "evicted"), [(2 * SIZE, 0), (2 * SIZE - 1, SIZE - 1)])
def test_a_victim_that_ends_meanwhile_refuses_only_a_small_group(
    world, monkeypatch, strict_steps, evicted
):
    monkeypatch.setattr(decisions, "MAX_STRICT_STEPS", strict_steps)
    decision = decide(world.state)
    world.remove("hog-3")

    folded = world.sim.append_decision(decision)

    assert (len(evictions(folded)), len(world.names("waiting"))) == (evicted, evicted and SIZE)


def test_many_commands_have_longer_to_live(world, monkeypatch):
    monkeypatch.setattr(decisions, "COMMANDS_PER_LIFETIME", SIZE // 2)

    folded = world.sim.append_decision(decide(world.state))

    lifetimes = {each.expires_ms - world.state.now_ms for each in evictions(folded)}
    assert lifetimes == {3 * decisions.EVICTION_LIFETIME_MS}
