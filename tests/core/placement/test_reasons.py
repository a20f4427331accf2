"""A pending pod's verdict names the true cause, with its figures."""

import pytest

from headrace_schemas.decisions import Cause, Verdict
from testbed.manifests import GPU, node, pod
from tests.core.placement.cluster import (
    HOSTNAME,
    REQUIRED,
    Cluster,
    node_term,
    pod_term,
    requires,
    spread,
)
from tests.core.placement.storage import bound_claim, claim, mounts, storage_class, volume

WEB = {"app": "web"}
GIB = 2**30
APART = requires("podAntiAffinity", pod_term("web"))
LISTENER = [{"name": "main", "ports": [{"containerPort": 53, "hostPort": 53, "protocol": "UDP"}]}]
NOT_READY = "node.kubernetes.io/not-ready"
UNREACHABLE = "node.kubernetes.io/unreachable"


def unready_node(status, *taint_keys):
    made = node("a", taints=[{"key": key, "effect": "NoSchedule"} for key in taint_keys])
    made["status"]["conditions"] = [{"type": "Ready", "status": status}]
    return made


def unreadable_node():
    made = node("a")
    made["status"]["allocatable"][GPU] = "many"
    return made


def cause(constraint, subject="", nodes=1, **figures):
    return Cause(constraint=constraint, subject=subject, nodes=nodes, **figures)


CAUSES = [
    (cause("Unreadable"), [unreadable_node()], {}),
    (cause("Cordoned"), [node("a", unschedulable=True)], {}),
    (cause("NotReady"), [unready_node("False")], {}),
    (
        cause("Taint", "team=ml:NoExecute"),
        [node("a", taints=[{"key": "team", "value": "ml", "effect": "NoExecute"}])],
        {},
    ),
    (cause("NodeSelector", "disk=ssd"), [node("a")], {"nodeSelector": {"disk": "ssd"}}),
    (
        cause("NodeAffinity"),
        [node("a")],
        {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [node_term("x", "y")]}}}},
    ),
    (
        cause("Gpus", nodes=2, needed=4000, most_free=3000),
        [node("a", gpus=2), node("b"), pod("resident", gpus=5, nodeName="b")],
        {"gpus": 4},
    ),
    (
        cause("Resource", "cpu", needed=2500, most_free=2000),
        [node("a", cpu="3"), pod("resident", nodeName="a")],
        {"cpu": "2.5"},
    ),
    (
        cause("Resource", "memory", needed=4 * GIB, most_free=3 * GIB),
        [node("a", memory="3Gi")],
        {"memory": "4Gi"},
    ),
    (
        cause("HostPort", "53/UDP"),
        [node("a"), pod("resident", nodeName="a", containers=LISTENER)],
        {"containers": LISTENER},
    ),
    (
        cause("VolumeAffinity", "data"),
        [node("a"), volume("far", "b"), bound_claim("data", "far")],
        {"volumes": mounts("data")},
    ),
    (
        cause("VolumeSupply", "data"),
        [node("a"), storage_class(), volume("small", "a", size="1Mi"), claim("data")],
        {"volumes": mounts("data")},
    ),
    (
        cause("TopologySpread", "zone"),
        [node("a")],
        {"topologySpreadConstraints": spread("web", over="zone")},
    ),
    (
        cause("PodAffinity", HOSTNAME),
        [node("a")],
        {"affinity": requires("podAffinity", pod_term("web"))},
    ),
    (
        cause("PodAntiAffinity", HOSTNAME),
        [node("a"), pod("resident", labels=WEB, nodeName="a")],
        {"affinity": APART},
    ),
    (
        cause("OthersAntiAffinity", HOSTNAME),
        [node("a"), pod("resident", nodeName="a", affinity=APART)],
        {"labels": WEB},
    ),
]


@pytest.mark.parametrize(
    ("expected", "objects", "fields"), CAUSES, ids=[case[0].constraint for case in CAUSES]
)
def test_verdict_names_the_constraint(expected, objects, fields):
    verdict = Cluster(*objects).verdict(pod("p", **fields))

    assert (verdict.reason, verdict.causes) == ("PodSchedulingErrors", (expected,))
    assert (verdict.detail, verdict.figures, verdict.queue) == ("", None, None)


def test_node_counts_once_and_a_cordoned_one_adds_nothing_to_the_figures():
    cluster = Cluster(node("a", gpus=3, unschedulable=True), node("b", gpus=1), node("c", cpu="1"))

    assert cluster.verdict(pod("p", gpus=4, cpu="2")).causes == (
        cause("Cordoned"),
        cause("Gpus", needed=4000, most_free=1000),
        cause("Resource", "cpu", needed=2000, most_free=1000),
    )


def test_figures_allow_for_pods_placed_in_the_same_cycle():
    cluster = Cluster(node("a"), pod("first", gpus=6))

    assert cluster.verdict(pod("second", gpus=3)).causes == (
        cause("Gpus", needed=3000, most_free=2000),
    )


@pytest.mark.parametrize(
    ("status", "taint", "tolerated", "chosen"),
    [
        ("False", NOT_READY, NOT_READY, "a"),
        ("False", NOT_READY, UNREACHABLE, None),
        ("Unknown", UNREACHABLE, UNREACHABLE, "a"),
        ("Unknown", UNREACHABLE, NOT_READY, None),
    ],
)
def test_unready_node_takes_only_pods_that_tolerate_its_own_taint(status, taint, tolerated, chosen):
    tolerant = pod("p", tolerations=[{"key": tolerated, "operator": "Exists"}])

    assert Cluster(unready_node(status, taint)).place(tolerant) == [chosen]


@pytest.mark.parametrize(
    ("fields", "reason", "mention"),
    [
        ({"schedulingGates": [{"name": "quota"}, {"name": "data"}]}, "Gated", "quota, data"),
        ({"resourceClaims": [{"name": "gpu"}]}, "Unsupported", "resourceClaimName"),
        ({"cpu": "plenty"}, "Malformed", "plenty"),
        ({"volumes": [{"name": "tmp", "ephemeral": {}}]}, "VolumeNotReady", '"p-tmp" has not been'),
    ],
)
def test_pod_that_no_node_could_help_says_why(fields, reason, mention):
    verdict = Cluster(node("a")).verdict(pod("p", **fields))

    assert (verdict.reason, verdict.causes) == (reason, ())
    assert mention in verdict.detail


@pytest.mark.parametrize(
    ("objects", "fault"),
    [
        ([], "does not exist"),
        ([claim("data", {"deletionTimestamp": "2030-01-01T00:00:00Z"})], "is being deleted"),
        ([claim("data")], 'is not bound, and StorageClass "disks" does not exist'),
        (
            [claim("data"), storage_class(mode="Immediate")],
            "is not bound yet, and does not wait for a consumer",
        ),
        (
            [bound_claim("data", "gone")],
            'is bound to PersistentVolume "gone", which does not exist',
        ),
    ],
)
def test_unready_claim_is_named_with_its_fault(objects, fault):
    verdict = Cluster(node("a"), *objects).verdict(pod("p", volumes=mounts("data")))

    assert verdict == Verdict(
        reason="VolumeNotReady", detail=f'PersistentVolumeClaim "data" {fault}'
    )
