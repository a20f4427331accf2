"""`trim`, and what every reader makes of a trimmed log."""

import asyncio
import errno
from pathlib import Path

import pytest

from headrace.errors import HeadraceError
from headrace.history import trimming
from headrace.history.trimming import locked
from headrace.log.interface import Message
from headrace.log.snapshots import labels_on
from headrace.pipeline.recovery import LogChecker
from headrace_schemas import Claimed, EventBatch, Ticked
from tests.cli.hourly import HOURS, LOG, fill, history, on_log, sql
from tests.history.stored import space_snapshots


def archives():
    return sorted(Path("archive").glob("*.jsonl"))


@pytest.fixture(autouse=True)
def _short_spans_and_files(monkeypatch):
    space_snapshots(monkeypatch, 3000)
    monkeypatch.setattr("headrace.history.trimming.MAX_FILE_RECORDS", 10)


@pytest.fixture
def trim(headrace):
    def run(keep, *more, log=LOG):
        return headrace("trim", "--log", log, "--archive", "archive", "--keep", keep, *more)

    return run


@pytest.fixture
def whole():
    fill(LOG, history())
    return len(history())


@pytest.fixture
def trimmed(whole, trim):
    return trim("4h", "--json").json["pools"][0]


@pytest.mark.parametrize("store", ["sqlite", "kafka"])
def test_archives_and_the_tail_are_the_whole_log_again(headrace, trim, request, store):
    log, pools = LOG, ["default"]
    if store == "kafka":
        log, pools = request.getfixturevalue("kafka_url"), ["idle", "default"]
    fill(log, history(), pools=pools)
    source = ("--log", log, "--pool", "default")

    async def send_commands(log):
        await log.commands.append([Message("Note", b"{}")] * 5)
        await log.commit_binder_position(3)

    async def what_is_left(log):
        oldest = (await labels_on(log.snapshots))[-1]
        before = await log.snapshots.chunk(oldest.chunks[0] - 1)
        return await log.history.start(), await log.commands.start(), oldest.offset, before

    on_log(log, send_commands)
    first, second = (trim(keep, "--json", log=log).json["pools"][-1] for keep in ("6h", "2h"))
    Path("tail.jsonl").write_text(headrace("export", *source).out)
    imported = headrace("import", "tail.jsonl", *archives(), "--log", "copy.db", "--json")

    assert 0 < first["start"] < second["start"] == first["records"] + second["records"]
    assert on_log(log, what_is_left) == (second["start"], 3, second["snapshot"], b"")
    assert first["files"] + second["files"] == list(map(str, archives()))
    assert (second["archived_from"], imported.json["records"]) == (0, len(history()))
    replay = headrace("replay", "--log", "copy.db", "--json").json
    assert (replay["first_offset"], replay["decisions"], replay["diverged"]) == (0, HOURS, 0)
    head = headrace("audit", *source, "--json").json["head"]
    assert headrace("audit", "--log", "copy.db", "--head", head).status == 0


def test_the_time_that_was_to_be_kept_can_still_be_asked_about(headrace, whole, trim):
    question = ("state", "--log", LOG, "--json", "--since", "2023-11-15T06:13:20Z")
    before = headrace(*question).json

    assert "deleted" in trim("4h").out

    assert before["time_ms"] - before["since"]["time_ms"] == 4 * 3_600_000
    assert headrace(*question).json == before


def test_every_reader_starts_at_the_kept_snapshot_and_says_so(headrace, whole, trimmed):
    first = trimmed["snapshot"] + 1
    decisions = sum(each.type == "Decision" for each in history()[first:])

    for command in ("replay", "audit"):
        result = headrace(command, "--log", LOG, "--json")
        found = [result.json[name] for name in ("first_offset", "records", "decisions")]
        assert (result.status, found) == (0, [first, whole - first, decisions])
    assert f"snapshot at offset {first - 1}" in headrace("replay", "--log", LOG).out
    assert f"snapshot at offset {first - 1}" in headrace("audit", "--log", LOG).out
    listing = headrace("audit", "--log", LOG, "--list", "decisions", "--csv")
    assert (listing.out.count("\n") - 1, f"offset {first}:" in listing.err) == (decisions, True)
    for command in ("events", "export"):
        result = headrace(command, "--log", LOG)
        assert (result.status, f"offset {trimmed['start']}:" in result.err) == (0, True)
    assert headrace("what-if", "--log", LOG, "--json").json["reproduced"]
    for name in ("p0", f"p{HOURS - 1}"):
        explained = headrace("explain", f"ns/{name}", "--log", LOG)
        assert ("n1" in explained.out, f"offset {first}:" in explained.err) == (True, True)


