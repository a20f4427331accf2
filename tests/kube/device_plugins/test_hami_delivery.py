"""Binds for HAMi, on the real API server and against an emulated device plugin."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from headrace.clock import now_ms
from headrace.core.table_rows import node_rows
from headrace.kube.api import connect
from headrace.kube.device_plugins.adapter import DEFAULT_AGENTS
from headrace.kube.device_plugins.hami_delivery import unlock_when_served
from headrace.kube.objects.nodes import read_node
from headrace.kube.objects.pods import read_pod
from headrace_schemas.devices import MigInstance, Portion
from testbed.agents.hami import (
    ALLOCATED,
    NODE,
    PHASE,
    TO_ALLOCATE,
    HamiAgent,
    hami_container,
    hami_pod,
)
from testbed.agents.hami_mig import INSTANCES, HamiMigAgent
from testbed.commands import LIFETIME_MS, bind_pod, until_expiry
from testbed.manifests import pod
from testbed.notices import node_of
from testbed.waiting import soon
from tests.core.fold.stories import cluster
from tests.kube.device_plugins.deliveries import deliver


@pytest.fixture
def agent(api):
    agent = HamiAgent(api)
    yield agent
    assert agent.violations == []


def share(container=0, card=0, mib=4096, cores=25, node="n1"):
    uuid = f"GPU-{node}-{card}"
    return Portion(container=container, card=card, card_id=uuid, memory_mib=mib, cores=cores)


def command_for(created, *portions, **fields):
    return bind_pod(created, dialect="hami", portions=portions or (share(),), **fields)


def ago(minutes):
    return (datetime.now(UTC) - timedelta(minutes=minutes)).strftime("%Y-%m-%dT%H:%M:%SZ")


async def send(client, command):
    return await deliver(client, command, until_expiry(command), DEFAULT_AGENTS)


@pytest.fixture
def impatient(monkeypatch):
    """The clock passes a command's expiry once it has paused a few times."""
    pauses = []

    async def pause(started):
        pauses.append(started)

    monkeypatch.setattr("headrace.kube.device_plugins.delivery.pause", pause)
    monkeypatch.setattr(
        "testbed.commands.now_ms", lambda: now_ms() + len(pauses) * LIFETIME_MS // 5
    )


async def test_each_container_gets_its_own_cards(api, client, agent):
    first = [hami_container("fetch", 0), hami_container("warm", 1, 8192, 50)]
    sidecar = hami_container("proxy", 1, 1024, 10, restartPolicy="Always")
    apps = [hami_container("logs", 0), hami_container("main", 2, 4096, 25)]
    (train,) = api.create(pod("train", initContainers=[*first, sidecar], containers=apps))
    portions = share(0, 1, 8192, 50), share(1, 0, 1024, 10), share(2, 0), share(2, 1)

    assert (await send(client, command_for(train, *portions))).type == "BindSucceeded"

    annotations = api.get("Pod", "train")["metadata"]["annotations"]
    assert annotations[TO_ALLOCATE] == annotations[ALLOCATED]
    assert annotations[ALLOCATED] == (
        ";GPU-n1-1,NVIDIA,8192,50:;GPU-n1-0,NVIDIA,1024,10:;;"
        "GPU-n1-0,NVIDIA,4096,25:GPU-n1-1,NVIDIA,4096,25:;"
    )
    assert agent.lock.endswith("Z,default,train")
    agent.step()
    assert (api.get("Pod", "train")["status"]["phase"], agent.lock) == ("Running", None)


async def test_the_emulated_plugin_makes_each_instance_once_and_where_it_is_told(api, client):
    agent = HamiMigAgent(api)
    apps = [hami_container("logs", 0), hami_container("main", 2, 4096)]
    two, overlapping = api.create(pod("two", containers=apps), hami_pod("overlapping"))

    def at(start):
        instance = MigInstance(profile="1g.5gb", start=start, size=1)
        return share(mib=4864, cores=15).model_copy(update={"instance": instance})

    await send(client, command_for(two, at(6), at(5)))
    written = api.get("Pod", "two")["metadata"]["annotations"]
    agent.step()

    entry = '"gpuUUID":"GPU-n1-0","profile":"1g.5gb","placement":{"start":%d,"size":1}}'
    assert written[INSTANCES] == (
        f'[{{"containerIndex":1,"deviceIndex":0,{entry % 6},'
        f'{{"containerIndex":1,"deviceIndex":1,{entry % 5}]'
    )
    assert written[ALLOCATED] == ";GPU-n1-0,NVIDIA,4864,15:GPU-n1-0,NVIDIA,4864,15:;"
    assert (api.get("Pod", "two")["status"]["phase"], agent.violations) == ("Running", [])
    await send(client, command_for(overlapping, at(5)))
    agent.step()
    assert api.get("Pod", "overlapping")["status"]["phase"] == "Failed"


