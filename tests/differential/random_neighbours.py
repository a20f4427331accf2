"""Random pod labels and namespaces, and the rules that speak of them."""

from tests.differential.random_nodes import HOSTNAME, REGION, ZONE

NAMESPACES = ("red", "green", "blue")

_POD_LABELS = {"app": ("web", "db", "cache"), "tier": ("front", "back")}
# Kept out of the selectors: the API server refuses a key that is in both places.
_OWN_LABELS = {"release": ("v1", "v2"), "tenant": ("x", "y")}
_NAMESPACE_LABELS = {"team": ("ml", "ops"), "stage": ("live", "test")}
_NAME_LABEL = "kubernetes.io/metadata.name"
_TOPOLOGY_KEYS = (HOSTNAME, ZONE, "rack", "disk")


def namespace(dice, name):
    metadata = {"name": name, "labels": _labels(dice, _NAMESPACE_LABELS)}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}


def pod_namespace(dice):
    return dice.choices(NAMESPACES, weights=(4, 1, 1))[0]


def pod_labels(dice):
    return _labels(dice, _POD_LABELS | _OWN_LABELS)


def affinity_terms(dice):
    return dice.several(lambda: _affinity_term(dice))


def spread_constraints(dice):
    if dice.chance(0.25):
        return [_spread_over_crowded_domains(dice)]
    keys = dice.some(_TOPOLOGY_KEYS, most=dice.pick(1, 2))
    return [_spread_constraint(dice, key) for key in keys]


def _labels(dice, choices):
    return {key: dice.choice(values) for key, values in choices.items() if dice.chance(0.85)}


def _selector(dice, choices):
    key = dice.choice(list(choices))
    if dice.chance(0.1):
        return {}
    if dice.chance(0.5):
        return {"matchLabels": {key: dice.choice(choices[key])}}
    operator = dice.pick("In", "NotIn", "Exists", "DoesNotExist")
    values = {"values": dice.some(choices[key])} if operator in ("In", "NotIn") else {}
    return {"matchExpressions": [{"key": key, "operator": operator, **values}]}


def _affinity_term(dice):
    term = {"topologyKey": dice.choice(_TOPOLOGY_KEYS)}
    if dice.chance(0.95):
        term["labelSelector"] = _selector(dice, _POD_LABELS)
        term |= dice.fields(0.25, matchLabelKeys=["release"], mismatchLabelKeys=["tenant"])
    return term | dice.fields(
        0.25, namespaces=dice.some(NAMESPACES), namespaceSelector=_namespace_selector(dice)
    )


def _namespace_selector(dice):
    selector = _selector(dice, _NAMESPACE_LABELS | {_NAME_LABEL: NAMESPACES})
    if "matchExpressions" in selector:
        # kube-scheduler 1.34 also tries a pending pod's selector on an empty set of labels, so
        # NotIn or DoesNotExist alone selects every namespace. This is true of all real ones.
        selector["matchExpressions"].append({"key": _NAME_LABEL, "operator": "Exists"})
    return selector


def _spread_constraint(dice, key):
    constraint = {
        "topologyKey": key,
        "maxSkew": dice.pick(1, 1, 2, 3),
        "whenUnsatisfiable": "DoNotSchedule" if dice.chance(0.9) else "ScheduleAnyway",
    }
    if dice.chance(0.95):
        constraint["labelSelector"] = _selector(dice, _POD_LABELS)
        constraint |= dice.fields(0.3, matchLabelKeys=dice.some(_OWN_LABELS))
    if constraint["whenUnsatisfiable"] == "DoNotSchedule":
        constraint |= dice.fields(0.35, minDomains=dice.randint(2, 5))
    return constraint | dice.fields(
        0.6,
        nodeAffinityPolicy=dice.pick("Honor", "Ignore"),
        nodeTaintsPolicy=dice.pick("Honor", "Ignore"),
    )


def _spread_over_crowded_domains(dice):
    """`minDomains` makes a difference only where no domain is empty."""
    return {
        "topologyKey": dice.pick(ZONE, REGION),
        "maxSkew": dice.randint(1, 4),
        "minDomains": dice.randint(2, 4),
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchExpressions": [{"key": "app", "operator": "Exists"}]},
    }
