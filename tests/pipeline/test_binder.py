"""The binder alone, given commands that the test writes."""

import asyncio
from unittest.mock import AsyncMock

import pytest
from prometheus_client import REGISTRY

from headrace.core.ledger.epochs_and_hashes import log_id
from headrace.kube.api import connect
from headrace.kube.binding import bind
from headrace.kube.revocation import REVOKED
from headrace.log.fresh_starts import fence
from headrace.log.interface import Message
from headrace.log.records import new_claim
from headrace.pipeline.binder.executor import Rechecks
from headrace.pipeline.binder.log_view import LogView
from headrace.pipeline.concurrency import BINDS_IN_FLIGHT
from headrace_schemas.commands import CommandId, PartitionNode
from headrace_schemas.decisions import VolumeBinding
from headrace_schemas.devices import Portion
from headrace_schemas.events import PartitionFailed, PartitionSucceeded
from headrace_schemas.records import decode_record
from testbed.agents.hami import HamiAgent, hami_pod
from testbed.agents.kubelet import kubelets
from testbed.chart import USER
from testbed.commands import bind_pod, evict_pod, report_pending, until_expiry
from testbed.controllers import terminating
from testbed.manifests import node, pod
from testbed.notices import events, node_of, told
from testbed.relay import relay_to
from testbed.waiting import background, soon
from tests.pipeline.roles import run_binder


@pytest.fixture(autouse=True)
def no_rechecks(monkeypatch):
    """No decision is behind these commands, so the log has none of them open."""
    monkeypatch.setattr(Rechecks, "why_withdrawn", lambda _, command: until_expiry(command)())
    monkeypatch.setattr(LogView, "run", lambda _: asyncio.Event().wait())
    # Every bind looks at the log for its gang's claims, and would wait for the view to run.
    monkeypatch.setattr(LogView, "refresh", AsyncMock())


@pytest.fixture
async def ours(log):
    """The id of the log."""
    first = Message.of(new_claim("allocator"))
    await log.history.append([first])
    return log_id(first.value)


async def send(log, *commands):
    await log.commands.append([Message.of(command) for command in commands])


async def outcomes(log):
    entries = log.history.read(1, await log.history.end())
    return [event async for entry in entries for event in decode_record(entry.value).events]


def counted():
    samples = (
        ("headrace_outcomes_total", {"outcome": "Unreadable"}),
        ("headrace_outcomes_total", {"outcome": "BindSucceeded"}),
        ("headrace_bind_seconds_count", {}),
    )
    return [REGISTRY.get_sample_value(name, {"pool": "default"} | by) or 0 for name, by in samples]


async def position_reaches(log, offset):
    async def reached():
        return await log.binder_position() >= offset

    await soon(reached)
    assert await log.binder_position() == offset


async def test_a_lost_logs_commands_are_revoked_and_unreadable_ones_skipped(api, client, log, ours):
    stray, train = api.create(pod("stray"), pod("train"))
    await log.commands.append([Message("BindPod", b"{")])
    lost = bind_pod(stray, log="another")
    await send(log, lost, bind_pod(train, log=ours))
    before = counted()

    async with background(run_binder(client, log)):
        await position_reaches(log, 3)

    assert [(each.type, each.pod) for each in await outcomes(log)] == [
        ("BindSucceeded", "default/train")
    ]
    assert (await bind(client, lost, until_expiry(lost))).cause == REVOKED
    assert counted() == [count + 1 for count in before]


async def test_after_a_fence_only_the_new_logs_commands_count(api, client, log, ours):
    stray, train = api.create(pod("stray"), pod("train"))
    await log.commands.append([fence("fresh", "default")])
    await send(log, bind_pod(stray, log=ours), bind_pod(train, log="fresh"))

    async with background(run_binder(client, log)):
        await position_reaches(log, 3)

    assert [each.pod for each in await outcomes(log)] == ["default/train"]
    assert node_of(api, "stray") is None


async def test_a_fence_stops_a_paused_binder_whose_command_was_lost_too(api, client, log, ours):
    train, theirs = api.create(pod("train"), pod("theirs", schedulerName="another"))
    await log.commands.append([fence(ours, "default")])
    rechecks = 0

    async def recheck():
        """It pauses just after its log has let the bind through, and wakes to a lost one."""
        nonlocal rechecks
        if (rechecks := rechecks + 1) > 1:
            return "the log is lost"
        async with background(run_binder(client, log)):
            await position_reaches(log, 1)
        return None

    await bind(client, bind_pod(train, log="lost"), recheck)

    assert node_of(api, "train") is None
    assert api.get("Pod", "theirs") == theirs
    fresh = bind_pod(train, log=ours)
    assert (await bind(client, fresh, until_expiry(fresh))).type == "BindSucceeded"


