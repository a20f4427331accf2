import pytest

from headrace_schemas.groups import TopologyRule
from tests.kube.objects.raw import read

PYTORCH = "PyTorchJob.kubeflow.org"
MPI = "MPIJob.kubeflow.org"
RAY = "RayCluster.ray.io"
JOB_SET = "JobSet.jobset.x-k8s.io"
LEADER_WORKER_SET = "LeaderWorkerSet.leaderworkerset.x-k8s.io"
REVISION = "Revision.serving.knative.dev"
EXCLUSIVE = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}
BY_SELECTOR = {"alpha.jobset.sigs.k8s.io/node-selector": "true"}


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
        ("PaddleJob", "paddleReplicaSpecs"),
        ("MXJob", "mxReplicaSpecs"),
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

    assert minimums(gang(MPI, **spec)) == {"launcher": 0, "worker": 4}
    assert [gang(MPI, **spec, **at_least(n)).min_member for n in (3, 4, 5, 9)] == [3, 4, 4, 4]


def test_mpi_has_no_workers_unless_it_says_how_many():
    assert gang(MPI, mpiReplicaSpecs=roles(Launcher=None, Worker=None)).min_member == 1


def test_an_elastic_paddle_job_needs_only_its_least():
    spec = {"paddleReplicaSpecs": roles(Worker=8), "elasticPolicy": {"minReplicas": 2}}

    assert gang("PaddleJob.kubeflow.org", **spec).min_member == 2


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


def test_job_set_is_one_gang_unless_it_starts_in_order():
    jobs = [replicated("driver"), replicated("workers", 2, parallelism=4, completions=3)]

    together = gang(JOB_SET, replicatedJobs=jobs)
    in_order = gang(JOB_SET, replicatedJobs=jobs, startupPolicy={"startupPolicyOrder": "InOrder"})

    assert (together.min_member, together.split_by) == (7, None)
    assert gang(JOB_SET, replicatedJobs=jobs, startupPolicy={}) == together
    assert in_order.split_by == "jobset.sigs.k8s.io/replicatedjob-name"
    assert in_order.min_member_by_part == {"driver": 1, "workers": 6}


@pytest.mark.parametrize(
    ("waits", "stages"),
    [
        ({"c": {"a": "Ready"}, "d": {"a": "Ready"}}, ["ab", "cd"]),
        ({"c": {"a": "Ready"}, "d": {"a": "Complete"}}, ["ab", "c", "d"]),
        ({"c": {"a": "Ready"}, "d": {"b": "Ready"}}, ["ab", "c", "d"]),
        ({"c": {"a": "Ready", "b": "Ready"}, "d": {"b": "Ready", "a": "Ready"}}, ["ab", "cd"]),
        (
            {"b": {"a": "Complete"}, "c": {"b": "Ready"}, "d": {"a": "Ready", "b": "Ready"}},
            ["a", "b", "cd"],
        ),
        ({"b": {"none": "Complete"}, "d": {"c": "Ready"}}, ["abc", "d"]),
        ({"c": {"d": "Ready"}}, ["abd", "c"]),
    ],
)
def test_replicated_jobs_that_are_made_together_are_one_gang(waits, stages):
    jobs = [replicated("none", 0), *map(replicated, "abcd")]
    for job in jobs:
        job["dependsOn"] = [{"name": n, "status": s} for n, s in waits.get(job["name"], {}).items()]

    found = gang(JOB_SET, replicatedJobs=jobs)

    for stage in stages:
        (part,) = set(map(found.part_of, stage))
        assert found.min_member_by_part[part] == len(stage)


@pytest.mark.parametrize(
    ("of_set", "of_workers", "first_pods"),
    [
        (None, None, None),
        (EXCLUSIVE, None, {"": 3}),
        (None, EXCLUSIVE, {"": 4}),
        (EXCLUSIVE | BY_SELECTOR, None, None),
        (EXCLUSIVE, EXCLUSIVE | BY_SELECTOR, {"": 9}),
    ],
)
def test_an_exclusive_job_makes_its_leader_first(of_set, of_workers, first_pods):
    jobs = [replicated("drivers", parallelism=2), replicated("workers", 2, parallelism=4)]
    jobs[1]["template"]["metadata"] = {"annotations": of_workers}

    found = gang(JOB_SET, of_set, replicatedJobs=jobs)

    assert (found.min_member, found.first_pods_by_part) == (10, first_pods)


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
