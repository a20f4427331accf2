"""Nodes."""

from collections.abc import Iterable
from functools import partial

from pydantic import Field, StrictBool

from headrace.kube.device_plugins.adapter import GpuNode, annotations_of
from headrace.kube.device_plugins.cordons import read_cordon
from headrace.kube.device_plugins.mig_models import BUILT_IN_MODELS, MigModels
from headrace.kube.device_plugins.nvidia import PRODUCT_LABEL
from headrace.kube.device_plugins.registry import check_whole_numbers, read_node_gpus
from headrace.kube.objects.metadata import Condition, Metadata, in_key_order, pool_in_label
from headrace.kube.objects.quantities import ResourceList, amounts
from headrace.kube.objects.validation import (
    Findings,
    Raw,
    Reading,
    Shape,
    main_resources,
    quote,
    validate,
    within_limit,
)
from headrace_schemas import Card, Node, Taint
from headrace_schemas.rules import TaintEffect

_MODEL_LABELS = PRODUCT_LABEL, "amd.com/gpu.product-name", "gpu.intel.com/product"


class RawTaint(Shape):
    key: str = Field(min_length=1)
    value: str = ""
    effect: TaintEffect


class NodeSpec(Shape):
    unschedulable: StrictBool = False
    taints: tuple[RawTaint, ...] = ()


class NodeStatus(Shape):
    capacity: ResourceList = Field(default_factory=dict)
    allocatable: ResourceList = Field(default_factory=dict)
    conditions: tuple[Condition, ...] = ()


def read_node(raw: Raw, mig_models: MigModels = BUILT_IN_MODELS) -> Reading:
    findings = Findings()
    metadata = validate(Metadata, raw, findings, "metadata")
    spec = validate(NodeSpec, raw, findings, "spec")
    status = validate(NodeStatus, raw, findings, "status")
    stated = status.allocatable or status.capacity
    path = "status.allocatable" if status.allocatable else "status.capacity"
    check_whole_numbers(stated, lambda resource: f"{path}.{quote(resource)[1:-1]}", findings)
    allocatable = amounts(stated)
    capacity = status.capacity or stated
    gpus = read_node_gpus(
        GpuNode(metadata.labels, annotations_of(raw), allocatable, capacity, mig_models)
    )
    cordon = read_cordon(annotations_of(raw), gpus)
    slim = Node(
        name=metadata.name,
        uid=metadata.uid,
        labels=in_key_order(metadata.labels),
        allocatable=allocatable,
        cards=cordon.cards,
        dialect=gpus.dialect,
        slice_milli=gpus.slice_milli or None,
        partitioning=gpus.partitioning,
        single_replicas=gpus.single_replicas or None,
        gpu_slots=gpus.slots,
        unhealthy=gpus.unhealthy,
        unsupported_gpus=gpus.unsupported or None,
        gpu_problem=gpus.problem,
        gpu_model=None if gpus.cards else _model_in(metadata.labels),
        cordoned_gpus=cordon.names or None,
        cordon_problem=cordon.problem,
        taints=tuple(
            Taint(key=taint.key, value=taint.value, effect=taint.effect) for taint in spec.taints
        ),
        cordoned=spec.unschedulable,
        ready=all(each.status == "True" for each in status.conditions if each.type == "Ready"),
        pool=pool_in_label(metadata.labels, findings),
        problem=findings.any_fault,
    )
    return within_limit(slim, slim.problem, partial(_cuts, slim))


def _model_in(labels: dict[str, str]) -> str | None:
    return next(filter(None, map(labels.get, _MODEL_LABELS)), None)


def _cuts(node: Node, problem: str) -> Iterable[dict[str, object]]:
    """Labels go last: they place the node's pods in topology domains."""
    return (
        {"problem": problem, "taints": ()},
        {"allocatable": main_resources(node.allocatable), "cards": (Card(),) * len(node.cards)}
        | dict.fromkeys(
            ("dialect", "slice_milli", "partitioning", "unhealthy", "unsupported_gpus")
        ),
        {"labels": {}, "gpu_model": None},
    )
