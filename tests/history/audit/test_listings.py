from datetime import UTC, datetime

import pytest

from headrace.history.audit.listings import Period, Selection, gpu_hours, list_decisions
from headrace.log.opening import open_log
from headrace_schemas import Seat
from tests.core.fold.stories import START_MS, append, cluster, fail, node, pod, relist, tick
from tests.history.audit.planting import HOUR_MS, bind, decision, evict, hold, plant, queue, queued
from tests.history.stored import no_progress, store_with_snapshots


def at(hours):
    return datetime.fromtimestamp(START_MS / 1000 + hours * 3600, UTC)


@pytest.fixture
async def log(tmp_path, monkeypatch):
    """Queue x has 2 GPUs from hour 0 to 3. Queue y has a quarter from 1 to 4, and 2 from 3 to 4."""
    queues = queue("top"), queue("x", parent="top"), queue("y", parent="top"), queue("idle")
    a, b, c = queued("a", "x", gpus=2), queued("b", "y", milli=250), queued("c", "y", gpus=2)
    other = pod("other", node="m", scheduler_name="other")
    sim = cluster(node("n", gpus=2), node("m", gpus=4), *queues, a, b, c, other)
    plant(sim, bind("a", 0, 1))
    tick(sim, HOUR_MS)
    fail(sim, *append(sim, decision(sim, bind("b", 1, node="m"))).commands)
    again = decision(sim, bind("b", 1, node="m"))
    append(sim, again)
    append(sim, again)
    tick(sim, HOUR_MS)
    move = evict("a", move_to=Seat(node="m", cards=(2, 3)))
    plant(sim, move, hold("c", 0, 1), action="consolidate", job="ns/c")
    tick(sim, HOUR_MS)
    plant(sim, bind("nobody", 0))
    relist(sim, "Pod", b, c, other)
    sim.schedule()
    tick(sim, HOUR_MS)
    await store_with_snapshots(tmp_path / "log.db", sim.log, monkeypatch, spacing=1000)
    async with open_log(tmp_path / "log.db") as opened:
        yield opened


async def steps(log, since=None, until=None, **sets):
    selection = Selection(**{name: frozenset(value.split()) for name, value in sets.items()})
    rows = list_decisions(log, Period(since, until), selection, no_progress)
    return [f"{row.offset} {row.step} {row.pod[3:]}" async for row in rows]


async def hours(log, since=None, until=None, **sets):
    selection = Selection(**{name: frozenset(value.split()) for name, value in sets.items()})
    found = await gpu_hours(log, Period(since, until), selection, no_progress)
    return {row.queue: row.gpu_hours for row in found.queues if row.gpu_hours}


async def test_a_row_says_who_where_and_for_whom(log):
    rows = [row async for row in list_decisions(log, Period(11, 13), Selection(), no_progress)]

    head = 11, "2023-11-15T00:13:20Z", 4, "consolidate"
    assert rows[:2] == [
        (*head, "evict", "ns/a", "x", "n", (0, 1), "m", "ns/c", True),
        (*head, "hold", "ns/c", "y", "n", (0, 1), None, "ns/c", True),
    ]
    assert [(row.pod, row.accepted) for row in rows[2:]] == [("ns/nobody", False)]


async def test_decisions_are_filtered(log):
    assert await steps(log, queues="x") == ["4 bind a", "11 evict a"]
    assert await steps(log, queues="top", actions="bind") == [
        "4 bind a",
        "6 bind b",
        "8 bind b",
        "15 bind c",
    ]
    assert await steps(log, nodes="m") == ["6 bind b", "8 bind b", "11 evict a"]
    assert await steps(log, actions="consolidate", namespaces="ns") == ["11 evict a", "11 hold c"]
    assert await steps(log, namespaces="n") == []


async def test_a_period_includes_both_of_its_ends(log):
    expected = ["6 bind b", "8 bind b", "11 evict a", "11 hold c"]

    assert await steps(log, 6, 11) == await steps(log, at(1), at(2)) == expected
    assert await steps(log, at(-1), at(0)) == await steps(log, 0, 5) == ["4 bind a"]
    assert await steps(log, at(9)) == await steps(log, 999) == []


async def test_a_pod_is_charged_while_it_takes_up_room_and_a_hold_is_not(log):
    assert await hours(log) == await hours(log, at(-5), at(9)) == {"x": 6, "y": 2.75}
    assert await hours(log, nodes="m") == {"y": 0.75}
    assert await hours(log, queues="x idle") == {"x": 6}


async def test_a_late_period_starts_from_a_snapshot(log):
    totals = []

    await gpu_hours(log, Period(since=14), Selection(), lambda done, total: totals.append(total))

    assert 0 < len(totals) < await log.history.end() / 2


async def test_periods_add_up(log):
    assert await hours(log, None, at(0.5)) == {"x": 1}
    assert await hours(log, at(0.5), at(2.5)) == {"x": 4, "y": 0.375}
    assert await hours(log, at(2.5)) == {"x": 1, "y": 2.375}
    assert await hours(log, 5, 12) == {"x": 4, "y": 0.5}
    assert await hours(log, at(5)) == await hours(log, None, at(-1)) == {}
