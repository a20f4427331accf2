"""`export` and `import`."""

import asyncio
import io
import json
import sys
from pathlib import Path

import pytest

from headrace.core.ledger.epochs_and_hashes import Chain
from headrace.errors import HeadraceError
from headrace.history.export import ExportFile, import_records
from headrace.log.address import parse_address
from headrace.log.interface import MAX_MESSAGE_BYTES, Message
from headrace.log.opening import open_log
from tests.cli.inputs import log_of, write
from tests.core.fold.stories import cluster, node, pod
from tests.history.stored import no_progress, space_snapshots

ODD_VALUES = [
    b"",
    b"\xff\x00{",
    b"null",
    b'{"a": 1}',
    b'{"a":1}\n',
    b'{"a":NaN}',
    b'{"a":1,"a":2}',
    b'{"a":1.50}',
    b'{"a":"\\ud800"}',
    b'{"a":"\\u0041"}',
    b'{},"offset":9',
    b'{"a":' * 1000 + b"1" + b"}" * 1000,
    '{"a":"é\u2028\x85","b":123456789012345678901234567890}'.encode(),
    b'{"type":"Claimed","version":99}',
    b"\xff" * MAX_MESSAGE_BYTES,
]


def history(name="a"):
    """Its last record is a decision whose bind has no outcome."""
    sim = cluster(node("n1"), pod(name))
    sim.reserve()
    return sim.log


def contents(log):
    async def read():
        async with open_log(parse_address(log)) as opened:
            entries = opened.history.read(0, await opened.history.end())
            return [Message(each.type, each.value) async for each in entries], (
                await opened.commands.end()
            )

    return asyncio.run(read())


@pytest.fixture
def exported(headrace):
    log = log_of(history(), "source.db")
    return lambda *more: write("out.jsonl", headrace("export", "--log", log, *more).out)


@pytest.fixture
def imported(headrace):
    return lambda file, log="copy.db": headrace("import", file, "--log", log, "--json")


def test_any_bytes_go_through_kafka_and_back_and_no_command_is_sent(headrace, imported, kafka_url):
    messages = [*history(), *(Message("Odd é", value) for value in ODD_VALUES)]
    first = headrace("export", "--log", log_of(messages)).out

    assert imported(write("first.jsonl", first), kafka_url).json["imported"] == len(messages)
    second = headrace("export", "--log", kafka_url).out
    imported(write("second.jsonl", second))

    assert first == second
    assert contents(kafka_url) == contents("copy.db") == (messages, 0)
    assert all(json.loads(line, parse_constant=pytest.fail) for line in first.split("\n")[:-1])


def test_records_are_plain_json_under_a_heading(exported):
    heading, *lines = map(json.loads, Path(exported("--from", 3)).read_text().splitlines())

    assert (heading["from"], heading["records"]) == (3, 2)
    assert [(line["offset"], line["record"]["type"]) for line in lines] == [
        (3, "EventBatch"),
        (4, "Decision"),
    ]
    assert lines[1]["record"]["log_hash"] == lines[0]["hash"]


def test_import_from_a_pipe_warns_of_open_commands_and_takes_snapshots(
    headrace, exported, monkeypatch
):
    space_snapshots(monkeypatch, 1)
    piped = io.TextIOWrapper(io.BytesIO(Path(exported()).read_bytes()))
    monkeypatch.setattr(sys, "stdin", piped)

    result = headrace("import", "-", "--log", "copy.db")

    assert (result.status, result.out) == (0, "Imported 5 records. The log holds 5.\n")
    assert "1 of the log's commands have no outcome" in result.err
    assert headrace("replay", "--log", "copy.db", "--json").json["snapshots"]["good"] == 5


def test_an_edited_type_is_named_since_no_hash_covers_it(exported, imported):
    text = Path(exported()).read_text()
    edited = text.replace('"type":"Decision","hash"', '"type":"decision","hash"')

    assert "another type" not in imported(write("same.jsonl", text), "same.db").err
    assert "the first at the offset 4, have another type" in imported(write("e.jsonl", edited)).err


