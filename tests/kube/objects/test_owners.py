import pytest

from headrace_schemas.groups import TopologyRule
from tests.kube.objects.raw import read

PYTORCH = "PyTorchJob.kubeflow.org"
MPI = "MPIJob.kubeflow.org"
RAY = "RayCluster.ray.io"
JOB_SET = "JobSet.jobset.x-k8s.io"
LEADER_WORKER_SET = "LeaderWorkerSet.leaderworkerset.x-k8s.io"
REVISION = "Revision.serving.knative.dev"
ANY_ORDER = {"startupPolicyOrder": "AnyOrder"}


def gang(kind, annotations=None, **spec):
    workload, problem = read(kind, {"annotations": annotations}, spec=spec)
    assert problem is None
    return workload.gang


def roles(**replicas):
    return {role: {"replicas": count} for role, count in replicas.items()}


def at_least(count):
    return {"runPolicy": {"schedulingPolicy": {"minAvailable": count}}}


def minimums(found):
    assert sum(each.min_member for each in found.subgroups) == found.min_member
    return {each.name: each.min_member for each in found.subgroups}


def replicated(name, replicas=None, **spec):
    return {"name": name, "replicas": replicas, "template": {"spec": spec}}


@pytest.mark.parametrize(
    ("kind", "transparent", "priority_class"),
    [
        ("Job.batch", False, "train"),
        ("Deployment.apps", False, "inference"),
        ("Notebook.kubeflow.org", False, "build"),
        ("CronJob.batch", True, None),
        ("RayJob.ray.io", True, None),
        ("Service.serving.knative.dev", True, None),
    ],
)
def test_owners_that_make_no_gangs(kind, transparent, priority_class):
    owner = read(kind, {"labels": {"kai.scheduler/queue": "q"}}).object

    assert (owner.gang, owner.transparent) == (None, transparent)
    assert (owner.default_priority_class, owner.wishes.queue) == (priority_class, "q")


@pytest.mark.parametrize(
    ("replicas", "policy", "expected"),
    [
        (roles(Master=None, Worker=3), {}, {"master": 1, "worker": 3}),
        (roles(Master=1, Worker=3), at_least(1), {"master": 1, "worker": 0}),
        (roles(Worker=8), {"elasticPolicy": {"minReplicas": 2}}, {"worker": 2}),
        (roles(Worker=8), {"elasticPolicy": {"minReplicas": 2}} | at_least(5), {"worker": 5}),
        (roles(Master=1), {}, {"master": 1}),
    ],
)
def test_pytorch(replicas, policy, expected):
    found = gang(PYTORCH, pytorchReplicaSpecs=replicas, **policy)

    assert minimums(found) == expected
    assert found.subgroup_label == "training.kubeflow.org/replica-type"


@pytest.mark.parametrize(
    ("kind", "field"),
    [
        ("TFJob", "tfReplicaSpecs"),
        ("XGBoostJob", "xgbReplicaSpecs"),
        ("JAXJob", "jaxReplicaSpecs"),
        ("MPIJob", "mpiReplicaSpecs"),
    ],
)
def test_training_jobs_need_all_replicas_unless_they_say_otherwise(kind, field):
    spec = {field: roles(Launcher=1, Worker=4)}

    assert gang(f"{kind}.kubeflow.org", **spec).min_member == 5
    assert gang(f"{kind}.kubeflow.org", **spec, **at_least(3)).min_member == 3


def test_delayed_launcher_is_not_waited_for():
    spec = {
        "mpiReplicaSpecs": roles(Launcher=1, Worker=4),
        "launcherCreationPolicy": "WaitForWorkersReady",
    }

    assert gang(MPI, **spec).min_member == 4
    assert gang(MPI, **spec, **at_least(5)).min_member == 4


def test_ray_has_a_subgroup_for_every_group_even_if_it_is_idle():
    in_rack = {"kai.scheduler/topology": "t", "kai.scheduler/topology-required-placement": "rack"}
    groups = [
        {"groupName": "Elastic", "replicas": 5, "minReplicas": 2, "numOfHosts": 4},
        {"groupName": "capped", "replicas": 9, "maxReplicas": 3},
        {"groupName": "paused", "replicas": 2, "suspend": True},
        {"groupName": "idle", "template": {"metadata": {"annotations": in_rack}}},
    ]

    found = gang(RAY, workerGroupSpecs=groups)

    assert minimums(found) == {"headgroup": 1, "Elastic": 8, "capped": 3, "paused": 0, "idle": 0}
    assert found.subgroups[-1].topology == TopologyRule(topology="t", required="rack")


def test_rays_own_label_names_the_class():
    labels = {"priorityClassName": "low", "ray.io/priority-class-name": "high"}

    assert read("RayJob.ray.io", {"labels": labels}).object.wishes.priority_class == "high"


def test_job_set_is_one_gang_only_if_all_its_jobs_start_together():
    jobs = [replicated("driver"), replicated("workers", 2, parallelism=4, completions=3)]
    dependent = [jobs[0], jobs[1] | {"dependsOn": [{"name": "driver", "status": "Ready"}]}]

    together = gang(JOB_SET, replicatedJobs=jobs, startupPolicy=ANY_ORDER)
    in_order = gang(JOB_SET, replicatedJobs=jobs)

    assert (together.min_member, together.split_by) == (7, None)
    assert in_order.split_by == "jobset.sigs.k8s.io/replicatedjob-name"
    assert in_order.min_member_by_part == {"driver": 1, "workers": 6}
    assert gang(JOB_SET, replicatedJobs=dependent, startupPolicy=ANY_ORDER) == in_order


@pytest.mark.parametrize(
    ("policy", "annotations", "leader_first"),
    [
        ("LeaderCreated", None, False),
        ("LeaderReady", None, True),
        (None, {"leaderworkerset.sigs.k8s.io/exclusive-topology": "rack"}, True),
    ],
)
def test_leader_worker_set(policy, annotations, leader_first):
    found = gang(
        LEADER_WORKER_SET, annotations, leaderWorkerTemplate={"size": 4}, startupPolicy=policy
    )

    assert (found.min_member, found.leader_first) == (4, leader_first)
    assert found.split_by == "leaderworkerset.sigs.k8s.io/group-index"


@pytest.mark.parametrize(
    ("key", "scale", "minimum"),
    [("min-scale", "3", 3), ("minScale", "2", 2), ("min-scale", "0", 1)],
)
def test_knative_revision(key, scale, minimum):
    assert gang(REVISION, {f"autoscaling.knative.dev/{key}": scale}).min_member == minimum


@pytest.mark.parametrize(
    ("kind", "spec", "cause"),
    [
        (PYTORCH, {}, "spec.pytorchReplicaSpecs is missing"),
        (PYTORCH, {"pytorchReplicaSpecs": roles(Chief=1)}, 'the role "chief"'),
        (MPI, {"mpiReplicaSpecs": roles(Worker="4")}, 'Worker.replicas is "4"'),
        (RAY, {"workerGroupSpecs": [{"groupName": "headgroup"}]}, "two subgroups"),
        (RAY, {"workerGroupSpecs": [{"replicas": 1}]}, "groupName is missing"),
        (JOB_SET, {"replicatedJobs": [replicated("a", 2**30, parallelism=4)]}, "over the limit"),
    ],
)
def test_unreadable_owner_says_why(kind, spec, cause):
    workload, problem = read(kind, spec=spec)

    assert cause in problem
    assert workload.problem == problem
