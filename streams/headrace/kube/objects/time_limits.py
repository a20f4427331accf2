"""The ways in which a pod, an owner or a group declares how long it runs at most."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from headrace.kube.objects.metadata import MAX_COUNT, Int64
from headrace.kube.objects.quantities import DurationMs
from headrace.kube.objects.validation import Findings, Raw, Shape, quote, validate
from headrace_schemas.groups import Wishes

TIME_LIMIT_ANNOTATION = "headrace.io/time-limit"
KUEUE_LIMIT_LABEL = "kueue.x-k8s.io/max-exec-time-seconds"

_SECONDS = re.compile(r"\+?0*[1-9][0-9]{0,17}")


def _positive(length_ms: int) -> int:
    if not length_ms:
        raise ValueError("should be longer than 0s")
    return length_ms


class Deadline(Shape):
    active_deadline_seconds: Annotated[Int64, Field(ge=0)] | None = None


class OwnerDeadline(Deadline):
    run_policy: Deadline = Deadline()
    """Kubeflow's."""


class LimitAnnotation(Shape):
    limit_ms: Annotated[DurationMs, AfterValidator(_positive)] | None = Field(
        None, alias=TIME_LIMIT_ANNOTATION
    )


def owner_deadline_s(raw: Raw, findings: Findings) -> int | None:
    spec = validate(OwnerDeadline, raw, findings, "spec")
    return spec.active_deadline_seconds or spec.run_policy.active_deadline_seconds


def with_time_limits(
    settings: Wishes, raw: Raw, labels: dict[str, str], deadline_s: int | None, findings: Findings
) -> Wishes:
    annotations, limit_ms = raw["metadata"].get("annotations"), None
    if isinstance(annotations, dict) and TIME_LIMIT_ANNOTATION in annotations:
        limit_ms = validate(LimitAnnotation, raw, findings, "metadata.annotations").limit_ms
    if (label := labels.get(KUEUE_LIMIT_LABEL)) is not None:
        if _SECONDS.fullmatch(label):
            deadline_s = min(int(label), deadline_s or MAX_COUNT)
        else:
            findings.note_malformed(
                f"the label {KUEUE_LIMIT_LABEL} is {quote(label)}, "
                "but should be a whole number of seconds above 0"
            )
    if not (limit_ms or deadline_s):
        return settings
    deadline_ms = min(deadline_s, MAX_COUNT) * 1000 if deadline_s else None
    return settings.model_copy(update={"time_limit_ms": limit_ms, "deadline_ms": deadline_ms})
