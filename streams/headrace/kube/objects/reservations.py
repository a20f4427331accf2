"""Reservations and NextJobs. One that cannot be read in full has no effect, and says why."""

import re
from typing import Annotated

from pydantic import AfterValidator, AwareDatetime, BeforeValidator, Field

from headrace.kube.objects.metadata import DatedMetadata, Int32, epoch_ms, pool_in_label
from headrace.kube.objects.selectors import StrictSelector, equalities, label_selector
from headrace.kube.objects.validation import (
    MAX_NAME_CHARS,
    Findings,
    Raw,
    Reading,
    Shape,
    StrictShape,
    validate,
    within_limit,
)
from headrace_schemas.reservations import NextJob, Reservation
from headrace_schemas.rules import Selector

# Their names go into one decision.
MAX_NODES = 1000
MAX_QUEUES = 100

_TIME = re.compile(r"[2-9]\d{3}-\d\d-\d\d[Tt ]\d\d:\d\d:\d\d(\.\d+)?([Zz]|[+-]\d\d:\d\d)")
_JOB = re.compile(r"[^/\s]+/[^/\s]+")


def _time(value: object) -> object:
    """A number would be read as seconds since 1970."""
    if not (isinstance(value, str) and _TIME.fullmatch(value)):
        raise ValueError("should be a time with its zone, such as 2026-06-05T09:00:00Z")
    return value


def _job(name: str) -> str:
    if not _JOB.fullmatch(name):
        raise ValueError("should be namespace/name")
    return name


Time = Annotated[AwareDatetime, BeforeValidator(_time)]
Names = tuple[Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS)], ...]


class ReservationSpec(StrictShape):
    start: Time | None = None
    end: Time | None = None
    nodes: Names = Field((), max_length=MAX_NODES)
    node_selector: dict[str, object] | None = None
    count: Annotated[Int32, Field(ge=1, le=MAX_NODES)] | None = None
    queues: Names = Field((), max_length=MAX_QUEUES)


class _PlainSelector(Shape):
    node_selector: dict[str, str] = Field(default_factory=dict)


class _Status(Shape):
    nodes: Names = Field((), max_length=MAX_NODES)


def read_reservation(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(DatedMetadata, raw, findings, "metadata")
    spec = validate(ReservationSpec, raw, findings, "spec")
    selector, pool = _selector(raw, spec, findings), pool_in_label(metadata.labels, findings)
    bare = Reservation(name=metadata.name, uid=metadata.uid, created_ms=metadata.created_ms)
    if problem := findings.any_fault or _contradiction(spec):
        return Reading(bare.model_copy(update={"problem": problem}), problem)
    chosen = validate(_Status, raw, Findings(), "status").nodes if spec.count else ()
    fields = {
        "start_ms": epoch_ms(spec.start),
        "end_ms": epoch_ms(spec.end),
        "nodes": tuple(sorted(set(spec.nodes))),
        "selector": selector,
        "count": spec.count,
        "last_chosen": chosen or None,
        "pool": pool,
        "queues": tuple(sorted(set(spec.queues))),
    }
    slim = bare.model_copy(update=fields)
    return within_limit(slim, None, lambda problem: [vars(bare) | {"problem": problem}])


def _selector(raw: Raw, spec: ReservationSpec, findings: Findings) -> Selector | None:
    """Plain labels, as in a pod's nodeSelector, or else a label selector."""
    if spec.node_selector is None:
        return None
    if spec.node_selector.keys().isdisjoint(("matchLabels", "matchExpressions")):
        return equalities(validate(_PlainSelector, raw, findings, "spec").node_selector)
    path = "spec.nodeSelector"
    return label_selector(validate(StrictSelector, raw, findings, path), path, findings)


def _contradiction(spec: ReservationSpec) -> str | None:
    if spec.start is None or spec.end is None:
        return f"spec.{'end' if spec.start else 'start'} is missing"
    if spec.end <= spec.start:
        return "spec.end should be later than spec.start"
    if bool(spec.nodes) == (spec.node_selector is not None):
        return "it should have either spec.nodes or spec.nodeSelector"
    if spec.nodes and spec.count:
        return "spec.count goes with spec.nodeSelector, and not with spec.nodes"
    return None


class NextJobSpec(StrictShape):
    job: Annotated[str, Field(max_length=2 * MAX_NAME_CHARS), AfterValidator(_job)] | None = None


def read_next_job(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(DatedMetadata, raw, findings, "metadata")
    job = validate(NextJobSpec, raw, findings, "spec").job
    problem = findings.any_fault or (None if job else "spec.job is missing")
    slim = NextJob(
        name=metadata.name,
        uid=metadata.uid,
        created_ms=metadata.created_ms,
        job="" if problem else job or "",
        problem=problem,
    )
    return Reading(slim, problem)
