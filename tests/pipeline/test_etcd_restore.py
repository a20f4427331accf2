"""A real etcd is restored under a real API server, which this test has to itself."""

import signal

import pytest

from testbed.api import Api
from testbed.control_plane import control_plane
from testbed.headrace_run import headrace_run, report, stop_cleanly
from testbed.manifests import node, pod
from testbed.notices import node_of, told
from testbed.placement import Placement


@pytest.fixture(scope="module")
def plane():
    with control_plane() as started:
        yield started


def move_on(api, past):
    """Write until the store has used this revision."""
    revision = 0
    while revision <= past:
        changed = api.patch(
            "Namespace", "default", {"metadata": {"annotations": {"a": str(revision)}}}
        )
        revision = int(changed["metadata"]["resourceVersion"])


def theirs(name):
    return pod(name, scheduler="other", nodeName="n1")


def test_the_books_follow_the_restored_store(plane, tmp_path):
    api, log = Api(plane), str(tmp_path / "log.db")
    api.create(node("n1", gpus=2), theirs("old"), pod("undone", gpus=4))
    backup = plane.back_up_etcd()
    with headrace_run(log, plane.kubeconfig, tmp_path) as (process,):

        def lose_some_history():
            api.delete("Pod", "old")
            move_on(api, int(api.create(node("lost"))[0]["metadata"]["resourceVersion"]) + 300)
            process.wait_until(lambda: node_of(api, "undone") in ("lost", "n2"))
            return int(api.create(pod("last", gpus=0))[0]["metadata"]["resourceVersion"])

        def check_the_books():
            process.wait_until(lambda: told(api, "train", "insufficient GPUs"))
            api.create(node("n2", gpus=4, labels={"a": "b"}))
            process.wait_until(lambda: node_of(api, "undone") == "n2")
            assert (node_of(api, "train"), Placement(api).overcommitted()) == (None, [])
            assert set(report("state", log)["nodes"]) == {"n1", "n2"}

        # The store has passed the old revision by the time that Headrace sees it again.
        revision = lose_some_history()
        process.send_signal(signal.SIGSTOP)
        with plane.apiserver_down():
            plane.restore_etcd(backup)
        api = Api(plane)
        api.create(theirs("new"))
        move_on(api, revision + 10)
        api.create(pod("train", nodeSelector={"kubernetes.io/hostname": "n1"}))
        process.send_signal(signal.SIGCONT)
        check_the_books()

        # Against Kubernetes' advice, the API server runs on, and with it the watches.
        lose_some_history()
        plane.restore_etcd(backup)
        process.wait_until(lambda: "restart every API server" in process.output())
        process.wait_until(lambda: not report("state", log)["current"])
        api.create(theirs("new"), pod("train", nodeSelector={"kubernetes.io/hostname": "n1"}))
        with plane.apiserver_down():
            api = Api(plane)
        check_the_books()
        stop_cleanly(process)

    assert report("replay", log)["diverged"] == 0
    assert report("audit", log)["violations"] == []
