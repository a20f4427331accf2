"""What protects running work, and what does not."""

import json

import pytest

from headrace.clock import timestamp
from headrace.core.engine.cycle_state import STUCK_AFTER_MS
from headrace.core.engine.demand import queue_tree
from headrace.core.table_rows import queue_rows
from testbed.manifests import node, pod
from testbed.sharing import queue
from tests.core.engine.world import START_MS, World, as_if_large, owner, pending, running

NO_CPU = {"quota": 0, "limit": -1, "overQuotaWeight": 0}


def with_cpu(made, **allowance):
    made["spec"]["resources"]["cpu"] = NO_CPU | allowance
    return made


@pytest.mark.parametrize(
    ("metadata", "moved"),
    [
        ({}, True),
        ({"annotations": {"karpenter.sh/do-not-disrupt": "false"}}, True),
        ({"annotations": {"karpenter.sh/do-not-disrupt": "true"}}, False),
        ({"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}}, False),
        ({"ownerReferences": []}, False),
        ({"ownerReferences": [owner("Workflow", "w", "argoproj.io/v1alpha1")]}, False),
        ({"ownerReferences": [owner("Pod", "driver", "v1")]}, False),
        ({"ownerReferences": [owner("DaemonSet", "d")]}, False),
    ],
)
@pytest.mark.parametrize("priority", [50, 100], ids=["consolidation", "reclaim"])
def test_only_a_pod_that_will_be_replaced_and_does_not_mind_is_moved(metadata, moved, priority):
    world = World(node("n1", 2), node("n2", 1), queue("q", quota=1), queue("big", quota=2))
    pods = running("n1")
    pods[0]["metadata"] |= metadata
    world.job("small", "q", pods)
    world.job("big", "big", pending(gpus=2), priority=priority)

    world.cycle()

    assert (world.evicted() == ["small-0"], len(world.state.replacements)) == (moved, moved)


def lose_queue(world, how):
    if how == "deleted":
        world.remove(queue("old"))
    elif how == "made a parent":
        world.add(queue("child", "old"))
    else:
        world.add(queue("old", "nowhere"))


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("how", ["deleted", "made a parent", "cut off"])
def test_pods_of_a_queue_that_runs_no_jobs_are_shown_and_reclaimed(monkeypatch, how, large):
    if large:
        as_if_large(monkeypatch)
    world = World(node("n1", 3), queue("old"), queue("new", quota=3, priority=1))
    world.job("loose", "old", running("n1", 2))
    world.job("firm", "old", running("n1"), priority=100)
    lose_queue(world, how)
    world.settle()
    assert (queue_rows(world.state)["old"].allocated.gpu, world.evictions.total()) == (3, 0)

    world.job("claim", "new", pending(3))
    world.settle()

    assert world.placed() == ["claim-0", "claim-1", "firm-0"]
    assert queue_rows(world.state)["old"].allocated.gpu == 1
    world.remove("firm-0")
    assert ("old" in queue_rows(world.state)) == (how != "deleted")


def test_a_pod_that_is_first_seen_terminating_has_no_more_than_its_grace_period():
    stuck = pod("stuck", nodeName="n1")
    tomorrow = timestamp(START_MS + 86_400_000)
    stuck["metadata"] |= {"deletionTimestamp": tomorrow, "deletionGracePeriodSeconds": 30}
    world = World(node("n1", 1), stuck, pod("new"))

    world.sim.schedule()

    assert world.state.wake_ms == START_MS + 30_000 + STUCK_AFTER_MS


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


def with_allowance(made, resource, quota=-1, limit=-1):
    made["spec"]["resources"][resource] = {"quota": quota, "limit": limit, "overQuotaWeight": 1}
    return made


def test_cap_on_one_resource_does_not_freeze_the_share_of_another():
    """Reported by users of another scheduler. The outcome is model-labelled."""
    world = World(node("n1", 0, cpu="100", memory="100Gi"))
    for name, cores, gib in (("a", 80, 40), ("b", 20, 60)):
        capped = with_allowance(queue(name), "cpu", 0, cores * 1000)
        world.add(with_allowance(capped, "memory", 0, gib * 2**30 / 10**6))
        world.job(name, name, pending(20, gpus=0, cpu="10", memory="10Gi"))

    shares = {
        name: each.fair_share.basic[1:] for name, each in queue_tree(world.state).queues.items()
    }

    assert shares == {"a": (80_000, 40 * 2**30), "b": (20_000, 60 * 2**30)}


def test_no_reprieve_takes_a_queue_over_the_quota_that_it_reclaimed_for():
    """The other queue is within its fair share, and loses only to one that is within its quota."""
    world = World(node("n1", 4), node("n2", 8), queue("ours", quota=4), queue("theirs"))
    on_n1 = {"kubernetes.io/hostname": "n1"}
    world.job("borrower", "theirs", running("n1", gpus=4, nodeSelector=on_n1))
    for name in ("low-a", "low-b"):
        world.job(name, "ours", running("n2", gpus=4), priority=20)
    world.job("urgent", "ours", pending(gpus=4, nodeSelector=on_n1), priority=90)
    # The reprieve over a whole cycle needs a second job that evicts.
    world.add(node("n3", 1), queue("third", quota=1, limit=1))
    world.job("old", "third", running("n3"), priority=20)
    world.job("new", "third", pending(nodeSelector={"kubernetes.io/hostname": "n3"}), priority=90)

    world.cycle()

    assert world.evicted() == ["borrower-0", "low-a-0", "low-b-0", "old-0"]
