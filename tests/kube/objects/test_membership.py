import pytest

from headrace.kube.objects.pod_groups import COSCHEDULING, KAI, VOLCANO
from headrace_schemas.groups import Owner, Reference, TopologyRule, Wishes
from tests.kube.objects.raw import read_pod

IN_RACK = {"kai.scheduler/topology": "t", "kai.scheduler/topology-required-placement": "rack"}


def membership(spec=None, **metadata):
    pod, problem = read_pod(metadata, **spec or {})
    assert (problem, pod.needs.obstacle) == (None, None)
    return pod.membership


def owned_by(api_version, kind, controller=True):
    return [
        {"apiVersion": api_version, "kind": kind, "name": "o", "uid": "v", "controller": controller}
    ]


def test_pod_that_says_nothing_has_no_membership():
    labels = {"app": "web", "kai.scheduler/queue": "", "kai.scheduler/task-priority": "high"}

    assert membership(labels=labels, ownerReferences=owned_by("v1", "ConfigMap", False)) is None


@pytest.mark.parametrize(
    ("field", "key", "collection"),
    [
        ("annotations", "pod-group-name", KAI),
        ("labels", "scheduling.x-k8s.io/pod-group", COSCHEDULING),
        ("labels", "pod-group.scheduling.sigs.k8s.io", COSCHEDULING),
        ("annotations", "scheduling.k8s.io/group-name", VOLCANO),
        ("annotations", "scheduling.volcano.sh/group-name", VOLCANO),
    ],
)
def test_group(field, key, collection):
    assert membership(**{field: {key: "g"}}).group == Reference(collection=collection, name="g")


def test_volcanos_task_is_the_subgroup_only_in_volcanos_group():
    task = {"volcano.sh/task-spec": "worker"}
    labels = {"kai.scheduler/subgroup-name": "decode"}

    in_volcano = membership(labels=labels, annotations=task | {"scheduling.k8s.io/group-name": "g"})
    in_kai = membership(labels=labels, annotations=task | {"pod-group-name": "g"})

    assert (in_volcano.subgroup, in_kai.subgroup) == ("worker", "decode")


@pytest.mark.parametrize(
    ("api_version", "kind", "labels", "collection", "makes_gangs"),
    [
        ("batch/v1", "Job", {}, "Job.batch", False),
        ("batch/v1", "Job", {"jobset.sigs.k8s.io/replicatedjob-name": "w"}, "Job.batch", True),
        ("batch.volcano.sh/v1alpha1", "Job", {}, "Job.batch.volcano.sh", False),
        ("kubeflow.org/v1", "PyTorchJob", {}, "PyTorchJob.kubeflow.org", True),
        ("v1", "Pod", {}, "Pod", False),
    ],
)
def test_owner(api_version, kind, labels, collection, makes_gangs):
    found = membership(labels=labels, ownerReferences=owned_by(api_version, kind))

    assert found.owner == Owner(collection=collection, name="o", uid="v", makes_gangs=makes_gangs)


def test_wishes():
    labels = {
        "kai.scheduler/queue": "q",
        "project": "p",
        "priorityClassName": "labelled",
        "kai.scheduler/preemptibility": "non-preemptible",
        "kai.scheduler/node-pool": "a100",
    }
    spec = {"priorityClassName": "stated"}

    assert membership(spec).wishes == Wishes(priority_class="stated")
    assert membership(spec, labels=labels, annotations=IN_RACK).wishes == Wishes(
        queue="q",
        project="p",
        priority_class="labelled",
        preemptible=False,
        pool="a100",
        topology=TopologyRule(topology="t", required="rack"),
    )


def test_ray_workers_topology_is_not_the_whole_clusters():
    owners = owned_by("ray.io/v1", "RayCluster")

    assert membership(annotations=IN_RACK, ownerReferences=owners).wishes is None


def test_order_within_the_job():
    assert membership(labels={"training.kubeflow.org/job-role": "launcher"}).leader
    assert membership(labels={"ray.io/node-type": "head"}).leader
    assert membership(labels={"ray.io/node-type": "worker"}) is None
    assert membership(labels={"kai.scheduler/task-priority": "0"}).task_priority == 0


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"labels": {"kai.scheduler/preemptibility": "no"}}, 'preemptibility is "no"'),
        ({"labels": {"kai.scheduler/queue": "q" * 300}}, "limit of 253"),
        ({"annotations": {"pod-group-name": 7}}, "pod-group-name is 7"),
        ({"annotations": IN_RACK | {"kai.scheduler/topology": ""}}, "topology is missing"),
    ],
)
def test_unreadable_wish_keeps_the_pod_pending(metadata, cause):
    obstacle = read_pod(metadata).object.needs.obstacle

    assert obstacle.reason == "Malformed"
    assert cause in obstacle.detail


def test_start_time():
    assert read_pod(status={"startTime": "1970-01-01T00:00:05Z"}).object.started_ms == 5000
