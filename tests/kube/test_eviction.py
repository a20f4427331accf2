"""An eviction's outcome is final, however often and however late it is tried."""

import asyncio

import pytest

from headrace.kube.api import ApiError, Reply
from headrace.kube.eviction import evict, give_up
from testbed.commands import evict_pod
from testbed.controllers import allow_disruptions, start_pod, terminating
from testbed.manifests import pod
from testbed.sharing import disruption_budget

LABELS = {"app": "train"}


@pytest.fixture
def train(api):
    api.create(pod("train", labels=LABELS, nodeName="n1"))
    return start_pod(api, "train")


@pytest.fixture
def budget(api):
    api.create(disruption_budget("guard", LABELS, minAvailable=1))


async def test_a_duplicate_succeeds_and_charges_the_budget_once(api, client, train, budget):
    allow_disruptions(api, "guard", 2)

    outcomes = [await evict(client, evict_pod(train)) for _ in range(2)]

    assert [outcome.type for outcome in outcomes] == ["EvictionSucceeded"] * 2
    assert terminating(api) == {"train"}
    assert api.get("PodDisruptionBudget", "guard")["status"]["disruptionsAllowed"] == 1


async def test_a_pod_that_is_gone_is_a_success_and_its_namesake_is_safe(api, client, train):
    api.delete("Pod", "train")
    (namesake,) = api.create(pod("train", nodeName="n1"))

    assert (await evict(client, evict_pod(train))).type == "EvictionSucceeded"
    assert api.get("Pod", "train") == namesake


async def test_after_a_budgets_refusal_only_a_later_command_can_evict(api, client, train, budget):
    allow_disruptions(api, "guard", 0)
    assert "disruption budget guard needs" in (await evict(client, evict_pod(train, 5))).cause

    allow_disruptions(api, "guard", 1)

    assert "revoked" in (await evict(client, evict_pod(train, 5))).cause
    assert terminating(api) == set()
    assert (await evict(client, evict_pod(train, 6))).type == "EvictionSucceeded"
    assert (await evict(client, evict_pod(train, 5))).type == "EvictionFailed"


async def test_a_budget_that_is_still_being_processed_is_no_outcome(api, client, train, budget):
    with pytest.raises(ApiError, match="disruption budget"):
        await evict(client, evict_pod(train))

    allow_disruptions(api, "guard", 1)

    assert (await evict(client, evict_pod(train))).type == "EvictionSucceeded"


async def test_flow_controls_429_is_no_outcome(api, client, train, monkeypatch):
    async def throttled(*_):
        return Reply(429, b"Too many requests, please try again later.")

    monkeypatch.setattr(client, "post", throttled)

    with pytest.raises(ApiError, match="429"):
        await evict(client, evict_pod(train))
    assert api.get("Pod", "train") == train


async def test_any_other_refusal_is_a_failure(api, client, train, budget):
    api.create(disruption_budget("second", LABELS, minAvailable=0))

    assert "more than one PodDisruptionBudget" in (await evict(client, evict_pod(train))).cause
    assert terminating(api) == set()


async def test_a_binder_that_was_paused_cannot_evict_after_a_failure(
    api, client, train, monkeypatch
):
    command, post = evict_pod(train), client.post

    async def post_after_a_failure(*arguments):
        assert (await give_up(client, command, "expired")).cause == "expired"
        return await post(*arguments)

    monkeypatch.setattr(client, "post", post_after_a_failure)

    with pytest.raises(ApiError, match="ResourceVersion in the precondition"):
        await evict(client, command)
    assert "revoked" in (await evict(client, command)).cause
    assert terminating(api) == set()


async def test_an_eviction_that_races_its_revocation_has_one_outcome(api, client):
    async def until_outcome(command):
        try:
            return await evict(client, command)
        except ApiError:
            return await evict(client, command)

    async def race(command):
        return await asyncio.gather(until_outcome(command), give_up(client, command, "expired"))

    pods = api.create(*(pod(f"p{i}", nodeName="n1") for i in range(20)))
    races = await asyncio.gather(*(race(evict_pod(each)) for each in pods))

    leaving = terminating(api)
    for i, outcomes in enumerate(races):
        truth = "EvictionSucceeded" if f"p{i}" in leaving else "EvictionFailed"
        assert [outcome.type for outcome in outcomes] == [truth, truth]
