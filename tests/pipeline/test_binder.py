"""The binder alone, given commands that the test writes."""

import pytest

from headrace.core.chain import log_id
from headrace.kube.api import connect
from headrace.log.interface import Message
from headrace.pipeline.binder import Binder
from headrace.pipeline.claims import new_claim
from headrace.pipeline.lanes import BINDS_IN_FLIGHT
from headrace_schemas.decisions import VolumeBinding
from headrace_schemas.records import decode_record
from testbed.commands import bind_pod, evict_pod, report_pending
from testbed.controllers import terminating
from testbed.headrace_run import USER
from testbed.manifests import pod
from testbed.notices import events, node_of, told
from testbed.relay import relay_to
from testbed.waiting import background, soon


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


async def position_reaches(log, offset):
    async def reached():
        return await log.binder_position() >= offset

    await soon(reached)
    assert await log.binder_position() == offset


async def test_foreign_and_unreadable_commands_are_passed_over(api, client, log, ours):
    stray, train = api.create(pod("stray"), pod("train"))
    await log.commands.append([Message("BindPod", b"{")])
    await send(log, bind_pod(stray, log="another"), bind_pod(train, log=ours))

    async with background(Binder(client, log).run()):
        await position_reaches(log, 3)

    assert [(each.type, each.pod) for each in await outcomes(log)] == [
        ("BindSucceeded", "default/train")
    ]
    assert api.get("Pod", "stray") == stray


async def test_an_expired_command_fails_and_cannot_be_revived(api, client, log, ours):
    (train,) = api.create(pod("train"))
    async with background(Binder(client, log).run()):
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
    async with background(Binder(client, log).run()):
        await soon(lambda: node_of(api, "c"))
        await position_reaches(log, 1)
    assert await log.binder_position() == 1

    api.delete("Pod", "b")
    async with background(Binder(client, log).run()):
        await position_reaches(log, 3)

    ended = [(each.pod, each.type) for each in await outcomes(log)]
    assert ended.count(("default/a", "BindSucceeded")) == 1
    assert ("default/b", "BindFailed") in ended


async def test_a_position_past_the_end_starts_over(api, client, log, ours):
    await log.commit_binder_position(50)
    await send(log, bind_pod(*api.create(pod("train")), log=ours))

    async with background(Binder(client, log).run()):
        assert await soon(lambda: node_of(api, "train")) == "n1"


async def test_an_outage_is_no_outcome(api, plane, kubeconfig, log, ours, tmp_path):
    await send(log, bind_pod(*api.create(pod("train")), log=ours))
    async with (
        relay_to(plane, USER, tmp_path) as relay,
        connect(str(relay.kubeconfig), None) as client,
    ):
        relay.cut()
        async with background(Binder(client, log).run()):
            await soon(lambda: relay.refused >= 3)
            assert await outcomes(log) == []

            relay.mend()
            await position_reaches(log, 1)

    assert [each.type for each in await outcomes(log)] == ["BindSucceeded"]


async def test_reasons_wait_for_binds_and_only_the_latest_is_told(
    api, client, log, ours, monkeypatch
):
    monkeypatch.setattr("headrace.pipeline.lanes.SLOW_BIND_S", 600)
    waiting, *pods = api.create(*(pod(f"p{i}") for i in range(4 * BINDS_IN_FLIGHT)))
    reports = [report_pending(waiting, f"reason {seq}", seq, ours) for seq in (1, 3, 2)]
    await send(log, *(bind_pod(each, log=ours) for each in pods), *reports)

    async with background(Binder(client, log).run()):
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
    async with background(Binder(client, log).run()):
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
    async with background(Binder(client, log, evictions=evictions).run()):
        await position_reaches(log, 1)
    await send(log, evict_pod(train, log=ours))
    async with background(Binder(client, log).run()):
        await position_reaches(log, 2)

    refused, revived = await outcomes(log)
    assert cause in refused.cause
    assert "revoked" in revived.cause
    assert (terminating(api), events(api, "train", "Evict")) == (set(), [])
