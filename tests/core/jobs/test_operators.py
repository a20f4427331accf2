"""Pods that operators make in stages, or below an owner whose gang they are no part of."""

import pytest

from headrace.core.snapshot import encode, restore
from testbed.manifests import node, pod
from testbed.sharing import priority_class, queue
from tests.core.engine.world import World, owner
from tests.history.audit.planting import report_of

JOB_SET, RAY = "jobset.x-k8s.io/v1alpha2", "ray.io/v1"
PART = "jobset.sigs.k8s.io/replicatedjob-name"
EXCLUSIVE = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}
QUEUE = "kai.scheduler/queue"


def workload(api_version, kind, name, above=None, labels=None, annotations=None, **spec):
    metadata = {"name": name, "uid": name, "labels": labels or {}, "annotations": annotations or {}}
    return below(
        above, {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}
    )


def below(above, item):
    if above:
        name = above["metadata"].setdefault("uid", above["metadata"]["name"])
        item["metadata"]["ownerReferences"] = [owner(above["kind"], name, above["apiVersion"])]
    return item


def racks(**sizes):
    return [node(f"{r}{i}", 1, labels={"rack": r}) for r, n in sizes.items() for i in range(n)]


class ExclusiveSet:
    """Of so many Jobs, each of three pods."""

    def __init__(self, jobs):
        spec = {"parallelism": 3, "completions": 3}
        replicated = [{"name": "w", "replicas": jobs, "template": {"spec": spec}}]
        top = workload(JOB_SET, "JobSet", "set", annotations=EXCLUSIVE, replicatedJobs=replicated)
        self.jobs = [
            workload("batch/v1", "Job", f"j{i}", top, {PART: "w"}, **spec) for i in range(jobs)
        ]
        self.owners = [top, *self.jobs]

    def pod(self, job, index, rack=None, **spec):
        selector = {"nodeSelector": {"rack": rack}} if rack else {}
        made = pod(f"j{job}-{index}", labels={PART: "w"}, **selector, **spec)
        index = {"batch.kubernetes.io/job-completion-index": str(index)}
        made["metadata"]["annotations"] = EXCLUSIVE | index
        return below(self.jobs[job], made)


def test_the_leaders_of_an_exclusive_job_set_start_together_and_then_their_followers():
    made = ExclusiveSet(2)
    world = World(*racks(a=3, b=3), *made.owners, made.pod(0, 0, "a"))
    assert world.sim.schedule() == []

    world.add(made.pod(1, 0, "b"))
    assert len(world.sim.schedule()) == 2

    world.add(made.pod(0, 1, "a"), made.pod(0, 2, "a"), made.pod(1, 1, "b"))
    assert world.sim.schedule() == []
    world.add(made.pod(1, 2, "b"))
    assert len(world.sim.schedule()) == 4


def test_leaders_that_wait_for_their_followers_are_no_broken_gang():
    made = ExclusiveSet(1)
    world = World(*racks(a=3), *made.owners, made.pod(0, 0))
    world.settle()

    world.add(*(pod(f"other-{i}") for i in range(3)))
    world.tick(600)
    world.sim.schedule()

    assert (world.pod("j0-0").stage, world.evicted()) == ("bound", [])


@pytest.mark.parametrize("left", [0, 1])
def test_a_new_leader_starts_without_the_followers_that_cannot_be_made_before_it(left):
    made = ExclusiveSet(2)
    first = [made.pod(0, i, nodeName=f"a{i}") for i in range(3)]
    second = [made.pod(1, i, nodeName=f"b{i}") for i in range(3)]
    world = World(*racks(a=3, b=3), *made.owners, *first, *second)

    world.remove(*second[: 3 - left])
    world.add(made.pod(1, 0))

    (restored,) = restore(encode(world.state)).job_index.jobs.values()
    assert restored.only_set.minimum == 4 + left
    assert [bind.pod for bind in world.sim.schedule()] == ["default/j1-0"]
    assert report_of(world.sim).violations.in_order() == []


def test_a_leader_makes_room_for_itself_and_starts_there():
    made = ExclusiveSet(1)
    low = [pod(f"low-{i}", nodeName=f"a{i}") for i in range(3)]
    world = World(*racks(a=3), *low, *made.owners, made.pod(0, 0, priority=9))

    world.settle()

    assert world.pod("j0-0").stage == "bound"


@pytest.mark.parametrize(
    ("sizes", "busy", "rack"),
    [
        ({"a": 2, "b": 4, "c": 3}, [], "c"),
        ({"a": 3, "b": 4}, ["a0"], "b"),
        ({"a": 2, "b": 3, "c": 3}, ["b0", "b1", "c0"], "c"),
        ({"a": 2, "b": 3}, ["b0", "b1", "b2"], None),
        ({"a": 1, "b": 2}, [], "b"),
    ],
)
def test_a_leader_takes_a_domain_that_can_hold_its_followers(sizes, busy, rack):
    made = ExclusiveSet(1)
    others = [pod(f"on-{name}", nodeName=name) for name in busy]
    world = World(*racks(**sizes), *others, *made.owners, made.pod(0, 0))

    world.settle()

    assert [name[0] for name in world.nodes_of("j0")] == ([rack] if rack else [])


