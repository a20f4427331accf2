import pytest

from headrace.kube.objects.affinity import PREFERRED, REQUIRED
from headrace_schemas import NodePreference, NodeTerm, PodTerm, Requirement, Spread, Toleration
from tests.kube.objects.raw import expression, needs, read_pod


def requirement(key, operator, *values):
    return Requirement(key=key, operator=operator, values=values)


def node_affinity(*terms):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}


def pod_term(metadata=None, **term):
    affinity = {"podAffinity": {REQUIRED: [{"topologyKey": "zone", **term}]}}
    return needs(metadata, affinity=affinity).pod_rules.affinity[0]


def spread(**constraint):
    constraints = [{"topologyKey": "zone", "maxSkew": 2, **constraint}]
    asked = needs({"labels": {"rev": "2"}}, topologySpreadConstraints=constraints)
    return asked.pod_rules.spread[0]


def test_node_selector_becomes_sorted_requirements():
    rules = needs(nodeSelector={"b": "2", "a": "1"}).node_rules

    assert rules.selector == (requirement("a", "In", "1"), requirement("b", "In", "2"))
    assert rules.affinity is None


def test_terms_that_match_no_node_are_dropped():
    by_name = {"matchFields": [expression("metadata.name", "In", "n1")]}
    no_number = {"matchExpressions": [expression("size", "Gt", "big")]}

    some = needs(affinity=node_affinity({}, no_number, by_name)).node_rules
    none = needs(affinity=node_affinity({})).node_rules

    assert some.affinity == (NodeTerm(fields=(requirement("metadata.name", "In", "n1"),)),)
    assert none.affinity == ()


def test_node_preferences():
    term = {"matchExpressions": [expression("size", "Lt", "8")]}
    preferred = [{"weight": 5, "preference": term}, {"weight": 9, "preference": {}}]

    rules = needs(affinity={"nodeAffinity": {PREFERRED: preferred}}).node_rules

    expected = NodeTerm(labels=(requirement("size", "Lt", "8"),))
    assert rules.preferences == (NodePreference(weight=5, term=expected),)


@pytest.mark.parametrize(
    ("term", "reason", "named"),
    [
        ({"matchExpressions": [expression("a", "SemverGt", "1")]}, "Unsupported", "SemverGt"),
        ({"matchExpressions": [expression("a", "in", "1")]}, "Malformed", 'operator is "in"'),
        ({"matchExpressions": [expression("a", "In")]}, "Malformed", "at least one value"),
        ({"matchExpressions": [expression("a", "Exists", "1")]}, "Malformed", "no values"),
        ({"matchExpressions": [{"operator": "Exists"}]}, "Malformed", "[0].key is missing"),
        ({"matchFields": [expression("spec.x", "In", "1")]}, "Malformed", "metadata.name"),
    ],
)
def test_faulty_expression_keeps_the_pod_pending(term, reason, named):
    obstacle = read_pod(affinity=node_affinity(term)).object.needs.obstacle

    assert obstacle.reason == reason
    assert named in obstacle.detail


def test_tolerations_are_normalised():
    raw = [{"operator": "Exists", "effect": ""}, {"key": "a", "effect": "NoExecute"}]

    assert needs(tolerations=raw).node_rules.tolerations == (
        Toleration(),
        Toleration(key="a", value="", effect="NoExecute"),
    )


def test_pod_term_looks_in_its_own_namespace_unless_told_otherwise():
    assert pod_term() == PodTerm(namespaces=("team",), topology_key="zone")
    assert pod_term(namespaces=["b", "a"]).namespaces == ("a", "b")
    assert pod_term(labelSelector={}, namespaceSelector={}) == PodTerm(
        selector=(), namespace_selector=(), topology_key="zone"
    )


def test_label_keys_are_merged_into_the_selector():
    term = pod_term(
        {"labels": {"rev": "2", "tenant": "t"}},
        labelSelector={},
        matchLabelKeys=["rev", "absent"],
        mismatchLabelKeys=["tenant"],
    )

    assert term.selector == (requirement("rev", "In", "2"), requirement("tenant", "NotIn", "t"))


def test_the_servers_merge_stands_after_the_label_changes():
    term = pod_term(
        {"labels": {"rev": "2"}, "resourceVersion": "9"},
        labelSelector={"matchExpressions": [expression("rev", "In", "1")]},
        matchLabelKeys=["rev"],
    )

    assert term.selector == (requirement("rev", "In", "1"),)


def test_preferred_anti_affinity_weighs_against():
    preferred = {PREFERRED: [{"weight": 7, "podAffinityTerm": {"topologyKey": "zone"}}]}

    rules = needs(affinity={"podAffinity": preferred, "podAntiAffinity": preferred}).pod_rules

    assert [each.weight for each in rules.preferences] == [7, -7]


def test_spread_with_every_option():
    assert spread(
        labelSelector={},
        matchLabelKeys=["rev"],
        minDomains=3,
        whenUnsatisfiable="ScheduleAnyway",
        nodeAffinityPolicy="Ignore",
        nodeTaintsPolicy="Honor",
    ) == Spread(
        selector=(requirement("rev", "In", "2"),),
        topology_key="zone",
        max_skew=2,
        min_domains=3,
        required=False,
        honors_affinity=False,
        honors_taints=True,
    )


def test_spread_with_an_empty_selector_counts_no_pods():
    assert spread(labelSelector={}) == Spread(selector=None, topology_key="zone", max_skew=2)
