"""A seed becomes a cluster, and pending pods with which to probe it."""

from dataclasses import dataclass

from testbed.manifests import Json
from tests.differential import random_containers, random_neighbours, random_nodes, random_storage
from tests.differential.dice import Dice

SCHEDULER = "under-test"
PROBES = 200

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# Drawn one to three at a time: a pod with all of them would fit nowhere, and prove nothing.
_TRAITS = {
    "size": 4,
    "port": 2,
    "selector": 2,
    "node affinity": 3,
    "affinity": 3,
    "anti-affinity": 2,
    "spread": 5,
    "claims": 7,
    "disk": 2,
}


@dataclass(frozen=True)
class Scenario:
    """Manifests as a person would write them, with the status and deletions to bring about."""

    seed: int
    cluster: list[Json]
    probes: list[Json]


def scenario(seed):
    dice = Dice(seed)
    cluster = [
        *(random_neighbours.namespace(dice, name) for name in random_neighbours.NAMESPACES),
        *(random_nodes.node(dice, name) for name in random_nodes.NAMES),
        *random_storage.storage(dice),
        *(_resident(dice, f"resident-{index}") for index in range(dice.randint(15, 45))),
    ]
    return Scenario(seed, cluster, [_probe(dice, f"probe-{index}") for index in range(PROBES)])


def key(pod):
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"


def _resident(dice, name):
    size = dice.choices(
        (random_containers.light, random_containers.modest, random_containers.elaborate), (5, 4, 1)
    )[0]
    pod = _pod(dice, name, size(dice))
    spec = pod["spec"]
    spec["schedulerName"] = dice.pick(SCHEDULER, "another-scheduler")
    if dice.chance(0.3):
        random_containers.add_host_port(dice, spec)
    if dice.chance(0.08):
        _add_trait(dice, pod, "anti-affinity")
    if dice.chance(0.05):
        _add_trait(dice, pod, "affinity")
    if dice.chance(0.25):
        _mount(pod, [dice.choice(random_storage.BOUND_CLAIMS + random_storage.WAITING_CLAIMS[:3])])
    if dice.chance(0.5):
        _add_trait(dice, pod, "disk")
    if dice.chance(0.05):
        spec["schedulerName"] = "another-scheduler"
        return pod
    spec["nodeName"] = dice.pick("departed", *random_nodes.NAMES)
    pod["status"] = {"phase": dice.choices(("Running", "Succeeded", "Failed"), (12, 1, 1))[0]}
    # The API server removes a finished pod at once, whatever grace it is given.
    if pod["status"]["phase"] == "Running" and dice.chance(0.2):
        pod["metadata"] |= random_storage.DELETED
    return pod


def _probe(dice, name):
    pod = _pod(dice, name, random_containers.light(dice))
    drawn = dice.choices(list(_TRAITS), list(_TRAITS.values()), k=dice.pick(1, 1, 2, 2, 3))
    # Which nodes a spread constraint counts depends on these.
    if "spread" in drawn and dice.chance(0.4):
        drawn.append(dice.pick("selector", "node affinity"))
    for trait in _TRAITS:
        if trait in drawn:
            _add_trait(dice, pod, trait)
    if dice.chance(0.6):
        pod["spec"]["tolerations"] = random_nodes.tolerations(dice)
    if dice.chance(0.02):
        pod["spec"]["schedulingGates"] = [{"name": "example.com/quota"}]
    return pod


def _pod(dice, name, spec):
    metadata = {
        "name": name,
        "namespace": random_neighbours.pod_namespace(dice),
        "labels": random_neighbours.pod_labels(dice),
    }
    spec = spec | {"schedulerName": SCHEDULER}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _add_trait(dice, pod, trait):
    spec = pod["spec"]
    match trait:
        case "size":
            spec |= random_containers.elaborate(dice)
        case "port":
            random_containers.add_host_port(dice, spec)
        case "selector":
            spec["nodeSelector"] = random_nodes.node_selector(dice)
        case "node affinity":
            _require(spec, "nodeAffinity", random_nodes.selector_terms(dice))
        case "affinity":
            _require(spec, "podAffinity", random_neighbours.affinity_terms(dice))
        case "anti-affinity":
            _require(spec, "podAntiAffinity", random_neighbours.affinity_terms(dice))
        case "spread":
            spec["topologySpreadConstraints"] = random_neighbours.spread_constraints(dice)
        case "claims":
            _mount(pod, _claims(dice))
        case "disk":
            disk = {"name": "inline", **random_storage.inline_disk(dice)}
            spec.setdefault("volumes", []).append(disk)


def _require(spec, kind, terms):
    spec.setdefault("affinity", {})[kind] = {_REQUIRED: terms}


def _claims(dice):
    if dice.chance(0.08):
        return [dice.choice(random_storage.FAULTY_CLAIMS)]
    bound, waiting = random_storage.BOUND_CLAIMS, random_storage.WAITING_CLAIMS
    return dice.some(dice.pick(bound, waiting, waiting, bound + waiting), most=dice.pick(1, 2, 3))


def _mount(pod, claims):
    pod["metadata"]["namespace"] = random_storage.NAMESPACE
    pod["spec"]["volumes"] = [
        {"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims
    ]
