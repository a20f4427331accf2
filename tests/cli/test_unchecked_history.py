"""No fresh start or snapshot, real or forged, makes a check pass over records in silence."""

from hashlib import sha256
from pathlib import Path

import pytest

from headrace.core.ledger.epochs_and_hashes import log_id
from headrace.log.interface import Message
from headrace.log.snapshots import label_in
from headrace_schemas import Claimed, EventBatch, decode_record
from tests.cli.hourly import HOURS, LOG, fill, history, on_log, sql
from tests.history.stored import space_snapshots

FRESH_START = Message.of(Claimed(role="informer", owner="heir", cause="lost", afresh=True))


@pytest.fixture(autouse=True)
def whole(monkeypatch):
    space_snapshots(monkeypatch, 3000)
    fill(LOG, history())
    return len(history())


@pytest.fixture
def audit(headrace):
    return lambda *more: headrace("audit", "--log", LOG, *more)


def labels():
    return [label_in(value) for (value,) in sql("SELECT value FROM snapshot_labels")]


def ranges(document):
    return [(each["first"], each["last"], each["why"]) for each in document["unchecked"]]


@pytest.mark.parametrize("with_snapshot", [True, False])
def test_a_fresh_start_hides_no_altered_record(audit, whole, with_snapshot):
    head = audit("--json").json["head"]
    if with_snapshot:
        fill(LOG, [FRESH_START])
    else:
        on_log(LOG, lambda log: log.history.append([FRESH_START]))
    sql("UPDATE log SET value = CAST(value AS TEXT) || ' ' WHERE offset = 7")

    result = audit("--json", "--head", head)

    assert result.status == 1
    assert result.json["violation_counts"] == {"BrokenChain": 1, "HeadMismatch": 1}
    assert [(n["offset"], n["kind"]) for n in result.json["notices"]] == [(whole, "FreshStart")]
    assert (result.json["records"], result.json["decisions"]) == (whole + 1, HOURS)


def test_a_fresh_start_fails_the_audit_until_it_is_acknowledged(audit, whole, monkeypatch):
    fill(LOG, [FRESH_START])
    name = f"{whole}:{log_id(FRESH_START.value)}"

    assert (audit().status, audit("--json").json["unacknowledged"]) == (1, [name])
    assert f"--acknowledge {name}" in audit().out
    assert audit("--head", audit("--json").json["head"]).status == 1
    assert audit("--acknowledge", f"{whole}:{'0' * 16}").status == 1
    assert "16 hex digits" in audit("--acknowledge", whole).refusal

    monkeypatch.setenv("HEADRACE_ACKNOWLEDGE", name)
    assert (audit().status, audit("--json").json["notice_counts"]) == (0, {"FreshStart": 1})

    fill(LOG, [FRESH_START])
    again = f"{whole + 1}:{log_id(FRESH_START.value)}"
    assert (audit().status, audit("--json").json["unacknowledged"]) == (1, [again])
    assert audit("--acknowledge", f"{name},{again}").status == 0


def test_a_trim_acknowledges_no_fresh_start(headrace, audit, whole):
    fill(LOG, [FRESH_START, *[Message.of(EventBatch(time_ms=1, events=()))] * 50])
    headrace("trim", "--log", LOG, "--archive", "archive", "--keep", "0s")

    result = audit("--json")

    assert result.json["first_offset"] > whole + 1
    assert (result.status, result.json["notices"]) == (1, [])
    assert audit("--acknowledge", *result.json["unacknowledged"]).status == 0


def test_a_basis_that_was_trimmed_excuses_no_later_decision(headrace, audit):
    headrace("trim", "--log", LOG, "--archive", "archive", "--keep", "4h")
    last = [each for each in history() if each.type == "Decision"][-1]
    made = decode_record(last.value)
    links = {"seq": made.seq + 1, "prev_hash": sha256(last.value).hexdigest(), "basis_offset": 2}
    fill(LOG, [Message.of(made.model_copy(update=links))])

    replayed = headrace("replay", "--log", LOG, "--json")

    assert (replayed.status, replayed.json["diverged"]) == (1, 1)
    assert audit("--json").json["violation_counts"] == {"Unfenced": 1}