@pytest.mark.parametrize(
    "question",
    [
        "state --at 3",
        "state --at 2023-11-14T23:30:00Z",
        "events --from 0",
        "export --from 0",
        "export --to 3",
        "replay --from 0",
        "replay --to 3",
        f"audit --head 3:{'0' * 64}",
        "audit --list gpu-hours --since 2023-11-14T23:30:00Z",
        "audit --list decisions --since 3 --json",
        "audit --list decisions --since 0",
        "what-if --since 3",
        "explain ns/p0 --at 3",
    ],
)
def test_a_question_about_the_trimmed_part_is_sent_to_the_archive(headrace, trimmed, question):
    result = headrace(*question.split(), "--log", LOG)

    assert result.status == 2
    assert "was trimmed" in result.err
    assert "import its archive" in result.err


def test_a_log_with_nothing_old_enough_is_left_whole(whole, trim):
    assert "nothing was trimmed" in trim("30d").out
    assert (sql("SELECT count(*) FROM log"), archives()) == ([(whole,)], [])


def test_a_snapshot_that_does_not_restore_is_not_trimmed_to(whole, trim):
    # Each has four chunks: its state, its names, and its runs that have and have not ended.
    sql("UPDATE snapshot_chunks SET value = 'x' WHERE position > 12")

    (result,) = trim("0s", "--json").json["pools"]

    assert result["snapshots"] == 2
    assert sql("SELECT min(position) FROM snapshot_chunks") == [(9,)]


def test_an_interrupted_trim_goes_on_where_it_stopped(whole, trim, monkeypatch):
    async def power_cut(*_):
        raise OSError("power cut")

    with monkeypatch.context() as patch:
        patch.setattr("headrace.log.sqlite.SqliteLog.drop_before", power_cut)
        assert "power cut" in trim("2h").refusal
    *done, last = archives()
    last.rename("archive/.default.partial")

    (result,) = trim("2h", "--json").json["pools"]

    assert done
    assert result["files"] == [str(last)]
    assert sorted(Path("archive").iterdir()) == [*done, last]
    assert trim("2h", "--json").json["pools"][0]["records"] == 0


def test_a_trim_that_stopped_among_its_deletions_loses_nothing(headrace, whole, trim, monkeypatch):
    async def power_cut(log, record, *_):
        sql("DELETE FROM log WHERE offset < ?", record // 2)
        raise OSError("power cut")

    with monkeypatch.context() as patch:
        patch.setattr("headrace.log.sqlite.SqliteLog.drop_before", power_cut)
        assert "power cut" in trim("2h").refusal

    assert trim("0s").status == 0
    Path("tail.jsonl").write_text(headrace("export", "--log", LOG).out)
    headrace("import", "tail.jsonl", *archives(), "--log", "copy.db")
    assert headrace("audit", "--log", "copy.db", "--json").json["records"] == whole


def cut_the_last_archive_short():
    archives()[-1].write_text(archives()[-1].read_text()[:-50])


def replace_the_log():
    Path(LOG).unlink()
    fill(LOG, history("other"))


def alter_a_record():
    sql("UPDATE log SET value = '{}' WHERE offset = (SELECT min(offset) + 12 FROM log)")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (cut_the_last_archive_short, "cut short"),
        (replace_the_log, "is of another log"),
        (alter_a_record, "not those that its snapshots were taken of"),
    ],
)
def test_nothing_is_deleted_unless_the_archive_is_sound(whole, trim, fault, cause):
    assert trim("7h").status == 0
    fault()
    count = sql("SELECT count(*) FROM log")

    assert cause in trim("0s").refusal
    assert sql("SELECT count(*) FROM log") == count


