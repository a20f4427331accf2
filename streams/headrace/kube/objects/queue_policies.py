"""QueuePolicies. One that cannot be read in full closes its queue, so no part is passed over."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StrictBool

from headrace.kube.device_plugins import hami
from headrace.kube.objects.metadata import Metadata
from headrace.kube.objects.quantities import MILLI, Milli, amounts
from headrace.kube.objects.queues import UNLIMITED, Bound, NotNegative, scaled
from headrace.kube.objects.selectors import StrictSelector, label_selector
from headrace.kube.objects.validation import (
    MAX_NAME_CHARS,
    Findings,
    Raw,
    Reading,
    StrictShape,
    quote,
    validate,
    within_limit,
)
from headrace_schemas.queues import Budget, ModelAllowance, Period, QueuePolicy

MAX_MODELS = 32
MAX_RESOURCES = 32

_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_RESOURCE = re.compile(r"cpu|memory|ephemeral-storage|hugepages-[^/\s]+|[^/\s]+/[^/\s]+")


def _namespace(name: str) -> str:
    if not _NAMESPACE.fullmatch(name):
        raise ValueError("should be the name of a namespace; for several, use namespaceSelector")
    return name


def _resource(name: str) -> str:
    # These are read as requests for cards, so no pod would ever be charged for them.
    if name in hami.ADAPTER.resources:
        raise ValueError("GPUs are limited by spec.models, or by the Queue")
    if not _RESOURCE.fullmatch(name):
        raise ValueError("should be a resource that containers request, such as cpu or rdma/hca")
    return name


Key = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS)]


class RawModelAllowance(StrictShape):
    quota: Bound | None = None
    limit: Bound | None = None


class RawResourceLimit(StrictShape):
    limit: Milli


class RawBudget(StrictShape):
    gpu_hours: NotNegative
    per: Period


class PolicySpec(StrictShape):
    namespaces: tuple[Annotated[str, AfterValidator(_namespace)], ...] | None = None
    namespace_selector: StrictSelector | None = None
    paused: StrictBool = False
    models: dict[Key, RawModelAllowance] = Field(default_factory=dict, max_length=MAX_MODELS)
    resources: dict[Annotated[Key, AfterValidator(_resource)], RawResourceLimit] = Field(
        default_factory=dict, max_length=MAX_RESOURCES
    )
    budget: RawBudget | None = None
    order: Literal["fifo"] | None = None


def read_queue_policy(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(Metadata, raw, findings, "metadata")
    spec = validate(PolicySpec, raw, findings, "spec")
    limits = {name: each.limit for name, each in sorted(spec.resources.items())}
    slim = QueuePolicy(
        name=metadata.name,
        uid=metadata.uid,
        namespaces=None if spec.namespaces is None else tuple(sorted(set(spec.namespaces))),
        namespace_selector=label_selector(
            spec.namespace_selector, "spec.namespaceSelector", findings
        ),
        paused=spec.paused,
        models=tuple(_allowance(*each, findings) for each in sorted(spec.models.items())),
        limits=dict.fromkeys(limits, 0) | amounts(limits),
        budget=spec.budget
        and Budget(gpu_hours_milli=scaled(spec.budget.gpu_hours, MILLI), per=spec.budget.per),
        order=spec.order,
    )

    def unreadable(problem: str) -> QueuePolicy:
        return QueuePolicy(name=metadata.name, uid=metadata.uid, problem=problem)

    if problem := findings.any_fault:
        return Reading(unreadable(problem), problem)
    return within_limit(slim, None, lambda problem: [vars(unreadable(problem))])


def _allowance(pattern: str, raw: RawModelAllowance, findings: Findings) -> ModelAllowance:
    quota, limit = (None if n is None else scaled(n, MILLI) for n in (raw.quota, raw.limit))
    if quota is None and limit is None:
        findings.note_malformed(f"spec.models has neither a quota nor a limit for {quote(pattern)}")
    return ModelAllowance(pattern=pattern, quota=quota, limit=None if limit == UNLIMITED else limit)
