"""Why pods wait, what they are told, and what ends the wait."""

from testbed.admission import REFUSAL, refusing_binds
from testbed.manifests import node, pod
from testbed.notices import condition, events, node_of, told
from testbed.waiting import background, soon


async def test_a_reason_is_rewritten_when_its_cause_changes_and_only_then(api, all_roles):
    api.create(node("n1", gpus=1, unschedulable=True), node("cpu", gpus=0), pod("big", gpus=2))
    async with background(all_roles()):
        await soon(lambda: told(api, "big", "1 cordoned"))
        assert condition(api, "big")["reason"] == "Unschedulable"
        before = api.get("Pod", "big")

        # Each is a whole cycle that looks at the waiting pod again.
        for name in ("first", "second"):
            api.create(pod(name, gpus=0))
            await soon(lambda name=name: events(api, name, "Scheduled"))
        assert api.get("Pod", "big") == before

        api.patch("Node", "n1", {"spec": {"unschedulable": False}})
        await soon(lambda: told(api, "big", "2 with insufficient GPUs (2 needed, at most 1 free)"))
        assert len(events(api, "big", "FailedScheduling")) == 2

        api.create(node("n2", gpus=2))
        assert await soon(lambda: node_of(api, "big")) == "n2"
        assert condition(api, "big")["status"] == "True"


async def test_a_gate_holds_its_pod_until_it_is_lifted(api, all_roles):
    api.create(node("n1"), pod("gated", schedulingGates=[{"name": "example.com/quota"}]))
    async with background(all_roles()):
        await soon(lambda: told(api, "gated", "example.com/quota"))
        assert condition(api, "gated")["reason"] == "SchedulingGated"

        api.patch("Pod", "gated", {"spec": {"schedulingGates": None}})

        assert await soon(lambda: node_of(api, "gated")) == "n1"


async def test_foreign_and_terminating_pods_hold_room_until_they_end(api, all_roles):
    api.create(node("n1", gpus=2), pod("unplaced", scheduler="other"))
    api.create(pod("theirs", scheduler="other", nodeName="n1"), pod("leaving", nodeName="n1"))
    api.delete("Pod", "leaving", grace=600)
    api.create(pod("train", gpus=2))
    async with background(all_roles()):
        await soon(lambda: told(api, "train", "insufficient GPUs (2 needed, at most 1 free)"))

        api.patch("Pod", "theirs", {"status": {"phase": "Succeeded"}}, subresource="status")
        await soon(lambda: events(api, "train", "Pipelined"))
        assert node_of(api, "train") is None

        api.delete("Pod", "leaving")
        assert await soon(lambda: node_of(api, "train")) == "n1"

    assert node_of(api, "unplaced") is None
    assert condition(api, "unplaced") == {}


async def test_a_bind_that_is_always_refused_starves_nobody_and_is_tried_again(api, all_roles):
    api.create(node("n1", gpus=1), pod("barred"), pod("next"), ordered=True)
    async with background(all_roles()):
        with refusing_binds(api, "barred"):
            assert await soon(lambda: node_of(api, "next")) == "n1"
            await soon(lambda: REFUSAL in "".join(events(api, "barred", "FailedScheduling")))
            api.delete("Pod", "next")

        assert await soon(lambda: node_of(api, "barred")) == "n1"


async def test_a_wait_for_time_outlasts_a_restart(api, all_roles, monkeypatch):
    monkeypatch.setattr("headrace.core.ledger.decisions.FIRST_BIND_RETRY_MS", 4_000)
    monkeypatch.setattr("headrace.pipeline.informer.role.IDLE_TICK_S", 600)
    api.create(node("n1"), pod("barred"))
    with refusing_binds(api, "barred"):
        async with background(all_roles()):
            await soon(lambda: told(api, "barred", REFUSAL))
            assert condition(api, "barred")["reason"] == "SchedulerError"

    async with background(all_roles()):
        assert await soon(lambda: node_of(api, "barred"), 30) == "n1"
