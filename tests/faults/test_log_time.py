"""Whatever a clock does, timers go on at their normal rate, and log time is the cluster's."""

import asyncio

import pytest
from structlog.testing import capture_logs

from headrace.clock import now_ms, timestamp
from headrace.history.audit.listings import Period, Selection, gpu_hours
from headrace.log.interface import Message
from headrace_schemas import Claimed, EventBatch, Ticked
from testbed.faults import api_client
from testbed.faults.log import MemoryLog
from testbed.faults.store import PINNED
from testbed.manifests import node, pod
from testbed.sharing import priority_class, queue
from tests.faults.stories import events, story

DAY_S = 86_400
RUNTIME_S = 200
IN_TEAM = {"kai.scheduler/queue": "team"}


@pytest.fixture
def set_server_clock(monkeypatch):
    date = api_client._http_date
    return lambda by_s: monkeypatch.setattr(api_client, "_http_date", lambda s: date(s + by_s))


async def begin(world):
    """A pod starts that may be preempted only once it has run for `RUNTIME_S`."""
    team = queue("team", quota=1, preemptMinRuntime=f"{RUNTIME_S}s")
    world.create(node("n1", gpus=1), team, priority_class("high", 90), pod("low", labels=IN_TEAM))
    roles = world.start_all()
    await world.settle()
    world.create(pod("high", labels=IN_TEAM | {"priorityClassName": "high"}, priority=90))
    await asyncio.sleep(5)
    return roles["informer"]


async def check_the_timer_and_the_bill(world):
    await asyncio.sleep(RUNTIME_S - 5 - world.loop.time())
    assert not world.referee.evictions
    await asyncio.sleep(15)
    assert world.referee.evictions == {"low": 1}
    await check_the_bill(world)


async def check_the_bill(world, within_s=20):
    await world.settle()
    bill = await gpu_hours(MemoryLog(world.broker, None), Period(), Selection(), lambda *_: None)
    assert bill.queues[0].gpu_hours * 3600 == pytest.approx(world.loop.time(), abs=within_s)


def lag_s(world):
    return (now_ms() - world.state().now_ms) / 1000


@pytest.mark.parametrize("for_s", [3, 10 * RUNTIME_S], ids=["briefly", "for good"])
@pytest.mark.parametrize("by_s", [DAY_S, -DAY_S])
@story
async def test_the_informers_own_clock_jumps(world, by_s, for_s):
    informer = await begin(world)

    with capture_logs() as lines:
        informer.skew_s = by_s
        world.loop.after(for_s, setattr, informer, "skew_s", 0)
        world.create(pod("other", gpus=0, scheduler="other", nodeName="n1"))
        await asyncio.sleep(2)

    await check_the_timer_and_the_bill(world)
    assert -3 < lag_s(world) < 20
    (line,) = [each for each in lines if "clock disagrees" in each["event"]]
    assert line["ahead_s"] == pytest.approx(by_s, abs=1)


@pytest.mark.parametrize("by_s", [DAY_S, 360, -360, -DAY_S])
@story
async def test_an_informer_with_another_clock_takes_over(world, by_s):
    world.kill(await begin(world))

    world.start("informer").skew_s = by_s

    await check_the_timer_and_the_bill(world)
    assert -3 < lag_s(world) < 20


@pytest.mark.parametrize("takeover", [False, True], ids=["", "at a takeover"])
@pytest.mark.parametrize("for_s", [8, 10 * RUNTIME_S], ids=["briefly", "for good"])
@pytest.mark.parametrize("by_s", [DAY_S, -DAY_S])
@story
async def test_the_api_servers_clock_jumps(world, set_server_clock, by_s, for_s, takeover):
    informer = await begin(world)

    set_server_clock(by_s)
    world.loop.after(for_s, set_server_clock, 0)
    if takeover:
        world.kill(informer)
        world.start("informer")

    await check_the_timer_and_the_bill(world)
    assert -3 < lag_s(world) + (by_s if for_s > RUNTIME_S else 0) < 20


