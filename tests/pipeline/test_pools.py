"""Two node pools and two replicas, on real Kafka and the real API server."""

import asyncio
from functools import partial

from headrace.kube.objects.metadata import POOL_LABEL
from headrace.log.address import parse_address
from headrace.log.interface import Message
from headrace.log.opening import open_log
from headrace.pipeline.allocator import Allocator
from headrace.pipeline.follower import Follower
from headrace.pipeline.informer.pool_writer import claim_epoch
from headrace.pipeline.informer.role import Informer
from headrace_schemas.events import Policy
from testbed.headrace_run import headrace_run, pools_of, report, stop_cleanly, table
from testbed.manifests import GPU, node, pod
from testbed.notices import events, node_of, told
from testbed.placement import Placement
from testbed.sharing import install_crds, member, pod_group, queue
from testbed.waiting import background, eventually, soon
from tests.pipeline.roles import run_binder

POOLS = ("default", "a100")
A100 = {POOL_LABEL: "a100"}
FAST = A100 | {"kai.scheduler/queue": "fast"}


def in_a100(item):
    item["metadata"]["labels"] = A100
    return item


def status(api, kind, name):
    return api.get(kind, name).get("status", {})


def test_two_workers_share_the_pools_until_one_is_killed(api, kubeconfig, tmp_path, kafka_url):
    install_crds(api)
    api.create(node("plain", gpus=2), node("fast", gpus=2, labels=A100))
    api.create(queue("default-queue"), in_a100(queue("fast")), in_a100(pod_group("big", "fast")))
    api.create(pod("a"), pod("b", labels=FAST), member(pod("huge", gpus=4), "big"))
    options = ("--pools", ",".join(POOLS))
    with headrace_run(kafka_url, kubeconfig, tmp_path, options=options) as (first,):
        first.wait_until(lambda: "binder is active" in first.output())
        with headrace_run(kafka_url, kubeconfig, tmp_path, options=options) as (second,):
            second.wait_until(lambda: len(pools_of(first)) == len(pools_of(second)) == 1, 120)
            api.create(pod("lost", labels={POOL_LABEL: "h100"}))
            eventually(lambda: told(api, "lost", 'node pool "h100", which is not served'))
            assert (node_of(api, "a"), node_of(api, "b")) == ("plain", "fast")
            assert "informer is active" not in second.output()
            assert "binder is active" not in second.output()

            first.kill()
            api.create(pod("c"), pod("d", labels=FAST), pod("e", labels=FAST), ordered=True)

            second.wait_until(lambda: node_of(api, "c") and told(api, "e", "insufficient"), 120)
            assert pools_of(second) == set(POOLS)
            for name in ("default-queue", "fast"):
                eventually(
                    lambda n=name: status(api, "Queue", n).get("allocated", {}).get(GPU) == "2"
                )
            waits = eventually(lambda: status(api, "PodGroup", "big").get("schedulingConditions"))
            assert [each["nodePool"] for each in waits] == ["a100"]
            stop_cleanly(second)

    assert (node_of(api, "c"), node_of(api, "d")) == ("plain", "fast")
    assert Placement(api).overcommitted() == []
    assert len(events(api, "d", "Scheduled")) == 1
    leases = [each for each in api.list("Lease") if each["metadata"]["name"][:17] in kafka_url]
    assert [each["spec"]["holderIdentity"] for each in leases] == ["", ""]
    for pool, rows in zip(POOLS, (["default-queue"], ["fast"]), strict=True):
        assert [*table(kafka_url, "queues", pool)] == rows
        assert report("replay", kafka_url, "--pool", pool)["diverged"] == 0
        assert report("audit", kafka_url, "--pool", pool)["violations"] == []


def test_a_standby_that_missed_a_new_pool_does_not_take_over(api, kubeconfig, tmp_path, kafka_url):
    async def add_pool():
        async with open_log(parse_address(kafka_url), write=True, pools=POOLS):
            pass

    informer = partial(headrace_run, kafka_url, kubeconfig, tmp_path, "informer")
    with informer() as (first,):
        first.wait_until(lambda: "informer is active" in first.output())
        with informer(options=("--pools", "default")) as (standby,):
            standby.wait_until(lambda: "standing by" in standby.output())
            asyncio.run(add_pool())

            stop_cleanly(first)

            assert standby.wait(60) == 2
    assert "the log's pools are default,a100" in standby.output()
    assert "informer is active" not in standby.output()


async def test_a_node_changes_pool_with_a_bind_in_flight(api, client, kafka_url):
    api.create(node("n1", gpus=2), pod("old"), pod("new1", labels=A100), pod("new2", labels=A100))
    async with open_log(parse_address(kafka_url), write=True, pools=POOLS) as log:
        logs = [log.pool(name) for name in POOLS]
        followers = [Follower(each) for each in logs]

        async def described():
            """The pool that each pool's log gives the node, if the log has it."""
            for follower in followers:
                await follower.catch_up()
            nodes = [follower.state.nodes.get("n1") for follower in followers]
            return [host and host.object and (host.object.pool or "open") for host in nodes]

        async def is_closed():
            return await described() == ["a100", None] and followers[0].state.current

        async def has_moved():
            return await described() == [None, "open"]

        async with background(*(Allocator(each).own() for each in logs)):
            async with background(Informer(client, log, Policy()).serve()):
                await soon(lambda: reserves(followers[0], "default/old"))
                api.patch("Node", "n1", {"metadata": {"labels": A100}})
                await soon(is_closed)

            async with background(Informer(client, log, Policy()).serve()):
                await soon(is_closed)
                async with background(*(run_binder(client, each) for each in logs)):
                    await soon(has_moved)
                    await soon(lambda: Placement(api).bound == 2)

    assert (node_of(api, "old"), Placement(api).overcommitted()) == (None, [])
    for pool in POOLS:
        assert report("replay", kafka_url, "--pool", pool)["diverged"] == 0
        assert report("audit", kafka_url, "--pool", pool)["violations"] == []


async def test_an_old_pools_late_reason_leaves_the_new_pools_in_place(api, client, kafka_url):
    api.create(node("plain", unschedulable=True), node("fast", gpus=1, labels=A100))
    api.create(pod("big", gpus=2))
    async with open_log(parse_address(kafka_url), write=True, pools=POOLS) as log:
        old, new = (log.pool(name) for name in POOLS)
        informer = Informer(client, log, Policy())
        async with background(informer.serve(), Allocator(old).own(), Allocator(new).own()):
            await soon(old.commands.end)
            (late,) = [Message(e.type, e.value) async for e in old.commands.read(0, 1)]
            api.patch("Pod", "big", {"metadata": {"labels": A100}})
            async with background(run_binder(client, new)):
                await soon(lambda: told(api, "big", "insufficient GPUs"))

        await old.commit_binder_position(offset := await old.commands.append([late]))

        async def is_done():
            return await old.binder_position() > offset

        async with background(run_binder(client, old)):
            await soon(is_done)

    assert told(api, "big", "insufficient GPUs")


async def test_an_informer_that_is_fenced_in_one_pool_writes_to_none(api, client, kafka_url):
    api.create(node("n1"))
    async with open_log(parse_address(kafka_url), write=True, pools=POOLS) as log:
        informer = Informer(client, log, Policy())
        await informer.claim()
        await claim_epoch(log.pool("a100").history, "a100")

        await informer.serve()

        assert await log.history.end() == 1


async def reserves(follower, key):
    await follower.catch_up()
    return key in follower.state.outstanding
