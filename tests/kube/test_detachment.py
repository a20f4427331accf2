"""An eviction costs a job the pod and nothing more, as judged by the real Job controller.

That controller acts once a second, so each test takes many Jobs through its story side by side.
"""

import asyncio
import copy
import itertools
import json
from contextlib import suppress

import pytest

from headrace.kube.api import ApiError, connect
from headrace.kube.eviction import evict, give_up, prepare
from testbed.chart import create_accounts, render
from testbed.commands import evict_pod
from testbed.controllers import allow_disruptions, start_pod, terminating
from testbed.jobs import JOB_NAME_LABEL, end_pod, job, job_controller, job_result, live_pods
from testbed.manifests import pod
from testbed.sharing import disruption_budget
from testbed.waiting import soon

DETACHED = "headrace.io/detached"
TRACKING = "batch.kubernetes.io/job-tracking"
JOB_UID = "batch.kubernetes.io/controller-uid"
INDEX_FAILURES = "batch.kubernetes.io/job-index-failure-count"
OPERATOR, TRAINING_JOB = "training.kubeflow.org/operator-name", "training.kubeflow.org/job-name"
COMPLETE = "CompletionsReached"


def on_disruption(action):
    return {"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]}


def on_exit(action, *codes, operator="In"):
    return {"action": action, "onExitCodes": {"operator": operator, "values": codes}}


def policy(*rules):
    return {"podFailurePolicy": {"rules": rules}}


PER_INDEX = {"completionMode": "Indexed", "backoffLimitPerIndex": 0, "maxFailedIndexes": 0}
FAILS_ON_SIGNALS = policy(on_exit("FailJob", 137, 143))
NOT_READY = {"action": "FailJob", "onPodConditions": [{"type": "Ready", "status": "False"}]}
SPECS = {
    "no-retries": {"backoffLimit": 0},
    "indexed": {"backoffLimit": 0, "completionMode": "Indexed"},
    "per-index": PER_INDEX,
    "fails-index": PER_INDEX | policy(on_exit("FailIndex", 143)),
    "replaces-failed": {"backoffLimit": 0, "podReplacementPolicy": "Failed"},
    "restarts-in-place": {"backoffLimit": 0, "restarts": "OnFailure"},
    "ignores-disruption": policy(on_disruption("Ignore"), on_exit("FailJob", 143)),
    "fails-on-its-own-code": policy(on_exit("FailJob", 42), on_disruption("Ignore")),
    "fails-on-signals": FAILS_ON_SIGNALS,
    "ignores-too-late": policy(on_exit("FailJob", 42, operator="NotIn"), on_disruption("Ignore")),
    "fails-on-disruption": policy(on_disruption("FailJob")),
    "fails-when-not-ready": policy(NOT_READY),
}
WAIT_FOR_THE_OLD_POD = {
    "fails-index",
    "replaces-failed",
    "ignores-disruption",
    "fails-on-its-own-code",
}


class CrashError(Exception):
    pass


def name_of(item):
    return item["metadata"]["name"]


def watched(client, after_write):
    """A client that calls `after_write` with the number of each write that it has made."""
    spy, count = copy.copy(client), itertools.count(1)

    def then_tell(write):
        async def call(*arguments):
            try:
                return await write(*arguments)
            finally:
                after_write(next(count))

        return call

    spy.post, spy.patch = then_tell(client.post), then_tell(client.patch)
    return spy


def crashing(client, after):
    def crash(writes):
        if writes == after:
            raise CrashError

    return watched(client, crash)


async def until_outcome(client, command):
    while True:
        with suppress(ApiError):
            return await evict(client, command)


@pytest.fixture
def jobs(api, plane):
    with job_controller(plane):
        yield


async def running(api, name, pods):
    async def all_made():
        # A dozen stories poll at once.
        await asyncio.sleep(0.25)
        found = live_pods(api, name)
        assert not job_result(api, name), name
        return len(found) == pods and found

    return [start_pod(api, name_of(each)) for each in await soon(all_made)]


async def started(api, name, pods, restarts="Never", **spec):
    api.create(job(name, pods, pod(name, nodeName="n1", restartPolicy=restarts), **spec))
    return await running(api, name, pods)


async def result(api, name):
    """A Job waits for the pods that it has deleted as surplus."""
    for each in terminating(api):
        if each.startswith(f"{name}-") and api.get("Pod", each)["status"]["phase"] == "Pending":
            api.delete("Pod", each)
    return await soon(lambda: job_result(api, name))


async def completed(api, name, pods):
    for each in await running(api, name, pods):
        end_pod(api, name_of(each), 0)
    return await result(api, name)


def guard(api, name, allowed, selector=None):
    api.create(disruption_budget(name, selector or {JOB_NAME_LABEL: name}, minAvailable=1))
    allow_disruptions(api, name, allowed)


async def test_every_kind_of_job_goes_on_and_counts_no_failure(api, client, jobs):
    async def story(name):
        # Were four failures noted, even as ignored, the replacements would take 80 s.
        survivor, *victims = await started(api, name, 5, **SPECS[name])
        for each in victims:
            assert (await until_outcome(client, evict_pod(each))).type == "EvictionSucceeded"
        if name in WAIT_FOR_THE_OLD_POD:
            await soon(lambda: api.get("Job", name)["status"].get("terminating") == 4)
            assert [*map(name_of, live_pods(api, name))] == [name_of(survivor)]
        for each in victims:
            stopped = {"conditions": api.get("Pod", name_of(each))["status"]["conditions"]}
            for condition in stopped["conditions"]:
                condition["status"] = str(condition["type"] != "Ready")
            api.patch("Pod", name_of(each), {"status": stopped}, subresource="status")
            end_pod(api, name_of(each), 143)
        assert survivor in await running(api, name, 5)
        return name, await completed(api, name, 5)

    results = dict(await asyncio.gather(*map(story, SPECS)))

    assert results == dict.fromkeys(SPECS, (COMPLETE, 5, 0))


async def test_a_jobs_own_failures_still_count_in_full(api, client, jobs):
    async def evicted_once(name, **spec):
        (victim,) = await started(api, name, 1, **spec)
        await evict(client, evict_pod(victim))
        end_pod(api, name_of(victim), 143)
        (replacement,) = await running(api, name, 1)
        end_pod(api, name_of(replacement), 143)
        return await soon(lambda: job_result(api, name))

    limit, rule = await asyncio.gather(
        evicted_once("limit", backoffLimit=0), evicted_once("rule", **FAILS_ON_SIGNALS)
    )

    assert (limit[0], rule[0]) == ("BackoffLimitExceeded", "PodFailurePolicy")


async def test_an_index_keeps_the_count_of_its_earlier_failures(api, client, jobs):
    async def story(name, **spec):
        await started(api, name, 1, **PER_INDEX | {"backoffLimitPerIndex": 1} | spec)
        failed_once = {"metadata": {"annotations": {INDEX_FAILURES: "1"}}}
        victim = api.patch("Pod", name_of(live_pods(api, name)[0]), failed_once)
        with suppress(CrashError):
            await evict(crashing(client, after=2), evict_pod(victim))
        await evict(client, evict_pod(victim))
        # The back-off runs from the pod's end.
        end_pod(api, name_of(victim), 143, ago_s=60)
        (replacement,) = await running(api, name, 1)
        return replacement["metadata"]["annotations"][INDEX_FAILURES]

    counts = await asyncio.gather(
        story("plain"),
        story("ignores", **policy(on_disruption("Ignore"))),
        story("two-limits", backoffLimit=0),
    )

    # With both limits only one count can be kept, and neither may rise.
    assert counts == ["1", "1", "0"]


async def test_a_crash_after_any_write_leaves_nothing_for_the_job_to_count(api, client, jobs):
    async def story(kind, writes):
        name = f"{kind}-{writes}"
        (victim,) = await started(api, name, 1, **SPECS[kind])
        with pytest.raises(CrashError):
            await evict(crashing(client, after=writes), evict_pod(victim))
        twice = await asyncio.gather(*(until_outcome(client, evict_pod(victim)) for _ in "ab"))
        assert [each.type for each in twice] == ["EvictionSucceeded"] * 2
        end_pod(api, name_of(victim), 143)
        return await completed(api, name, 1)

    stories = itertools.product(("no-retries", "fails-on-signals"), (1, 2, 3))

    assert await asyncio.gather(*itertools.starmap(story, stories)) == [(COMPLETE, 1, 0)] * 6


async def test_a_pod_that_stays_is_counted_again_however_it_ends(api, client, jobs):
    async def story(kind, writes, exit_code):
        name = f"{kind}-{writes}-{exit_code}"
        (victim,) = await started(api, name, 1, **SPECS[kind])
        guard(api, name, 1)

        def tighten_then_crash(made):
            allow_disruptions(api, name, 0)
            if made == writes:
                raise CrashError

        # The writes are the dry run, detaching, the refused eviction, revoking and reattaching.
        with pytest.raises(CrashError):
            await evict(watched(client, tighten_then_crash), evict_pod(victim))
        if kind == "fails-on-signals" and writes < 5:
            await soon(lambda: "ownerReferences" not in api.get("Pod", name_of(victim))["metadata"])
        assert (await until_outcome(client, evict_pod(victim))).type == "EvictionFailed"

        def as_before():
            (now, *others) = (each["metadata"] for each in live_pods(api, name))
            kept = ("uid", "labels", "finalizers", "ownerReferences")
            same = all(now.get(field) == victim["metadata"][field] for field in kept)
            return same and not others and DETACHED not in now.get("annotations", {})

        await soon(as_before)
        end_pod(api, name_of(victim), exit_code)
        return (await result(api, name))[:2]

    expected = {
        (kind, writes, code): (reason, 0) if code else (COMPLETE, 1)
        for kind, reason in (
            ("no-retries", "BackoffLimitExceeded"),
            ("fails-on-signals", "PodFailurePolicy"),
        )
        for writes, code in ((2, 0), (3, 143), (4, 0), (4, 143), (5, 0))
    }

    assert await asyncio.gather(*itertools.starmap(story, expected)) == [*expected.values()]


async def test_a_pod_that_succeeds_while_its_binder_is_down_is_counted(api, client, jobs):
    async def story(kind):
        victim, other = await started(api, kind, 2, **SPECS[kind])
        with pytest.raises(CrashError):
            await evict(crashing(client, after=2), evict_pod(victim))
        end_pod(api, name_of(victim), 0)
        await soon(lambda: len(live_pods(api, kind)) == 2)

        assert (await until_outcome(client, evict_pod(victim))).type == "EvictionSucceeded"

        await soon(lambda: [*map(name_of, live_pods(api, kind))] == [name_of(other)])
        return await completed(api, kind, 1)

    kinds = "no-retries", "indexed", "fails-on-signals"

    assert await asyncio.gather(*map(story, kinds)) == [(COMPLETE, 2, 0)] * 3


async def test_a_pod_that_dies_with_the_rest_of_its_gang_is_not_counted(api, client, jobs):
    async def story(kind, answer):
        name = f"{kind}-{answer}"
        first, second = map(evict_pod, await started(api, name, 2, **SPECS[kind]))
        assert [await prepare(client, each) for each in (first, second)] == [None, None]
        await until_outcome(client, first)
        for each in (first, second):
            end_pod(api, each.pod.partition("/")[2], 143)
        await running(api, name, 2)

        late = give_up(client, second, "expired") if answer == "late" else evict(client, second)

        assert (await late).type == "EvictionSucceeded"
        return await completed(api, name, 2)

    stories = itertools.product(("no-retries", "fails-on-signals"), ("soon", "late"))

    assert await asyncio.gather(*itertools.starmap(story, stories)) == [(COMPLETE, 2, 0)] * 4


def owned(api, name, api_version, kind, uid="1", labels=None, owner="train", **metadata):
    made = pod(name, labels=labels, nodeName="n1")
    reference = {"apiVersion": api_version, "kind": kind, "name": owner, "uid": uid}
    made["metadata"] |= {"ownerReferences": [reference | {"controller": True}], **metadata}
    api.create(made)
    return start_pod(api, name)


def pod_of_job(api, name="train-0", **spec):
    """As the controller would make it, for stories in which that has no further part."""
    (made,) = api.create(job("train", 1, **spec))
    labels = made["spec"]["template"]["metadata"]["labels"]
    finalizers = ["example.com/other", TRACKING]
    return owned(
        api, name, "batch/v1", "Job", made["metadata"]["uid"], labels, finalizers=finalizers
    )


def pod_of_operator(api, kind="PyTorchJob", version="v1", **metadata):
    labels = {OPERATOR: "controller", TRAINING_JOB: "train"}
    return owned(api, "train-0", f"kubeflow.org/{version}", kind, labels=labels, **metadata)


def is_intact(api, before):
    now = api.get("Pod", name_of(before))["metadata"]
    same = all(now.get(each) == before["metadata"].get(each) for each in ("labels", "finalizers"))
    return same and not terminating(api) and DETACHED not in now.get("annotations", {})


async def test_a_budget_that_refuses_from_the_start_never_has_the_pod_detached(api, client):
    victim = pod_of_job(api)
    guard(api, "train", 0)

    def check(_):
        assert is_intact(api, victim)

    assert "budget train needs" in (await evict(watched(client, check), evict_pod(victim))).cause


async def test_the_budget_is_charged_once_and_other_finalizers_stay(api, client):
    victim = pod_of_job(api)
    guard(api, "train", 2)

    assert (await evict(client, evict_pod(victim))).type == "EvictionSucceeded"

    assert api.get("Pod", "train-0")["metadata"]["finalizers"] == ["example.com/other"]
    assert api.get("PodDisruptionBudget", "train")["status"]["disruptionsAllowed"] == 1


@pytest.mark.parametrize("paused_before", ["patch", "post"])
async def test_a_paused_binder_neither_detaches_nor_evicts_after_a_failure(
    api, client, paused_before
):
    victim = pod_of_job(api)
    command, paused = evict_pod(victim), copy.copy(client)

    async def late(path, *arguments):
        if "dryRun" not in path:
            assert (await give_up(client, command, "expired")).type == "EvictionFailed"
        return await getattr(client, paused_before)(path, *arguments)

    setattr(paused, paused_before, late)

    assert "revoked" in (await until_outcome(paused, command)).cause
    assert is_intact(api, victim)


async def test_a_resent_failure_cannot_make_a_later_eviction_count(api, client):
    victim = pod_of_job(api)
    await give_up(client, evict_pod(victim, 5), "expired")
    later, resends = copy.copy(client), [evict_pod(victim, 5)]

    async def post(path, body):
        if "dryRun" not in path and resends:
            await evict(client, resends.pop())
            assert is_intact(api, victim)
        return await client.post(path, body)

    later.post = post

    assert (await until_outcome(later, evict_pod(victim, 6))).type == "EvictionSucceeded"
    assert not resends
    assert TRACKING not in api.get("Pod", "train-0")["metadata"]["finalizers"]


@pytest.mark.parametrize("exit_code", [0, 1])
async def test_a_pod_that_has_ended_is_left_for_its_job_to_count(api, client, exit_code):
    ended = end_pod(api, name_of(pod_of_job(api)), exit_code)

    assert (await evict(client, evict_pod(ended))).type == "EvictionSucceeded"
    assert api.get("Pod", "train-0") == ended


async def test_without_the_right_to_read_jobs_the_pod_stays(api, plane):
    objects = render({}, release="older", namespace="default")
    for each in objects:
        if each["kind"] == "ClusterRole":
            each["rules"] = [rule for rule in each["rules"] if rule["resources"] != ["jobs"]]
    create_accounts(plane, objects)
    victim = pod_of_job(api)

    async with connect(str(plane.kubeconfig_for("older-headrace")), None) as client:
        outcome = await evict(client, evict_pod(victim))

    assert 'cannot get resource "jobs"' in outcome.cause
    assert is_intact(api, victim)


async def test_detaching_never_takes_a_pod_out_of_its_budget(api, client):
    victim = pod_of_job(api, **FAILS_ON_SIGNALS)
    guard(api, "train", 1, {JOB_UID: victim["metadata"]["labels"][JOB_UID]})

    assert (await evict(client, evict_pod(victim))).cause == (
        "it could fail Job train, and the pod cannot be detached: "
        f"a PodDisruptionBudget selects by {JOB_UID}"
    )
    assert is_intact(api, victim)


async def test_a_job_that_would_fail_and_has_its_own_selector_keeps_its_pod(api, client):
    labels = {"app": "train"}
    selection = {"manualSelector": True, "selector": {"matchLabels": labels}}
    victim = pod_of_job(api, template=pod("train", labels=labels), **selection, **FAILS_ON_SIGNALS)

    assert "manualSelector" in (await evict(client, evict_pod(victim))).cause
    assert is_intact(api, victim)


@pytest.mark.parametrize(("guarded", "taken"), [(TRAINING_JOB, OPERATOR), (OPERATOR, TRAINING_JOB)])
async def test_a_training_job_stops_selecting_its_pod_but_its_budget_does_not(
    api, client, guarded, taken
):
    victim = pod_of_operator(api)
    guard(api, "train", 1, {guarded: victim["metadata"]["labels"][guarded]})

    assert (await evict(client, evict_pod(victim))).type == "EvictionSucceeded"

    assert taken not in api.get("Pod", "train-0")["metadata"]["labels"]
    assert api.get("PodDisruptionBudget", "train")["status"]["disruptionsAllowed"] == 0


async def test_an_owner_that_is_sure_to_fail_keeps_its_pod_unless_that_is_accepted(api, client):
    step = owned(api, "step", "argoproj.io/v1alpha1", "Workflow")
    worker = pod_of_operator(api, "MPIJob")
    (driver,) = api.create(pod("driver", nodeName="n1", labels={"spark-role": "driver"}))

    assert (await evict(client, evict_pod(driver))).cause == "it would fail its application"
    assert (await evict(client, evict_pod(step))).cause == "it would fail Workflow train"
    assert (await evict(client, evict_pod(worker))).cause == "it would fail MPIJob train"
    assert terminating(api) == set()

    accepted = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}
    api.patch("Pod", "step", {"metadata": {"annotations": accepted}})
    assert (await evict(client, evict_pod(step, 2))).type == "EvictionSucceeded"