async def test_decided_instances_are_made_by_the_emulated_plugin_and_read_back(api, client):
    agent = HamiMigAgent(api, cards=2)
    init = [
        hami_container("warm", 1, 12288),
        hami_container("proxy", 1, 1024, restartPolicy="Always"),
    ]
    apps = [hami_container("logs", 0), hami_container("main", 2, 4096)]
    staged = pod("staged", initContainers=init, containers=apps)
    api.create(staged, hami_pod("small"), hami_pod("large", mib=16384), ordered=True)

    def as_listed():
        pods = (read_pod(each)[0] for each in api.list("Pod"))
        return cluster(read_node(api.get("Node", "n1"))[0], *pods)

    decided = as_listed()
    for bind in decided.reserve():
        await send(client, command_for(api.get("Pod", bind.pod.partition("/")[2]), *bind.portions))
        agent.step()

    assert agent.violations == []
    assert [each["status"]["phase"] for each in api.list("Pod")] == ["Running"] * 3
    # The init container's instance passes to the main container.
    assert sorted(profile for _, profile, *_ in agent.instances) == ["1g.5gb"] * 3 + ["3g.20gb"] * 2
    cards = node_rows(as_listed().state)["n1"].cards
    assert cards == node_rows(decided.state)["n1"].cards
    held = {(c.id, each.profile, each.start, each.size) for c in cards for each in c.instances}
    assert held == agent.instances.keys()


async def test_instances_that_came_with_the_manifest_are_blanked(api, client, agent):
    copied = hami_pod("copied")
    copied["metadata"]["annotations"] = {INSTANCES: '[{"gpuUUID":"GPU-n1-0"}]'}

    await send(client, command_for(*api.create(copied)))

    assert api.get("Pod", "copied")["metadata"]["annotations"][INSTANCES] == "[]"


async def test_a_command_that_is_read_again_writes_nothing(api, client, agent):
    command = command_for(*api.create(hami_pod("train")))
    await send(client, command)
    agent.step()
    before = api.list("Pod"), api.list("Node")

    assert (await send(client, command)).type == "BindSucceeded"
    await unlock_when_served(client, command)

    assert (api.list("Pod"), api.list("Node")) == before


@pytest.mark.parametrize("age", [1, 60, None])
async def test_a_pod_in_flight_is_waited_for_whatever_the_lock_says(
    api, client, agent, impatient, age
):
    first, second = api.create(hami_pod("a"), hami_pod("b"))
    await send(client, command_for(first))
    agent.lock = lock = age and f"{ago(age)},default,a"

    assert "device plugin to serve default/a" in (await send(client, command_for(second))).cause

    assert (agent.lock, node_of(api, "b")) == (lock, None)
    assert NODE not in api.get("Pod", "b")["metadata"].get("labels", {})


def reject(api, agent):
    agent.rejects.add("a")
    agent.step()


def replace(api, agent):
    api.delete("Pod", "a")
    api.create(hami_pod("a"))


def move(api, agent):
    api.delete("Pod", "a")
    api.create(pod("a", nodeName="n2"))


