"""Random nodes, and the selectors and tolerations that speak of them."""

from testbed import manifests

NAMES = [f"node-{index}" for index in range(14)]
HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
REGION = "topology.kubernetes.io/region"
BETA_ZONE = "failure-domain.beta.kubernetes.io/zone"
LABELS = {
    ZONE: ("a", "b", "c"),
    REGION: ("east", "west"),
    "rack": ("r1", "r2", "r3", "r4"),
    "disk": ("ssd", "hdd", ""),
    "generation": ("1", "2", "03", "10", "new"),
}
NIC = "example.com/nic"
HUGE_PAGES = "hugepages-2Mi"
UNREADY_TAINTS = {
    "False": "node.kubernetes.io/not-ready",
    "Unknown": "node.kubernetes.io/unreachable",
}

_TAINT_KEYS = ("dedicated", "spot")
_TAINT_VALUES = ("", "ml", "web")
_EFFECTS = ("NoSchedule", "NoExecute", "PreferNoSchedule")
_CORDON = "node.kubernetes.io/unschedulable"


def node(dice, name):
    labels = {key: dice.choice(values) for key, values in LABELS.items() if dice.chance(0.85)}
    if dice.chance(0.15):
        labels[BETA_ZONE] = dice.choice(LABELS[ZONE])
    elif dice.chance(0.1):
        labels = {}
    taints = [
        {"key": key, "value": dice.choice(_TAINT_VALUES), "effect": dice.choice(_EFFECTS)}
        for key in _TAINT_KEYS
        if dice.chance(0.12)
    ]
    cordoned = dice.chance(0.08)
    if cordoned and dice.chance(0.5):
        taints.append({"key": _CORDON, "effect": "NoSchedule"})
    ready = dice.choice(list(UNREADY_TAINTS)) if dice.chance(0.12) else "True"
    if ready != "True":
        taints += [{"key": UNREADY_TAINTS[ready], "effect": effect} for effect in _EFFECTS[:2]]
    made = manifests.node(name, labels=labels, taints=taints, unschedulable=cordoned)
    room = {
        "cpu": dice.pick("2", "3500m", "4", "6.5", "8"),
        "memory": dice.pick("2Gi", "4096Mi", "6G", "8e9", "7.5Gi"),
        "pods": dice.pick("2", "3", "110", "110", "110", "110"),
        **dice.fields(
            0.7,
            **{
                manifests.GPU: dice.pick("1", "2", "4", "8"),
                NIC: dice.pick("1", "3"),
                HUGE_PAGES: dice.pick("4Mi", "8Mi"),
                "ephemeral-storage": dice.pick("2Gi", "5G"),
            },
        ),
    }
    made["status"] = {
        "capacity": room | {"cpu": "64"},
        "allocatable": room,
        "conditions": [{"type": "Ready", "status": ready}],
    }
    return made


def tolerations(dice):
    def toleration():
        if dice.chance(0.15):
            return {"operator": "Exists", **dice.fields(0.5, effect=dice.choice(_EFFECTS))}
        if dice.chance(0.4):
            return {"key": dice.pick(_CORDON, *UNREADY_TAINTS.values()), "operator": "Exists"}
        made = {"key": dice.choice(_TAINT_KEYS), **dice.fields(0.5, effect=dice.choice(_EFFECTS))}
        if dice.chance(0.4):
            return made | {"operator": "Exists"}
        return made | {"value": dice.choice(_TAINT_VALUES), **dice.fields(0.5, operator="Equal")}

    return dice.several(toleration, most=4)


def node_selector(dice):
    return {key: dice.choice(LABELS[key]) for key in dice.some(LABELS)}


def selector_terms(dice):
    return {"nodeSelectorTerms": dice.several(lambda: _term(dice), most=3)}


def _term(dice):
    term = {}
    if dice.chance(0.85):
        term["matchExpressions"] = dice.several(lambda: _expression(dice))
    if dice.chance(0.25):
        term["matchFields"] = dice.several(lambda: _field(dice))
    return term


def _expression(dice):
    operator = dice.pick("In", "In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")
    if operator in ("Gt", "Lt"):
        return {"key": "generation", "operator": operator, "values": [dice.pick("1", "2", "3")]}
    key = dice.choice(list(LABELS))
    values = {"values": dice.some(LABELS[key])} if operator in ("In", "NotIn") else {}
    return {"key": key, "operator": operator, **values}


def _field(dice):
    name = dice.pick("missing", *NAMES)
    return {"key": "metadata.name", "operator": dice.pick("In", "NotIn"), "values": [name]}
