import sqlite3
from contextlib import closing

import pytest

from headrace.core.engine.decide import decide
from headrace.core.ledger.epochs_and_hashes import Chain
from headrace.history.audit import hash_chain
from headrace.history.audit.auditor import audit
from headrace.log.address import parse_address
from headrace.log.interface import Message
from headrace.log.opening import open_log
from tests.core.fold import stories
from tests.history.audit.planting import auditor_of, bind, decision, the_violation, violations
from tests.history.stored import no_progress, read_with, store

ROUNDS = 6


def history(prefix="p"):
    """After 4 opening records, each round is a tick, a pod, its decision and its outcome."""
    sim = stories.cluster(stories.node("n", gpus=ROUNDS))
    for index in range(ROUNDS):
        stories.tick(sim, 1000)
        sim.create([stories.pod(f"{prefix}{index}")])
        sim.schedule()
    return sim.log


def edited(message, old, new):
    assert old in message.value
    return message._replace(value=message.value.replace(old, new))


@pytest.fixture
def log():
    messages = history()
    assert [m.type for m in messages[12:16]] == [*["EventBatch"] * 2, "Decision", "EventBatch"]
    return messages


@pytest.fixture
def audited(tmp_path):
    paths = (tmp_path / f"{index}.db" for index in range(9))
    return lambda messages, head=None: read_with(audit, next(paths), messages, head)


def breaks(result):
    found = (f for f in result.report.violations.in_order() if f.subject == "log")
    return [(f.offset, f.kind, dict(f.figures)) for f in found]


def broken(offset, first, last, added=0):
    return offset, "BrokenChain", {"first": first, "last": last, "records_added": added}


async def test_an_intact_log_gives_its_head_and_its_unsealed_tail(log, audited):
    chain = Chain()
    for offset, message in enumerate(log):
        chain.extend(offset, message.value)

    result = await audited(log)

    assert result.report.violations.in_order() == []
    assert result.head == (27, chain.log_hash.hex())
    assert (result.records, result.decisions, result.unsealed_from) == (28, ROUNDS, 26)


async def test_an_altered_event_is_found_between_two_decisions(log, audited):
    log[13] = edited(log[13], b'"cpu":1000', b'"cpu":1001')

    assert breaks(await audited(log)) == [broken(11, 11, 13)]


async def test_each_of_two_alterations_is_found(log, audited):
    for offset in (9, 21):
        log[offset] = edited(log[offset], b'"cpu":1000', b'"cpu":1001')

    assert breaks(await audited(log)) == [broken(7, 7, 9), broken(19, 19, 21)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"cards":[2]', b'"cards":[5]'),
        (b'"log_hash":"', b'"log_hash":"00'),
        (b'"log_hash":"', b'"log_hash":"no hex'),
        (b'"prev_hash":"', b'"prev_hash":"00'),
        (b'"basis_offset":13', b'"basis_offset":12'),
        (b'"basis_offset":13', b'"basis_offset":999'),
        (b'"basis_offset":13', b'"basis_offset":-7'),
    ],
)
async def test_an_altered_decision_is_named_exactly(log, audited, old, new):
    log[14] = edited(log[14], old, new)

    assert {found[:2] for found in breaks(await audited(log))} == {(14, "BrokenChain")}


async def test_a_dropped_record_is_counted(log, audited):
    del log[12]

    assert breaks(await audited(log)) == [broken(11, 11, 13, added=-1)]


async def test_a_dropped_decision_is_found(log, audited):
    del log[14]

    assert breaks(await audited(log)) == [broken(10, 10, 17, added=-1)]


async def test_inserted_records_are_counted(log, audited):
    log[12:12] = [log[8], log[8]]

    assert breaks(await audited(log)) == [broken(11, 11, 13, added=2)]


async def test_reordered_records_are_found(log, audited):
    log[12], log[13] = log[13], log[12]

    assert breaks(await audited(log)) == [broken(11, 11, 13)]


