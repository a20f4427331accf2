"""Reservation pods go with their last sharer, and come back if they are lost under one."""

import asyncio

import pytest
from structlog.testing import capture_logs

from headrace.kube.api import ApiError, connect
from headrace.kube.device_plugins.adapter import DEFAULT_AGENTS
from headrace.kube.device_plugins.reservation_sweeper import _Sweeper, sweep_forever
from headrace.pipeline.concurrency import KeyedLocks
from testbed.agents.nvidia import reservations
from testbed.manifests import grant, pod
from testbed.waiting import background, soon

NAMESPACE = DEFAULT_AGENTS.reservation_namespace
WATCHER = {
    "apiVersion": "rbac.authorization.k8s.io/v1",
    "kind": "ClusterRole",
    "metadata": {"name": "pod-watcher"},
    "rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}],
}


@pytest.fixture
def turns():
    return KeyedLocks()


@pytest.fixture
def sweeper(client, turns):
    return lambda: background(sweep_forever(client, DEFAULT_AGENTS, turns.lock))


@pytest.fixture
def calls(monkeypatch):
    """Records the requests that a client makes from now on."""

    def record(client):
        made, request = [], client.transport.request

        async def recorded(method, url, **details):
            made.append(f"{method} {url}")
            return await request(method, url, **details)

        monkeypatch.setattr(client.transport, "request", recorded)
        return made

    return record


def end(api, name, phase, namespace="default"):
    api.patch("Pod", name, {"status": {"phase": phase}}, namespace, "status")


def unreserved(api, name):
    conditions = api.get("Pod", name)["status"].get("conditions", ())
    return {each["type"]: each["status"] for each in conditions}.get("headrace.io/GpuUnreserved")


async def test_a_reservation_goes_with_its_last_sharer(api, n1, share, sweeper):
    for name, card in (("a", 0), ("b", 0), ("c", 1), ("d", 2)):
        await share(name, card)
    await soon(lambda: n1.cards_of("d"))
    api.patch("Pod", "b", {"metadata": {"finalizers": ["test/slow"]}})
    api.delete("Pod", "d")

    async with sweeper():
        await soon(lambda: reservations(api).keys() == {0, 1})
        api.delete("Pod", "a")
        api.delete("Pod", "b", grace=30)
        end(api, "c", "Succeeded")
        await soon(lambda: reservations(api).keys() == {0})

        api.patch("Pod", "b", {"metadata": {"finalizers": None}})
        await soon(lambda: reservations(api) == {})


async def test_a_reservation_is_safe_during_the_turn_of_its_bind(api, n1, share, sweeper, turns):
    async with sweeper():
        async with turns.lock("n1"):
            n1.paused = True
            bind = asyncio.create_task(share("a", 0))
            first = (await soon(lambda: reservations(api)))[0]["metadata"]["uid"]
            n1.paused = False
            await bind
        await soon(lambda: n1.cards_of("a"))

        async with turns.lock("n1"):
            assert reservations(api)[0]["metadata"]["uid"] == first


async def test_lost_reservations_are_made_again_whichever_gpu_comes_first(api, n1, share, sweeper):
    await share("a", 0)
    await share("b", 1)
    await soon(lambda: n1.cards_of("b"))
    first, second, spare = n1.preference
    n1.preference = [second, first, spare]
    evicted, deleted = (reservations(api)[card]["metadata"]["name"] for card in (0, 1))
    end(api, evicted, "Failed", NAMESPACE)
    api.delete("Pod", deleted, NAMESPACE)

    def held():
        return {
            card: n1.cards_of(each["metadata"]["name"], "hold")
            for card, each in reservations(api).items()
            if each["status"]["phase"] == "Running"
        }

    async with sweeper():
        await soon(lambda: held() == {0: [first], 1: [second]})
        api.create(pod("whole", nodeName="n1"))
        assert await soon(lambda: n1.cards_of("whole")) == [spare]
    assert unreserved(api, "a") is unreserved(api, "b") is None


