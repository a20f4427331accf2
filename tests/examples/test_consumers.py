"""The example consumers, on tables that the real processor writes to a real broker."""

import asyncio
import json
import sys

import pytest
from aiokafka import AIOKafkaConsumer

import headrace
from examples.consumers import chargeback, queue_shares
from headrace.core.engine.decide import decide
from headrace.core.table_rows import queue_rows
from headrace.log.address import parse_address
from headrace.log.interface import Message
from headrace.log.opening import open_log
from headrace.pipeline.concurrency import BindLimiter
from headrace.pipeline.faust_apps import run_processor
from headrace.simulation.cluster import Simulation
from headrace_schemas import (
    Allowance,
    Card,
    Claimed,
    GpuRequest,
    Membership,
    Needs,
    Node,
    Pod,
    Policy,
    Queue,
    Slice,
    Wishes,
)
from testbed.waiting import background, soon
from tests.pipeline.faust_threads import faust_has_stopped

SHARE = GpuRequest(count=1, milli=250)
MIG = "nvidia.com/mig-3g.20gb"
MIG_NODE = Node(name="n2", uid="n2", allocatable={"pods": 9, MIG: 2}, slice_milli={MIG: 429})
PLENTY = Allowance(quota=-1, limit=-1)
NODE = Node(name="n1", uid="n1", allocatable={"pods": 9}, cards=(Card(),) * 4)


def queue(name, gpus):
    gpu = Allowance(quota=gpus * 1000, limit=-1)
    return Queue(name=name, uid=name, gpu=gpu, cpu=PLENTY, memory=PLENTY)


def pod(name, **needs):
    return Pod(
        namespace="ns",
        name=name,
        uid=name,
        scheduler_name="headrace",
        membership=Membership(wishes=Wishes(queue="team")),
        needs=Needs(**needs),
    )


def story(sim):
    """Pauses after each step that the table should show."""
    never = pod("never", gpus=GpuRequest(count=1))
    sim.create([NODE, queue("team", 3), queue("gone", 1), never])
    fenced = Message.of(decide(sim.state))
    sim.append(Message.of(Claimed(role="allocator", owner="next")))
    assert sim.append(fenced).rejection
    overtaken = Message.of(decide(sim.state))
    sim.create([NODE])
    assert sim.append(overtaken).refused_groups
    assert sim.append(overtaken).rejection
    yield
    assert sim.reserve()
    yield
    sim.delete([never, queue("gone", 1)])
    whole, share = pod("whole", gpus=GpuRequest(count=2)), pod("share", gpus=SHARE)
    sliced = pod("slice", requests={MIG: 1}, slices=(Slice(resource=MIG, count=1),))
    sim.create([MIG_NODE, whole, share, sliced])
    assert len(sim.schedule()) == 3
    yield
    sim.now_ms += 2 * 3_600_000
    sim.delete([whole, sliced])
    sim.create([share.model_copy(update={"node": "n1", "phase": "Succeeded"})])
    sim.create([pod("last", gpus=GpuRequest(count=1))])
    sim.schedule()
    yield


async def test_examples_read_what_took_effect(kafka_url, monkeypatch, capsys):
    monkeypatch.setattr("headrace.pipeline.processor.WRITE_INTERVAL_S", 0)
    address, sim = parse_address(kafka_url), Simulation(Policy(), keep_log=True)
    monkeypatch.setattr(sys, "argv", ["example", address.servers[0], address.prefix])

    async def tables_are_current():
        jobs, queues = await log.rows("jobs"), await log.rows("queues")
        stages = {key: json.loads(row)["pods"][0]["stage"] for key, row in jobs.items()}
        used = {name: json.loads(row)["allocated"]["gpu"] for name, row in queues.items()}
        return (stages, used) == (
            {key: each.stage for key, each in sim.state.pods.items()},
            {name: row.allocated.gpu for name, row in queue_rows(sim.state).items()},
        )

    async with (
        open_log(address, write=True) as log,
        background(run_processor(address, log, BindLimiter())),
    ):
        for _ in story(sim):
            await log.history.append(sim.log[await log.history.end() :])
            await soon(tables_are_current)
    await soon(faust_has_stopped)
    # Another processor folds the same records, and publishes only what is new.
    async with (
        open_log(address, write=True) as log,
        background(run_processor(address, log, BindLimiter())),
    ):
        sim.now_ms += 3_600_000
        sim.delete([pod("last")])
        await log.history.append(sim.log[await log.history.end() :])
        await soon(tables_are_current)
        runs = [json.loads(each.value) async for each in log.runs.read(0, await log.runs.end())]
    await soon(faust_has_stopped)
    assert [(run["job"], run["ending"]) for run in runs] == [
        ("ns/never", "Deleted"),
        ("ns/slice", "Deleted"),
        ("ns/whole", "Deleted"),
        ("ns/share", "Succeeded"),
        ("ns/last", "Deleted"),
    ]
    capsys.readouterr()

    async with AIOKafkaConsumer(
        address.topic("jobs"), bootstrap_servers=address.servers[0], auto_offset_reset="earliest"
    ) as consumer:
        assert (await consumer.getone()).headers == (("type", b"JobRow"),)

    await queue_shares.main()
    assert capsys.readouterr().out.split()[5:] == ["team", "0", "0", "3"]

    lines = []
    async with background(chargeback.main()):
        await soon(lambda: lines.extend(capsys.readouterr().out.splitlines()) or len(lines) >= 5)
    hours = {charge["job"]: charge["gpu_hours"] for charge in map(json.loads, lines)}
    assert hours == {"ns/never": 0, "ns/whole": 4, "ns/share": 0.5, "ns/slice": 0.858, "ns/last": 1}
    billed = await asyncio.to_thread(lambda: headrace.open_log(kafka_url).usage())
    assert billed[0]["gpu_hours"] == pytest.approx(sum(hours.values()))
