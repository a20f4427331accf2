"""No eviction is planned that would fail a pod's whole owner, so no other victim goes in vain."""

import json

import pytest

from testbed.manifests import node
from testbed.sharing import queue
from tests.core.engine.world import World, owner, pending, running

STEP = owner("Workflow", "etl", "argoproj.io/v1alpha1")
OLD_MPI = owner("MPIJob", "etl", "kubeflow.org/v1")
NEW_MPI = owner("MPIJob", "etl", "kubeflow.org/v2beta1")
QUEUES = queue("vision"), queue("speech", quota=2)
ACCEPTED = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}


def reclaiming(gpus, reference, annotations=None, queues=QUEUES):
    world = World(node("n1", gpus=2), *queues)
    (pod,) = running("n1")
    pod["metadata"] |= {"ownerReferences": [reference], "annotations": annotations or {}}
    world.job("plain", "vision", running("n1"))
    # The younger, and so the first to go.
    world.job("fragile", "vision", [pod])
    world.job("owner", "speech", pending(gpus=gpus), priority=60)
    world.sim.schedule()
    return world


@pytest.mark.parametrize("reference", [STEP, OLD_MPI])
def test_another_victim_is_taken_instead(reference):
    assert reclaiming(1, reference).evicted() == ["plain-0"]


@pytest.mark.parametrize("reference", [STEP, OLD_MPI])
def test_it_borrows_nothing_and_says_why(reference):
    world = World(node("n1", gpus=2), queue("vision", quota=1))
    pods = pending(2)
    for pod in pods:
        pod["metadata"]["ownerReferences"] = [reference]
    world.job("fragile", "vision", pods)

    world.sim.schedule()

    assert (world.placed(), world.told("fragile-1").reason) == (
        ["fragile-0"],
        "NonPreemptibleOverQuota",
    )
    assert "an eviction would fail its owner" in world.told("fragile-1").message


@pytest.mark.parametrize("reference", [STEP, OLD_MPI])
def test_nobody_goes_if_that_is_not_enough_and_the_waiting_pod_says_why(reference):
    world = reclaiming(2, reference, queues=())

    assert world.evicted() == []
    cause = f"Evicting default/fragile-0 would fail {reference['kind']} etl"
    assert cause in world.told("owner-0").message


@pytest.mark.parametrize(("reference", "annotations"), [(STEP, ACCEPTED), (NEW_MPI, None)])
def test_it_goes_if_that_is_accepted_or_harmless(reference, annotations):
    assert reclaiming(1, reference, annotations).evicted() == ["fragile-0"]


@pytest.mark.parametrize(
    ("role", "annotations", "evicted"),
    [("driver", {}, []), ("driver", ACCEPTED, ["etl-0"]), ("executor", {}, ["etl-0"])],
)
def test_a_spark_driver_stays_since_its_executors_would_end_with_it(role, annotations, evicted):
    world = World(node("n1", gpus=1))
    (pod,) = running("n1")
    pod["metadata"] |= {"name": "etl-0", "labels": {"spark-role": role}, "annotations": annotations}
    pod["metadata"]["ownerReferences"] = []
    world.job("etl", None, [pod])
    world.job("urgent", None, pending(), priority=60)

    world.sim.schedule()

    assert world.evicted() == evicted
    if not evicted:
        assert "Evicting default/etl-0 would fail its application" in world.told("urgent-0").message


def test_a_pod_that_its_job_has_released_for_an_eviction_stays_in_that_jobs_queue():
    job = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "etl", "uid": "etl", "labels": {"kai.scheduler/queue": "vision"}},
    }
    detached = {"finalizer": True, "releasedBy": owner("Job", "etl", "batch/v1")}
    (pod,) = running("n1")
    pod["metadata"] |= {"name": "p", "annotations": {"headrace.io/detached": json.dumps(detached)}}

    world = World(node("n1"), queue("vision", quota=1), job, pod)

    assert world.pod("p").job.spec.queue == "vision"
