"""A stock Job outlives a reclaim, under `headrace run` and the real Job controller."""

from testbed.controllers import start_pod, terminating
from testbed.headrace_run import headrace_run, report, stop_cleanly
from testbed.jobs import end_pod, job, job_controller, job_result, live_pods
from testbed.manifests import node, pod
from testbed.placement import Placement
from testbed.sharing import install_crds, queue
from testbed.waiting import eventually

PODS, RECLAIMED = 100, 23


def names(pods):
    return {each["metadata"]["name"] for each in pods}


def test_a_job_loses_more_pods_than_it_has_retries_and_completes(api, plane, kubeconfig, tmp_path):
    install_crds(api)
    api.create(*(node(f"n{i}", gpus=4) for i in range(PODS // 4)))
    api.create(queue("vision", quota=32), queue("speech", quota=PODS - 32))
    log = str(tmp_path / "log.db")

    def submit(name, pods, team):
        api.create(job(name, pods, pod(name, labels={"kai.scheduler/queue": team})))

    def once_bound(name, count):
        def bound():
            assert job_result(api, "sweep") is None
            found = names(each for each in live_pods(api, name) if "nodeName" in each["spec"])
            return len(found) == count and found

        return eventually(bound)

    with job_controller(plane), headrace_run(log, kubeconfig, tmp_path) as (process,):
        submit("sweep", PODS, "vision")
        first = once_bound("sweep", PODS)
        for name in first:
            start_pod(api, name)

        submit("owner", RECLAIMED, "speech")
        eventually(lambda: len(terminating(api)) >= RECLAIMED)
        victims = terminating(api)
        assert len(victims) == RECLAIMED
        for name in victims:
            end_pod(api, name, 143)
            api.delete("Pod", name)
        owners = once_bound("owner", RECLAIMED)
        eventually(lambda: len(live_pods(api, "sweep")) == PODS)
        assert once_bound("sweep", PODS - RECLAIMED) == first - victims
        assert Placement(api).overcommitted() == []

        for name in owners:
            end_pod(api, name, 0)
        for name in once_bound("sweep", PODS):
            end_pod(api, name, 0)
        assert eventually(lambda: job_result(api, "sweep")) == ("CompletionsReached", PODS, 0)
        stop_cleanly(process)

    assert api.get("Job", "sweep")["spec"]["backoffLimit"] == 6
    assert report("replay", log)["diverged"] == 0
