"""Logs that a release recorded, with its snapshots and archives, mean today what they meant to it.

Never change a file in tests/golden. docs/contributing.md says how a release adds its own.
"""

import asyncio
import json
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from headrace.log.opening import open_log
from headrace.log.snapshots import nearest
from headrace.log.sqlite_file import connect
from headrace.log.sqlite_records import Records
from headrace.simulation.cluster import Simulation
from headrace_schemas import (
    FORMAT_VERSION,
    Decision,
    EventBatch,
    Needs,
    Policy,
    PolicyChanged,
    decode_record,
)
from tests.core.fold import stories
from tests.golden import answers
from tests.golden.recordings import GOLDEN, RECORDINGS, entries_of, unpack

LOG = "log.db"


@pytest.fixture(params=RECORDINGS, ids=lambda path: f"{path.parent.name}-{path.name[:-7]}")
def said(request):
    return unpack(request.param, Path())


def as_then(now, then):
    """Today's answer, without the fields that have been added since."""
    if isinstance(then, list) and isinstance(now, list) and len(now) == len(then):
        return [as_then(*pair) for pair in zip(now, then, strict=True)]
    if isinstance(then, dict) and isinstance(now, dict):
        return {name: as_then(now.get(name), value) for name, value in then.items()}
    return now


def assert_placements_are_as(said):
    for offset, then in said["placements"].items():
        now = answers.placements(LOG, offset)
        if "invalid_queues" not in then:
            # Release 0.1.0 showed nothing allocated in such a queue, whatever ran in it.
            valid = then["queues"].keys() - set(now["invalid_queues"])
            then = then | {"queues": {name: then["queues"][name] for name in valid}}
        assert as_then(now, then) == then, offset
        assert (now["pods"].keys(), now["nodes"].keys()) == (
            then["pods"].keys(),
            then["nodes"].keys(),
        )


def assert_audit_is_as(said):
    then, now = said["audit"], answers.audit(LOG)
    # Release 0.1.0 passed a fresh start that nobody had acknowledged.
    if "FreshStart" in then["notice_counts"]:
        then, now = then | {"status": None}, now | {"status": None}
    assert as_then(now, then) == then
    hours, listed = answers.listing(LOG, "gpu-hours"), answers.listing(LOG, "decisions")
    assert as_then(hours, said["gpu_hours"]) == said["gpu_hours"]
    assert as_then(listed, said["decisions"]) == said["decisions"]


def test_every_record_has_the_effect_that_it_had(said):
    assert answers.effects(LOG) == said["effects"]


def test_every_stored_snapshot_opens_and_leads_on_as_it_did(said):
    async def snapshot_at(offset, log):
        start = await nearest(log, offset + 1)
        assert start.label.offset == offset
        return start

    for offset in said["snapshots"]:
        later = {at: effect for at, effect in said["effects"].items() if int(at) > offset}
        assert answers.effects(LOG, partial(snapshot_at, offset)) == later
    assert_placements_are_as(said)
    hours = answers.listing(LOG, "gpu-hours", "--since", said["snapshots"][-2] + 1)
    assert as_then(hours, said["gpu_hours_since_snapshot"]) == said["gpu_hours_since_snapshot"]


def test_placements_are_the_same_without_the_snapshots(said):
    with closing(sqlite3.connect(LOG)) as db, db:
        # A trimmed log needs its oldest.
        kept = int(said["audit"]["from_snapshot"] is not None)
        db.execute(
            "DELETE FROM snapshot_labels WHERE position NOT IN "
            "(SELECT position FROM snapshot_labels ORDER BY position LIMIT ?)",
            (kept,),
        )

    assert len(answers.snapshot_offsets(LOG)) == kept
    assert_placements_are_as(said)


def test_gpu_hours_and_the_audit_are_the_same(said):
    assert_audit_is_as(said)


@pytest.mark.parametrize("name", ["trimmed", "a-fresh-start"])
def test_the_answers_are_the_same_once_the_records_are_compressed(name, monkeypatch):
    said = unpack(next(path for path in RECORDINGS if path.name == f"{name}.tar.xz"), Path())
    monkeypatch.setattr("headrace.log.sqlite_records.PLAIN_BYTES", 1)
    monkeypatch.setattr("headrace.log.sqlite_records.SEGMENT_BYTES", 3_000)
    records = Records("log")
    with connect(Path(LOG), write=True) as db:
        while True:
            with db:
                if not records._compress(db):
                    break
        assert db.execute("SELECT count(*) FROM log").fetchone()[0] < 20

    assert answers.effects(LOG) == said["effects"]
    assert_placements_are_as(said)
    assert_audit_is_as(said)


