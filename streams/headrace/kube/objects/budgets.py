"""PodDisruptionBudgets."""

import re
from typing import Annotated

from pydantic import PlainValidator

from headrace.kube.objects.metadata import DEFAULT_NAMESPACE, MAX_COUNT, Int32, Int64, Metadata
from headrace.kube.objects.reading import Reading, within_limit
from headrace.kube.objects.selectors import LabelSelector, label_selector
from headrace.kube.objects.validation import Findings, Raw, Shape, salvage
from headrace_schemas.groups import DisruptionBudget

_PERCENTAGE = re.compile(r"(100|0?[0-9]{1,2})%")
_ALLOWS_NOTHING = {"min_available": None, "max_unavailable": "0", "allowed": 0}


def _count_or_percentage(value: object) -> str:
    if isinstance(value, str) and _PERCENTAGE.fullmatch(value):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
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


class RawBudget(Shape):
    metadata: BudgetMetadata
    spec: BudgetSpec = BudgetSpec()
    status: BudgetStatus = BudgetStatus()


# What the API server stores until the disruption controller has been round.
_UNTOUCHED = BudgetStatus.model_construct(
    disruptions_allowed=0, current_healthy=0, desired_healthy=0, expected_pods=0
)


def read_budget(raw: Raw) -> Reading:
    findings = Findings()
    budget = salvage(RawBudget, raw, findings)
    metadata, spec = budget.metadata, budget.spec
    if spec.min_available is not None and spec.max_unavailable is not None:
        findings.note_malformed("spec has both minAvailable and maxUnavailable, but takes only one")
    slim = DisruptionBudget(
        namespace=metadata.namespace or DEFAULT_NAMESPACE,
        name=metadata.name,
        uid=metadata.uid,
        selector=label_selector(spec.selector, "spec.selector", findings),
        min_available=spec.min_available,
        max_unavailable=spec.max_unavailable,
        allowed=_allowed(budget.status, metadata.generation),
    )
    if findings.any_fault:
        # A selector that has lost a part matches more pods, and an empty one matches them all.
        slim = slim.model_copy(update=_ALLOWS_NOTHING | {"selector": slim.selector or ()})
    return within_limit(slim, findings.any_fault, _smaller_forms)


def _allowed(status: BudgetStatus, generation: int) -> int | None:
    if status.disruptions_allowed is None or status == _UNTOUCHED:
        return None
    # The Eviction API refuses too, until the controller has seen the latest spec.
    if status.observed_generation < generation:
        return 0
    return max(status.disruptions_allowed, 0)


def _smaller_forms(budget: DisruptionBudget, _problem: str) -> list[DisruptionBudget]:
    return [budget.model_copy(update=_ALLOWS_NOTHING | {"selector": ()})]
