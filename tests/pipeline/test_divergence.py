"""A follower whose ledger differs from a decision's rebuilds it once, and otherwise stops."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from structlog.testing import capture_logs

from headrace.core.engine.decide import decide
from headrace.core.ledger.fold import fold
from headrace.core.snapshot import encode
from headrace.core.state import ClusterState
from headrace.doctor.log_checks import check_scheduling
from headrace.log.cursor import DivergedError
from headrace.log.fresh_starts import claim_in
from headrace.log.interface import entry_at
from headrace.log.opening import open_log
from headrace.log.snapshot_writer import SnapshotWriter
from headrace.log.snapshots import Start
from headrace.pipeline.allocator import run_allocator
from headrace.pipeline.binder.log_view import LogView
from headrace.pipeline.concurrency import BindLimiter
from headrace.pipeline.follower import DIVERGED_AT, Follower
from headrace.pipeline.health import HEALTH
from headrace.pipeline.metrics import Gauges
from headrace.pipeline.processor import run_processor
from headrace.pipeline.recovery import run_on_log
from headrace.pipeline.settings import Role
from testbed.waiting import background, soon
from tests.core.fold.stories import append, cluster, node, pod

ROLES = {
    Role.ALLOCATOR: run_allocator,
    Role.PROCESSOR: lambda log: run_processor(log, BindLimiter()),
    Role.BINDER: lambda log: LogView(log).run(),
}
REBUILDING = "a state is wrong; rebuilding it from the log"


@pytest.fixture(autouse=True)
def forget_divergences():
    yield
    DIVERGED_AT.clear()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.db"


@pytest.fixture
def sim():
    sim = cluster(node("n1", gpus=2), pod("a"))
    sim.schedule()
    sim.create([pod("b")])
    return sim


@pytest.fixture
async def wrong_snapshot(sim, path, monkeypatch):
    """It passes every check of its own, and the next decision was made from the right state."""
    lines = [line.replace(b'"cpu":64000', b'"cpu":63000') for line in encode(sim.state)]
    async with open_log(path, write=True) as log:
        await log.history.append(sim.log)
        writer = SnapshotWriter(log, Start(state := ClusterState()))
        for offset, message in enumerate(sim.log):
            fold(state, offset, message.value)
        with monkeypatch.context() as patch:
            patch.setattr("headrace.log.snapshot_writer.encode", lambda _: lines)
            await writer.write()
        sim.reserve()
        await log.history.append(sim.log[-1:])


@pytest.fixture
async def wrong_decision(sim, path):
    append(sim, decide(sim.state).model_copy(update={"state_digest": "0" * 32}))
    async with open_log(path, write=True) as log:
        await log.history.append(sim.log)


async def doctor(path):
    async with open_log(path) as log:
        return [each async for each in check_scheduling(log)]


def stalled():
    samples = (each for family in Gauges(HEALTH, {}).collect() for each in family.samples)
    return {s.labels["cause"] for s in samples if s.name == "headrace_stalled" and s.value}


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.usefixtures("wrong_snapshot")
async def test_a_role_does_without_a_wrong_snapshot(role, sim, path):
    def has_the_right_state():
        follower = HEALTH.followers.get((role, "default"))
        rebuilt = DIVERGED_AT and follower and follower.applied >= sim.state.chain.offset
        return rebuilt and follower.state

    with capture_logs() as said:
        async with background(run_on_log(path, None, ROLES[role])):
            state = await soon(has_the_right_state)
            assert state.nodes["n1"].object == sim.state.nodes["n1"].object
            assert not stalled()

    assert [each["event"] for each in said].count(REBUILDING) == 1


@pytest.mark.usefixtures("wrong_snapshot")
async def test_doctor_warns_of_a_wrong_snapshot(path):
    found = await doctor(path)

    assert [each.status for each in found] == ["warning", "ok"]
    assert "a snapshot holds a wrong state" in found[0].message


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.usefixtures("wrong_decision")
async def test_a_role_that_still_differs_stops_and_says_so(role, sim, path, monkeypatch):
    monkeypatch.setattr(HEALTH, "roles", {role})
    cause, starts = f"the decision at offset {len(sim.log) - 1} was made from another state", []

    async with background(run_on_log(path, None, lambda log: starts.append(1) or ROLES[role](log))):
        assert await soon(stalled) == {"StateDiverged"}
        assert cause in await HEALTH.why_not_ready(in_rollout=True)
        (finding,) = await doctor(path)

    assert (len(starts), finding.status, cause in finding.message) == (2, "fault", True)
    async with open_log(path) as log:
        written = await log.history.end(), await log.commands.end(), await log.rows("jobs")
    assert written == (len(sim.log), 0, {})


@pytest.mark.usefixtures("wrong_decision")
async def test_a_stopped_process_goes_on_with_a_new_log(path, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.recovery.CHECK_INTERVAL_S", 0.05)

    async with background(run_on_log(path, None, run_allocator)):
        await soon(stalled)
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("DELETE FROM log")

        await soon(lambda: HEALTH.active[Role.ALLOCATOR, "default"])
        assert not stalled()


async def test_a_record_that_was_damaged_after_a_decision_is_a_loss(sim, path):
    sim.reserve()
    damaged = [each._replace(value=each.value.replace(b"64000", b"63000")) for each in sim.log]
    async with open_log(path, write=True) as log:
        await log.history.append(damaged)

    async with background(run_on_log(path, None, run_allocator)):
        await soon(lambda: HEALTH.active[Role.ALLOCATOR, "default"] or stalled())
        assert not stalled()

    async with open_log(path) as log:
        claim = claim_in(await entry_at(log.history, len(damaged)))
    assert (claim.afresh, "is not what the allocator read" in claim.cause) == (True, True)
    assert "a snapshot" not in " ".join(each.message for each in await doctor(path))


@pytest.mark.usefixtures("wrong_decision")
async def test_no_task_can_use_a_state_that_has_diverged(sim, path):
    folded = []
    async with open_log(path) as log:
        follower = Follower(log, folded.append)
        (last,) = [each async for each in log.history.read(len(sim.log) - 1, len(sim.log))]

        ends = await asyncio.gather(
            follower.catch_up(), follower.advance(last), return_exceptions=True
        )

    assert [type(each) for each in ends] == [DivergedError] * 2
    assert len(folded) == len(sim.log) - 1
    with pytest.raises(DivergedError):
        _ = follower.state
