"""One server shows every pool, and goes on when a log is replaced."""

import sqlite3
from contextlib import closing

import pytest
from aiokafka.admin import AIOKafkaAdminClient

from headrace.log.address import parse_address
from headrace.log.opening import open_log
from testbed.waiting import eventually
from tests.web.dashboard import fetch
from tests.web.story import crowd, troubles


@pytest.fixture(autouse=True)
def _often(monkeypatch):
    monkeypatch.setattr("headrace.web.pools.REOPEN_S", 0.1)


def node_count(shown, **query):
    """None while there is no answer."""
    answer = shown.ask("state", **query)
    return answer.json["nodes"] if answer.status == 200 else None


def health(shown):
    return fetch(shown.url, "/healthz").status


def test_a_log_that_was_cut_short_is_read_again(serve, told, tmp_path):
    shown = serve(told.sim.log).indexed()
    session = shown.get("log")["session"]
    with closing(sqlite3.connect(tmp_path / "log.db")) as db, db:
        db.execute("DELETE FROM log WHERE offset > 4")

    log = shown.get("log")

    assert (log["last"], log["session"] != session) == (4, True)
    assert shown.indexed().get("history")["offset"][-1] == 4


def test_a_longer_log_in_the_same_file_is_not_taken_for_the_rest_of_it(serve, told, tmp_path):
    shown, other = serve(told.sim.log).indexed(), troubles().sim.log
    assert node_count(shown, at=told.settled) == 3

    with closing(sqlite3.connect(tmp_path / "log.db")) as db, db:
        db.execute("DELETE FROM log")
        rows = [(offset, each.type, each.value) for offset, each in enumerate(other)]
        db.executemany("INSERT INTO log VALUES (?, ?, ?)", rows)

    eventually(lambda: node_count(shown, at=told.settled) == 1)
    assert shown.indexed().get("log")["problem"] is None


def test_a_file_that_has_gone_fails_the_health_check_until_there_is_another(serve, told):
    shown = serve(told.sim.log).indexed()

    shown.remove_file()

    eventually(lambda: health(shown) == 503)
    eventually(lambda: b"there is no log at" in shown.ask("state").body)
    shown.write_anew(crowd(7))
    eventually(lambda: node_count(shown) == 7 and health(shown) == 200)


def test_on_kafka_it_finds_a_new_pool_and_a_topic_that_is_made_again(
    serve, told, kafka_url, broker
):
    address = parse_address(kafka_url)
    shown = serve(told.sim.log, kafka_url, all_pools=True).indexed()

    async def delete_the_topic():
        admin = AIOKafkaAdminClient(bootstrap_servers=broker.address)
        await admin.start()
        await admin.delete_topics([address.topic("log")])
        await admin.close()

    async def add_pool():
        async with open_log(address, write=True, pools=["default", "a100"]) as log:
            await log.pool("a100").history.append(crowd(5))

    shown.run(delete_the_topic())
    eventually(lambda: health(shown) == 503)
    shown.write_anew(crowd(7))
    eventually(lambda: node_count(shown) == 7 and health(shown) == 200)

    shown.run(add_pool())
    eventually(lambda: node_count(shown, pool="a100") == 5)
    assert (shown.get("log")["pools"], node_count(shown)) == (["default", "a100"], 7)
