"""Nodes and pods of each dialect as manifests, and what the readers make of them."""

import json
from pathlib import Path

from headrace.kube.objects.nodes import read_node
from headrace.kube.objects.pods import read_pod
from testbed import manifests

GPU = "nvidia.com/gpu"
MEMORY, PERCENT, CORES = GPU + "mem", GPU + "mem-percentage", GPU + "cores"
VCUDA_CORES, VCUDA_MEMORY = "tencent.com/vcuda-core", "tencent.com/vcuda-memory"
REGISTER, ALLOCATED = "hami.io/node-nvidia-register", "hami.io/vgpu-devices-allocated"
MIG, NOS = "nvidia.com/mig-", "nos.nebuly.com/"

_CASES = json.loads((Path(__file__).parents[2] / "cases/device-cases.json").read_text())["cases"]


def cases(kind):
    return [case for case in _CASES if case["kind"] == kind]


def gfd(product=None, **figures):
    labels = {"product": product, **figures}
    return {f"{GPU}.{k.replace('_', '-')}": str(v) for k, v in labels.items() if v is not None}


def gpu_node(resources, labels=None, annotations=None, **size):
    node = manifests.node("n1", gpus=0, labels=labels, **size)
    node["metadata"] |= {"uid": "n1", "annotations": annotations}
    for room in ("capacity", "allocatable"):
        node["status"][room] |= resources
    return node


def hami_node(*cards, annotations=None, **size):
    usual = {"count": 10, "devmem": 16000, "devcore": 100, "type": "NVIDIA T4", "health": True}
    listed = [{"id": f"GPU-{i}", "index": i} | usual | card for i, card in enumerate(cards)]
    register = {REGISTER: json.dumps(listed)}
    slots = sum(abs(card["count"]) for card in listed)
    return gpu_node({GPU: slots}, None, register | (annotations or {}), **size)


def nos_node(kind, product, memory, status=None, count=1, annotations=None):
    """`status` counts by keys such as `0-1g.5gb-free`."""
    prefix, resources = MIG if kind == "mig" else f"{GPU}-", {}
    for key, number in (status or {}).items():
        name = prefix + key.split("-")[1]
        resources[name] = resources.get(name, 0) + number
    labels = gfd(product, count=count, memory=memory) | {NOS + "gpu-partitioning": kind}
    reported = {f"{NOS}status-gpu-{key}": str(n) for key, n in (status or {}).items()}
    return gpu_node(resources, labels, reported | (annotations or {}))


def gpu_pod(*limits, init=(), sidecars=(), annotations=None, name="p", status=None, **fields):
    """Each of `limits`, `sidecars` and `init` is one container's limits."""

    def containers(prefix, listed, **more):
        return [
            {"name": f"{prefix}{i}", "resources": {"limits": each}, **more}
            for i, each in enumerate(listed)
        ]

    first = containers("side", sidecars, restartPolicy="Always") + containers("init", init)
    apps = containers("app", limits or [{}])
    pod = manifests.pod(name, containers=apps, initContainers=first, **fields)
    pod["metadata"] |= {"uid": name, "annotations": annotations}
    return pod | {"status": status or {}}


def slim_node(raw, *settings):
    node, problem = read_node(raw, *settings)
    assert (problem, node.problem) == (None, None)
    return node


def gpu_problem(raw):
    """Checks that the node has lost its GPUs and nothing else."""
    node = slim_node(raw)
    assert (node.cards, node.dialect, node.slice_milli, node.partitioning) == ((), None, None, None)
    assert {"cpu", "memory", "pods"} == {n for n in node.allocatable if "vcuda" not in n}
    return node.gpu_problem


def slim_pod(*limits, **fields):
    pod, problem = read_pod(gpu_pod(*limits, **fields))
    assert (problem, pod.needs.obstacle) == (None, None)
    return pod


def refused(*limits, **fields):
    """The needs of a pod that the API server takes, but that an agent would fail."""
    pod, problem = read_pod(gpu_pod(*limits, **fields))
    assert (problem, pod.needs.obstacle.reason) == (None, "Unsupported")
    return pod.needs
