import pytest

from headrace.kube.binding import bind
from headrace.kube.event_recorder import record_events
from testbed.commands import bind_pod, report_pending, until_expiry
from testbed.manifests import pod
from testbed.notices import condition, events, told


async def test_a_command_that_is_read_twice_is_told_once(api, client):
    (train,) = api.create(pod("train"))
    await record_events(client, report_pending(train, "no room"))
    before = api.get("Pod", "train")

    await record_events(client, report_pending(train, "no room"))
    for _ in range(2):
        await record_events(client, bind_pod(train))

    assert api.get("Pod", "train") == before
    assert events(api, "train", "FailedScheduling") == ["no room"]
    assert events(api, "train", "Scheduled") == ["Successfully assigned default/train to n1"]


async def test_a_bound_pod_is_never_called_unschedulable(api, client):
    (train,) = api.create(pod("train"))
    await bind(client, command := bind_pod(train), until_expiry(command))

    await record_events(client, report_pending(train, "no room"))

    assert condition(api, "train")["status"] == "True"
    assert events(api, "train", "FailedScheduling") == []


async def test_the_longest_name_and_an_overlong_message_still_get_through(api, client):
    name = "a" * 199 + "." + "b" * 53
    (longest,) = api.create(pod(name))

    await record_events(client, report_pending(longest, "no room " * 1000))

    assert told(api, name, "no room")


@pytest.mark.parametrize(
    ("reason", "in_condition", "in_event"),
    [
        ("PodSchedulingErrors", "Unschedulable", "FailedScheduling"),
        ("WaitingForRoom", "WaitingForRoom", "Pipelined"),
        ("NotReady", "NotReady", "NotReady"),
        ("NonPreemptibleOverQuota", "NonPreemptibleOverQuota", "FailedScheduling"),
        ("InvalidGroup", "InvalidGroup", "FailedScheduling"),
    ],
)
async def test_only_what_a_new_node_would_cure_is_called_unschedulable(
    api, client, reason, in_condition, in_event
):
    (train,) = api.create(pod("train"))

    await record_events(client, report_pending(train, "why", reason=reason))

    assert condition(api, "train")["reason"] == in_condition
    assert events(api, "train", in_event) == ["why"]
