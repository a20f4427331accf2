import pytest

from headrace.core.decide import decide
from headrace.history.replay import replay
from headrace.log.interface import Message
from headrace_schemas import Bind, Group, decode_record
from tests.core.fold.stories import append, claim, cluster, node, pod, tick
from tests.history.stored import read_with

TICK, FIRST_DECISION, LAST_DECISION = 4, 5, 8


@pytest.fixture
def log():
    sim = cluster(node("n1"), node("n2", gpus=2), pod("a"))
    tick(sim, 0)
    sim.schedule()
    sim.create([pod("b")])
    sim.schedule()
    assert sim.log[FIRST_DECISION].type == sim.log[LAST_DECISION].type == "Decision"
    return sim.log


@pytest.fixture
def replayed(tmp_path):
    return lambda messages: read_with(replay, tmp_path / "log.db", messages)


def edited(message, **changes):
    return Message.of(decode_record(message.value).model_copy(update=changes))


async def test_honest_log_is_reproduced_and_its_unsealed_tail_counted(log, replayed):
    result = await replayed(log)

    assert (result.records, result.decisions, result.diverged, result.unsealed) == (10, 2, 0, 2)


async def test_overtaken_fenced_and_resent_decisions_are_reproduced(replayed):
    sim = cluster(node("n1"), pod("a"))
    late = decide(sim.state)
    claim(sim, "allocator")
    overtaken = decide(sim.state)
    sim.delete([node("n1")])
    for decision in (overtaken, late, overtaken):
        append(sim, decision)

    result = await replayed(sim.log)

    assert (result.decisions, result.diverged) == (3, 0)


@pytest.mark.parametrize("offset", range(LAST_DECISION))
async def test_one_added_space_in_any_sealed_record_is_caught(log, replayed, offset):
    log[offset] = log[offset]._replace(value=log[offset].value + b" ")

    assert "log_hash" in (await replayed(log)).first_divergence.fields


@pytest.mark.parametrize("offset", range(LAST_DECISION))
async def test_any_dropped_record_is_caught_though_the_offsets_close_up(log, replayed, offset):
    del log[offset]

    assert (await replayed(log)).diverged


async def test_inserted_record_is_caught_though_it_changes_no_state(log, replayed):
    log.insert(TICK, log[TICK])

    assert (await replayed(log)).diverged


async def test_forged_placement_with_true_hashes_is_caught(log, replayed):
    elsewhere = Group(steps=(Bind(pod="ns/b", uid="uid-b", node="n2", cards=(1,)),))
    log[LAST_DECISION] = edited(log[LAST_DECISION], groups=(elsewhere,))

    first = (await replayed(log)).first_divergence

    assert (first.offset, first.seq, first.fields) == (LAST_DECISION, 2, ("groups",))


@pytest.mark.parametrize("basis_offset", [-1, 0, 9, 10, 2**70])
async def test_decision_from_nowhere_is_caught(log, replayed, basis_offset):
    log.append(edited(log[LAST_DECISION], basis_offset=basis_offset))

    result = await replayed(log)

    assert (result.diverged, result.first_divergence.fields) == (1, ("existence",))


async def test_headers_are_not_trusted(log, replayed):
    result = await replayed([message._replace(type="EventBatch") for message in log])

    assert (result.decisions, result.diverged) == (2, 0)
