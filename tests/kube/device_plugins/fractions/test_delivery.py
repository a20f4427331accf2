"""Fraction binds on the real API server, against the emulated plugin."""

import asyncio

import pytest

from headrace.kube.device_plugins.adapter import DEFAULT_AGENTS, AgentSettings
from headrace_schemas.events import BindFailed, BindSucceeded
from testbed.admission import REFUSAL, refusing_binds
from testbed.agents.nvidia import fraction_pod, reservations
from testbed.chart import ensure_namespace
from testbed.commands import until_expiry
from testbed.manifests import pod
from testbed.notices import node_of
from testbed.waiting import soon
from tests.kube.device_plugins import deliveries

NAMESPACE = DEFAULT_AGENTS.reservation_namespace
TIMEOUT = "headrace.kube.device_plugins.reservation_pods.REPORT_TIMEOUT_MS"


async def deliver(client, command, agents):
    return await deliveries.deliver(client, command, until_expiry(command), agents)


def metadata(api, name):
    return api.get("Pod", name)["metadata"]


def granted(api, name):
    conditions = api.get("Pod", name)["status"].get("conditions", ())
    return any(each["type"] == "headrace.io/GpuGranted" for each in conditions)


def kai_reservation(api, group, uuid):
    ensure_namespace(api, "kai-resource-reservation")
    holder = pod(group, namespace="kai-resource-reservation", nodeName="n1")
    holder["spec"]["containers"][0]["command"] = ["sleep", "infinity"]
    holder["metadata"]["labels"] = {"runai-gpu-group": group}
    holder["metadata"]["annotations"] = {"run.ai/reserve_for_gpu_index": uuid}
    api.create(holder)


async def test_sharers_get_the_gpu_that_the_kubelet_gave_their_reservation(api, n1, share):
    by_memory = fraction_pod("b", {"gpu-memory": "9999"})

    await share("a", 0)
    await share("b", 0, manifest=by_memory)
    await share("pair", 0, 2, manifest=fraction_pod("pair", {
        "gpu-fraction": "0.25", "gpu-fraction-num-devices": "2",
    }))  # fmt: skip

    first, second, _ = n1.preference
    assert await soon(lambda: n1.cards_of("pair")) == [first, second]
    assert n1.cards_of("a") == n1.cards_of("b") == [first]
    portions = [n1.environments[name]["main"]["GPU_PORTION"] for name in ("a", "b", "pair")]
    assert portions == ["0.5", "0.249", "0.25"]
    assert metadata(api, "pair")["annotations"]["headrace.io/gpu-cards"] == "0,2"
    assert "headrace.io/gpu-groups" not in metadata(api, "pair")["annotations"]
    assert reservations(api).keys() == {0, 2}
    spec = reservations(api)[0]["spec"]
    assert (spec["schedulerName"], spec["automountServiceAccountToken"]) == (
        "default-scheduler",
        False,
    )


async def test_two_binders_with_one_command_take_one_gpu(api, client, n1, command_for):
    command = command_for("a", 1)

    outcomes = await asyncio.gather(*(deliver(client, command, DEFAULT_AGENTS) for _ in "12"))
    late = command.model_copy(update={"expires_ms": 0})
    outcomes.append(await deliver(client, late, DEFAULT_AGENTS))

    assert {type(each) for each in outcomes} == {BindSucceeded}
    assert len(api.list("Pod")) == 2


@pytest.mark.parametrize("env", [[], [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]])
async def test_a_pod_that_would_not_get_its_card_is_told_how_to(api, n1, share, env):
    manifest = fraction_pod("a", {"gpu-fraction": "0.5"})
    container = manifest["spec"]["containers"][0]
    container["env"] = container["env"] + env if env else []

    outcome = await share("a", 0, manifest=manifest)

    assert 'container "main" would not get its GPU. Install `headrace webhook`' in outcome.cause
    assert (node_of(api, "a"), n1.grants) == (None, {})


@pytest.mark.parametrize(
    ("switch", "cause"),
    [
        ("paused", "did not report its GPU in time"),
        ("broken_driver", 'it said "NVIDIA-SMI has failed" instead of one GPU\'s UUID'),
    ],
)
async def test_a_reservation_that_does_not_report_fails_the_bind_for_good(
    api, client, n1, command_for, monkeypatch, switch, cause
):
    setattr(n1, switch, True)
    if n1.paused:
        monkeypatch.setattr(TIMEOUT, 100)
    command = command_for("a", 0)

    assert cause in (await deliver(client, command, DEFAULT_AGENTS)).cause
    assert (reservations(api), metadata(api, "a").get("labels")) == ({}, None)

    setattr(n1, switch, False)
    assert "revoked" in (await deliver(client, command, DEFAULT_AGENTS)).cause


