"""The cases of the scaling benchmark, in calls of the core, which are the same on every run."""

import sys

import pytest

from benchmarks.scaling import objects_of
from benchmarks.scaling_cases import NOW_MS
from headrace.core.engine.decide import decide
from headrace.simulation.cluster import Simulation
from headrace_schemas import Policy

NODES, GROWTH = 20, 4
# Each of these once took work for every other pod, term, node or volume.
INDEXED = (
    "taints-many",
    "host-ports-each",
    "anti-affinity-many",
    "spread-many",
    "namespaces",
    "local-volumes",
    "shared-claims",
    "reservations",
    "budgets-many",
)


def calls_to_decide(case, nodes):
    simulation, calls = Simulation(Policy(placement="binpack"), NOW_MS), 0
    simulation.create(objects_of(case, nodes)[0])

    def count(frame, event, _):
        nonlocal calls
        calls += event == "call"

    sys.setprofile(count)
    try:
        decision = decide(simulation.state, whole_cycle=True)
    finally:
        sys.setprofile(None)
    assert decision.groups
    return calls


@pytest.mark.parametrize("case", INDEXED)
def test_the_work_for_each_pod_does_not_grow_with_the_cluster(case):
    small, large = (calls_to_decide(case, nodes) for nodes in (NODES, GROWTH * NODES))

    assert large < 1.25 * GROWTH * small