def test_a_damaged_archive_is_not_blamed_on_an_export(trimmed, trim):
    cut_the_last_archive_short()

    assert "Nothing was trimmed. Restore" in trim("0s").refusal


def test_a_full_disk_costs_no_record_and_is_not_left_full(whole, trim, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("headrace.history.trimming.os.fsync", no_room)

    assert "No space left on device. Nothing was trimmed" in trim("0s").refusal
    assert (sql("SELECT count(*) FROM log"), [*Path("archive").iterdir()]) == ([(whole,)], [])


def test_a_trim_that_another_overtakes_deletes_nothing_more(headrace, whole, trim, monkeypatch):
    store, left = trimming._Archive.store_before, []

    async def overtaken(archive, *arguments):
        monkeypatch.setattr(trimming._Archive, "store_before", store)
        await store(archive, *arguments)
        await trimming.trim(archive._log, Path(), 0, lambda *_: None)
        left.extend(sql("SELECT * FROM snapshot_labels"))

    monkeypatch.setattr(trimming._Archive, "store_before", overtaken)

    assert trim("6h").status == 0
    assert sql("SELECT * FROM snapshot_labels") == left
    assert headrace("audit", "--log", LOG).status == 0


def test_a_fresh_start_does_not_make_the_records_before_it_old(whole, trim):
    fill(LOG, [Message.of(Claimed(role="informer", owner="heir", cause="lost", afresh=True))])
    fill(LOG, [Message.of(EventBatch(epoch=whole, time_ms=2 * 10**12, events=(Ticked(),)))])
    sql("DELETE FROM snapshot_labels WHERE position < (SELECT max(position) FROM snapshot_labels)")

    assert "nothing was trimmed" in trim("30d").out


def test_snapshots_of_a_later_release_are_no_loss(headrace, trimmed):
    newer = """replace(CAST(value AS TEXT), '"format":', '"format":9')"""
    sql(f"UPDATE snapshot_labels SET value = {newer}")

    assert "Upgrade Headrace" in headrace("state", "--log", LOG).refusal
    with pytest.raises(HeadraceError, match="Upgrade Headrace"):
        on_log(LOG, LogChecker().repair)


def test_a_folder_that_lacks_the_newer_files_is_told_of(trimmed, trim):
    archives()[-1].unlink()

    assert trim("4h", "--json").json["pools"][0]["archived_from"] == trimmed["start"]


def test_a_folder_that_lacks_the_older_files_is_told_of(trimmed, trim):
    for path in archives():
        path.unlink()

    assert f"lacks records before offset {trimmed['start']}" in trim("0s").out


def test_a_file_is_trimmed_beside_its_writer_and_its_space_is_reused(whole, trim):
    async def work(log):
        (pages,) = sql("PRAGMA page_count")
        assert (await asyncio.to_thread(trim, "0s")).status == 0
        assert await log.history.start() > 0
        assert await log.history.append(history()[: whole // 2]) == whole + whole // 2 - 1
        assert sql("PRAGMA page_count") == [pages]

    on_log(LOG, work)


def test_bad_arguments_and_a_second_trim_are_refused(headrace, whole, trim):
    assert "not a length of time" in trim("soon").refusal
    assert "needs a length of time" in trim("never").refusal
    assert "no pool a100" in trim("1d", "--pool", "a100").refusal
    assert "there is no log" in trim("1d", log="absent.db").refusal
    unmounted = headrace("trim", "--log", LOG, "--archive", "mnt/archive", "--keep", "0s")
    assert "there is no folder mnt" in unmounted.refusal
    with locked(Path("archive")):
        assert "another trim" in trim("1d").refusal


def test_a_pool_is_exported_and_imported_by_name(headrace, whole, kafka_url):
    Path("all.jsonl").write_text(headrace("export", "--log", LOG).out)
    on_log(kafka_url, lambda log: log.history.end())

    assert headrace("import", "all.jsonl", "--log", kafka_url, "--pool", "a100").status == 0

    assert "default, a100" in headrace("import", "all.jsonl", "--log", kafka_url).refusal
    exported = headrace("export", "--log", kafka_url, "--pool", "a100")
    assert exported.out == Path("all.jsonl").read_text()
