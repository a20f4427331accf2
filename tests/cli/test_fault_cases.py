"""Manifests that once lost work or kept wrong books. Each says on top what is right, and why."""

from pathlib import Path

import pytest

CASES = Path(__file__).parents[1] / "cases/faults"
RUNNING = "running"

OUTCOMES = {
    "implied-class-without-queues": {"bare": RUNNING, "c-0": "pending"},
    "priority-above-100": {"batch": "evict", "urgent": "wait n1"},
    "move-without-queues": {"a-0": RUNNING, "b-0": RUNNING, "c-0": "pending"},
    "never-on-pod": {"low": RUNNING, "polite": "pending"},
    "placeholder-of-another-scheduler": {"placeholder": "evict", "real": "wait n1"},
    "move-of-a-bare-pod": {"bare": RUNNING, "web-0": RUNNING, "new": "pending"},
    "ray-autoscaler-all-or-nothing": {
        **dict.fromkeys(("head", "w-0"), RUNNING),
        "w-1": "bind n1",
        **dict.fromkeys(("w-2", "w-3"), "pending"),
    },
    "ray-autoscaler-evicts-cluster": {
        **dict.fromkeys(("head", "w-0", "w-1"), RUNNING),
        "w-2": "pending",
    },
    "knative-one-replica-pending": {"s0": RUNNING, "s1": RUNNING, "s2": "pending"},
    "lws-resize-evicts-old-groups": {"llm-0": RUNNING, "llm-0-1": RUNNING},
    "jobset-last-wave": {"sweep-w-0-2": "bind n1"},
    "jobset-exclusive": {"train-w-0-0": "bind n1"},
    "jobset-default-order": dict.fromkeys(("js-a-0-0", "js-b-0-0"), "pending"),
    "jobset-same-stage-not-ganged": dict.fromkeys(("js-master-0-0", "js-worker-0-0"), "pending"),
    "mpi-minimum": dict.fromkeys(("mpi-worker-0", "mpi-worker-1"), "pending"),
    "paddlejob-no-gang": dict.fromkeys(("w-0", "w-1"), "pending"),
    "ray-redis-cleanup-never-runs": {"ft-redis-cleanup-x": "bind n1"},
    "spark-executor-loses-queue": {"etl-driver": RUNNING, "etl-exec-1": "bind n1"},
    "queue-with-only-a-quota": {"p": "bind n1"},
    "cpu-share-voids-gpu-quota": {"borrower": "evict", "claim": "wait n1"},
    "deleted-queue-keeps-gpus": {"old": "evict", "new": "wait n1"},
    "system-class-by-label": {"old": RUNNING, "new": "pending"},
    "impossible-job-share": {"huge": "pending", "b1": RUNNING, "b2": "evict", "c1": "wait n1"},
    "gang-pod-order": {f"train-{i}": f"bind {n}" for i, n in enumerate(("n1", "n2", "n2", "n1"))},
    "gang-pod-affinity": {"train-0": "bind b1", "train-1": "bind b2"},
    "gang-head-of-line": {"train-0": RUNNING, "train-1": "pending", "train-2": "bind n1"},
    "stuck-terminating": {"stuck": RUNNING, "low": "evict", "urgent": "wait n2"},
    "anti-affinity-beyond-node": {"low": "evict", "urgent": "wait gpu"},
    "large-gang-victim": {
        **{f"big-{index}": RUNNING for index in range(4)},
        "small": "evict",
        "urgent": "wait n5",
    },
    "reclaim-plus-preempt": {"borrower": "evict", "low": "evict", "urgent": "wait n1"},
}
# It could use any GPU, so a gang that counted as broken would be evicted for it.
RIVAL = """
apiVersion: v1
kind: Pod
metadata: {name: rival}
spec:
  schedulerName: headrace
  containers: [{name: c, resources: {limits: {nvidia.com/gpu: %d}}}]
"""


def outcomes(headrace, case, *more):
    options = "--now", "2026-06-01T12:00:00Z", "--stale-gang-grace", "0s", "--json"
    pods = headrace("plan", CASES / f"{case}.yaml", *more, *options).json["pods"]
    return {
        key.removeprefix("default/"): (
            f"{pod['outcome']} {pod['node']}"
            if pod["outcome"] in ("bind", "wait")
            else pod["outcome"]
        )
        for key, pod in pods.items()
    }


@pytest.mark.parametrize("case", OUTCOMES)
def test_the_plan_is_right(headrace, case):
    assert outcomes(headrace, case) == OUTCOMES[case]


@pytest.mark.parametrize(
    ("case", "gpus"),
    [
        ("ray-autoscaler-evicts-cluster", 2),
        ("knative-one-replica-pending", 2),
        ("lws-resize-evicts-old-groups", 8),
    ],
)
def test_a_gang_that_still_works_is_not_evicted_for_a_waiting_job(headrace, case, gpus):
    Path("rival.yaml").write_text(RIVAL % gpus)

    assert outcomes(headrace, case, "rival.yaml") == OUTCOMES[case] | {"rival": "pending"}


def test_the_reason_names_a_topology_label_that_no_node_has(headrace):
    pods = headrace("plan", CASES / "topology-reason.yaml", "--json").json["pods"]

    assert pods["default/train-0"]["message"].startswith("No node has the label example.com/rack,")
