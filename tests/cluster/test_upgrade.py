"""`helm upgrade` from the image and the chart of 0.1.0, under running pods."""

from testbed.cluster import images
from testbed.cluster.nodes import wait_for
from testbed.headrace_run import report
from testbed.jobs import job, job_result


def test_upgrade_keeps_running_pods_and_serves_waiting_ones(cluster, release, workloads):
    release.deploy(images.RELEASED, images.released_source() / "deploy/chart")
    # 0.1.0 gives a Job's pods this class, and they would preempt a pod without it.
    cluster.api.create(workloads.pod("half", fraction=0.5, priorityClassName="train"))
    [half] = workloads.wait_running("half")
    cluster.api.create(job("train", 6, workloads.pod("train"), backoffLimit=0))
    training = {run.pod for run in workloads.wait_running("train", 5)}
    workloads.wait_unschedulable("train")

    release.deploy()

    # Only the card that the old release reserved has anything free.
    cluster.api.create(workloads.pod("other-half", fraction=0.5))
    assert workloads.wait_running("other-half")[0].cards == half.cards
    assert {run.pod for run in workloads.wait_running("train", 5)} == training
    workloads.finish("half", "other-half")
    workloads.wait_running("train", 6)
    workloads.finish("train")
    assert wait_for(lambda: job_result(cluster.api, "train")) == ("CompletionsReached", 6, 0)
    assert [
        container["restartCount"] for _, container in release.runners() if container["restartCount"]
    ] == []
    assert report("audit", release.log)["violations"] == []