async def test_a_reservation_that_the_kubelet_rejects_fails_the_bind(api, n1, share):
    api.create(pod("hog", gpus=2, nodeName="n1"))
    await soon(lambda: n1.cards_of("hog"))

    outcome = await share("pair", 0, 1)

    assert "cannot reserve card 1 of n1" in outcome.cause
    assert "it ended: UnexpectedAdmissionError" in outcome.cause
    assert reservations(api) == {}
    assert "wants 1 nvidia.com/gpu, and 0 are free" in n1.violations.pop()


async def test_a_refused_bind_frees_only_the_cards_that_nobody_shares(api, n1, share):
    await share("a", 0)

    with refusing_binds(api, "bad"):
        outcome = await share("bad", 0, 1)

    assert REFUSAL in outcome.cause
    assert [granted(api, name) for name in ("a", "bad")] == [True, False]
    assert reservations(api).keys() == {0}


async def test_a_terminating_reservation_is_waited_out(api, n1, share, monkeypatch):
    await share("a", 0)
    await soon(lambda: n1.cards_of("a"))
    old = reservations(api)[0]["metadata"]
    api.patch("Pod", old["name"], {"metadata": {"finalizers": ["test/slow"]}}, NAMESPACE)
    api.delete("Pod", "a")
    api.delete("Pod", old["name"], NAMESPACE)

    with monkeypatch.context() as impatient:
        impatient.setattr(TIMEOUT, 0)
        assert "is still terminating" in (await share("c", 0)).cause
    waiting = asyncio.create_task(share("b", 0))
    await asyncio.sleep(0)
    await soon(lambda: metadata(api, "b").get("labels"))
    api.patch("Pod", old["name"], {"metadata": {"finalizers": None}}, NAMESPACE)

    assert isinstance(await waiting, BindSucceeded)
    assert reservations(api)[0]["metadata"]["uid"] != old["uid"]


async def test_an_expired_command_reserves_nothing(n1, share):
    assert "expired" in (await share("a", 0, expires_ms=0)).cause
    assert n1.grants == {}


async def test_a_missing_prerequisite_is_named(api, client, n1, command_for):
    elsewhere = AgentSettings(reservation_namespace="default")
    forbidden = await deliver(client, command_for("a", 0), elsewhere)

    assert 'cannot create resource "pods"' in forbidden.cause
    assert "bind the role headrace-fractions" in forbidden.cause


async def test_kais_own_reservations_are_joined_by_its_labels(api, n1, share):
    kais, ours, _ = n1.preference
    kai_reservation(api, "g1", kais)
    await soon(lambda: n1.cards_of("g1"))

    await share("one", 0, groups={0: "g1"})
    await share("two", 1, 0, groups={0: "g1"})
    stray = await share("stray", 2, groups={2: "gone"})

    assert await soon(lambda: n1.cards_of("two")) == [ours, kais]
    assert n1.cards_of("one") == [kais]
    assert metadata(api, "one")["labels"]["runai-gpu-group"] == "g1"
    assert metadata(api, "two")["labels"]["runai-gpu-group/g1"] == "g1"
    assert metadata(api, "two")["annotations"]["headrace.io/gpu-groups"] == ",g1"
    assert reservations(api).keys() == {1}
    assert isinstance(stray, BindFailed)
    assert 'holds a GPU for the group "gone"' in stray.cause
    assert "labels" not in metadata(api, "stray")


async def test_a_copy_of_a_bound_pod_keeps_nothing_of_its_old_card(api, n1, share):
    old = {"headrace.io/gpu-groups": "g1", "headrace.io/gpu-uuids": "GPU-0"}
    copy = fraction_pod("a", {"gpu-fraction": "0.5"} | old, labels={"runai-gpu-group": "g1"})

    await share("a", 0, manifest=copy)

    assert await soon(lambda: n1.cards_of("a")) == n1.preference[:1]
    assert metadata(api, "a")["annotations"]["headrace.io/gpu-groups"] == ""
    assert "runai-gpu-group" not in metadata(api, "a")["labels"]


async def test_a_card_whose_reservation_was_lost_is_never_given_out_again(api, n1, share):
    await share("a", 0)
    lost, other, _ = n1.preference
    await soon(lambda: n1.cards_of("a"))
    api.delete("Pod", reservations(api)[0]["metadata"]["name"], NAMESPACE)

    n1.preference.reverse()
    await share("b", 0)
    assert await soon(lambda: n1.cards_of("b")) == [lost]
    assert [each["metadata"]["namespace"] for each in api.list("Pod")].count(NAMESPACE) == 1

    api.delete("Pod", "b")
    # The kubelet now offers the lost card for another index, which puts things right.
    api.delete("Pod", reservations(api)[0]["metadata"]["name"], NAMESPACE)
    n1.preference.reverse()
    await share("c", 1)
    await share("d", 0)
    assert await soon(lambda: n1.cards_of("d")) == [lost]
    assert n1.cards_of("c") == [other]
    assert reservations(api).keys() == {0, 1}
