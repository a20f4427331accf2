import pytest

from headrace.core.engine.decide import decide
from headrace.core.ledger.fold import fold
from headrace.core.state import ClusterState
from headrace.history.replay import replay
from headrace.log.interface import Message
from headrace.log.opening import open_log
from headrace.log.snapshot_writer import SnapshotWriter
from headrace.log.snapshots import Start, nearest
from headrace_schemas import Bind, Group, decode_record
from tests.core.fold.stories import append, claim, cluster, node, pod, tick
from tests.core.worlds.allocator import random_log
from tests.core.worlds.features import RACING
from tests.history.stored import no_progress, read_with, store_with_snapshots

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


async def test_difference_names_each_pod_with_its_steps_and_verdicts(replayed):
    sim = cluster(node("n1"), pod("a"), pod("b"), pod("c", gpus=0))
    honest = decide(sim.state)
    (deferral,) = honest.deferrals
    swapped = (
        Group(job="ns/b", steps=(Bind(pod="ns/b", uid="uid-b", node="n1", cards=(0,)),)),
        *(group for group in honest.groups if group.job == "ns/c"),
    )
    deferrals = (deferral.model_copy(update={"pods": ("ns/a",)}),)
    append(sim, honest.model_copy(update={"groups": swapped, "deferrals": deferrals, "wake_ms": 7}))

    found = (await replayed(sim.log)).first_divergence.differences

    assert [(each.kind, each.name) for each in found] == [
        ("pod", "ns/b"),
        ("pod", "ns/a"),
        ("field", "wake_ms"),
    ]
    assert (found[0].recorded[0]["node"], found[0].recorded[0]["cards"]) == ("n1", [0])
    assert found[0].remade[0]["verdict"]["reason"] == "PodSchedulingErrors"
    assert (found[2].recorded, found[2].remade) == ([{"value": 7}], [{"value": None}])


async def test_a_wrong_charge_is_a_difference_of_its_pod(replayed):
    sim = cluster(node("n1"), pod("a"))
    honest = decide(sim.state)
    charges = (honest.charges[0].model_copy(update={"queue": "other"}),)
    append(sim, honest.model_copy(update={"charges": charges}))

    (found,) = (await replayed(sim.log)).first_divergence.differences

    assert (found.name, found.recorded[0]["charge"]["queue"]) == ("ns/a", "other")


@pytest.mark.parametrize("lookahead", [1, 3])
async def test_decisions_that_land_beyond_the_lookahead_are_reproduced(
    replayed, monkeypatch, lookahead
):
    monkeypatch.setattr("headrace.history.replay.LOOKAHEAD_RECORDS", lookahead)
    messages = random_log(0, RACING, rounds=15)

    result = await replayed(messages)

    assert (result.decisions, result.diverged) == (sum(m.type == "Decision" for m in messages), 0)


async def test_a_range_starts_at_a_snapshot_even_between_a_basis_and_its_decision(
    tmp_path, monkeypatch
):
    messages = random_log(0, RACING, rounds=7)
    decisions = [offset for offset, each in enumerate(messages) if each.type == "Decision"]
    await store_with_snapshots(tmp_path / "log.db", messages, monkeypatch, spacing=1)

    async with open_log(tmp_path / "log.db") as opened:
        for count, start in enumerate(reversed(decisions), 1):
            result = await replay(opened, no_progress, start)

            assert (result.from_snapshot, result.decisions, result.diverged) == (
                start - 1,
                count,
                0,
            )


@pytest.mark.parametrize("disguise", [None, "another release", "another hash"])
async def test_full_replay_trusts_no_snapshot_and_finds_a_false_one(
    log, tmp_path, monkeypatch, disguise
):
    if disguise == "another release":
        monkeypatch.setattr("headrace.log.snapshot_writer.this_release", lambda: "0.0.1")
    async with open_log(tmp_path / "log.db", write=True) as opened:
        await opened.history.append(log)
        state = ClusterState()
        fold(state, 0, log[0].value)
        if disguise == "another hash":
            state.chain.log_hash = bytes(reversed(state.chain.log_hash))
        writer = SnapshotWriter(opened, Start(state))
        for offset in range(1, TICK):
            fold(state, offset, log[offset].value)
        state.remove_pod(state.pods["ns/a"])
        await writer.write()

        assert (await nearest(opened, TICK)).state.pods == {}
        result = await replay(opened, no_progress)

    assert (result.from_snapshot, result.diverged) == (None, 0)
    assert (result.snapshots.wrong, result.found_a_fault) == ([3], True)
