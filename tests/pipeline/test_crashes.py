"""Nothing is booked twice, whatever dies."""

import pytest

from testbed.headrace_run import headrace_run, report, stop_cleanly
from testbed.manifests import node, pod
from testbed.notices import told
from testbed.placement import Placement
from testbed.sharing import priority_class

NODES, SLOTS = 40, 320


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
