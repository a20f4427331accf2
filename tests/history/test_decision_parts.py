"""Every reader of a log sees a decision that spans records as one."""

import pytest

from headrace.core.engine.decide import decide
from headrace.core.ledger import decisions
from headrace.history.audit.auditor import audit
from headrace.history.explain.explanation import explain
from headrace.history.replay import replay
from headrace.log import decision_parts
from headrace.log.cursor import state_at
from headrace.log.decision_parts import decision_messages
from headrace.log.opening import open_log
from headrace.log.snapshots import labels_on
from tests.core.fold.stories import claim
from tests.core.fold.test_decision_parts import PART_BYTES, SIZE, reclaiming
from tests.history.explain.shortened import trim_to
from tests.history.stored import no_progress, read_with, store_with_snapshots
from tests.web.dashboard import dashboard


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(decision_parts, "MAX_PART_BYTES", PART_BYTES)
    return reclaiming()


def send(world, messages):
    """A second passes after each."""
    for message in messages:
        world.sim.append(message)
        world.tick(1)


async def verdicts(world, folder):
    audited = await read_with(audit, folder / "audit.db", world.sim.log, None)
    replayed = await read_with(replay, folder / "replay.db", world.sim.log)
    return dict(audited.report.violations.counts), replayed


async def test_resent_fenced_and_abandoned_parts_pass_audit_and_replay(world, tmp_path):
    fenced = decision_messages(decide(world.state))
    send(world, fenced[:2])
    claim(world.sim, "allocator")
    send(world, fenced[2:])
    send(world, decision_messages(decide(world.state))[:2])
    claim(world.sim, "allocator")
    send(world, 2 * decision_messages(decide(world.state)))
    world.settle(recreate=False)

    violations, replayed = await verdicts(world, tmp_path)

    assert len(world.nodes_of("gang")) == SIZE
    assert (violations, replayed.found_a_fault, replayed.unchecked) == ({}, False, 0)
    assert replayed.verified == world.state.chain.seq + 2


async def test_the_audit_follows_a_group_that_left_out_a_victim(world, tmp_path, monkeypatch):
    monkeypatch.setattr(decisions, "MAX_STRICT_STEPS", SIZE)
    decision = decide(world.state)
    world.add(world.pods["hog-3"] | {"status": {"phase": "Succeeded"}})
    assert not world.sim.append_decision(decision).refused_groups
    world.settle(recreate=False)

    violations, replayed = await verdicts(world, tmp_path)

    assert (len(world.nodes_of("gang")), violations, replayed.found_a_fault) == (SIZE, {}, False)


async def test_the_audit_notices_an_altered_part_that_no_later_hash_covers(world, tmp_path):
    first, *rest = decision_messages(decide(world.state))
    send(world, [first._replace(value=first.value.replace(b"hog-", b"dog-")), *rest])

    violations, replayed = await verdicts(world, tmp_path)

    assert (violations, replayed.verified, replayed.unchecked) == ({"MissingPart": 1}, 0, 1)


async def test_snapshots_and_a_trim_between_the_parts_lose_nothing(world, tmp_path, monkeypatch):
    send(world, decision_messages(decide(world.state)))
    decided_at = world.state.chain.offset - 1
    world.settle(recreate=False)
    await store_with_snapshots(tmp_path / "log.db", world.sim.log, monkeypatch, 1)

    async with open_log(tmp_path / "log.db", write=True) as log:
        await trim_to(log, tmp_path, 3000)
        oldest = await state_at(log, (await labels_on(log.snapshots))[-1].offset)
        assert len(oldest.chain.parts) > 1
        audited, replayed = await audit(log, None, no_progress), await replay(log, no_progress)
        explained = await explain(log, "default/hog-0", None, no_progress)

    assert (audited.found_a_fault, replayed.found_a_fault) == (False, False)
    assert (decided_at, "evicting") in [(each.offset, each.event) for each in explained.timeline]


@pytest.mark.parametrize("name", ["default/gang", f"default/gang-{SIZE - 1}", "default/hog-0"])
async def test_an_explanation_is_that_of_one_record(world, tmp_path, monkeypatch, name):
    async def told(world, file):
        world.settle(recreate=False)
        found = await read_with(explain, tmp_path / file, world.sim.log, name, None)
        decided = found.placement or found.eviction
        return decided.message, [(each.pods, each.message) for each in found.timeline]

    in_parts = await told(world, "parts.db")
    monkeypatch.undo()

    assert in_parts == await told(reclaiming(), "whole.db")


def test_the_dashboard_lists_a_group_once_with_all_its_steps(world, tmp_path):
    world.sim.cycle()

    with dashboard(tmp_path / "log.db", world.sim.log) as shown:
        (row,) = shown.indexed().get("decisions", kind="evict")["decisions"]

    found = row["offset"], row["step_count"], row["took_effect"]
    assert found == (world.state.chain.offset, 2 * SIZE, True)
