"""The work that follows a change is that of the nodes concerned, however many others there are."""

import sys

import pytest

from headrace.core.engine.placement.search import NodeSearch
from testbed.manifests import node, pod
from tests.core.placement.cluster import (
    Cluster,
    feasible_nodes_of,
    namespace,
    pod_term,
    requires,
)

# Neither fills its last block of rows, whose growth does rebuild the columns.
SIZES = 20, 100
TAINT = {"key": "spot", "effect": "NoSchedule"}


def lines_run(action):
    """In the core. Unlike time, it is the same on every run."""
    count, before = 0, sys.gettrace()

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        return trace if "/headrace/core/" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return count


def cluster_of(size, placement):
    """Each node runs a pod, and `n0` also one that `wary` avoids if its namespace is a rival's."""
    names = [f"n{number}" for number in range(size)]
    shunned = pod_term("db", namespaceSelector={"matchLabels": {"team": "rival"}})
    return Cluster(
        *(node(name, gpus=2, labels={"zone": "east"}) for name in names),
        *(pod(f"on-{name}", gpus=0, nodeName=name) for name in names),
        namespace("red"),
        pod("db", gpus=0, namespace="red", labels={"app": "db"}, nodeName="n0"),
        pod(
            "wary",
            gpus=2,
            nodeSelector={"zone": "east"},
            affinity=requires("podAntiAffinity", shunned),
        ),
        placement=placement,
    )


def after_change(size, placement, verb, manifest):
    """The lines run for the change and the next search, and the nodes that it opened or closed."""
    cluster = cluster_of(size, placement)
    state = cluster.simulation.state

    def search():
        found = NodeSearch(state, state.pods["default/wary"])
        found.best()
        found.causes()
        return found

    before = set(feasible_nodes_of(search()))
    work = lines_run(lambda: (getattr(cluster, verb)(manifest), search()))
    return work, before ^ set(feasible_nodes_of(search()))


@pytest.mark.parametrize("placement", ["binpack", "value"])
@pytest.mark.parametrize(
    ("verb", "manifest", "affected"),
    [
        ("create", node("n1", gpus=2, labels={"zone": "west"}), "n1"),
        ("create", node("n1", gpus=2, labels={"zone": "east"}, taints=[TAINT]), "n1"),
        ("create", node("n1", gpus=2, labels={"zone": "east"}, unschedulable=True), "n1"),
        ("create", node("n1", gpus=1, labels={"zone": "east"}), "n1"),
        ("create", node("more", gpus=2, labels={"zone": "east"}), "more"),
        ("delete", node("n1"), "n1"),
        ("create", namespace("red", team="rival"), "n0"),
    ],
    ids=["label", "taint", "cordon", "gpus", "added", "deleted", "namespace"],
)
def test_a_change_costs_the_same_in_a_cluster_of_any_size(placement, verb, manifest, affected):
    small, large = (after_change(size, placement, verb, manifest) for size in SIZES)

    assert small == large
    assert small[1] == {affected}


def test_label_values_that_no_node_has_any_more_are_forgotten():
    cluster = Cluster()
    columns = cluster.simulation.state.columns

    for serial in range(3 * len(columns.nodes)):
        cluster.create(node("n1", labels={"serial": str(serial)}))
        assert len(columns.facts.labels.domains("serial").ids) <= 2 * len(columns.nodes)
