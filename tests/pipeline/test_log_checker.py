"""Which faults of a log make a pool start afresh, and what readers see afterwards."""

import asyncio
import sqlite3
from contextlib import closing, nullcontext

import pytest

from headrace.errors import HeadraceError
from headrace.history.audit.auditor import audit
from headrace.history.audit.listings import Period, Selection, gpu_hours
from headrace.history.replay import replay
from headrace.history.trimming import trim
from headrace.log.cursor import state_at
from headrace.log.fresh_starts import fenced_id, is_fresh_start
from headrace.log.interface import LostLogError, Message, MissingRecordError, UnreachableLogError
from headrace.log.snapshot_writer import write_snapshots
from headrace.log.snapshots import id_of, labels_on, nearest, origin
from headrace.pipeline.concurrency import until_first_ends
from headrace.pipeline.follower import Follower
from headrace.pipeline.recovery import LogChecker, old_commands_settled, run_on_log
from headrace_schemas import decode_command
from testbed.waiting import background, soon
from tests.core.fold.stories import cluster, node, pod, tick
from tests.history.stored import no_progress, space_snapshots


@pytest.fixture
def sql(tmp_path):
    def run(script):
        with closing(sqlite3.connect(tmp_path / "log.db")) as db:
            db.executescript(script)

    return run


@pytest.fixture
async def sim(log, monkeypatch):
    """Its log is stored, with snapshots and with the commands of its six decisions."""
    space_snapshots(monkeypatch, 4000)
    sim, commands = cluster(node("n1", gpus=8)), []
    for name in "abcdef":
        tick(sim, 1000)
        sim.create([pod(name)])
        sim.reserve()
        commands.append(Message.of(sim.state.open_commands()[-1]))
    await log.history.append(sim.log)
    await log.commands.append(commands)
    await write_snapshots(log, no_progress)
    return sim


async def fresh_starts(log):
    entries = log.history.read(await log.history.start(), await log.history.end())
    return [entry.offset async for entry in entries if is_fresh_start(entry)]


NO_SNAPSHOTS = "DELETE FROM snapshot_labels;"
LOSSES = {
    "trimmed": f"{NO_SNAPSHOTS} DELETE FROM log WHERE offset < 5",
    "trimmed, with damaged snapshots": (
        "UPDATE snapshot_chunks SET value = 'x'; DELETE FROM log WHERE offset < 5"
    ),
    "emptied": "DELETE FROM log",
    "cut short before a snapshot": "DELETE FROM log WHERE offset > 4",
}


@pytest.mark.parametrize("loss", LOSSES)
async def test_replicas_that_start_after_a_loss_agree_on_one_empty_state(log, sim, sql, loss):
    sql(LOSSES[loss])
    offset = await log.history.end()

    chains = []
    for _ in range(2):
        await LogChecker().repair(log)
        await (follower := Follower(log)).resume()
        await follower.catch_up()
        chains.append(follower.state.chain)

    assert await fresh_starts(log) == [offset]
    assert chains == [(await state_at(log, None, no_progress)).chain] * 2
    assert (follower.state.pods, follower.state.current) == ({}, False)
    assert await id_of(log) == chains[0].log_id != sim.state.chain.log_id
    (fence,) = [entry async for entry in log.commands.read(6, await log.commands.end())]
    assert fenced_id(fence) == decode_command(fence.value).id.log == chains[0].log_id
    checked = await audit(log, None, no_progress)
    assert checked.report.violations.counts == {}
    assert [each.offset for each in checked.report.notices.in_order()] == [offset]
    assert (await replay(log, no_progress)).first_offset == offset


async def test_a_follower_that_still_has_the_old_state_drops_it_too(log, sim, sql):
    await (follower := Follower(log)).catch_up()
    sql(LOSSES["trimmed"])
    with pytest.raises(LostLogError, match="before offset 5 are missing"):
        await state_at(log, None, no_progress)

    await LogChecker().repair(log)
    await follower.catch_up()
    sql(NO_SNAPSHOTS)

    assert follower.state.chain == (await state_at(log, None, no_progress)).chain
    assert not follower.state.pods


async def test_a_foreign_trim_that_a_snapshot_covers_loses_nothing(log, sim, sql):
    oldest = (await labels_on(log.snapshots))[-1]
    sql(f"DELETE FROM log WHERE offset <= {oldest.offset}")
    sql("DELETE FROM snapshot_labels WHERE position > 1")

    await LogChecker().repair(log)

    assert await fresh_starts(log) == []
    assert (await state_at(log, None, no_progress)).chain == sim.state.chain


async def test_another_logs_snapshot_does_not_cover_a_trim(log, sim, sql):
    oldest = (await labels_on(log.snapshots))[-1]
    sql(f"DELETE FROM log WHERE offset <= {oldest.offset}")
    sql("""UPDATE log SET value = replace(CAST(value AS TEXT), 'log_hash":"', 'log_hash":"0')""")

    with pytest.raises(LostLogError):
        await nearest(log, await log.history.end())


async def test_what_was_kept_from_before_a_fresh_start_is_archived_too(log, sim, sql, tmp_path):
    sql(LOSSES["trimmed"])
    await LogChecker().repair(log)

    result = await trim(log, tmp_path, 0, no_progress)

    assert (result.archived_from, result.start) == (5, len(sim.log))
    assert (await origin(log)).first_offset == len(sim.log)