ENDINGS = {
    "rejected": reject,
    "gone": lambda api, agent: api.delete("Pod", "a"),
    "namesake": replace,
    "elsewhere": move,
    "succeeded": lambda api, agent: api.patch(
        "Pod", "a", {"status": {"phase": "Succeeded"}}, subresource="status"
    ),
    "allocated": lambda api, agent: agent.annotate(api.get("Pod", "a"), {PHASE: "success"}),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("wanted", [True, False])
async def test_a_lock_that_its_pod_cannot_use_is_freed(api, client, agent, ending, wanted):
    first, second = map(command_for, api.create(hami_pod("a"), hami_pod("b")))
    await send(client, first)
    waiting = asyncio.create_task(
        send(client, second) if wanted else unlock_when_served(client, first)
    )

    ENDINGS[ending](api, agent)

    await waiting
    assert agent.lock.endswith(",default,b") if wanted else agent.lock is None


async def test_the_plugins_own_failure_leaves_the_node_open(api, client, agent):
    agent.fails.add("a")
    for each in api.create(hami_pod("a"), hami_pod("b")):
        await send(client, command_for(each))
        agent.step()

    assert [each["status"]["phase"] for each in api.list("Pod")] == ["Failed", "Running"]


def foreign_pod(api):
    """As HAMi's own scheduler leaves it between the lock and the Binding."""
    foreign = pod("foreign", scheduler="hami-scheduler")
    foreign["metadata"]["annotations"] = {NODE: "n1"}
    api.create(foreign)


@pytest.mark.parametrize(
    ("holder", "cause"), [(",default,foreign", "default/foreign holds"), ("", "names no pod")]
)
async def test_a_live_lock_is_waited_for_and_left_alone(
    api, client, agent, impatient, holder, cause
):
    foreign_pod(api)
    agent.lock = lock = ago(1) + holder

    assert cause in (await send(client, command_for(*api.create(hami_pod("train"))))).cause

    assert agent.lock == lock


async def test_lapsed_and_garbled_locks_are_replaced(api, client, agent):
    foreign_pod(api)
    lapsed = [f"{ago(6)},default,foreign", ago(6), ago(-60)]
    garbled = ["", "yesterday", f"{ago(1)},default", ago(1)[:-1], f"{ago(1)},a,b,c"]
    for number, lock in enumerate(lapsed + garbled):
        agent.lock = lock
        await send(client, command_for(*api.create(hami_pod(f"p{number}"))))
        assert agent.lock.endswith(f",default,p{number}"), lock
        api.delete("Pod", f"p{number}")


async def test_a_binder_that_slept_through_its_lock_takes_it_again(api, client, agent):
    first, second = api.create(hami_pod("a"), hami_pod("b"))
    sleeper, asleep, wake = client.limited(1), asyncio.Event(), asyncio.Event()
    statuses = []

    async def late_post(path, body):
        asleep.set()
        await wake.wait()
        reply = await client.post(path, body)
        statuses.append(reply.status)
        return reply

    sleeper.post = late_post
    late = asyncio.create_task(send(sleeper, command_for(first)))
    await asleep.wait()
    agent.lock = f"{ago(6)},default,a"
    await send(client, command_for(second, share(card=1)))

    wake.set()
    assert await soon(lambda: statuses) == [409]
    agent.step()
    assert (await late).type == "BindSucceeded"
    agent.step()

    cards = {name: grant["main"]["shares"][0][0] for name, grant in agent.grants.items()}
    assert cards == {"a": "GPU-n1-0", "b": "GPU-n1-1"}


async def test_a_bind_that_is_refused_releases_the_lock(api, client, agent):
    gated = hami_pod("train")
    gated["spec"]["schedulingGates"] = [{"name": "later"}]

    assert "schedulingGates" in (await send(client, command_for(*api.create(gated)))).cause

    metadata = api.get("Pod", "train")["metadata"]
    assert agent.lock is None
    assert [*metadata["annotations"], *metadata.get("labels", ())] == ["headrace.io/revoked"]


@pytest.mark.parametrize(
    ("portions", "node", "cause"),
    [
        ((share(), share(card=1)), "n1", "not those that the containers ask for"),
        ((Portion(card=0),), "n1", "UUIDs"),
        ((share(),), "n2", "the node n2 is gone"),
    ],
)
async def test_what_the_plugin_would_fail_is_not_bound(api, client, agent, portions, node, cause):
    command = command_for(*api.create(hami_pod("train")), *portions, node=node)

    assert cause in (await send(client, command)).cause
    assert (node_of(api, "train"), agent.lock) == (None, None)


async def test_a_node_whose_name_is_too_long_for_a_label_takes_pods(api, client):
    name = "n" * 60 + ".example"
    api.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})

    await send(client, command_for(*api.create(hami_pod("train")), node=name))

    assert node_of(api, "train") == name


async def test_a_missing_permission_fails_the_bind_and_is_named(api, plane, agent):
    # This user may bind pods and write their status, but not patch nodes.
    async with connect(str(plane.kubeconfig_for("system:kube-scheduler")), None) as client:
        outcome = await send(client, command_for(*api.create(hami_pod("train"))))

    assert 'cannot patch resource "nodes"' in outcome.cause
    assert node_of(api, "train") is None
