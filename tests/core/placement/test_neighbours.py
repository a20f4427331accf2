"""Pods placed earlier in a cycle are neighbours of those placed later in it."""

import pytest

from testbed.manifests import node, pod
from tests.core.placement.cluster import Cluster, namespace, pod_term, requires, spread

WEB = {"app": "web"}


def zoned(placement="binpack", gpus=8):
    zones = {"a1": "a", "a2": "a", "b1": "b"}
    nodes = (node(name, gpus, labels={"zone": zone}) for name, zone in zones.items())
    return Cluster(*nodes, placement=placement)


def replicas(count, **spec):
    return [pod(f"web-{index}", labels=WEB, **spec) for index in range(count)]


def test_anti_affine_replicas_take_one_domain_each():
    apart = requires("podAntiAffinity", pod_term("web", over="zone"))

    assert zoned().place(*replicas(3, affinity=apart)) == ["a1", "b1", None]


def test_anti_affinity_of_an_earlier_pod_bars_a_later_one():
    loner = pod("loner", affinity=requires("podAntiAffinity", pod_term("web", over="zone")))

    assert zoned().place(loner, *replicas(1)) == ["a1", "b1"]


def test_first_of_a_set_that_wants_to_be_together_settles_the_domain():
    together = requires("podAffinity", pod_term("web", over="zone"))

    assert zoned("spread", gpus=1).place(*replicas(3, affinity=together)) == ["a1", "a2", None]


def test_pod_joins_a_neighbour_that_was_behind_it_in_line():
    follower = pod("follower", affinity=requires("podAffinity", pod_term("web")))
    leader = pod("leader", labels=WEB, nodeSelector={"zone": "b"})

    assert zoned().place(follower, leader) == ["b1", "b1"]


def test_spread_stops_at_the_skew_when_a_domain_is_full():
    pods = replicas(6, topologySpreadConstraints=spread("web", over="zone"))
    cluster = zoned()
    cluster.create(pod("resident", gpus=7, nodeName="b1", scheduler="another"))

    assert cluster.place(*pods) == ["b1", "a1", "a1", None, None, None]


@pytest.mark.parametrize(("team", "chosen"), [("ml", "a"), ("ops", None)])
def test_negative_namespace_selector_spares_the_namespaces_that_it_excludes(team, chosen):
    # kube-scheduler 1.34 selects every namespace here, against the API's own description.
    others = {"matchExpressions": [{"key": "team", "operator": "NotIn", "values": ["ml"]}]}
    apart = requires("podAntiAffinity", pod_term("web", namespaceSelector=others))
    resident = pod("web", namespace="theirs", labels=WEB, nodeName="a")
    cluster = Cluster(node("a"), namespace("theirs", team=team), resident)

    assert cluster.place(pod("p", affinity=apart)) == [chosen]