def test_a_fresh_start_in_an_emptied_log_is_told_of(audit):
    sql("DELETE FROM log")
    fill(LOG, [FRESH_START, FRESH_START])

    found = audit("--json").json

    assert (found["violation_counts"], found["notice_counts"]) == ({}, {"FreshStart": 2})


def test_what_a_lost_logs_writers_left_in_its_place_is_not_judged(audit):
    sql("DELETE FROM log")
    on_log(LOG, lambda log: log.history.append([*history()[-4:], FRESH_START]))

    found = audit("--json").json

    assert (found["violation_counts"], ranges(found)) == ({}, [(0, 3, "no_state")])


def test_the_audit_goes_on_at_a_fresh_start_after_a_gap(audit, whole):
    fill(LOG, [FRESH_START])
    sql("DELETE FROM log WHERE offset = 7")

    found = audit("--json").json

    assert found["violation_counts"] == {"MissingRecord": 1}
    assert (ranges(found), found["records"]) == ([(7, whole - 1, "gap")], 8)


def test_a_label_cannot_make_a_fresh_start_of_another_record(headrace, audit, whole):
    claim = {"began_at": whole - 1, "log": log_id(history()[-1].value), "offset": whole - 1}
    forged = labels()[-1].model_copy(update=claim)
    sql("INSERT INTO snapshot_labels (value) VALUES (?)", forged.encode())

    assert audit("--json").json["records"] == whole
    assert headrace("replay", "--log", LOG, "--json").json["records"] == whole


def test_records_that_a_snapshot_stands_in_for_are_named(audit):
    newest = labels()[-1].offset
    sql("DELETE FROM snapshot_labels WHERE position < (SELECT max(position) FROM snapshot_labels)")
    sql("DELETE FROM log WHERE offset = 0")

    found, said = audit("--json").json, " ".join(audit().out.split())

    assert ranges(found) == [(0, 0, "trimmed"), (1, newest, "no_state")]
    assert found["from_snapshot"] == newest
    assert f"Not checked: offsets 1 to {newest}, which are in the log" in said
    assert f"snapshot at offset {newest} was taken on trust" in said


def test_a_listing_covers_the_period_that_was_asked_for_or_is_refused(audit, whole):
    hours = ("--list", "gpu-hours", "--since", "2023-11-15T00:00Z", "--until", "2023-11-15T06:00Z")
    before = audit(*hours, "--json").json

    fill(LOG, [FRESH_START])

    assert before["gpu_hours"] > 0
    assert audit(*hours, "--json").json == before
    assert f"afresh at offset {whole}" in audit("--list", "decisions", "--since", 0).refusal


def test_replay_says_what_it_left_out(headrace, whole):
    fill(LOG, [FRESH_START])

    assert f"before offset {whole} were not checked" in headrace("replay", "--log", LOG).out


@pytest.mark.parametrize("snapshots", ["kept", "lost"])
def test_records_before_a_fresh_start_can_still_be_exported(headrace, whole, snapshots):
    headrace("trim", "--log", LOG, "--archive", "archive", "--keep", "4h")
    if snapshots == "lost":
        sql("DELETE FROM snapshot_labels")
    on_log(LOG, lambda log: log.history.append([FRESH_START]))
    fill(LOG, [Message.of(Claimed(role="allocator", owner="heir"))])

    Path("tail.jsonl").write_text(headrace("export", "--log", LOG).out)
    headrace("import", "tail.jsonl", *Path("archive").iterdir(), "--log", "copy.db")

    found = headrace("audit", "--log", "copy.db", "--json").json
    assert (found["records"], found["violation_counts"], found["unchecked"]) == (whole + 2, {}, [])