def test_no_sealed_record_can_change_unseen(log):
    for offset in range(26):
        altered = [*log[:offset], log[offset]._replace(value=log[offset].value + b" ")]
        for tampered in (altered + log[offset + 1 :], log[:offset] + log[offset + 1 :]):
            first = auditor_of(tampered).finish().report.violations.in_order()
            ranges = [f.figures for f in first if f.kind == "BrokenChain"]
            assert [r["first"] <= offset <= r["last"] for r in ranges] == [True], offset


async def test_an_unreadable_record_is_a_violation_even_in_a_valid_chain(audited):
    sim = stories.cluster(stories.node("n"))
    sim.append(Message("EventBatch", b"\xff{"))
    sim.create([stories.pod("p")])
    sim.schedule()

    assert breaks(await audited(sim.log)) == [(4, "UnreadableRecord", {"bytes": 2})]


async def test_a_header_that_hides_a_decision_is_found(log, audited):
    log[14] = log[14]._replace(type="Claimed")

    assert breaks(await audited(log)) == [(14, "WrongHeader", {"type": "Decision"})]


async def test_a_gap_ends_the_audit(log, tmp_path):
    await store(path := tmp_path / "log.db", log)
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("DELETE FROM log WHERE offset = 12")

    async with open_log(path) as opened:
        result = await audit(opened, None, no_progress)

    assert (breaks(result), result.head) == ([(12, "MissingRecord", {})], None)


async def test_a_kept_head_vouches_for_a_log_that_has_grown(log, audited):
    head = (await audited(log[:20])).head

    assert breaks(await audited(log, head)) == []
    assert (await audited(log[:20], head)).unsealed_from is None


async def test_only_a_kept_head_shows_a_cut_a_rewrite_or_a_changed_tail(log, audited):
    head = (await audited(log)).head
    tail = [*log[:27], edited(log[27], b'"node":"n"', b'"node":"m"')]

    for tampered, found in (
        (log[:20], (20, "Truncated")),
        (history("q"), (27, "HeadMismatch")),
        (tail, (27, "HeadMismatch")),
    ):
        assert breaks(await audited(tampered)) == []
        assert [each[:2] for each in breaks(await audited(tampered, head))] == [found]


async def test_fenced_and_resent_decisions_are_normal(audited):
    sim = stories.cluster(stories.node("n", gpus=2), stories.pod("a"))
    late = decide(sim.state)
    stories.claim(sim, "allocator")
    accepted = decide(sim.state)
    stories.append(sim, accepted)
    sim.create([stories.pod("b")])
    sim.schedule()
    stories.append(sim, late)
    stories.append(sim, accepted)

    result = await audited(sim.log)

    assert (breaks(result), result.decisions, result.passed_over) == ([], 4, 2)


def test_a_decision_from_beyond_the_window_is_no_break(monkeypatch):
    monkeypatch.setattr(hash_chain, "MAX_LOOK_BACK", 4)
    sim = stories.cluster(stories.node("n", gpus=9))
    for index in range(9):
        sim.create([stories.pod(f"p{index}")])
        sim.schedule()
    sim.append([each for each in sim.log if each.type == "Decision"][1])

    assert violations(sim) == []


def test_a_fold_that_takes_a_zombies_decision_is_found(monkeypatch):
    monkeypatch.setattr(Chain, "rejection", lambda *_: None)
    sim = stories.cluster(stories.node("n"), stories.pod("a"))
    late = decision(sim, bind("a", 0))
    stories.claim(sim, "allocator")
    stories.append(sim, late)

    found = the_violation(sim)
    assert (found.offset, found.kind, found.figures) == (5, "Unfenced", {"epoch": 1, "owner": 4})


async def test_an_altered_record_is_found_on_kafka(log, kafka_url):
    log[13] = edited(log[13], b'"cpu":1000', b'"cpu":1001')

    result = await read_with(audit, parse_address(kafka_url), log, None)

    assert breaks(result) == [broken(11, 11, 13)]