async def test_an_expired_command_fails_and_cannot_be_revived(api, client, log, ours):
    (train,) = api.create(pod("train"))
    async with background(run_binder(client, log)):
        await send(log, bind_pod(train, log=ours, expires_ms=1))
        await position_reaches(log, 1)
        # As a binder whose clock is behind would see it.
        await send(log, bind_pod(train, log=ours))
        await position_reaches(log, 2)

    expired, revived = await outcomes(log)
    assert "expired" in expired.cause
    assert "revoked" in revived.cause
    assert node_of(api, "train") is None


async def test_the_position_stays_below_the_oldest_unfinished_command(api, client, log, ours):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    header = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}}
    claim, first, slow, last = api.create(header | {"spec": spec}, *map(pod, "abc"))
    volumes = (VolumeBinding(claim="data", claim_uid=claim["metadata"]["uid"]),)
    await send(log, bind_pod(first, log=ours), bind_pod(slow, log=ours, volumes=volumes))
    await send(log, bind_pod(last, log=ours))
    async with background(run_binder(client, log)):
        await soon(lambda: node_of(api, "c"))
        await position_reaches(log, 1)
    assert await log.binder_position() == 1

    api.delete("Pod", "b")
    async with background(run_binder(client, log)):
        await position_reaches(log, 3)

    ended = [(each.pod, each.type) for each in await outcomes(log)]
    assert ended.count(("default/a", "BindSucceeded")) == 1
    assert ("default/b", "BindFailed") in ended


async def test_a_position_past_the_end_starts_over(api, client, log, ours):
    await log.commit_binder_position(50)
    await send(log, bind_pod(*api.create(pod("train")), log=ours))

    async with background(run_binder(client, log)):
        assert await soon(lambda: node_of(api, "train")) == "n1"


async def test_an_outage_is_no_outcome(api, plane, kubeconfig, log, ours, tmp_path):
    await send(log, bind_pod(*api.create(pod("train")), log=ours))
    async with (
        relay_to(plane, USER, tmp_path) as relay,
        connect(str(relay.kubeconfig), None) as client,
    ):
        relay.cut()
        async with background(run_binder(client, log)):
            await soon(lambda: relay.refused >= 3)
            assert await outcomes(log) == []

            relay.mend()
            await position_reaches(log, 1)

    assert [each.type for each in await outcomes(log)] == ["BindSucceeded"]


async def test_reasons_wait_for_binds_and_only_the_latest_is_told(
    api, client, log, ours, monkeypatch
):
    monkeypatch.setattr("headrace.pipeline.concurrency.SLOW_BIND_S", 600)
    waiting, *pods = api.create(*(pod(f"p{i}") for i in range(4 * BINDS_IN_FLIGHT)))
    reports = [report_pending(waiting, f"reason {seq}", seq, ours) for seq in (1, 3, 2)]
    await send(log, *(bind_pod(each, log=ours) for each in pods), *reports)

    async with background(run_binder(client, log)):
        await position_reaches(log, len(pods) + len(reports))

    assert told(api, "p0", "reason 3")
    # One etcd numbers the writes to all kinds.
    versions = {
        (item["kind"], item["metadata"]["name"]): int(item["metadata"]["resourceVersion"])
        for item in api.list("Pod") + api.list("Event")
    }
    binds = [versions.pop(("Pod", each["metadata"]["name"])) for each in pods]
    assert len(versions) == len(pods) + 2
    assert max(binds) < min(versions.values())


async def test_an_eviction_that_is_read_again_does_no_harm(api, client, log, ours):
    (train,) = api.create(pod("train", nodeName="n1"))
    command = evict_pod(train, log=ours, message="Reclaimed for another")
    async with background(run_binder(client, log)):
        await send(log, command)
        await position_reaches(log, 1)
        assert terminating(api) == {"train"}
        api.delete("Pod", "train")
        (namesake,) = api.create(pod("train", nodeName="n1"))

        await send(log, command)
        await position_reaches(log, 2)

    assert [each.type for each in await outcomes(log)] == ["EvictionSucceeded"] * 2
    assert api.get("Pod", "train") == namesake
    assert events(api, "train", "Evict") == ["Reclaimed for another"]