def test_ranges_add_up_and_what_is_there_already_is_passed_over(exported, imported):
    ranges = [("--to", 1), ("--from", 2, "--to", 2), (), ("--from", 1, "--to", 3), ("--from", 5)]

    results = [imported(exported(*each)).json for each in ranges]

    counts = [(each["imported"], each["already_present"]) for each in results]
    assert counts == [(2, 0), (1, 0), (2, 3), (0, 3), (0, 0)]
    assert contents("copy.db") == (history(), 0)


@pytest.mark.parametrize(
    ("held", "start", "cause"),
    [
        (history()[:2], 3, "starts at record 3, but the log has only 2"),
        (history("b")[:4], 4, "the export is of another log"),
        (history("b")[:4], 0, "its record 3 differs"),
    ],
)
def test_what_does_not_continue_the_log_is_refused(exported, imported, held, start, cause):
    log_of(held, "copy.db")

    assert cause in imported(exported("--from", start)).refusal
    assert contents("copy.db") == (held, 0)


def test_a_range_makes_no_new_log(exported, imported):
    assert "the log does not exist" in imported(exported("--from", 1)).refusal
    assert not Path("copy.db").exists()


def without_line(text, number):
    lines = text.splitlines(keepends=True)
    del lines[number]
    return b"".join(lines)


DAMAGE = {
    "is empty": lambda text: b"\n",
    "line 1: this is not an export's heading": lambda text: without_line(text, 0),
    "newer format": lambda text: text.replace(b'"version":1', b'"version":2', 1),
    "ends after 4 of its 5 records": lambda text: without_line(text, -1),
    "line 6: record 4 is cut short": lambda text: text[:-20],
    "line 2: record 0 is damaged": lambda text: text.replace(b'"hash"', b"hash", 1),
    "record 1 is missing or out of order": lambda text: without_line(text, 2),
    "record 3 does not match its hash": lambda text: text.replace(b"64000", b"64001"),
    "line 7: more follows": lambda text: text * 2,
    "not UTF-8": lambda text: text.decode().encode("utf-16"),
    "line is over the limit": lambda text: text + b"x" * 9_000_000,
    "record 0 is over the limit": lambda text: text.replace(b"simulation", b"x" * 1_000_000, 1),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_file_is_refused_before_a_log_is_made(exported, imported, cause):
    file = Path(exported())
    file.write_bytes(DAMAGE[cause](file.read_bytes()))

    assert cause in imported(file).refusal
    assert not Path("copy.db").exists()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", " \n\t\n\n"),
        lambda text: text.replace("\n", "\r").rstrip(),
        lambda text: "\n".join(json.dumps(json.loads(line)) for line in text.splitlines()),
    ],
    ids=["Windows", "blank lines", "CR and no last", "spaced"],
)
def test_a_file_saved_by_another_program_reads_like_a_clean_one(exported, imported, saved):
    file = Path(exported())
    file.write_bytes(saved(file.read_text()).encode())

    assert imported(file).status == 0
    assert contents("copy.db") == (history(), 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("export", "--from", 6), "no offset 6"),
        (("export", "--to", 5), "no offset 5"),
        (("export", "--from", 2, "--to", 1), "later than --to"),
        (("import", "absent.jsonl"), "absent.jsonl: No such file"),
        (("import", "source.db"), "not UTF-8"),
    ],
)
def test_bad_arguments(headrace, exported, arguments, cause):
    assert cause in headrace(*arguments, "--log", "source.db").refusal


def test_import_stops_when_something_else_writes_to_the_log(exported, monkeypatch):
    monkeypatch.setattr("headrace.history.export.MAX_APPEND_RECORDS", 2)
    file = ExportFile(io.StringIO(Path(exported()).read_text()), "file")

    async def race():
        async with open_log(Path("copy.db"), write=True) as log:
            append = log.history.append
            log.history.append = lambda messages: append([Message("Claimed", b"{}"), *messages])
            await import_records(log.history, file, Chain(), no_progress)

    with pytest.raises(HeadraceError, match="something else wrote to the log"):
        asyncio.run(race())
    assert len(contents("copy.db")[0]) == 3
