"""What limits an eviction: PodDisruptionBudgets, and a pod's own metadata."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, PlainValidator, ValidationError

from headrace.kube.objects.metadata import (
    DEFAULT_NAMESPACE,
    MAX_COUNT,
    Int32,
    Int64,
    Metadata,
    without_point,
)
from headrace.kube.objects.owners import OwnerReference
from headrace.kube.objects.selectors import LabelSelector, label_selector
from headrace.kube.objects.validation import Findings, Raw, Reading, Shape, validate, within_limit
from headrace_schemas.groups import DisruptionBudget

_PERCENTAGE = re.compile(r"(100|0?[0-9]{1,2})%")
_ALLOWS_NOTHING = {"min_available": None, "max_unavailable": "0", "allowed": 0}

DETACHED_ANNOTATION = "headrace.io/detached"
SAFE_TO_EVICT_ANNOTATION = "cluster-autoscaler.kubernetes.io/safe-to-evict"
TRAINING_OPERATOR_API = "kubeflow.org/v1"

JobLabel = Literal["batch.kubernetes.io/controller-uid", "controller-uid"]
TrainingLabel = Literal["training.kubeflow.org/operator-name", "training.kubeflow.org/job-name"]
LabelValue = Annotated[str, Field(pattern=r"^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)?$")]

# They find their pods by name, so no change to a pod keeps its end from them.
_FAILED_BY_EVICTION = {
    (TRAINING_OPERATOR_API, "MPIJob"),
    ("argoproj.io/v1alpha1", "Workflow"),
}
# It owns its executors, and by default nothing starts it again.
_SPARK_DRIVER = ("spark-role", "driver")


def _count_or_percentage(value: object) -> str:
    if isinstance(value, str) and _PERCENTAGE.fullmatch(value):
        return value
    value = without_point(value)
    if type(value) is int and 0 <= value <= MAX_COUNT:
        return str(value)
    raise ValueError("should be a count without quotes, or a percentage up to 100%")


CountOrPercentage = Annotated[str, PlainValidator(_count_or_percentage)]


class BudgetMetadata(Metadata):
    generation: Int64 = 0


class BudgetSpec(Shape):
    selector: LabelSelector | None = None
    min_available: CountOrPercentage | None = None
    max_unavailable: CountOrPercentage | None = None


class BudgetStatus(Shape):
    observed_generation: Int64 = 0
    disruptions_allowed: Int32 | None = None
    current_healthy: Int32 | None = None
    desired_healthy: Int32 | None = None
    expected_pods: Int32 | None = None


# What the API server stores until the disruption controller has been round.
_UNTOUCHED = BudgetStatus.model_construct(
    disruptions_allowed=0, current_healthy=0, desired_healthy=0, expected_pods=0
)


def read_budget(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(BudgetMetadata, raw, findings, "metadata")
    spec = validate(BudgetSpec, raw, findings, "spec")
    status = validate(BudgetStatus, raw, findings, "status")
    if spec.min_available is not None and spec.max_unavailable is not None:
        findings.note_malformed("spec has both minAvailable and maxUnavailable, but takes only one")
    slim = DisruptionBudget(
        namespace=metadata.namespace or DEFAULT_NAMESPACE,
        name=metadata.name,
        uid=metadata.uid,
        selector=label_selector(spec.selector, "spec.selector", findings),
        min_available=spec.min_available,
        max_unavailable=spec.max_unavailable,
        allowed=_allowed(status, metadata.generation),
    )
    if findings.any_fault:
        # A selector that has lost a part matches more pods, and an empty one matches them all.
        slim = slim.model_copy(update=_ALLOWS_NOTHING | {"selector": slim.selector or ()})
    return within_limit(slim, findings.any_fault, lambda _: [_ALLOWS_NOTHING | {"selector": ()}])


def _allowed(status: BudgetStatus, generation: int) -> int | None:
    if status.disruptions_allowed is None or status == _UNTOUCHED:
        return None
    # The Eviction API refuses too, until the controller has seen the latest spec.
    if status.observed_generation < generation:
        return 0
    return max(status.disruptions_allowed, 0)


class Detached(Shape):
    """What was taken off a pod before its eviction, and is put back if the pod stays.

    The pod's owner can write the annotation too, so it can name no other label or finalizer.
    """

    finalizer: bool = False
    labels: dict[JobLabel | TrainingLabel, LabelValue] = Field(default_factory=dict)
    index_failures: int | None = None
    released_by: OwnerReference | None = None
    """The Job, which removes its reference from a pod that its selector no longer matches."""


def read_detached(annotation: str | None) -> Detached | None:
    try:
        return Detached.model_validate_json(annotation) if annotation else None
    except ValidationError:
        return None


def eviction_fails(
    owner: OwnerReference | None, labels: Mapping[str, str], safe_to_evict: str
) -> bool:
    """Whether evicting a pod would fail its whole job, and its author has not accepted that."""
    fails_owner = owner is not None and (owner.api_version, owner.kind) in _FAILED_BY_EVICTION
    return (fails_owner or _SPARK_DRIVER in labels.items()) and safe_to_evict.lower() != "true"
