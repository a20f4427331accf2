"""A bind's outcome is final, however often and however late it is tried."""

import asyncio

import pytest

from headrace.kube import binding
from headrace.kube.binding import give_up
from headrace.kube.event_recorder import record_events
from testbed.commands import bind_pod, report_pending, until_expiry
from testbed.manifests import pod
from testbed.notices import node_of


async def bind(client, command):
    return await binding.bind(client, command, until_expiry(command))


@pytest.fixture
def train(api):
    return api.create(pod("train"))[0]


async def test_our_own_status_write_does_not_fail_a_bind(api, client, train):
    await record_events(client, report_pending(train, "no room"))
    assert api.get("Pod", "train")["metadata"] != train["metadata"]

    assert (await bind(client, bind_pod(train))).type == "BindSucceeded"
    assert node_of(api, "train") == "n1"


async def test_a_pod_that_is_already_on_our_node_is_a_success_even_when_giving_up(client, train):
    command = bind_pod(train)

    outcomes = await asyncio.gather(bind(client, command), bind(client, command))
    outcomes.append(await give_up(client, command, "expired"))

    assert [outcome.type for outcome in outcomes] == ["BindSucceeded"] * 3


async def test_a_pod_on_another_node_is_a_failure(api, client, train):
    await bind(client, bind_pod(train, "n2"))

    outcome = await bind(client, bind_pod(train, "n1", seq=2))

    assert outcome.cause == "the pod is already bound to n2"


async def test_a_namesake_is_never_touched(api, client, train):
    api.delete("Pod", "train")
    assert (await bind(client, bind_pod(train))).cause == "the pod is gone"
    (namesake,) = api.create(pod("train"))

    assert (await bind(client, bind_pod(train))).cause == "the pod is gone"
    await record_events(client, report_pending(train, "no room"))
    status = "/api/v1/namespaces/default/pods/train/status"
    assert not await client.patch(status, train, {"status": {"message": "late"}})

    assert api.get("Pod", "train") == namesake


async def test_a_pod_that_is_being_deleted_is_a_failure(api, client, train):
    api.patch("Pod", "train", {"metadata": {"finalizers": ["example.com/hold"]}})
    api.delete("Pod", "train")

    assert (await bind(client, bind_pod(train))).cause == "the pod is being deleted"


async def test_a_real_conflict_is_not_tried_for_ever(api, client):
    (gated,) = api.create(pod("gated", schedulingGates=[{"name": "example.com/wait"}]))

    assert "schedulingGates" in (await bind(client, bind_pod(gated))).cause


async def test_after_a_failure_only_a_later_command_can_bind(api, client, train):
    assert (await give_up(client, bind_pod(train, seq=5), "expired")).cause == "expired"

    for seq in (4, 5):
        assert "revoked" in (await bind(client, bind_pod(train, seq=seq))).cause
    assert node_of(api, "train") is None

    assert (await bind(client, bind_pod(train, "n2", seq=6))).node == "n2"


async def test_a_revocation_says_nothing_of_another_logs_commands(client, train):
    await give_up(client, bind_pod(train, seq=5, log="old"), "expired")

    assert (await bind(client, bind_pod(train, seq=1, log="new"))).type == "BindSucceeded"


async def test_a_bind_that_races_its_revocation_has_one_outcome(api, client):
    async def race(command):
        return await asyncio.gather(give_up(client, command, "expired"), bind(client, command))

    pods = api.create(*(pod(f"p{i}") for i in range(20)))
    races = await asyncio.gather(*(race(bind_pod(each)) for each in pods))

    for i, outcomes in enumerate(races):
        truth = "BindSucceeded" if node_of(api, f"p{i}") else "BindFailed"
        assert [outcome.type for outcome in outcomes] == [truth, truth]
