"""While a server is down nothing is bound on stale state, and nothing piles up in memory."""

import asyncio

import pytest

from headrace.core.table_rows import job_row, queue_rows
from headrace.pipeline.binder.role import CommitTracker
from headrace.pipeline.binder.status_updater import StatusUpdater, WorkQueue
from headrace.pipeline.concurrency import BindLimiter
from headrace.pipeline.publisher import Publisher
from testbed.agents.hami import hami_node, hami_pod
from testbed.faults.loop import Process
from testbed.manifests import node, pod
from testbed.sharing import member, pod_group, queue
from tests.faults.stories import cordon, events, story

LIMIT = 10
# Above the events that an informer starts with.
QUEUE_LIMIT = 100
CLOSURES = {
    "cordoned": lambda world: cordon(world, "n1"),
    "gone": lambda world: world.store.remove("nodes", "n1"),
    "not ready": lambda world: world.store.update(
        "nodes", "n1", {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
    ),
}


@pytest.fixture
def made(monkeypatch):
    """The instances of a class that are made from now on."""

    def track(kind):
        instances, initialise = [], kind.__init__

        def noting(self, *arguments, **options):
            instances.append(self)
            initialise(self, *arguments, **options)

        monkeypatch.setattr(kind, "__init__", noting)
        return instances

    return track


@pytest.mark.parametrize("server", ["store", "broker"])
@story
async def test_nothing_is_decided_in_an_outage_and_work_resumes_unaided(world, server):
    world.create(node("n1", gpus=1), pod("old"), pod("waiting"))
    world.start_all()
    await world.settle()
    decisions = world.state().chain.seq

    getattr(world, server).cut()
    world.store.remove("pods", "old")
    await asyncio.sleep(600)
    assert (world.state().chain.seq, world.places()) == (decisions, {"waiting": None})
    getattr(world, server).mend()

    await world.settle(limit_s=20)
    assert world.places() == {"waiting": "n1"}


@story
async def test_a_bind_that_fails_is_not_decided_again_while_the_watches_are_down(world):
    world.create(node("n1"))
    informer = world.start_all()["informer"]
    await world.settle()
    world.api_server.webhook = lambda _: world.store.cut(informer) or "denied"
    world.create(pod("train"))
    await asyncio.sleep(1)
    world.api_server.webhook = lambda _: None

    await asyncio.sleep(120)

    assert (len(events(world, "BindFailed")), world.places()) == (1, {"train": None})


@pytest.mark.parametrize("closure", CLOSURES)
@pytest.mark.parametrize("agent", [False, True], ids=["whole", "hami"])
@story
async def test_a_bind_from_before_an_outage_spares_a_node_that_has_closed(world, closure, agent):
    world.create(hami_node("n1", cards=1) if agent else node("n1"))
    binder = world.start_all()["binder"]
    await world.settle()
    world.broker.cut(binder)
    world.create(hami_pod("train") if agent else pod("train"))
    await asyncio.sleep(60)

    CLOSURES[closure](world)
    world.broker.mend(binder)
    await world.settle()

    assert [each.cause for each in events(world, "BindFailed")] == [f"the node n1 is {closure}"]
    assert not world.referee.binds


@story
async def test_an_informer_that_the_log_holds_up_stops_reading_and_says_so(
    world, made, monkeypatch
):
    monkeypatch.setattr("headrace.pipeline.publisher.MAX_QUEUED_EVENTS", QUEUE_LIMIT)
    publishers = made(Publisher)
    world.create(node("n1"), node("n2"))
    informer = world.start_all()["informer"]
    await world.settle()

    world.broker.cut()
    for index in range(2 * QUEUE_LIMIT):
        world.create(pod(f"p{index}"))
        await asyncio.sleep(0.2)
    cordon(world, "n1")
    cordon(world, "n2")
    await asyncio.sleep(60)
    # Each watch, and the clock, may add one to a full queue.
    assert 0 <= max(len(each._queued) for each in publishers) - QUEUE_LIMIT <= 2
    world.broker.mend()
    # The full batch lands, and the allocator has time to decide on it alone.
    history = world.partition.history
    while f'"p{QUEUE_LIMIT // 2}"'.encode() not in history[-1].value:
        await world.broker.news(id(history))
    world.freeze(informer, 15)
    await world.settle()

    # The others are lost too if they end while the informer is frozen.
    behind = {each.kind for each in events(world, "WatchLost") if "fell behind" in each.cause}
    assert behind == {"Node", "Pod"}
    assert not world.referee.binds


@pytest.mark.parametrize("room", [0, 3 * LIMIT], ids=["reasons", "binds"])
@story
async def test_commands_wait_in_the_topic_while_the_api_server_is_down(
    world, made, monkeypatch, room
):
    limit = "MAX_AWAITED_OUTCOMES" if room else "MAX_OPEN_COMMANDS"
    monkeypatch.setattr(f"headrace.pipeline.binder.role.{limit}", LIMIT)
    progress = made(CommitTracker)
    world.create(node("n1", gpus=room), *(pod(f"p{index}") for index in range(3 * LIMIT)))
    world.store.cut(binder := world.start_all()["binder"])

    await asyncio.sleep(100)
    assert len(world.partition.commands) >= 3 * LIMIT
    assert (len(progress[-1]), world.partition.binder_position) == (LIMIT, 0)
    world.store.mend(binder)
    await asyncio.sleep(20)

    assert world.referee.binds.total() == room
    assert len(world.store.objects["events"]) == 3 * LIMIT
    assert world.partition.binder_position == len(world.partition.commands)


@story
async def test_a_status_waits_once_for_each_object_and_leaves_nothing_behind(world, made):
    queues = made(WorkQueue)
    world.create(node("n1"), queue("q", limit=0), pod_group("g", "q"), member(pod("p"), "g"))
    world.start("informer")
    world.start("allocator")
    await asyncio.sleep(5)
    state = world.state()
    (job,), row = state.job_index.jobs.values(), queue_rows(state)["q"]
    world.store.cut()
    writer = StatusUpdater(*world.connect(), BindLimiter())
    world.loop.spawn(Process("status"), writer.run())

    for index in range(100):
        renamed = row.model_copy(update={"dominant_share": index})
        world.partition.write_rows("queues", {"q": renamed.encode()})
        await asyncio.sleep(0.1)
        world.partition.write_rows("jobs", {"default/g": job_row(job).encode()})
        await asyncio.sleep(0.1)
    assert writer._quoting == {"q": {"default/g"}}
    world.partition.write_rows("jobs", {"default/g": None})
    await asyncio.sleep(1)
    assert (len(queues[-1]._waiting), writer._groups, writer._quoting) == (2, {}, {})
    world.store.mend()
    await asyncio.sleep(20)

    assert float(world.store.objects["queues"]["q"]["status"]["dominantShare"]) == 99
