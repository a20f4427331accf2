from headrace.core.snapshot import encode, restore
from headrace.core.table_rows import job_key
from testbed.manifests import node, pod
from testbed.sharing import member, pod_group, priority_class, queue
from tests.core.engine.world import World, running
from tests.core.snapshot.likeness import likeness

KUBEFLOW, APPS, LWS = "kubeflow.org/v1", "apps/v1", "leaderworkerset.x-k8s.io/v1"
QUEUE = "kai.scheduler/queue"


def workload(api_version, kind, name, labels=None, **spec):
    metadata = {"name": name, "namespace": "default", "labels": labels or {}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def owned(child, owner):
    owner["metadata"].setdefault("uid", f"{owner['kind']}-{owner['metadata']['name']}")
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    child["metadata"]["ownerReferences"] = [reference]
    return child


def pytorch_job():
    replicas = {"Master": {"replicas": 1}, "Worker": {"replicas": 2}}
    job = workload(KUBEFLOW, "PyTorchJob", "train", pytorchReplicaSpecs=replicas)
    roles = {"m": "master", "w0": "worker", "w1": "worker"}
    label = "training.kubeflow.org/replica-type"
    return job, [owned(pod(name, labels={label: role}), job) for name, role in roles.items()]


def test_training_job_is_a_gang_and_waits_for_its_owner():
    job, pods = pytorch_job()
    world = World(node("n1", 2), *pods)
    world.sim.schedule()
    assert 'PyTorchJob "train", has not been seen' in world.told("m").message

    world.add(job)
    world.sim.schedule()
    assert world.placed() == []

    world.add(node("n2", 1))
    world.sim.schedule()
    assert world.placed() == ["m", "w0", "w1"]


def test_deployment_gives_each_pod_a_job_with_its_queue_and_class():
    deployment = workload(APPS, "Deployment", "web", {QUEUE: "serving"})
    replica_set = owned(workload(APPS, "ReplicaSet", "web-1"), deployment)
    pods = [owned(pod(name, labels={QUEUE: "other"}), replica_set) for name in ("a", "b")]
    world = World(
        priority_class("inference", 125), queue("serving"), *pods, replica_set, deployment
    )

    specs = [job.spec for job in world.state.job_index.jobs.values()]

    assert [(s.queue, s.priority, s.preemptible) for s in specs] == [("serving", 125, False)] * 2


def test_leader_worker_set_is_followed_through_its_leader_pod():
    top = workload(LWS, "LeaderWorkerSet", "llm", leaderWorkerTemplate={"size": 2})
    labels = {
        "leaderworkerset.sigs.k8s.io/group-index": "0",
        "leaderworkerset.sigs.k8s.io/name": "llm",
    }
    leaders = owned(workload(APPS, "StatefulSet", "llm", labels), top)
    leader = owned(pod("llm-0", labels=labels), leaders)
    workers = owned(workload(APPS, "StatefulSet", "llm-0", labels), leader)
    worker = owned(pod("llm-0-1", labels=labels), workers)

    world = World(worker, workers, leader, leaders, top)

    (job,) = world.state.job_index.jobs.values()
    assert (len(job.pods), job.spec.layout.minimum) == (2, 2)


def test_groups_of_one_name_in_two_namespaces_are_two_jobs():
    world = World(node("n1"), queue("q"))
    for namespace in ("a", "b"):
        world.add(pod_group("train", "q", 2, namespace=namespace))
        world.add(member(pod(f"{namespace}-0", namespace=namespace), "train"))

    world.cycle()

    assert (world.placed(), sorted(world.state.job_index.jobs)) == ([], ["a/train", "b/train"])


def test_pod_waits_for_the_group_that_it_names():
    world = World(node("n1"), member(pod("p"), "late"))
    world.sim.schedule()
    assert 'PodGroup "default/late" does not exist' in world.told("p").message

    world.add(pod_group("late", None))
    assert [bind.pod for bind in world.sim.schedule()] == ["default/p"]


def test_lone_pod_and_group_of_one_name_keep_a_row_each():
    world = World(pod_group("x", None), member(pod("x-0"), "x"), pod("x"), pod("y"))

    keys = {job_key(world.state, job) for job in world.state.job_index.jobs.values()}

    assert keys == {"default/x", "default/x/pod", "default/y"}


def test_a_lone_pod_that_gives_up_its_name_keeps_its_past():
    world = World(node("n1"), pod("x"))
    world.settle()
    started_ms = world.pod("x").job.started_ms
    world.tick(60)

    world.add(pod_group("x", None), member(pod("x-0"), "x"))

    ids = [world.pod(name).job.spec.id for name in ("x", "x-0")]
    assert ids == ["default/x/pod", "default/x"]
    assert world.pod("x").job.started_ms == started_ms is not None
    assert likeness(restore(encode(world.state))) == likeness(world.state)


def test_unknown_class_gives_the_global_default_or_else_fifty():
    world = World(queue("q"), pod_group("g", "q", 1, "nope"), member(pod("p"), "g"))
    assert world.state.job_index.jobs["default/g"].spec.priority == 50

    world.add(priority_class("usual", 70) | {"globalDefault": True})
    assert world.state.job_index.jobs["default/g"].spec.priority == 70


def test_an_object_that_is_listed_again_unchanged_regroups_no_pod():
    world = World(node("n1"), queue("q"), priority_class("high", 90))
    world.job("job", "q", running("n1"))
    stamp = world.pod("job-0").updated_at

    world.sim.create(world.state.catalog.priority_classes.values())
    assert world.pod("job-0").updated_at == stamp

    world.add(priority_class("p50", 60))
    assert world.pod("job-0").job.spec.priority == 60
