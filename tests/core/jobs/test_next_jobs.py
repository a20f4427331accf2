"""A NextJob may name a workload, as `jobs` and `explain` may."""

import pytest

from headrace.clock import timestamp
from headrace.core.next_job_status import next_job_statuses
from testbed import manifests, sharing
from tests.core.engine.world import START_MS, World, owner
from tests.history.audit.planting import report_of

LATER = {"creationTimestamp": timestamp(START_MS)}


def workload(api_version, kind, name, spec, **metadata):
    metadata |= {"name": name, "namespace": "default", "uid": name}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def pod_of(above, name, **metadata):
    made = manifests.pod(name, 1, labels={"training.kubeflow.org/replica-type": "worker"})
    reference = owner(above["kind"], above["metadata"]["name"], above["apiVersion"])
    made["metadata"] |= {"ownerReferences": [reference], **metadata}
    return made


@pytest.mark.parametrize(
    "above",
    [
        workload("batch/v1", "Job", "tts", {"parallelism": 2}),
        workload(
            "kubeflow.org/v1",
            "PyTorchJob",
            "tts",
            {"pytorchReplicaSpecs": {"Worker": {"replicas": 2}}},
        ),
    ],
    ids=["lone pods", "a gang"],
)
def test_all_of_the_workload_goes_first(above):
    world = World(manifests.node("n1", 2), manifests.pod("older", 1), above)
    world.add(pod_of(above, "a"), pod_of(above, "b", **LATER))
    world.add(sharing.next_job("first", "default/tts"))
    assert next_job_statuses(world.state)["first"].phase == "Waiting"

    world.settle()

    assert world.placed() == ["a", "b"]
    assert next_job_statuses(world.state)["first"].phase == "Started"
    assert report_of(world.sim).violations.in_order() == []


def test_a_later_run_of_a_cron_job_does_not():
    cron = workload("batch/v1", "CronJob", "tts", {})
    above = {"ownerReferences": [owner("CronJob", "tts", "batch/v1")]}
    runs = [workload("batch/v1", "Job", n, {}, **above, **m) for n, m in (("a", {}), ("b", LATER))]
    world = World(
        manifests.node("n1", 2), manifests.pod("x", 1), manifests.pod("y", 1), cron, *runs
    )
    world.add(pod_of(runs[0], "a"), pod_of(runs[1], "b", **LATER))
    world.add(sharing.next_job("first", "default/tts"))

    world.settle()

    assert world.placed() == ["a", "x"]
