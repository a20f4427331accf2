"""Wishes choose among the nodes that fit, and never keep a pod pending."""

import pytest

from testbed.manifests import node, pod
from tests.core.placement.cluster import PREFERRED, Cluster, node_term, pod_term, prefers, spread

SOFT_TAINT = {"key": "spot", "effect": "PreferNoSchedule"}
WEB = {"app": "web"}


def likes(**weights):
    terms = [{"weight": w, "preference": node_term(key, "yes")} for key, w in weights.items()]
    return {"nodeAffinity": {PREFERRED: terms}}


def test_preferred_node_affinity_beats_packing():
    cluster = Cluster(node("a", gpus=1), node("b", labels={"ssd": "yes"}))

    assert cluster.place(pod("p1", affinity=likes(ssd=1)), pod("p2")) == ["b", "a"]


@pytest.mark.parametrize(("weight", "chosen"), [(49, "b"), (51, "a")])
def test_weights_of_node_preferences_add_up(weight, chosen):
    cluster = Cluster(node("a", labels={"x": "yes"}), node("b", labels={"y": "yes", "z": "yes"}))

    assert cluster.place(pod("p", affinity=likes(x=weight, y=20, z=30))) == [chosen]


def test_pod_goes_elsewhere_once_its_preferred_node_is_full():
    cluster = Cluster(node("a"), node("b", gpus=1, labels={"ssd": "yes"}))

    assert cluster.place(*(pod(name, affinity=likes(ssd=1)) for name in "pq")) == ["b", "a"]


def test_softly_tainted_node_is_the_last_resort_even_if_preferred():
    cluster = Cluster(node("a", labels={"ssd": "yes"}, taints=[SOFT_TAINT]), node("b", gpus=1))

    assert cluster.place(*(pod(name, affinity=likes(ssd=100)) for name in "pq")) == ["b", "a"]


def test_tolerated_soft_taint_counts_for_nothing():
    cluster = Cluster(node("a", taints=[SOFT_TAINT]), node("b"))

    assert cluster.place(pod("p", tolerations=[{"key": "spot", "operator": "Exists"}])) == ["a"]


# In each case the policy alone would choose the other node.
NEAR_AND_APART = pytest.mark.parametrize(
    ("kind", "placement", "chosen"),
    [("podAffinity", "spread", "b"), ("podAntiAffinity", "binpack", "a")],
)


@NEAR_AND_APART
def test_pod_follows_its_own_preference_for_neighbours(kind, placement, chosen):
    resident = pod("web", labels=WEB, nodeName="b")
    cluster = Cluster(node("a"), node("b"), resident, placement=placement)

    assert cluster.place(pod("p", affinity=prefers(kind, pod_term("web")))) == [chosen]


@NEAR_AND_APART
def test_pod_follows_the_preference_of_a_placed_pod(kind, placement, chosen):
    resident = pod("resident", nodeName="b", affinity=prefers(kind, pod_term("web")))
    cluster = Cluster(node("a"), node("b"), resident, placement=placement)

    assert cluster.place(pod("p", labels=WEB)) == [chosen]


def test_preference_of_a_placed_pod_leaves_other_pods_alone():
    resident = pod("resident", nodeName="b", affinity=prefers("podAntiAffinity", pod_term("web")))

    assert Cluster(node("a"), node("b"), resident).place(pod("p")) == ["b"]


def test_preferred_anti_affinity_yields_when_there_is_no_other_node():
    apart = prefers("podAntiAffinity", pod_term("web"))
    pods = [pod(name, labels=WEB, affinity=apart) for name in "pq"]

    assert Cluster(node("a")).place(*pods) == ["a", "a"]


def test_schedule_anyway_spreads_while_it_can_and_then_exceeds_the_skew():
    wish = spread("web", when="ScheduleAnyway")
    pods = [pod(name, labels=WEB, topologySpreadConstraints=wish) for name in "pqrst"]

    assert Cluster(node("a", gpus=1), node("b")).place(*pods) == ["a", "b", "b", "b", "b"]
    assert Cluster(node("a"), node("b")).place(*pods) == ["a", "b", "a", "b", "a"]


def test_schedule_anyway_uses_a_node_outside_every_domain_last():
    wish = spread("web", over="zone", when="ScheduleAnyway")
    pods = [pod(name, labels=WEB, topologySpreadConstraints=wish) for name in "pqr"]
    cluster = Cluster(node("a", gpus=1), node("b", gpus=2, labels={"zone": "z"}))

    assert cluster.place(*pods) == ["b", "b", "a"]