def test_replay_finds_nothing_new(said):
    then, (_, now) = said["replay"], answers.ask("replay", "--log", LOG)

    for name in ("records", "decisions", "diverged", "unreadable", "unchecked", "first_offset"):
        assert now[name] == then[name], name
    assert now["snapshots"] == then["snapshots"]


def test_an_archive_and_its_trimmed_log_make_the_whole_log_again(headrace):
    unpack(GOLDEN / "0.1.0" / "trimmed.tar.xz", Path())
    Path("tail.jsonl").write_text(headrace("export", "--log", LOG).out)
    Path(LOG).unlink()

    files = [*Path("archive").glob("*.jsonl"), "tail.jsonl"]
    assert headrace("import", *files, "--log", LOG).status == 0

    whole = json.loads(Path("whole.json").read_text())
    assert answers.effects(LOG) == whole["effects"]
    assert_placements_are_as(whole)
    assert_audit_is_as(whole)


def test_a_released_log_goes_on_under_this_release(said):
    async def present():
        async with open_log(Path(LOG)) as log:
            start = await nearest(log, end := await log.history.end())
            return start.state, [each async for each in log.history.read(start.first_offset, end)]

    async def append(messages):
        async with open_log(Path(LOG), write=True) as log:
            await log.history.append(messages)

    sim = Simulation(Policy(), keep_log=True)
    opening, (sim.state, rest) = sim.log[:2], asyncio.run(present())
    for entry in rest:
        sim.append(entry)
    sim.log, sim.now_ms = [], sim.state.now_ms + 1000
    running = {key: pod.node for key, pod in sim.state.pods.items() if pod.stage == "bound"}

    for claim in opening:
        sim.append(claim)
    assert {key: sim.state.pods[key].node for key in running} == running
    stories.relist(sim, "Queue")
    sim.publish([PolicyChanged(policy=Policy())])
    rare = {"example.com/rare": 1}
    new = stories.node("new", gpus=0, allocatable=rare | {"pods": 1000})
    sim.create([new, stories.pod("newcomer", needs=Needs(requests=rare))])
    sim.schedule()
    asyncio.run(append(sim.log))

    assert (sim.state.chain.format, stories.places(sim)["newcomer"]) == (FORMAT_VERSION, "new")
    _, replayed = answers.ask("replay", "--log", LOG)
    assert replayed["decisions"] > said["replay"]["decisions"]
    assert (replayed["diverged"], replayed["snapshots"]["wrong"]) == (0, [])
    end = int(list(said["effects"])[-1])
    assert [each for each in answers.audit(LOG)["violations"] if each["offset"] > end] == []


def test_the_recordings_hold_every_kind_of_record():
    seen = set()
    for path in (GOLDEN / "0.1.0").iterdir():
        said = unpack(path, folder := Path(path.name))
        for entry in entries_of(folder / LOG):
            effect = said["effects"].get(str(entry.offset))
            if effect and effect["rejection"]:
                seen.add((entry.type, effect["rejection"]))
            elif effect:
                seen.update(_things_in(decode_record(entry.value), effect))

    assert seen >= {
        *[("Decision", "Fenced"), ("Decision", "StaleParent"), ("EventBatch", "Fenced")],
        *[("EventBatch", "Unreadable"), "refused", "no epoch", "value", "move"],
        *["reclaim", "preempt", "consolidate", "evict_stale", "partition", "release"],
        *["hami", "tke", "fraction", "nos-mig", "nos-mps"],
    }


def _things_in(record, effect):
    yield from ["refused"] * len(effect["refused_groups"])
    yield from (command.get("dialect") for command in effect["commands"])
    if isinstance(record, Decision):
        for group in record.groups:
            yield group.action
            yield from ("move" for step in group.steps if getattr(step, "move_to", None))
    elif isinstance(record, EventBatch):
        for event in record.events:
            if event.type == "PolicyChanged":
                yield event.policy.placement
            if event.type == "ObjectUpserted" and record.epoch is None:
                yield "no epoch"
