"""Whatever its caches have seen, a state decides as a fresh fold of the same log does."""

from random import Random

import pytest

from headrace.core.engine.decide import decide
from headrace.core.engine.placement.search import NodeSearch
from headrace.core.ledger.fold import fold
from headrace.core.state import ClusterState
from testbed.manifests import node, pod
from tests.core.placement.cluster import (
    HOSTNAME,
    Cluster,
    feasible_nodes_of,
    namespace,
    pod_term,
    prefers,
    requires,
    spread,
)

STEPS = 50
APPS = ("web", "db")
NAMESPACES = ("red", "blue")
NODES = ("a", "b", "c", "d", "e")
ZONES = ("east", "west")


def random_node(random):
    effect = random.choice(("NoSchedule", "PreferNoSchedule"))
    return node(
        random.choice(NODES),
        gpus=random.choice((2, 4, 8)),
        labels={"zone": random.choice(ZONES)} if random.random() < 0.9 else {},
        taints=[{"key": "spot", "effect": effect}] if random.random() < 0.2 else [],
        unschedulable=random.random() < 0.1,
    )


def random_namespace(random):
    return namespace(random.choice(NAMESPACES), team=random.choice(("ml", "ops")))


def random_pod(random):
    app, over = random.choice(APPS), random.choice((HOSTNAME, "zone"))
    term = pod_term(app, over, namespaceSelector={"matchLabels": {"team": "ml"}})
    kind = random.choice(("podAffinity", "podAntiAffinity"))
    when = random.choice(("DoNotSchedule", "ScheduleAnyway"))
    rules = (
        {"nodeName": random.choice(NODES)},
        {"nodeSelector": {"zone": random.choice(ZONES)}},
        {"affinity": requires(kind, term)},
        {"affinity": prefers(kind, term)},
        {"topologySpreadConstraints": spread(app, over, when)},
    )
    # Names recur, so that many of these relabel or reshape a pod that is already there.
    made = pod(
        f"p{random.randrange(10)}",
        gpus=random.choice((0, 1, 2)),
        namespace=random.choice(NAMESPACES),
        labels={"app": random.choice(APPS)},
        **random.choice(rules),
    )
    if random.random() < 0.1:
        made["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"
    if random.random() < 0.05:
        made["status"] = {"phase": "Succeeded"}
    return made


def refolded(log):
    state = ClusterState()
    for offset, message in enumerate(log):
        fold(state, offset, message.value)
    return state


def feasible_nodes(state):
    """For placed pods too, which keeps far more columns in use than the pending ones would."""
    return {key: feasible_nodes_of(NodeSearch(state, each)) for key, each in state.pods.items()}


@pytest.mark.parametrize(("seed", "placement"), list(enumerate(["binpack", "spread", "value"] * 2)))
def test_long_lived_state_decides_like_a_fresh_one(seed, placement):
    random = Random(seed)
    cluster = Cluster(placement=placement)
    simulation, binds = cluster.simulation, 0

    for step in range(STEPS):
        for make in random.choices((random_pod, random_node, random_namespace), (5, 2, 1), k=2):
            change = cluster.delete if random.random() < 0.25 else cluster.create
            change(make(random))
        fresh = refolded(simulation.log)

        assert decide(simulation.state) == decide(fresh), f"seed {seed}, step {step}"
        assert feasible_nodes(simulation.state) == feasible_nodes(fresh), (
            f"seed {seed}, step {step}"
        )
        binds += len(simulation.schedule())

    assert binds >= 5
