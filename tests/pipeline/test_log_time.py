"""Log time is the real API server's, whatever the log was left with and this machine says."""

import time
from datetime import UTC, datetime

import pytest

from headrace.clock import now_ms, to_ms
from headrace.history.audit.listings import Period, Selection, gpu_hours
from headrace.history.explain.explanation import explain
from headrace.log.cursor import state_at
from headrace.log.interface import Message
from headrace.log.opening import open_log
from headrace.log.snapshots import labels_on
from headrace_schemas import Claimed, EventBatch, Ticked
from testbed.manifests import node, pod
from testbed.notices import node_of
from testbed.waiting import background, soon
from tests.history.stored import no_progress
from tests.history.what_if.asking import ask

DAY_MS = 86_400_000


async def test_a_log_that_is_a_day_ahead_recovers_under_a_clock_that_is_too(
    api, all_roles, tmp_path, monkeypatch
):
    path, began_ms, true_ns = tmp_path / "log.db", now_ms(), time.time_ns
    ticks = (EventBatch(epoch=0, time_ms=began_ms + ms, events=(Ticked(),)) for ms in (0, DAY_MS))
    async with open_log(path, write=True) as log:
        await log.history.append(
            [*map(Message.of, (Claimed(role="informer", owner="old"), *ticks))]
        )
    api.create(node("n1"), pod("first"))

    monkeypatch.setattr(time, "time_ns", lambda: true_ns() + DAY_MS * 10**6)
    async with background(all_roles()), open_log(path) as log:
        await soon(lambda: node_of(api, "first"))
        monkeypatch.setattr(time, "time_ns", true_ns)
        (last,) = api.create(pod("last"))
        await soon(lambda: node_of(api, "last"))
        await soon(lambda: labels_on(log.snapshots))

    created_ms = to_ms(datetime.fromisoformat(last["metadata"]["creationTimestamp"]))
    soon_after = datetime.fromtimestamp(time.time() + 5, UTC)
    async with open_log(path) as log:
        state = await state_at(log, soon_after, no_progress)
        assert state.now_ms == pytest.approx(created_ms, abs=120_000)
        assert state.pods["default/last"].node == "n1"
        assert (await explain(log, "default/last", soon_after, no_progress)).placement
        bill = await gpu_hours(log, Period(until=soon_after), Selection(), no_progress)
        assert 0 < bill.queues[0].gpu_hours < 0.1
        (label,) = await labels_on(log.snapshots)
    rerun = (await ask(path, (), since=label.offset)).baseline.total
    assert (rerun.pods, rerun.never_started) == (2, 0)
    assert rerun.gpu_hours < 0.1
