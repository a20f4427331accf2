"""How declared time limits, and the start of a running pod, reach the core from manifests."""

import json

import pytest

from headrace.core.projections.run_times import limit_end_ms
from headrace.manifests.cluster import read_cluster
from tests.core.fold.stories import START_MS, cluster, node

HOUR_MS = 3_600_000
KUEUE = "kueue.x-k8s.io/max-exec-time-seconds"
ANNOTATION = "headrace.io/time-limit"


def pod(name="p", metadata=None, status=None, **spec):
    spec = {"schedulerName": "headrace", "containers": [{"name": "c"}], **spec}
    metadata = {"name": name, **(metadata or {})}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status}


def job(metadata=None, of_pod=None, **spec):
    spec = {"template": {"spec": pod(**(of_pod or {}))["spec"]}, **spec}
    metadata = {"name": "j", **(metadata or {})}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def pytorch_job(**run_policy):
    spec = {"runPolicy": run_policy, "pytorchReplicaSpecs": {"Worker": {"replicas": 1}}}
    kind = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob"}
    owned = pod(metadata={"ownerReferences": [kind | {"name": "t"}]})
    return [kind | {"metadata": {"name": "t"}, "spec": spec}, owned]


def gang(*deadlines_s, **annotations):
    metadata = {"name": "g", "annotations": annotations}
    kind = {"apiVersion": "scheduling.run.ai/v2alpha2", "kind": "PodGroup"}
    member = {"annotations": {"pod-group-name": "g"}}
    pods = [pod(f"p{i}", member, activeDeadlineSeconds=s) for i, s in enumerate(deadlines_s)]
    return [kind | {"metadata": metadata, "spec": {"minMember": len(pods)}}, *pods]


@pytest.fixture
def simulate(tmp_path):
    def of(documents):
        file = tmp_path / "cluster.json"
        file.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": documents}))
        return cluster(node("n1"), *read_cluster([str(file)], START_MS).objects)

    return of


@pytest.mark.parametrize(
    ("documents", "hours"),
    [
        ([pod()], None),
        ([pod(activeDeadlineSeconds=3600)], 1),
        ([pod(metadata={"labels": {KUEUE: "7200"}})], 2),
        ([pod(metadata={"annotations": {ANNOTATION: "4h"}})], 4),
        ([pod(metadata={"annotations": {ANNOTATION: "4h"}}, activeDeadlineSeconds=3600)], 1),
        ([pod(metadata={"annotations": {ANNOTATION: "1h"}, "labels": {KUEUE: "7200"}})], 1),
        ([job(activeDeadlineSeconds=7200)], 2),
        ([job({"labels": {KUEUE: "3600"}}, activeDeadlineSeconds=7200)], 1),
        ([job({"annotations": {ANNOTATION: "180m"}})], 3),
        ([job(of_pod={"activeDeadlineSeconds": 3600}, activeDeadlineSeconds=7200)], 1),
        (pytorch_job(activeDeadlineSeconds=3600), 1),
        (gang(7200, 3600), 2),
        (gang(3600, 7200), 2),
        (gang(None, 3600), None),
        (gang(None, 3600, **{ANNOTATION: "5h"}), 5),
    ],
)
def test_a_jobs_limit(simulate, documents, hours):
    (found,) = simulate(documents).state.job_index.jobs.values()

    assert found.limit_ms == (hours and hours * HOUR_MS)


def test_a_running_pod_began_at_its_start_time(simulate):
    an_hour_ago = {"phase": "Running", "startTime": "2023-11-14T21:13:20Z"}
    state = simulate([pod(status=an_hour_ago, nodeName="n1", activeDeadlineSeconds=10_800)]).state
    running = state.pods["default/p"]

    assert limit_end_ms(running, START_MS) == START_MS + 2 * HOUR_MS
    assert state.run_times.remaining(running.job, START_MS).quantile_ms(50) == 2 * HOUR_MS


@pytest.mark.parametrize(
    ("documents", "words"),
    [
        ([pod(metadata={"annotations": {ANNOTATION: "2d"}})], '"2d", but should be a duration'),
        ([pod(metadata={"annotations": {ANNOTATION: "0s"}})], "should be longer than 0s"),
        ([pod(metadata={"annotations": {ANNOTATION: "-1h"}})], "should not be negative"),
        ([pod(metadata={"labels": {KUEUE: "1h"}})], "should be a whole number of seconds"),
        ([pod(metadata={"labels": {KUEUE: "0"}})], "should be a whole number of seconds"),
        ([pod(activeDeadlineSeconds="60")], "spec.activeDeadlineSeconds is"),
        ([job({"annotations": {ANNOTATION: "soon"}})], f'{ANNOTATION} is "soon"'),
        (pytorch_job(activeDeadlineSeconds=-1), "spec.runPolicy.activeDeadlineSeconds is -1"),
    ],
)
def test_a_limit_that_cannot_be_read_keeps_the_pod_pending(simulate, documents, words):
    sim = simulate(documents)

    assert not sim.schedule()
    (report,) = sim.state.reports()
    assert words in report.message
