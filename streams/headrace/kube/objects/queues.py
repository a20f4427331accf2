"""What administrators set up: queues, priority classes, topologies and namespaces."""

import math
from fractions import Fraction
from typing import Annotated, Literal

from pydantic import Field, PlainValidator, StrictBool

from headrace.kube.objects.metadata import (
    DatedMetadata,
    Int32,
    Int64,
    Metadata,
    Name,
    in_key_order,
    pool_in_label,
)
from headrace.kube.objects.quantities import MILLI, DurationMs
from headrace.kube.objects.validation import Findings, Raw, Reading, Shape, validate, within_limit
from headrace_schemas import Namespace
from headrace_schemas.base import MAX_AMOUNT
from headrace_schemas.queues import Allowance, PriorityClass, Queue, Topology

NAME_LABEL = "kubernetes.io/metadata.name"
UNLIMITED = -1
DEFAULT_QUEUE_PRIORITY = 100
BYTES_PER_MEGABYTE = 10**6
# What a queue gets of a resource that it does not name.
_NONE = Allowance()
_UNGOVERNED = Allowance(quota=UNLIMITED, limit=UNLIMITED)


def _number(value: object) -> Fraction:
    if type(value) is int:
        return Fraction(value)
    if isinstance(value, float) and math.isfinite(value):
        # By way of its digits, so that 0.1 is exactly a tenth.
        return Fraction(repr(value))
    raise ValueError("should be a number, without quotes or a unit")


def _not_negative(value: object) -> Fraction:
    if (number := _number(value)) < 0:
        raise ValueError("should not be negative")
    return number


def _bound(value: object) -> Fraction:
    if (number := _number(value)) < 0 and number != UNLIMITED:
        raise ValueError(f"should be at least 0, or {UNLIMITED} for unlimited")
    return number


Bound = Annotated[Fraction, PlainValidator(_bound)]
NotNegative = Annotated[Fraction, PlainValidator(_not_negative)]


class RawAllowance(Shape):
    quota: Bound = Fraction(0)
    limit: Bound | None = None
    over_quota_weight: NotNegative = Fraction(0)


class QueueResources(Shape):
    gpu: RawAllowance = RawAllowance()
    cpu: RawAllowance = RawAllowance()
    memory: RawAllowance = RawAllowance()


class QueueSpec(Shape):
    display_name: str = ""
    parent_queue: Name = ""
    priority: Int64 = DEFAULT_QUEUE_PRIORITY
    resources: QueueResources = QueueResources()
    preempt_min_runtime: DurationMs | None = None
    reclaim_min_runtime: DurationMs | None = None


def read_queue(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(DatedMetadata, raw, findings, "metadata")
    spec = validate(QueueSpec, raw, findings, "spec")
    slim = Queue(
        name=metadata.name,
        uid=metadata.uid,
        created_ms=metadata.created_ms,
        display_name=spec.display_name or None,
        parent=spec.parent_queue or None,
        priority=spec.priority,
        gpu=_allowance(spec.resources.gpu, MILLI, _NONE),
        cpu=_allowance(spec.resources.cpu, 1, _UNGOVERNED),
        memory=_allowance(spec.resources.memory, BYTES_PER_MEGABYTE, _UNGOVERNED),
        preempt_min_runtime_ms=spec.preempt_min_runtime,
        reclaim_min_runtime_ms=spec.reclaim_min_runtime,
        pool=pool_in_label(metadata.labels, findings),
        problem=findings.any_fault,
    )
    return within_limit(slim, slim.problem, lambda _: [{"display_name": None}])


def _allowance(raw: RawAllowance, scale: int, unnamed: Allowance) -> Allowance:
    if not raw.model_fields_set:
        return unnamed
    return Allowance(
        quota=scaled(raw.quota, scale),
        limit=UNLIMITED if raw.limit is None else scaled(raw.limit, scale),
        # Rounded up, since a weight of zero gives up all claim on surplus.
        weight_milli=min(math.ceil(raw.over_quota_weight * MILLI), MAX_AMOUNT),
    )


def scaled(bound: Fraction, scale: int) -> int:
    return UNLIMITED if bound == UNLIMITED else min(round(bound * scale), MAX_AMOUNT)


class RawPriorityClass(Shape):
    metadata: Metadata
    value: Int32 = 0
    global_default: StrictBool = False
    preemption_policy: Literal["PreemptLowerPriority", "Never"] = "PreemptLowerPriority"


def read_priority_class(raw: Raw) -> Reading:
    findings = Findings()
    priority_class = validate(RawPriorityClass, raw, findings)
    slim = PriorityClass(
        name=priority_class.metadata.name,
        uid=priority_class.metadata.uid,
        value=priority_class.value,
        global_default=priority_class.global_default,
        preempts=priority_class.preemption_policy != "Never" and not findings.any_fault,
    )
    return Reading(slim, findings.any_fault)


class Level(Shape):
    node_label: str = Field(min_length=1)
    alias: str = ""


class TopologySpec(Shape):
    levels: tuple[Level, ...] = ()


def read_topology(raw: Raw) -> Reading:
    """An unreadable topology has no levels, so no job is placed by a part of it."""
    findings = Findings()
    metadata = validate(Metadata, raw, findings, "metadata")
    listed = validate(TopologySpec, raw, findings, "spec").levels
    levels = tuple(each.node_label for each in listed)
    aliases = [(each.alias, each.node_label) for each in listed if each.alias]
    if not levels:
        findings.note_malformed("spec.levels is missing or empty")
    elif len(set(levels)) < len(levels):
        findings.note_malformed("spec.levels names a node label twice")
    elif len({*levels, *dict(aliases)}) < len(levels) + len(aliases):
        findings.note_malformed("spec.levels has an alias that is already the name of a level")
    if findings.any_fault:
        levels, aliases = (), []
    slim = Topology(
        name=metadata.name, uid=metadata.uid, levels=levels, aliases=dict(aliases) or None
    )
    return within_limit(slim, findings.any_fault, lambda _: [{"levels": (), "aliases": None}])


def read_namespace(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(Metadata, raw, findings, "metadata")
    own = {NAME_LABEL: metadata.name}
    slim = Namespace(
        name=metadata.name, uid=metadata.uid, labels=in_key_order(metadata.labels | own)
    )
    return within_limit(slim, findings.any_fault, lambda _: [{"labels": own}])