@pytest.mark.parametrize(
    ("fields", "evictions", "cause"),
    [({"expires_ms": 1}, True, "expired"), ({}, False, "evictions are turned off")],
)
async def test_an_eviction_that_may_not_start_fails_for_good(
    api, client, log, ours, fields, evictions, cause
):
    (train,) = api.create(pod("train", nodeName="n1"))
    await send(log, evict_pod(train, log=ours, **fields))
    async with background(run_binder(client, log, evictions=evictions)):
        await position_reaches(log, 1)
    await send(log, evict_pod(train, log=ours))
    async with background(run_binder(client, log)):
        await position_reaches(log, 2)

    refused, revived = await outcomes(log)
    assert cause in refused.cause
    assert "revoked" in revived.cause
    assert (terminating(api), events(api, "train", "Evict")) == (set(), [])


def hami_bind(created, node, log):
    share = Portion(card=0, card_id=f"GPU-{node}-0", memory_mib=4096, cores=25)
    return bind_pod(created, node, log=log, dialect="hami", portions=(share,))


async def test_a_line_at_a_stuck_node_keeps_its_order_and_holds_nobody_up(
    api, client, log, ours, monkeypatch
):
    monkeypatch.setattr("headrace.pipeline.binder.role.MAX_AWAITED_OUTCOMES", 2)
    monkeypatch.setattr("headrace.pipeline.concurrency.BINDS_IN_FLIGHT", 1)
    stuck, free = HamiAgent(api, "stuck"), HamiAgent(api, "free")
    stuck.paused = True
    *line, other, sliced, plain = api.create(*map(hami_pod, "dbcae"), pod("sliced"), pod("plain"))
    await send(log, *(hami_bind(each, "stuck", ours) for each in line))
    await send(log, bind_pod(sliced, "stuck", log=ours, dialect="nos-mig"))
    await send(log, hami_bind(other, "free", ours), bind_pod(plain, log=ours))

    with kubelets(stuck, free):
        async with background(run_binder(client, log)):
            await soon(lambda: node_of(api, "d") and node_of(api, "e") and node_of(api, "plain"))
            assert [each["metadata"]["name"] for each in stuck.pods()] == ["d"]

            stuck.rejects.add("sliced")
            stuck.paused = False
            await position_reaches(log, 7)

    assert [each.pod[8:] for each in await outcomes(log) if each.node == "stuck"] == [
        *"dbca",
        "sliced",
    ]
    assert stuck.violations + free.violations == []


async def test_a_rejected_pods_lock_is_freed_even_across_a_restart(api, client, log, ours):
    agent = HamiAgent(api)
    await send(log, hami_bind(*api.create(hami_pod("train")), "n1", ours))
    async with background(run_binder(client, log)):
        await soon(lambda: events(api, "train", "Scheduled"))
    agent.rejects.add("train")
    agent.step()
    assert agent.lock.endswith(",default,train")

    async with background(run_binder(client, log)):
        await position_reaches(log, 1)

    assert agent.lock is None


@pytest.mark.parametrize(
    ("cause", "news"),
    [
        (None, ("Normal", "Partitioned", "Repartitioned into card 0: 7 x nvidia.com/mig-1g.5gb")),
        ("it timed out", ("Warning", "FailedPartitioning", "it timed out")),
    ],
)
async def test_how_a_partition_ended_is_told_on_its_node(
    api, client, log, ours, monkeypatch, cause, news
):
    uid = api.create(node("n1"))[0]["metadata"]["uid"]
    about = {"command": CommandId(log=ours, pool="default", seq=1, index=0), "node": "n1"}
    outcome = PartitionFailed(**about, cause=cause) if cause else PartitionSucceeded(**about)
    monkeypatch.setattr(
        "headrace.pipeline.binder.executor.partition", AsyncMock(return_value=outcome)
    )
    geometries = {"cards": ({"nvidia.com/mig-1g.5gb": 7},), "previous": ({},)}
    fields = {"node": "n1", "uid": uid, "dialect": "nos-mig", "expires_ms": 1, **geometries}
    await send(log, PartitionNode(id=about["command"], **fields))

    async with background(run_binder(client, log)):
        await position_reaches(log, 1)

    (event,) = api.list("Event")
    assert (event["type"], event["reason"], event["message"]) == news
    assert event["involvedObject"] == {"apiVersion": "v1", "kind": "Node", "name": "n1", "uid": uid}
    assert await outcomes(log) == [outcome]