async def test_sharers_are_warned_until_their_card_is_reserved_again(
    api, n1, share, sweeper, monkeypatch
):
    monkeypatch.setattr("headrace.kube.device_plugins.reservation_sweeper.RETRY_S", 0.5)
    await share("a", 0)
    await soon(lambda: n1.cards_of("a"))
    api.delete("Pod", reservations(api)[0]["metadata"]["name"], NAMESPACE)
    api.create(pod("theirs", nodeName="n1"))
    assert await soon(lambda: n1.cards_of("theirs")) == n1.cards_of("a")
    assert "both shared and used whole" in await soon(lambda: n1.violations and n1.violations.pop())

    with capture_logs() as logs:
        async with sweeper():
            await soon(lambda: unreserved(api, "a") == "True")
            api.delete("Pod", "theirs")
            await soon(lambda: unreserved(api, "a") == "False")

    assert n1.cards_of(reservations(api)[0]["metadata"]["name"], "hold") == n1.cards_of("a")
    assert ["default/a"] in [each.get("pods") for each in logs if each["log_level"] == "warning"]


async def test_annotations_alone_neither_get_a_reservation_nor_lose_one(api, n1, share, sweeper):
    await share("a", 0)
    await share("b", 1)
    await soon(lambda: n1.cards_of("b"))
    before = {card: each["metadata"]["uid"] for card, each in reservations(api).items()}
    claims = {"headrace.io/gpu-cards": "0,2", "headrace.io/gpu-uuids": "GPU-0,GPU-2"}
    copy = pod("copy", gpus=0, nodeName="n1", labels={"headrace.io/gpu-fractions": "1"})
    copy["metadata"]["annotations"] = claims
    api.create(copy)
    api.patch("Pod", "a", {"metadata": {"annotations": dict.fromkeys(claims)}})

    async with sweeper():
        api.delete("Pod", "b")
        await soon(lambda: 1 not in reservations(api))

    assert {card: each["metadata"]["uid"] for card, each in reservations(api).items()} == {
        0: before[0]
    }
    assert unreserved(api, "copy") is None


async def test_a_sharer_with_no_record_gets_one_while_its_card_is_reserved(api, n1, share, sweeper):
    def record():
        conditions = api.get("Pod", "a")["status"].get("conditions") or ()
        return [each["message"] for each in conditions if each["type"] == "headrace.io/GpuGranted"]

    await share("a", 0)
    await soon(lambda: n1.cards_of("a"))
    at_the_bind = record()
    api.patch("Pod", "a", {"status": {"conditions": None}}, "default", "status")
    assert record() == []

    async with sweeper():
        assert await soon(record) == at_the_bind


async def test_other_pods_cost_it_no_calls(api, client, n1, sweeper, calls):
    made = calls(client)

    async with sweeper():
        await soon(lambda: len(made) == 2)
        api.create(pod("whole", nodeName="n1"))
        await soon(lambda: n1.cards_of("whole"))

    assert ["watch=1" in each for each in made] == [False, True]


async def test_once_refused_it_waits_quietly_for_permission(api, plane, turns, calls, monkeypatch):
    monkeypatch.setattr("headrace.kube.device_plugins.reservation_sweeper.RETRY_S", 0.03)
    granted = WATCHER, grant("nobody", "pod-watcher")

    async with connect(str(plane.kubeconfig_for("nobody")), None) as nobody:
        made = calls(nobody)
        with capture_logs() as logs:
            async with background(sweep_forever(nobody, DEFAULT_AGENTS, turns.lock)):
                await soon(lambda: len(made) > 4)
                assert (sum("/pods" in each for each in made), logs) == (1, [])

                api.create(*granted)
                try:
                    await soon(lambda: any("watch=1" in each for each in made))
                finally:
                    for each in granted:
                        api.delete(each["kind"], each["metadata"]["name"])


async def test_it_stops_though_news_comes_in_the_same_moment(monkeypatch):
    attempts = []

    def refused(node):
        attempts.append(node)
        raise ApiError("forbidden", 403)

    monkeypatch.setattr(_Sweeper, "_is_out_of_step", lambda self, node: len(attempts) < 2)

    with pytest.raises(ExceptionGroup):  # noqa: PT012
        async with asyncio.TaskGroup() as tasks:
            sweeper = _Sweeper(None, DEFAULT_AGENTS, refused, tasks)
            sweeper._consider("n1")
            await soon(lambda: attempts)
            sweeper._consider("n1")
            raise RuntimeError("the binder stops")

    assert attempts == ["n1"]