async def test_a_listing_does_not_run_across_a_fresh_start(log, sim, sql):
    sql(LOSSES["cut short before a snapshot"])
    await LogChecker().repair(log)

    with pytest.raises(HeadraceError, match="starts afresh at offset 5"):
        await gpu_hours(log, Period(since=3), Selection(), no_progress)
    assert (await replay(log, no_progress, last=4)).records == 5


CHANGES = {
    "trimmed": LOSSES["trimmed"],
    "cut short": f"{NO_SNAPSHOTS} DELETE FROM commands; DELETE FROM log WHERE offset > 4",
    "replaced": (
        "UPDATE log SET value = '{}' WHERE offset = (SELECT max(offset) FROM log);"
        "INSERT INTO log SELECT max(offset) + 1, '', '' FROM log"
    ),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_two_watches_notice_a_loss_and_start_afresh_once(log, sim, sql, change):
    checkers = LogChecker(), LogChecker()
    for checker in checkers:
        await checker.repair(log)
        await checker.check(log)
    sql(CHANGES[change])

    for checker in checkers:
        with pytest.raises(LostLogError):
            await checker.check(log)
    for checker in checkers:
        await checker.repair(log)
        await checker.check(log)

    assert len(await fresh_starts(log)) == 1


class TestRoles:
    @pytest.fixture
    def run(self, log, tmp_path, monkeypatch):
        """Gives the followers that were started, and the loop. `pause` holds the first one up."""
        monkeypatch.setattr(
            "headrace.pipeline.recovery.open_log", lambda *_, **__: nullcontext(log)
        )
        monkeypatch.setattr("headrace.pipeline.recovery.CHECK_INTERVAL_S", 60)
        followers = []

        def loop(pause):
            async def serve(log):
                followers.append(follower := Follower(log))
                await follower.resume()
                await pause()
                await follower.catch_up()
                await asyncio.Future()

            return run_on_log(tmp_path / "log.db", None, serve)

        return followers, loop

    async def test_a_follower_that_falls_below_the_start_resumes(self, log, sim, run, tmp_path):
        followers, loop = run

        async def fall_behind():
            if len(followers) == 1:
                for _ in range(60):
                    tick(sim, 1000)
                await log.history.append(sim.log[await log.history.end() :])
                await write_snapshots(log, no_progress)
                await trim(log, tmp_path, 0, no_progress)

        async with background(loop(fall_behind)):
            await soon(lambda: followers[1:] and followers[1].state.chain == sim.state.chain)

        assert await fresh_starts(log) == []

    @pytest.mark.parametrize("error", [RuntimeError, HeadraceError])
    async def test_any_failure_that_a_deleted_topic_causes_is_a_loss(
        self, log, sim, sql, run, monkeypatch, error
    ):
        followers, loop = run
        exists, end = asyncio.Event(), log.history.end

        def make_topics(*_, **__):
            exists.set()
            return nullcontext(log)

        async def end_once_it_exists():
            await exists.wait()
            return await end()

        async def lose_the_topic():
            if len(followers) == 1:
                sql(LOSSES["emptied"])
                exists.clear()
                raise error("the topic has 0 partitions", "Create it.")

        monkeypatch.setattr("headrace.pipeline.recovery.open_log", make_topics)
        monkeypatch.setattr("headrace.pipeline.recovery.ANSWER_TIMEOUT_S", 0.01)
        monkeypatch.setattr(log.history, "end", end_once_it_exists)

        async with background(loop(lose_the_topic)):
            await soon(lambda: followers[1:])

        assert await fresh_starts(log) == [0]

    async def test_any_other_failure_ends_the_process(self, log, sim, run):
        async def fail():
            raise KeyError("a bug")

        with pytest.raises(KeyError):
            await run[1](fail)

    async def test_only_the_first_opening_needs_the_log_to_answer(self, log, sim, run, monkeypatch):
        followers, loop = run
        answers = [False, True, False, True]

        def open_unless_down(*_, **__):
            if not answers.pop(0):
                raise UnreachableLogError("it is down", "Wait.")
            return nullcontext(log)

        async def meet_a_gap():
            if len(followers) == 1:
                raise MissingRecordError("it was trimmed", "Resume.")

        monkeypatch.setattr("headrace.pipeline.recovery.open_log", open_unless_down)
        with pytest.raises(UnreachableLogError):
            await loop(meet_a_gap)

        async with background(loop(meet_a_gap)):
            await soon(lambda: followers[1:])

    async def test_commands_of_a_decision_that_is_gone_mean_a_loss(self, log, sim, sql, run):
        followers, loop = run
        sql(f"{NO_SNAPSHOTS} DELETE FROM log WHERE offset >= {len(sim.log) - 1}")

        async with background(loop(lambda: asyncio.sleep(0))):
            assert await soon(lambda: fresh_starts(log)) == [len(sim.log) - 1]
            await soon(lambda: followers[1:] and followers[1].applied == len(sim.log) - 1)

        assert not followers[1].state.pods


async def test_the_cluster_is_not_listed_until_a_binder_has_passed_the_fence(log, sim, sql):
    await old_commands_settled(log)
    sql(LOSSES["emptied"])
    await LogChecker().repair(log)

    async def binder():
        for position in range(8):
            await log.commit_binder_position(position)
            await asyncio.sleep(0.05)
        await asyncio.Future()

    await until_first_ends(old_commands_settled(log), binder())

    assert await log.binder_position() == 7