@pytest.mark.parametrize(("for_s", "outcomes"), [(3, 0), (100, 40)])
@story
async def test_an_informer_takes_over_from_one_that_the_servers_clock_set_back(
    world, for_s, outcomes
):
    world.kill(await begin(world))
    world.store.skew_s = -DAY_S
    misled = world.start("informer")
    await asyncio.sleep(for_s)

    world.store.skew_s = 0
    world.kill(misled)
    nothing = Message.of(EventBatch(time_ms=0, events=()))
    world.partition.append(world.partition.history, [nothing] * outcomes)
    world.start("informer")

    await asyncio.sleep(RUNTIME_S - 5 - world.loop.time())
    assert not world.referee.evictions
    # The time between the last batch and the takeover is not counted, and a tick comes each minute.
    await asyncio.sleep(75)
    assert world.referee.evictions == {"low": 1}
    await check_the_bill(world, within_s=75)


@story
async def test_a_kubelets_clock_that_is_ahead_lengthens_no_minimum_runtime(world):
    team = queue("team", quota=1, preemptMinRuntime=f"{RUNTIME_S}s")
    running = {"phase": "Running", "startTime": timestamp(now_ms() + DAY_S * 1000)}
    low = pod("low", labels=IN_TEAM, nodeName="n1") | {"status": running}
    low["metadata"]["annotations"] = {PINNED: "yes"}
    world.create(node("n1", gpus=1), team, priority_class("high", 90), low)
    world.create(pod("high", labels=IN_TEAM | {"priorityClassName": "high"}, priority=90))
    informer = world.start_all()["informer"]
    await asyncio.sleep(100)

    world.kill(informer)
    world.start("informer")

    await check_the_timer_and_the_bill(world)


@story
async def test_a_victim_that_is_spared_after_a_step_back_keeps_its_age(world):
    informer = await begin(world)
    world.api_server.webhook = lambda request: "denied" if request.part == "eviction" else None
    world.store.skew_s = -DAY_S
    world.kill(informer)
    world.start("informer")
    await asyncio.sleep(RUNTIME_S + 5)
    assert events(world, "EvictionFailed")

    world.api_server.webhook = lambda _: None
    await asyncio.sleep(60)

    assert world.referee.evictions == {"low": 1}


@story
async def test_a_timer_that_is_set_just_before_a_step_is_ticked_for(world, monkeypatch):
    # So that the informer reads the decision back only after it has set the clock.
    monkeypatch.setattr("headrace.pipeline.informer.pool_writer.READ_PAUSE_S", 20)
    team = queue("team", quota=1, preemptMinRuntime="35s")
    world.create(node("n1", gpus=1), team, priority_class("high", 90))
    world.start_all()
    await asyncio.sleep(1)
    world.store.skew_s = 360
    await asyncio.sleep(61)

    world.create(pod("low", labels=IN_TEAM))
    await asyncio.sleep(1)
    world.create(pod("high", labels=IN_TEAM | {"priorityClassName": "high"}, priority=90))
    await asyncio.sleep(40)

    assert world.state().stepped_ms
    assert world.referee.evictions == {"low": 1}


@story
async def test_the_time_without_an_informer_has_passed(world):
    world.kill(await begin(world))
    await asyncio.sleep(100)

    world.start("informer")

    await check_the_timer_and_the_bill(world)


@story
async def test_a_log_that_was_left_a_day_ahead_comes_back(world):
    world.kill(await begin(world))
    history = world.partition.history
    # As an informer of 0.1.0 writes them, whose clock is ahead for one tick.
    epoch = world.partition.append(history, [Message.of(Claimed(role="informer", owner="old"))])
    for ahead_ms in (DAY_S * 1000, 0):
        tick = EventBatch(epoch=epoch, time_ms=now_ms() + ahead_ms, events=(Ticked(),))
        world.partition.append(history, [Message.of(tick)])
    await asyncio.sleep(100)
    assert lag_s(world) < 200 - DAY_S

    world.start("informer")

    await check_the_timer_and_the_bill(world)
    assert -3 < lag_s(world) < 20