def test_so_does_the_leader_of_a_leader_worker_set():
    prefix = "leaderworkerset.sigs.k8s.io/"
    said = {f"{prefix}exclusive-topology": "rack", f"{prefix}size": "3"}
    top = workload("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "llm", annotations=said)
    leaders = workload("apps/v1", "StatefulSet", "leaders", top)
    leader = pod("llm-0", labels={f"{prefix}worker-index": "0", f"{prefix}group-index": "0"})
    leader["metadata"]["annotations"] = said
    world = World(*racks(a=2, b=3), top, leaders, below(leaders, leader))

    world.settle()

    assert world.nodes_of("llm") == ["b0"]


def test_a_worker_whose_leader_is_gone_does_not_start_alone():
    labels = {"leaderworkerset.sigs.k8s.io/name": "llm"}
    workers = workload("apps/v1", "StatefulSet", "llm-0", pod("llm-0"), labels)
    world = World(node("n1"), workers, below(workers, pod("llm-0-1", labels=labels)))

    world.tick(600)

    assert world.sim.schedule() == []
    assert 'Pod "llm-0", has not been seen' in world.told("llm-0-1").message


def test_a_job_of_the_same_stage_that_has_finished_is_not_waited_for():
    jobs = [{"name": "a"}, {"name": "b"}, {"name": "c", "dependsOn": [{"name": "b"}]}]
    top = workload(JOB_SET, "JobSet", "set", replicatedJobs=jobs)
    done = workload("batch/v1", "Job", "a", top, {PART: "a"}) | {"status": {"succeeded": 1}}
    retried = workload("batch/v1", "Job", "b", top, {PART: "b"})
    world = World(node("n1"), top, done, retried, below(retried, pod("b-0", labels={PART: "b"})))

    assert len(world.sim.schedule()) == 1


def test_a_delayed_launcher_does_not_count_in_the_place_of_a_worker():
    spec = {"mpiReplicaSpecs": {"Launcher": {}, "Worker": {"replicas": 2}}}
    spec["launcherCreationPolicy"] = "WaitForWorkersReady"
    top = workload("kubeflow.org/v2beta1", "MPIJob", "mpi", **spec)
    job, role = workload("batch/v1", "Job", "launch", top), "training.kubeflow.org/job-role"
    workers = [pod(f"w{i}", labels={role: "worker"}, nodeName="n1") for i in range(2)]
    launcher = below(job, pod("launcher", 0, labels={role: "launcher"}))
    world = World(node("n1", 2), top, job, launcher, *(below(top, each) for each in workers))
    assert len(world.sim.schedule()) == 1

    world.add(pod("urgent", priority=9))
    world.sim.schedule()

    assert world.evicted() == ["launcher", "w0", "w1"]


def test_a_pod_that_a_gangs_pod_makes_is_a_job_of_its_own_in_the_same_queue():
    top = workload(RAY, "RayCluster", "ray", labels={QUEUE: "q"})
    head = below(top, pod("head", labels={"ray.io/group": "headgroup"}, nodeName="n1"))
    world = World(node("n1"), queue("q"), top, below(head, pod("child")), head)

    assert [bind.pod for bind in world.sim.schedule()] == ["default/child"]
    assert world.pod("child").job.spec.lone


def test_a_gang_that_another_gangs_pod_makes_is_a_gang_of_its_own():
    top = workload(RAY, "RayCluster", "ray")
    head = below(top, pod("head", labels={"ray.io/group": "headgroup"}, nodeName="n1"))
    inner = workload("kubeflow.org/v1", "TFJob", "tf", head, tfReplicaSpecs={"A": {}, "B": {}})
    world = World(node("n1", 2), top, head, inner, below(inner, pod("a")), below(inner, pod("b")))
    assert world.sim.schedule() == []

    world.add(node("n2", 1))

    assert len(world.sim.schedule()) == 2


@pytest.mark.parametrize(
    ("labels", "driver_spec", "expected"),
    [
        ({QUEUE: "data"}, {}, ("data", 10, True)),
        ({"project": "data"}, {}, ("data", 10, True)),
        ({QUEUE: "data", "priorityClassName": "high"}, {}, ("data", 90, True)),
        ({QUEUE: "data"}, {"priorityClassName": "high"}, ("data", 10, True)),
        (
            {QUEUE: "data", "kai.scheduler/preemptibility": "non-preemptible"},
            {},
            ("data", 10, False),
        ),
        ({QUEUE: "data"}, {"scheduler": "default-scheduler"}, ("data", 10, True)),
    ],
)
def test_a_pod_has_the_settings_of_the_pod_that_owns_it(labels, driver_spec, expected):
    driver = pod("driver", labels=labels, nodeName="n1", **driver_spec)
    executor = below(driver, pod("executor", priorityClassName="low"))
    classes = priority_class("low", 10), priority_class("high", 90)

    spec = World(node("n1"), queue("data"), *classes, executor, driver).pod("executor").job.spec

    assert (spec.queue, spec.priority, spec.preemptible) == expected


def test_it_follows_that_pod_to_another_queue():
    driver = pod("driver", labels={QUEUE: "old"}, nodeName="n1")
    world = World(node("n1"), queue("old"), queue("new"), below(driver, pod("executor")), driver)

    driver["metadata"]["labels"][QUEUE] = "new"
    world.add(driver)

    assert world.pod("executor").job.spec.queue == "new"