async def test_a_worker_of_the_mpi_operator_is_evicted_as_it_is(api, client):
    worker = pod_of_operator(api, "MPIJob", "v2beta1")

    assert (await evict(client, evict_pod(worker))).type == "EvictionSucceeded"
    assert api.get("Pod", "train-0")["metadata"]["labels"] == worker["metadata"]["labels"]


@pytest.mark.parametrize("labels", [{"kai.scheduler/queue": "other"}, {OPERATOR: "no value!"}, 7])
async def test_an_annotation_that_we_would_not_write_changes_no_label(api, client, labels):
    victim = pod_of_operator(api, annotations={DETACHED: json.dumps({"labels": labels})})

    assert (await give_up(client, evict_pod(victim), "expired")).cause == "expired"
    assert api.get("Pod", "train-0")["metadata"]["labels"] == victim["metadata"]["labels"]


async def test_odd_metadata_does_not_stop_an_eviction(api, client):
    victims = [
        owned(api, "empty-label", "kubeflow.org/v1", "TFJob", labels={OPERATOR: ""}),
        owned(api, "long-owner", "batch/v1", "Job", owner="x" * 300, finalizers=[TRACKING]),
        owned(api, "dot-owner", "batch/v1", "Job", owner=".", finalizers=[TRACKING]),
        owned(api, "lost-owner", "batch/v1", "Job", finalizers=[TRACKING]),
    ]

    for each in victims:
        assert (await evict(client, evict_pod(each))).type == "EvictionSucceeded", name_of(each)
