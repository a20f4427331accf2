"""A Job outlives a reclaim, under Headrace's roles and the real Job controller."""

import asyncio
import copy

from headrace.pipeline.allocator import run_allocator
from headrace.pipeline.concurrency import BINDS_IN_FLIGHT
from headrace.pipeline.informer.role import Informer
from headrace_schemas.events import Policy
from testbed.controllers import allow_disruptions, start_pod, terminating
from testbed.headrace_run import headrace_run, report, stop_cleanly
from testbed.jobs import end_pod, job, job_controller, job_result, live_pods
from testbed.manifests import node, pod
from testbed.notices import told
from testbed.placement import Placement
from testbed.sharing import disruption_budget, install_crds, queue
from testbed.waiting import background, eventually, soon
from tests.pipeline.roles import run_binder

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


async def borrower_and_owner(api, pods):
    """A Job without retries fills the node, and all of it must go for one pod."""
    install_crds(api)
    api.create(node("n1", gpus=pods), queue("vision", quota=0), queue("speech", quota=pods))
    borrower = pod("sweep", labels={"kai.scheduler/queue": "vision"}, nodeName="n1")
    api.create(job("sweep", pods, borrower, backoffLimit=0))
    await soon(lambda: len(live_pods(api, "sweep")) == pods)
    victims = names(start_pod(api, name) for name in names(live_pods(api, "sweep")))
    api.create(pod("owner", gpus=pods, labels={"kai.scheduler/queue": "speech"}))
    return victims


async def test_a_binder_dies_after_its_first_eviction_and_the_other_pods_crash(
    api, plane, client, log
):
    pods, dying, evicted_one = BINDS_IN_FLIGHT + 8, copy.copy(client), asyncio.Event()
    one_at_a_time = asyncio.Lock()

    async def post(path, body):
        if not path.endswith("/eviction"):
            return await client.post(path, body)
        await one_at_a_time.acquire()
        await client.post(path, body)
        evicted_one.set()
        return await asyncio.Event().wait()

    dying.post = post
    informer = Informer(client, log, Policy())
    with job_controller(plane):
        victims = await borrower_and_owner(api, pods)
        await informer.claim()
        async with background(informer.run(), run_allocator(log)):
            async with background(run_binder(dying, log)):
                await soon(evicted_one.is_set)
            assert len(terminating(api)) == 1
            for name in victims:
                end_pod(api, name, 1)

            async with background(run_binder(client, log)):
                await soon(lambda: victims.isdisjoint(names(api.list("Pod")) - terminating(api)))
            await soon(lambda: len(live_pods(api, "sweep")) == pods or job_result(api, "sweep"))

    assert job_result(api, "sweep") is None
    assert "failed" not in api.get("Job", "sweep")["status"]


async def test_a_budget_refuses_a_detached_pod_whose_success_then_counts(api, plane, client, log):
    racing = copy.copy(client)

    async def post(path, body):
        if path.endswith("/eviction"):
            assert "finalizers" not in api.get("Pod", victim)["metadata"]
            allow_disruptions(api, "guard", 0)
        return await client.post(path, body)

    racing.post = post
    informer = Informer(client, log, Policy())
    with job_controller(plane):
        (victim,) = await borrower_and_owner(api, 1)
        api.create(disruption_budget("guard", {"kai.scheduler/queue": "vision"}, minAvailable=0))
        allow_disruptions(api, "guard", 1)
        await informer.claim()
        async with background(informer.run(), run_allocator(log), run_binder(racing, log)):
            await soon(lambda: told(api, "owner", "guard"))
            assert terminating(api) == set()
            end_pod(api, victim, 0)

            assert await soon(lambda: job_result(api, "sweep")) == ("CompletionsReached", 1, 0)
