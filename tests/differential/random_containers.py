"""Random containers, and the other fields that decide how much room a pod takes."""

from testbed.manifests import GPU
from tests.differential.random_nodes import HUGE_PAGES, NIC

RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "sandboxed"},
    "handler": "sandbox",
    "overhead": {"podFixed": {"cpu": "750m", "memory": "512Mi"}},
}

# Mostly round figures, so that exact fits are common.
_OVERCOMMITTABLE = {
    "cpu": ("0", "250m", "0.5", ".5", "1", "1000m", "1e0", "1500m", "500001u", "0.0001", "+2"),
    "memory": ("0", "512Mi", "0.5Gi", "1Gi", "1048576Ki", "1G", "1e9", "2000M", "1073741825"),
    "ephemeral-storage": ("1Gi", "2Gi", "1500M"),
}
_EXCLUSIVE = {GPU: ("0", "1", "1", "2", "2000m", "4"), NIC: ("1", "2"), HUGE_PAGES: ("2Mi", "4Mi")}
_CHANCES = {"cpu": 0.7, "memory": 0.6, "ephemeral-storage": 0.1, GPU: 0.25}
# The API server refuses pod-level figures below the containers' own, which never reach these.
_POD_LEVEL = {"cpu": ("4", "4500m", "6"), "memory": ("4Gi", "5G", "6Gi")}


def light(_dice):
    return {"containers": [{"name": "main", "image": "none"}]}


def modest(dice):
    return {"containers": [_container(dice, "main")]}


def elaborate(dice):
    if dice.chance(0.2):
        spec = _with_pod_level_resources(dice)
    else:
        spec = {
            "containers": [_container(dice, f"main-{n}") for n in range(dice.randint(1, 2))],
            "initContainers": [
                _container(dice, f"init-{n}") | dice.fields(0.5, restartPolicy="Always")
                for n in range(dice.randint(0, 3))
            ],
        }
    return spec | dice.fields(0.3, runtimeClassName=RUNTIME_CLASS["metadata"]["name"])


def add_host_port(dice, spec):
    number = dice.pick(80, 443)
    port = {"containerPort": number, **dice.fields(0.3, protocol=dice.pick("TCP", "UDP"))}
    if dice.chance(0.2):
        spec["hostNetwork"] = True
    else:
        address = dice.pick("0.0.0.0", "127.0.0.1", "127.0.0.2")
        port |= {"hostPort": number, **dice.fields(0.6, hostIP=address)}
    holder = {"name": "listener", "image": "none", "ports": [port]}
    if dice.chance(0.6):
        spec["containers"].append(holder)
    else:
        spec.setdefault("initContainers", []).append(
            holder | dice.fields(0.6, restartPolicy="Always")
        )


def _with_pod_level_resources(dice):
    side = dice.pick("requests", "limits")
    own = {name: dice.choice(_POD_LEVEL[name]) for name in dice.some(_POD_LEVEL)}
    return modest(dice) | {"resources": {side: own}}


def _container(dice, name):
    requests, limits = {}, {}
    for resource, amounts in (_OVERCOMMITTABLE | _EXCLUSIVE).items():
        if not dice.chance(_CHANCES.get(resource, 0.08)):
            continue
        amount = dice.choice(amounts)
        # A limit alone stands for a request too.
        if resource in _EXCLUSIVE or dice.chance(0.3):
            limits[resource] = amount
        if resource not in limits or dice.chance(0.5):
            requests[resource] = amount
    if HUGE_PAGES in limits and "memory" not in requests | limits:
        requests["memory"] = "1Mi"  # The API server refuses huge pages on their own.
    return {"name": name, "image": "none", "resources": {"requests": requests, "limits": limits}}
