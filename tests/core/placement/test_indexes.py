"""What is found through an index is what a look at every pod, taint or volume would find."""

from itertools import product
from random import Random

import pytest

from headrace.core.engine.disruption_budgets import Disruptions
from headrace.core.engine.placement.affinity_and_spread import imposed_on, selected_pods, selects
from headrace.core.engine.placement.volumes import plan_volumes
from headrace.core.ledger.label_selectors import matches, reaches, tolerates
from headrace.core.ledger.nodes import View
from headrace.core.projections import placed_pods
from headrace.core.projections.node_facts import SOFT_TAINT_PENALTY, Admission
from headrace_schemas import DisruptionBudget, Needs, Requirement
from headrace_schemas.rules import NodeRules, PodRules, PodTerm, Taint, Toleration
from testbed.manifests import node, pod
from tests.core.fold import stories
from tests.core.placement.cluster import Cluster, namespace, slim
from tests.core.placement.storage import claim, mounts, storage_class, volume

SEEDS = pytest.mark.parametrize("seed", range(6))
KEYS, VALUES, NAMESPACES = "ab", "xyz", ("ns", "other")
NODES = [f"n{number}" for number in range(12)]


def some(chance, choices):
    return chance.sample(choices, chance.randint(0, len(choices)))


def random_selector(chance):
    operators = "In", "In", "NotIn", "Exists", "DoesNotExist"
    requirements = (
        Requirement(key=key, operator=chance.choice(operators), values=some(chance, VALUES))
        for key in some(chance, KEYS)
    )
    return None if chance.random() < 0.1 else tuple(requirements)


def random_term(chance):
    return PodTerm(
        selector=random_selector(chance),
        namespaces=some(chance, NAMESPACES),
        namespace_selector=chance.choice([None, None, random_selector(chance)]),
        topology_key="host",
    )


def random_labels(chance):
    return {key: chance.choice(VALUES) for key in some(chance, KEYS)}


@SEEDS
@pytest.mark.parametrize("few_nodes", [0, len(NODES)])
def test_terms_and_budgets_find_their_pods_as_those_come_move_and_go(seed, few_nodes, monkeypatch):
    monkeypatch.setattr(placed_pods, "FEW_NODES", few_nodes)
    chance, sim = Random(seed), stories.cluster(*map(stories.node, NODES))
    state, terms = sim.state, [random_term(chance) for _ in range(8)]
    for step in range(20):
        for number in chance.sample(range(24), chance.choice([1, 8])):
            needs = Needs(pod_rules=PodRules(anti_affinity=(chance.choice(terms),)))
            fields = {"uid": str(step), "labels": random_labels(chance), "needs": needs}
            made = stories.pod(f"p{number}", node=chance.choice([None, *NODES]), **fields)
            sim.create([made.model_copy(update={"namespace": NAMESPACES[number % 2]})])
        name, space = chance.choice("bc"), chance.choice(NAMESPACES)
        budget = DisruptionBudget(
            namespace=space, name=name, uid=name, selector=random_selector(chance)
        )
        sim.create([budget, slim(namespace(space, **random_labels(chance)))])

        for term in some(chance, terms):
            assert selected_pods(state, (term,), View.NOW).tolist() == [
                sum(selects(state, term, each) for each in row.pods.values())
                for row in state.allocations.rows
            ]
        for each in state.pods.values():
            imposed = [one for one in state.allocations.imposed if selects(state, one[0], each)]
            assert sorted(imposed_on(state, each), key=str) == sorted(imposed, key=str)
            assert Disruptions(state, ()).covering(each) == [
                budget
                for _, budget in sorted(state.catalog.budgets.items())
                if budget.namespace == each.namespace and matches(budget.selector, each.labels)
            ]


