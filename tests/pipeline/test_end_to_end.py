"""`headrace run` as its users run it, in each of its shapes."""

import pytest

from testbed.headrace_run import headrace_run, report, stop_cleanly, table
from testbed.manifests import node, pod
from testbed.notices import events, node_of, told
from testbed.placement import Placement
from testbed.waiting import eventually

# Under the minute between idle ticks, so that a table which waits for one fails.
TABLE_PATIENCE_S = 45


def assert_tables(api, log, stages, allocated_gpus):
    """The tables come to agree with the API server, and are then equal to the fold."""

    def agree():
        jobs = {key: row["pods"][0] for key, row in table(log, "jobs").items()}
        placed = Placement(api)
        return (
            {row["name"]: row["stage"] for row in jobs.values()} == stages
            and all(row.get("node") == placed.node_of[key] for key, row in jobs.items())
            and not placed.disagreements(table(log, "nodes"))
            and table(log, "queues")["default"]["allocated"]["gpu"] == allocated_gpus
        )

    def equal_the_fold():
        state, jobs = report("state", log), table(log, "jobs")
        queue = table(log, "queues")["default"]
        return (
            table(log, "nodes") == state["nodes"]
            and all(row["pods"] == [state["pods"][key]] for key, row in jobs.items())
            and queue | {"offset": 0} == state["queues"]["default"] | {"offset": 0}
        )

    eventually(agree, TABLE_PATIENCE_S)
    eventually(equal_the_fold, TABLE_PATIENCE_S)


@pytest.mark.parametrize("log_url", ["sqlite", "kafka"], indirect=True)
def test_a_cluster_is_scheduled_across_a_restart(api, kubeconfig, tmp_path, log_url):
    api.create(node("n1", gpus=4), node("spare", gpus=0), node("brief", gpus=0))
    api.create(pod("a", gpus=2), pod("theirs", scheduler="other", nodeName="n1"))

    with headrace_run(log_url, kubeconfig, tmp_path) as processes:
        assert eventually(lambda: events(api, "a", "Scheduled")) == [
            "Successfully assigned default/a to n1"
        ]
        api.create(pod("b", gpus=2))
        eventually(lambda: told(api, "b", "insufficient GPUs (2 needed, at most 1 free)"))
        eventually(lambda: "default/a" in table(log_url, "jobs"))

        api.delete("Pod", "a")
        api.delete("Node", "brief")
        assert eventually(lambda: node_of(api, "b")) == "n1"
        assert_tables(api, log_url, {"b": "bound"}, allocated_gpus=2)
        stop_cleanly(*processes)

    api.delete("Pod", "b")
    api.delete("Node", "spare")
    api.create(pod("c", gpus=3), pod("d", gpus=5))

    with headrace_run(log_url, kubeconfig, tmp_path) as processes:
        assert eventually(lambda: node_of(api, "c")) == "n1"
        eventually(lambda: told(api, "d", "5 needed, at most 0 free"))
        assert_tables(api, log_url, {"c": "bound", "d": "pending"}, allocated_gpus=3)
        stop_cleanly(*processes)

    replay = report("replay", log_url)
    assert replay["decisions"] >= 4
    assert replay["diverged"] == replay["unreadable"] == 0
