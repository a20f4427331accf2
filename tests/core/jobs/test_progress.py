"""What a gang remembers of its start, of its successes, and of pods that have gone."""

from copy import deepcopy

import pytest

from headrace.core.projections.jobs import Job
from headrace.core.snapshot import encode, restore
from testbed.manifests import node, pod
from testbed.sharing import member, pod_group, queue
from tests.core.engine.world import World, owner, pending, running, terminating

JOB_SET = "jobset.x-k8s.io/v1alpha2"
PART = "jobset.sigs.k8s.io/replicatedjob-name"
BELOW = {"labels": {PART: "w"}, "ownerReferences": [owner("JobSet", "set", JOB_SET)]}


def with_rival(world, gpus):
    world.job("rival", "q", pending(gpus=gpus))
    world.tick(600)
    world.sim.schedule()
    return world.evicted()


def test_a_running_gang_keeps_the_minimum_that_it_started_with():
    world = World(node("n1", 3), queue("q", quota=3))
    world.job("gang", "q", pending(2), minimum=2)
    world.settle()

    world.job("gang", "q", running("n1", 2), pending(2), minimum=4)
    world.settle()

    assert world.placed() == ["gang-0", "gang-1", "gang-2"]
    assert with_rival(world, 3) == []
    assert restore(encode(world.state)).job_index.jobs["default/gang"].only_set.minimum == 2


def test_it_starts_again_by_its_new_minimum():
    world = World(node("n1", 3), queue("q", quota=3))
    world.job("gang", "q", running("n1", 2), pending(3, gpus=2), minimum=2)
    world.add(pod_group("gang", "q", 3, "p50"))

    world.remove("gang-0", "gang-1")
    world.settle()

    assert world.placed() == []


def test_a_gang_that_shrank_and_then_asks_for_more_is_not_broken():
    world = World(node("n1", 4), queue("q", quota=4))
    world.job("gang", "q", running("n1", 4), minimum=4)
    world.add(pod_group("gang", "q", 2, "p50"))
    world.remove("gang-2", "gang-3")

    world.add(pod_group("gang", "q", 4, "p50"))

    assert with_rival(world, 4) == []


def test_a_succeeded_pod_still_counts_once_it_is_collected():
    world = World(node("n1", 3), queue("q", quota=3))
    world.job("gang", "q", running("n1", phase="Succeeded"), running("n1", 2), minimum=3)

    world.remove("gang-0")

    assert with_rival(world, 3) == []
    world.remove("rival-0")
    world.exit("gang-1")
    world.exit("gang-2")
    world.settle()
    assert world.placed() == ["gang-1", "gang-2"]


def job(name, succeeded, parallelism=2, **metadata):
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": "default", "uid": name, **metadata},
        "spec": {"parallelism": parallelism},
        "status": {"succeeded": succeeded},
    }


def job_set(replicas, order="InOrder"):
    return {
        "apiVersion": JOB_SET,
        "kind": "JobSet",
        "metadata": {"name": "set", "namespace": "default", "uid": "set"},
        "spec": {
            "replicatedJobs": [{"name": "w", "replicas": replicas}],
            "startupPolicy": {"startupPolicyOrder": order},
        },
    }


def pod_of(job_name, name, **labels):
    made = pod(name, labels=labels)
    made["metadata"]["ownerReferences"] = [owner("Job", job_name, "batch/v1")]
    return made


@pytest.mark.parametrize("status_first", [True, False])
def test_the_last_pod_of_a_job_in_a_pod_group_starts_alone(status_first):
    world = World(node("n1"), pod_group("gang", None, 2), job("sweep", 2 * status_first))
    world.add(member(pod_of("sweep", "last"), "gang"))
    world.settle()
    assert world.placed() == ["last"] * status_first

    world.add(job("sweep", 2))
    world.settle()

    assert world.placed() == ["last"]


@pytest.mark.parametrize("order", ["AnyOrder", "InOrder"])
def test_a_job_sets_finished_jobs_count_until_it_restarts(order):
    last = pod_of("w-1", "last", **{PART: "w"})
    last["spec"]["nodeSelector"] = {"ready": "yes"}
    worlds = [World(job_set(2, order), job("w-1", 0, 1, **BELOW), last) for _ in range(2)]
    for world in worlds:
        world.add(job("w-0", 1, 1, **BELOW))
    worlds[1].remove(job("w-0", 1))

    for world in worlds:
        world.add(node("n1", labels={"ready": "yes"}))
        world.settle()

    assert [world.placed() for world in worlds] == [["last"], []]


@pytest.mark.parametrize("end", ["deleted", "terminating", "failed", "left"])
def test_a_pod_that_has_gone_no_longer_speaks_for_its_gang(end):
    world = World(node("n1"), queue("a", quota=8), queue("b", quota=8))
    world.job("gang", None, running("n1", 2, labels={"kai.scheduler/queue": "a"}))
    labels = {"kai.scheduler/queue": "b", "kai.scheduler/preemptibility": "non-preemptible"}
    forms = {
        "running": running("n1", labels=labels),
        "terminating": terminating("n1", labels=labels),
        "failed": running("n1", phase="Failed", labels=labels),
    }
    odd = {form: member(pods[0], "gang") for form, pods in forms.items()}
    odd["left"] = deepcopy(forms["running"][0])
    for each in odd.values():
        each["metadata"]["name"] = "odd"
    world.add(odd["running"])
    assert world.pod("gang-0").job.spec.queue == "b"

    world.remove("odd") if end == "deleted" else world.add(odd[end])

    for _ in range(2):
        spec = world.pod("gang-0").job.spec
        assert (spec.queue, spec.preemptible) == ("a", True)
        # Which groups every pod again, the ended one last.
        world.add(pod_group("gang", None, 1, "p50"))


def test_nor_does_the_room_that_is_held_for_its_replacement():
    world = World(node("n1", 2), node("n2", 1), node("n3", 0), *(queue(q, quota=2) for q in "ab"))
    in_a, in_b = ({"kai.scheduler/queue": name} for name in "ab")
    world.job("gang", None, running("n3", gpus=0, labels=in_a), running("n1", labels=in_b))
    world.job("big", "a", pending(gpus=2))
    world.settle(recreate=False)
    assert world.state.replacements

    world.add(pod_group("gang", None, 1, "p50"))

    assert world.pod("gang-0").job.spec.queue == "a"


def test_a_job_sets_jobs_are_not_all_counted_again_for_each_one(monkeypatch):
    count, told, note = 20, [], Job.note_reported
    monkeypatch.setattr(Job, "note_reported", lambda *news: told.append(note(*news)))
    world = World(job_set(count))
    for index in range(count):
        world.add(job(f"w{index}", 0, 1, **BELOW), pod_of(f"w{index}", f"p{index}", **{PART: "w"}))

    world.add(*(job(f"w{index}", 1, 1, **BELOW) for index in range(count)), job_set(count))

    assert world.pod("p0").job.only_set.succeeded == count
    assert len(told) <= 5 * count
