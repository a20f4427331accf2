"""No row outgrows a Kafka record, and a row that is not stored is never passed over."""

import asyncio
from collections import Counter

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import RequestTimedOutError

from headrace.core.table_rows import job_row, node_rows, queue_rows
from headrace.errors import HeadraceError
from headrace.kube.objects.pod_groups import KAI
from headrace.kube.status import quoted_queues
from headrace.log.address import parse_address
from headrace.log.opening import open_log
from headrace.pipeline.concurrency import BindLimiter
from headrace.pipeline.faust_apps import run_processor
from headrace.pipeline.processor import MAX_ROW_BYTES, row_value
from headrace.simulation.cluster import Simulation
from headrace.simulation.objects import gpu_queue
from headrace_schemas import (
    Card,
    GpuRequest,
    JobRow,
    Membership,
    Needs,
    Node,
    NodeRow,
    Obstacle,
    Pod,
    PodGroup,
    Policy,
    QueueRow,
    Reference,
    Wishes,
)
from testbed.waiting import background, soon
from tests.pipeline.faust_threads import faust_has_stopped
from tests.pipeline.test_processor import add_node

LONG = "x" * 240


def pod(number, **fields):
    fields = {"scheduler_name": "headrace"} | fields
    return Pod(namespace="ns", name=f"{LONG}-{number:05}", uid=f"uid-{number}", **fields)


def large_group(pods, cards, limit):
    """The queue's limit, or else the cards, keep the rest of its pods waiting."""
    sim = Simulation(Policy(), keep_log=True)
    room = {"pods": 200, "cpu": 10**6}
    nodes = (
        Node(name=f"n{n}", uid=f"n{n}", allocatable=room, cards=(Card(),) * 100)
        for n in range(cards // 100)
    )
    group = PodGroup(namespace="ns", name="big", uid="big", source=KAI, min_member=1)
    member = Membership(group=Reference(collection=KAI, name="big"), wishes=Wishes(queue="team"))
    needs = Needs(requests={"cpu": 100}, gpus=GpuRequest(count=1))
    sim.create([*nodes, gpu_queue("team", 0, limit_milli=limit * 1000), group])
    sim.create(pod(number, membership=member, needs=needs) for number in range(pods))
    sim.schedule()
    return sim


def totals(job):
    found = Counter()
    for each in job.pods:
        found[each.stage, each.reason, "pods"] += each.count or 1
        found[each.stage, "gpus"] += each.gpu_milli
        found.update(each.requests)
    return found


async def test_a_group_of_thousands_has_a_row_with_the_right_totals(kafka_url):
    sim, address = large_group(pods=3000, cards=1100, limit=1000), parse_address(kafka_url)
    whole = job_row(sim.state.job_index.jobs["ns/big"])
    assert len(whole.encode()) > 2**20

    async with open_log(address, write=True) as log:
        await log.history.append(sim.log)
        async with background(run_processor(address, log, BindLimiter())):
            rows = await soon(lambda: log.rows("jobs"))
    await soon(faust_has_stopped)

    stored = JobRow.model_validate_json(rows.pop("ns/big"))
    assert not rows
    assert totals(stored) == totals(whole)
    assert totals(stored)["bound", None, "pods"] == stored.allocated.gpu == 1000


def test_a_shortened_row_gives_a_group_the_same_status():
    whole = job_row(large_group(pods=2600, cards=100, limit=0).state.job_index.jobs["ns/big"])

    stored = JobRow.model_validate_json(row_value(whole))

    assert stored.pods[-1].count > 1
    assert stored.pods[-1].message == whole.pods[-1].message
    assert quoted_queues(stored) == quoted_queues(whole) == {"team"}


def test_a_node_with_any_number_of_pods_keeps_its_figures():
    sim = Simulation(Policy())
    sim.create([Node(name="n1", uid="n1", allocatable={"cpu": 1000}, cards=(Card(),))])
    for number in range(4000):
        needs = Needs(requests={"cpu": 1, f"{LONG}/{number}": 1})
        sim.create([pod(number, scheduler_name="other", node="n1", needs=needs)])

    value = row_value(node_rows(sim.state)["n1"])

    stored = NodeRow.model_validate_json(value)
    assert len(value) <= MAX_ROW_BYTES
    assert (stored.used, len(stored.pods) + stored.omitted["pods"]) == ({"cpu": 4000}, 4000)


def test_a_queue_with_any_number_of_children_keeps_its_shares():
    sim = Simulation(Policy())
    sim.create([gpu_queue("top", 8000), *(gpu_queue(f"{LONG}{n}", 0, "top") for n in range(4200))])

    value = row_value(queue_rows(sim.state)["top"])

    stored = QueueRow.model_validate_json(value)
    assert len(value) <= MAX_ROW_BYTES
    assert (stored.deserved.gpu, len(stored.children) + stored.omitted["children"]) == (8, 4200)


async def test_a_row_that_the_broker_refuses_stops_the_role(kafka_url):
    address = parse_address(kafka_url)
    settings = {"cleanup.policy": "compact", "max.message.bytes": "100"}
    admin = AIOKafkaAdminClient(bootstrap_servers=address.servers[0])
    await admin.start()
    await admin.create_topics([NewTopic(address.topic("nodes"), 1, 1, topic_configs=settings)])
    await admin.close()
    async with open_log(address, write=True) as log:
        await add_node(log, "n1")

        with pytest.raises(HeadraceError, match=r"refused a row of .*nodes: .*MessageSizeTooLarge"):
            await asyncio.wait_for(run_processor(address, log, BindLimiter()), 60)
    await soon(faust_has_stopped)


async def test_a_row_that_an_outage_lost_is_written_again(kafka_url, monkeypatch):
    address, lost, send = parse_address(kafka_url), [], AIOKafkaProducer.send

    async def lose_the_first_row(producer, topic, *arguments, **options):
        if lost or topic != address.topic("nodes"):
            return await send(producer, topic, *arguments, **options)
        lost.append(receipt := asyncio.get_running_loop().create_future())
        receipt.set_exception(RequestTimedOutError())
        return receipt

    monkeypatch.setattr(AIOKafkaProducer, "send", lose_the_first_row)
    async with open_log(address, write=True) as log:
        await add_node(log, "n1")

        async with background(run_processor(address, log, BindLimiter())):
            assert [*await soon(lambda: log.rows("nodes"))] == ["n1"]
    assert lost
    await soon(faust_has_stopped)


def test_a_reason_of_any_size_is_given_and_holds_up_no_other():
    sim = Simulation(Policy())
    # In JSON each of these takes six bytes.
    obstacle = Obstacle(reason="Malformed", detail="\x01" * 100_000)
    sim.create([pod(0, needs=Needs(obstacle=obstacle)), pod(1)])

    sim.schedule()

    long, plain = (each.message for each in sorted(sim.state.reports(), key=lambda r: r.pod))
    assert (len(long), plain) == (2003, "The cluster has no nodes")
