"""A running scheduler whose log is trimmed, or deleted, beneath it."""

from functools import partial

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete
from structlog.testing import capture_logs

from headrace.history.audit.auditor import audit
from headrace.history.replay import replay
from headrace.history.trimming import trim
from headrace.log.address import parse_address
from headrace.log.opening import open_log
from headrace.pipeline.runner import RunSettings, run_roles
from headrace.pipeline.settings import Role
from headrace_schemas.events import Policy
from testbed.manifests import node, pod
from testbed.notices import node_of, told
from testbed.placement import Placement
from testbed.waiting import background, soon
from tests.history.stored import no_progress, space_snapshots
from tests.pipeline.faust_threads import faust_has_stopped

REBUILDING = "the log was trimmed or lost; rebuilding the state from the cluster"


async def trim_everything(admin, address):
    everything = RecordsToDelete(-1)
    await admin.delete_records({TopicPartition(address.topic("log"), 0): everything})


async def delete_the_topic(admin, address):
    await admin.delete_topics([address.topic("log")])


@pytest.fixture
async def admin(broker):
    client = AIOKafkaAdminClient(bootstrap_servers=broker.address)
    await client.start()
    yield client
    await client.close()


async def test_the_state_is_rebuilt_from_the_cluster(
    api, kubeconfig, kafka_url, admin, monkeypatch
):
    monkeypatch.setattr("headrace.pipeline.recovery.ANSWER_TIMEOUT_S", 1)
    address = parse_address(kafka_url)
    api.create(node("n1", gpus=4), pod("first", gpus=2), pod("brief", gpus=0))

    async def jobs():
        async with open_log(address) as log:
            return set(await log.rows("jobs"))

    with capture_logs() as said:
        async with background(
            run_roles(RunSettings(address, set(Role), Policy(), str(kubeconfig)))
        ):
            await soon(partial(node_of, api, "first"))
            await soon(jobs)
            for fault in (trim_everything, delete_the_topic):
                said.clear()
                await fault(admin, address)
                await soon(lambda: REBUILDING in [each["event"] for each in said])
                name = fault.__name__.replace("_", "-")
                api.create(pod(name, gpus=1))
                assert await soon(partial(node_of, api, name), 90) == "n1"
            api.delete("Pod", "brief")
            api.create(pod("last", gpus=1))
            await soon(partial(told, api, "last", "1 needed, at most 0 free"))
            expected = set(Placement(api).node_of)

            async def tables_are_right():
                return await jobs() == expected

            await soon(tables_are_right)
    await soon(faust_has_stopped)

    assert Placement(api).overcommitted() == []
    async with open_log(address) as log:
        replayed = await replay(log, no_progress)
        assert (replayed.decisions > 0, replayed.found_a_fault) == (True, False)
        assert (await audit(log, None, no_progress)).report.violations.in_order() == []


async def test_retention_costs_a_scheduler_nothing(api, all_roles, tmp_path, monkeypatch):
    space_snapshots(monkeypatch, 1)
    api.create(node("n1", gpus=3), pod("before", gpus=1))

    async def trimmed():
        async with open_log(tmp_path / "log.db", trim=True) as log:
            return (await trim(log, tmp_path, 0, no_progress)).start

    with capture_logs() as said:
        async with background(all_roles()):
            await soon(partial(node_of, api, "before"))
            await soon(trimmed)
            api.create(pod("meanwhile", gpus=1))
            await soon(partial(node_of, api, "meanwhile"))
        api.create(pod("after", gpus=1))
        async with background(all_roles()):
            await soon(partial(node_of, api, "after"))

    assert REBUILDING not in [each["event"] for each in said]
    async with open_log(tmp_path / "log.db") as log:
        replayed = await replay(log, no_progress)
    assert (replayed.first_offset > 0, replayed.found_a_fault) == (True, False)
