"""Binds for TKE, on the real API server and against an emulated gpu-manager."""

import asyncio
import time

import pytest

from headrace.kube.device_plugins import delivery
from headrace.kube.device_plugins.adapter import DEFAULT_AGENTS
from headrace_schemas.devices import Portion
from testbed.agents.tke import INDEXES, TIME, TkeAgent, tke_container, tke_pod
from testbed.commands import bind_pod, until_expiry
from testbed.manifests import pod
from testbed.notices import node_of
from tests.kube.device_plugins.deliveries import deliver


@pytest.fixture
def agent(api):
    agent = TkeAgent(api, cards=3)
    yield agent
    assert agent.violations == []


@pytest.fixture
def send(api, client):
    """Create a pod of one container, and deliver it on the given cards."""

    async def create_and_deliver(name, cores, *cards, annotations=None):
        manifest = tke_pod(name, cores)
        manifest["metadata"]["annotations"] = annotations
        portions = tuple(portion(card, min(cores, 100)) for card in cards)
        command = bind_pod(*api.create(manifest), dialect="tke", portions=portions)
        return await deliver(client, command, until_expiry(command), DEFAULT_AGENTS)

    return create_and_deliver


@pytest.fixture
def run(send, agent):
    async def deliver_and_admit(*pod, **fields):
        assert (await send(*pod, **fields)).type == "BindSucceeded"
        agent.step()

    return deliver_and_admit


@pytest.fixture
def waits(monkeypatch):
    """Set once a delivery has had to wait."""
    waited, pause = asyncio.Event(), delivery.pause
    monkeypatch.setattr(delivery, "pause", lambda started: waited.set() or pause(started))
    return waited


def portion(card, cores, container=0):
    mib = 4096 if cores < 100 else 16384
    return Portion(container=container, card=card, cores=cores, memory_mib=mib)


def annotations(api, name):
    return api.get("Pod", name)["metadata"]["annotations"]


def state(api, name):
    return api.get("Pod", name)["status"]["phase"], annotations(api, name)[f"{INDEXES}0"]


async def test_indexes_go_by_the_position_among_all_containers(api, client, agent):
    apps = [tke_container("logs"), tke_container("a", 60, 16), tke_container("b", 60, 16)]
    portions = portion(0, 60), portion(1, 60, container=1)
    command = bind_pod(*api.create(pod("train", containers=apps)), dialect="tke", portions=portions)
    before_ns = time.time_ns()

    await deliver(client, command, until_expiry(command), DEFAULT_AGENTS)

    written = annotations(api, "train")
    assert int(written.pop(TIME)) >= before_ns
    assert written == {
        f"{INDEXES}1": "0",
        f"{INDEXES}2": "1",
        "tencent.com/predicate-node": "n1",
        "tencent.com/gpu-assigned": "false",
    }
    agent.step()
    served = api.get("Pod", "train")
    assert served["status"]["phase"] == "Running"
    assert (
        await deliver(client, command, until_expiry(command), DEFAULT_AGENTS)
    ).type == "BindSucceeded"
    assert api.get("Pod", "train") == served


async def test_the_next_pod_waits_for_admission_but_not_for_the_image(api, send, agent, waits):
    agent.pulling.add("a")
    await send("a", 30, 0)
    second = asyncio.create_task(send("b", 30, 0))
    await waits.wait()
    assert node_of(api, "b") is None

    agent.step()
    await second
    agent.step()

    assert (state(api, "a"), state(api, "b")) == (("Pending", "0"), ("Running", "0"))


@pytest.mark.parametrize("rejected", [True, False])
async def test_another_schedulers_pod_is_waited_for(api, send, agent, waits, rejected):
    foreign = tke_pod("foreign", 80)
    foreign["spec"] |= {"nodeName": "n1", "schedulerName": "default-scheduler"}
    api.create(foreign, pod("no-gpu", gpus=0, nodeName="n1"))
    agent.rejects = {"foreign"} if rejected else set()
    ours = asyncio.create_task(send("ours", 80, 0 if rejected else 1))
    await waits.wait()

    agent.step()

    assert (await ours).type == "BindSucceeded"
    agent.step()


async def test_times_rise_even_after_a_binder_whose_clock_was_ahead(api, run, agent):
    await run("a", 30, 0)
    ahead_ns = time.time_ns() + 10**12
    agent.annotate(api.get("Pod", "a"), {TIME: str(ahead_ns)})

    await run("b", 30, 0)

    assert int(annotations(api, "b")[TIME]) > ahead_ns


async def test_the_agent_picks_once_an_ended_pod_has_overtaken_the_choice(api, run):
    await run("a", 80, 0)
    api.delete("Pod", "a")

    await run("b", 30, 1)

    assert state(api, "b") == ("Running", "0")


async def test_the_agents_own_indexes_count_for_an_exclusive_pod(api, run, send):
    await run("whole", 200, 0, 1)
    assert state(api, "whole") == ("Running", "1,2")

    await run("stale", 30, 2)
    assert state(api, "stale") == ("Running", "0")
    assert "no idle card" in (await send("another", 100, 0)).cause
    assert "no card with room" in (await send("large", 80, 0)).cause


async def test_the_agent_picks_while_an_exclusive_pod_has_not_shown_its_cards(api, run, agent):
    agent.pulling.add("whole")
    await run("whole", 200, 0, 1)

    await run("share", 30, 2)

    assert state(api, "share") == ("Running", "0")


@pytest.mark.parametrize("inherited", [None, {TIME: "1"}])
async def test_the_agent_picks_between_equally_full_cards(api, run, agent, inherited):
    await run("a", 60, 0)
    await run("b", 60, 1)
    agent.processes.update({0: 3, 1: 1})

    await run("c", 30, 0, annotations=inherited)

    assert state(api, "c") == ("Running", "1")


async def test_the_agent_picks_while_a_pod_is_terminating(api, run):
    await run("a", 80, 0)
    api.delete("Pod", "a", grace=30)

    await run("b", 30, 1)

    assert state(api, "b") == ("Running", "0")


async def test_a_node_that_lost_its_agent_fails_the_bind(api, send, agent):
    bare = {"tencent.com/vcuda-core": None, "tencent.com/vcuda-memory": None}
    status = {"status": {"capacity": bare, "allocatable": bare}}
    api.patch("Node", "n1", status, subresource="status")

    assert "no longer offers cards" in (await send("a", 30, 0)).cause