@SEEDS
def test_a_node_admits_a_pod_that_tolerates_all_of_its_many_taints(seed):
    chance, effects = Random(seed), ("NoSchedule", "PreferNoSchedule", "NoExecute")
    taints = [Taint(key=k, value=v, effect=e) for k, v, e in product(KEYS, VALUES, effects)]
    sim = stories.cluster(*map(stories.node, NODES))
    for _ in range(30):
        sim.create([stories.node(chance.choice(NODES), taints=chance.sample(taints, 3))])
        tolerations = [
            Toleration(
                key=chance.choice([None, *KEYS]),
                value=chance.choice([None, *VALUES]),
                effect=chance.choice([None, *effects]),
            )
            for _ in range(chance.randrange(4))
        ]

        found = Admission(sim.state.columns.facts, NodeRules(tolerations=tolerations))

        for each in sim.state.nodes.values():
            left = [
                taint.effect for taint in each.object.taints if not tolerates(tolerations, taint)
            ]
            soft = left.count("PreferNoSchedule")
            assert found.passes[each.row] == (len(left) == soft)
            penalty = 0 if found.penalty is None else found.penalty[each.row]
            assert penalty == soft * SOFT_TAINT_PENALTY


@SEEDS
def test_pods_that_are_tied_to_few_nodes_go_where_a_look_at_all_would_put_them(seed, monkeypatch):
    def places():
        chance, sim = Random(seed), stories.cluster(*(stories.node(n, gpus=2) for n in NODES))
        for number in range(40):
            sim.create([stories.node(chance.choice(NODES), gpus=2, labels=random_labels(chance))])
            rules = NodeRules(selector=random_selector(chance) or ())
            made = stories.pod(f"p{number}", gpus=chance.randint(1, 2))
            needs = made.needs.model_copy(update={"node_rules": rules})
            sim.create([made.model_copy(update={"needs": needs})])
            sim.schedule()
        return {key: each.node for key, each in sim.state.pods.items()}

    listed = places()
    monkeypatch.setattr("headrace.core.engine.placement.node_resources.MAX_CACHED", 0)
    uncached = places()
    monkeypatch.setattr("headrace.core.projections.node_columns.MAX_LISTED_NODES", -1)

    assert listed == uncached == places()
    assert {None} < set(listed.values())


def first_volumes(state, claims, on):
    """For each claim in turn, the smallest that suits it and that nobody has."""
    taken = [binding.volume for each in state.pods.values() for binding in each.volumes]
    volumes = sorted(state.catalog.volumes.values(), key=lambda each: (each.size_bytes, each.name))
    for each in sorted(claims, key=lambda each: each.size_bytes):
        suited = (
            one.name
            for one in volumes
            if one.name not in taken
            and one.size_bytes >= each.size_bytes
            and set(each.access_modes) <= set(one.access_modes)
            and matches(each.selector, one.labels)
            and reaches(one.affinity, on.object.labels)
        )
        taken.append(next(suited, None))
        yield taken[-1]


@SEEDS
def test_each_claim_of_a_pod_gets_the_smallest_volume_that_is_left_on_a_node(seed):
    chance, hosts = Random(seed), NODES[:4]
    cluster = Cluster(storage_class(), *map(node, hosts))
    state = cluster.simulation.state
    for step in range(8):
        for number in range(chance.choice([0, 8])):
            size, reach = f"{chance.randint(1, 3)}Gi", chance.choice([hosts, hosts[:2], hosts[1:2]])
            made = volume(f"v{step}-{number}", *reach, size=size, labels=random_labels(chance))
            made["spec"]["accessModes"] += some(chance, ["ReadOnlyMany"])
            cluster.create(made)
        claims = [
            claim(
                f"c{step}-{number}",
                resources={"requests": {"storage": f"{chance.randint(1, 2)}Gi"}},
                accessModes=[chance.choice(["ReadWriteOnce", "ReadWriteOnce", "ReadOnlyMany"])],
                selector={"matchLabels": chance.choice([{}, {}, {"a": "x"}])},
            )
            for number in range(chance.randint(1, 3))
        ]
        names = (each["metadata"]["name"] for each in claims)
        cluster.create(*claims, pod(f"p{step}", volumes=mounts(*names)))

        plan = plan_volumes(state, state.pods[f"default/p{step}"])

        for each in state.nodes.values():
            expected = list(first_volumes(state, map(slim, claims), each))
            assert [binding.volume for binding in plan.bindings(each.row)] == expected
        cluster.simulation.schedule()
