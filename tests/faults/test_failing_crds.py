"""However a CRD fails, the other pods are scheduled, in every pool."""

import asyncio
from http import HTTPStatus

import pytest

from headrace.kube.api import ApiError
from headrace.pipeline.health import symptoms_of
from testbed.faults.api_client import SimulatedApi
from testbed.faults.api_server import CUSTOM_RESOURCES
from testbed.faults.world import simulate
from testbed.manifests import node, pod
from testbed.sharing import member, pod_group
from tests.faults.stories import events, told

A100 = {"kai.scheduler/node-pool": "a100"}
RESTRICTIONS = {"queuepolicies": "QueuePolicy", "reservations": "Reservation"}
CALLS = {
    "every call": lambda path: "/podgroups?" in path,
    "the watch": lambda path: "/podgroups?watch" in path,
    "the full list": lambda path: "/podgroups?limit=500" in path,
    "discovery": lambda path: path.endswith("/v2alpha2"),
}


@pytest.mark.parametrize("pools", [("default",), ("default", "a100")], ids=len)
@pytest.mark.parametrize("hangs", [False, True], ids=["fails", "hangs"])
@pytest.mark.parametrize("calls", CALLS)
def test_only_its_pods_wait_and_only_while_it_fails(monkeypatch, calls, hangs, pools):
    send, mended = SimulatedApi._send, asyncio.Event()

    async def failing(api, method, path, *others):
        if CALLS[calls](path) and not mended.is_set():
            if not hangs:
                raise ApiError("it is broken", HTTPStatus.INTERNAL_SERVER_ERROR)
            await mended.wait()
        return await send(api, method, path, *others)

    async def tell(world):
        labels = A100 if len(pools) > 1 else {}
        group = pod_group("g", None)
        group["metadata"]["labels"] = labels
        world.create(node("n1", labels=labels), group)
        world.start_all()
        await asyncio.sleep(5)
        world.create(member(pod("member"), "g"), pod("plain", labels=labels))

        for _ in range(300):
            await asyncio.sleep(0.1)
            assert all(world.state(pool).current for pool in pools)
        assert world.places() == {"member": None, "plain": "n1"}
        assert "PodGroup.scheduling.run.ai, which cannot be read" in told(world, "member")
        assert len([each for each in events(world, "WatchLost") if each.isolated]) == 1

        mended.set()
        await world.settle(limit_s=15)
        assert world.places() == {"member": "n1", "plain": "n1"}

    monkeypatch.setattr(SimulatedApi, "_send", failing)
    simulate(tell, pools=pools)


@pytest.mark.parametrize("resource", RESTRICTIONS)
@pytest.mark.parametrize("status", [HTTPStatus.INTERNAL_SERVER_ERROR, HTTPStatus.FORBIDDEN])
def test_all_wait_for_a_first_list_of_restrictions(monkeypatch, resource, status):
    send, mended = SimulatedApi._send, asyncio.Event()

    async def failing(api, method, path, *others):
        if f"/{resource}?" in path and not mended.is_set():
            raise ApiError("no list", status)
        return await send(api, method, path, *others)

    async def tell(world):
        world.create(node("n1"), pod("plain"))
        world.start_all()
        await asyncio.sleep(15)
        assert world.places() == {"plain": None}
        [symptom] = symptoms_of(world.state(), outcomes_at=0)
        assert f"no watch of {RESTRICTIONS[resource]}" in symptom.message

        mended.set()
        await world.settle(limit_s=30)
        assert world.places() == {"plain": "n1"}

    monkeypatch.setitem(CUSTOM_RESOURCES, "headrace.io/v1alpha1", resource)
    monkeypatch.setattr(SimulatedApi, "_send", failing)
    simulate(tell)
