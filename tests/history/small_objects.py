"""Nodes and pods with nothing but GPUs."""

from headrace_schemas import Card, GpuRequest, Needs, Node, Pod

GROUPS = "PodGroup.scheduling.run.ai"


def node(name, gpus=1):
    return Node(name=name, uid=name, allocatable={"pods": 110}, cards=(Card(),) * gpus)


def pod(name, gpus=1, **fields):
    fields = {"uid": name, "scheduler_name": "headrace"} | fields
    return Pod(namespace="ns", name=name, needs=Needs(gpus=GpuRequest(count=gpus)), **fields)


def changed(item, **fields):
    return item.model_copy(update=fields)
