"""What Queues and PodGroups show of their shares and their waits."""

import pytest
from structlog.testing import capture_logs

from headrace.kube.objects.pod_groups import KAI
from headrace.log.opening import open_log
from headrace.pipeline.binder.status_updater import StatusUpdater
from headrace.pipeline.concurrency import BindLimiter
from headrace_schemas.rows import JobRow, Share
from testbed.manifests import GPU, node, pod
from testbed.notices import condition, events, node_of, told
from testbed.sharing import install_crds, member, pod_group, queue, shipped_crds
from testbed.waiting import background, soon

KAI_QUEUE_STATUS = (
    "allocated",
    "allocatedNonPreemptible",
    "requested",
    "childQueues",
    "conditions",
)


@pytest.fixture
def crds(api):
    install_crds(api)


@pytest.fixture
def pruning_crd(api):
    """A Queue CRD with no more status fields than KAI-Scheduler's has."""
    (crd,) = (each for each in shipped_crds() if each["spec"]["names"]["kind"] == "Queue")
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]
    schema["properties"] = {name: schema["properties"][name] for name in KAI_QUEUE_STATUS}
    install_crds(api, crd)


def status(api, kind, name):
    return api.get(kind, name).get("status", {})


def waits(api, group):
    return status(api, "PodGroup", group).get("schedulingConditions", [])


def queue_details(api, group):
    reasons = (reason for each in waits(api, group) for reason in each.get("reasons", ()))
    return next((each["details"]["queueDetails"] for each in reasons if "details" in each), {})


async def test_a_group_shows_the_queue_in_its_way_until_it_is_placed(api, crds, all_roles):
    api.create(node("n1"), queue("org", limit=1), queue("team", "org"))
    api.create(pod_group("train", "team", min_member=2, markUnschedulable=False))
    api.create(*(member(pod(name), "train") for name in "ab"))
    elsewhere = {"type": "UnschedulableOnNodePool", "nodePool": "other", "transitionID": "7"}
    theirs = {"status": {"phase": "Pending", "schedulingConditions": [elsewhere]}}
    api.patch("PodGroup", "train", theirs, subresource="status")

    async with background(all_roles()):
        details = await soon(lambda: queue_details(api, "train"))
        assert (details["name"], details["queueResourceLimits"]) == ("org", {GPU: "1"})
        assert details["podGroupRequestedResources"] == {GPU: "2", "cpu": "2", "memory": "2Gi"}
        _, ours = waits(api, "train")
        assert (ours["nodePool"], ours["reason"]) == ("default", "Unschedulable")
        assert [each["reason"] for each in ours["reasons"]] == ["OverLimit"]
        assert int(ours["transitionID"]) > 7
        await soon(lambda: events(api, "a", "FailedScheduling"))
        assert condition(api, "a") == {}

        api.patch("Queue", "org", {"spec": {"resources": {"gpu": {"limit": -1}}}})
        await soon(lambda: waits(api, "train") == [elsewhere])
        assert status(api, "PodGroup", "train")["resourcesStatus"]["allocated"][GPU] == "2"
        await soon(lambda: "limit" not in status(api, "Queue", "org"))

        for name in "ab":
            api.delete("Pod", name)
        await soon(lambda: status(api, "PodGroup", "train") == theirs["status"])


async def test_a_group_whose_last_pod_went_while_no_binder_ran_is_cleared(
    api, crds, all_roles, tmp_path
):
    api.create(node("n1", gpus=1), pod_group("done", None), pod_group("busy", None))
    api.create(member(pod("big", gpus=2), "done"), member(pod("other", schedulerName="x"), "busy"))
    theirs = {"resourcesStatus": {"requested": {GPU: "1"}}}
    api.patch("PodGroup", "busy", {"status": theirs}, subresource="status")
    async with background(all_roles()):
        await soon(lambda: waits(api, "done"))

    api.delete("Pod", "big")
    async with open_log(tmp_path / "log.db", write=True) as log:
        await log.write_rows([("jobs", "default/done", None)])
    async with background(all_roles()):
        await soon(lambda: status(api, "PodGroup", "done") == {})

    assert status(api, "PodGroup", "busy") == theirs


async def test_a_group_that_gives_up_keeps_the_reason_why(api, crds, all_roles):
    api.create(node("n1", gpus=1), pod_group("once", None, schedulingBackoff=1))
    api.create(member(pod("big", gpus=2), "once"))
    async with background(all_roles()):
        await soon(lambda: told(api, "big", "schedulingBackoff 1"))
        api.create(member(pod("small"), "once"))
        await soon(
            lambda: status(api, "PodGroup", "once")["resourcesStatus"]["requested"][GPU] == "3"
        )

    (ours,) = waits(api, "once")
    assert "insufficient GPUs" in ours["message"]
    assert node_of(api, "small") is None


async def test_under_kais_crd_a_condition_has_the_fair_share_or_the_problem(
    api, pruning_crd, all_roles
):
    api.create(node("n1"), queue("team", quota=2), queue("orphan", "missing"))
    api.create(pod("train", gpus=3, labels={"kai.scheduler/queue": "team"}))
    async with background(all_roles()):
        await soon(lambda: status(api, "Queue", "team").get("allocated", {}).get(GPU) == "3")
        (problem,) = await soon(lambda: status(api, "Queue", "orphan").get("conditions"))

    shown = status(api, "Queue", "team")
    assert "fairShare" not in shown
    assert [(each["type"], each["message"]) for each in shown["conditions"]] == [
        ("FairShare", f"{GPU}: 3, cpu: 1, memory: 1Gi")
    ]
    assert (problem["status"], problem["reason"]) == ("False", "InvalidQueue")
    assert 'the parent "missing" of queue "orphan" does not exist' in problem["message"]


async def test_only_what_has_changed_is_written_and_lone_pods_are_not_parsed(
    api, crds, client, log, monkeypatch
):
    def row(name, gpus, offset):
        share = Share(gpu=gpus, cpu=0, memory=0)
        fields = {"queue": "q", "priority": 0, "preemptible": True, "min_member": 1, "pods": ()}
        job = JobRow(
            offset=offset,
            namespace="default",
            name=name,
            group=KAI,
            allocated=share,
            request=share,
            **fields,
        )
        return "jobs", f"default/{name}", job.encode()

    def shows(name, gpus):
        return (
            status(api, "PodGroup", name).get("resourcesStatus", {}).get("allocated", {}).get(GPU)
            == gpus
        )

    patched, patch = [], client.patch

    async def noting(path, *arguments):
        patched.append(path.split("/")[-2])
        return await patch(path, *arguments)

    monkeypatch.setattr(client, "patch", noting)
    monkeypatch.setattr("headrace.pipeline.binder.status_updater.WRITERS", 1)
    api.create(pod_group("same", "q"), pod_group("grows", "q"))
    await log.write_rows([("jobs", "default/lone", b"{"), row("same", 1, 1), row("grows", 1, 1)])

    with capture_logs() as warnings:
        async with background(StatusUpdater(client, log, BindLimiter()).run()):
            await soon(lambda: shows("grows", "1"))
            await log.write_rows([row("same", 1, 2), row("grows", 2, 2), row("grows", 2.5, 3)])
            await soon(lambda: shows("grows", "2500m"))

    assert patched == ["same", "grows", "grows"]
    assert warnings == []
