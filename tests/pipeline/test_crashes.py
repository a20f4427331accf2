"""Nothing is booked twice, whatever dies."""

import signal

import pytest

from testbed.headrace_run import headrace_run, report, stop_cleanly
from testbed.manifests import node, pod
from testbed.notices import node_of, told
from testbed.placement import Placement
from testbed.sharing import priority_class
from testbed.waiting import eventually

NODES, SLOTS = 40, 320
ACTIVE = "allocator is active"


def any_bound(api):
    return api.request("GET", "/api/v1/pods?fieldSelector=spec.nodeName!=&limit=1")["items"]


@pytest.mark.parametrize("log_url", ["sqlite", "kafka"], indirect=True)
def test_a_kill_amid_a_backlog_loses_no_reservation(api, kubeconfig, tmp_path, log_url):
    api.create(*(node(f"n{i}") for i in range(NODES)), *(pod(f"p{i}") for i in range(SLOTS - 10)))
    with headrace_run(log_url, kubeconfig, tmp_path) as (process,):
        process.wait_until(lambda: any_bound(api))
        process.kill()
    promised = {key: row.get("node") for key, row in report("state", log_url)["pods"].items()}
    # They outrank the backlog, and would take its room if that had been forgotten.
    api.create(priority_class("high", 10) | {"preemptionPolicy": "Never"})
    api.create(*(pod(f"urgent{i}", priorityClassName="high") for i in range(30)))

    with headrace_run(log_url, kubeconfig, tmp_path) as (process,):
        process.wait_until(lambda: Placement(api).bound >= SLOTS)
        process.wait_until(lambda: told(api, "urgent9", "insufficient GPUs"))
        stop_cleanly(process)

    placed = Placement(api)
    assert (placed.bound, placed.overcommitted()) == (SLOTS, [])
    assert promised.items() <= placed.node_of.items()
    assert report("replay", log_url)["diverged"] == 0


def test_a_standby_takes_over_from_a_frozen_allocator(api, kubeconfig, tmp_path, kafka_url):
    api.create(node("n1", gpus=2), pod("before"))
    roles = ("informer", "binder", "allocator")
    with headrace_run(kafka_url, kubeconfig, tmp_path, *roles) as (*others, first):
        eventually(lambda: node_of(api, "before"))
        first.send_signal(signal.SIGSTOP)
        api.create(pod("during"), pod("surplus"), ordered=True)

        with headrace_run(kafka_url, kubeconfig, tmp_path, "allocator") as (second,):
            eventually(lambda: node_of(api, "during"))
            assert ACTIVE in second.output()
            first.send_signal(signal.SIGCONT)
            eventually(lambda: told(api, "surplus", "insufficient GPUs"))
            stop_cleanly(second)

        assert Placement(api).overcommitted() == []
        api.delete("Pod", "before")
        assert eventually(lambda: node_of(api, "surplus")) == "n1"
        stop_cleanly(first, *others)

    assert report("replay", kafka_url)["diverged"] == 0
