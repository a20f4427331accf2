"""What the status of a pod says about shared cards. Unlike annotations, its author cannot write it.

These read manifests too, so nothing in a status is taken to have the right type.
"""

import json
import re
from contextlib import suppress

from headrace.kube.dialects.fractions import names
from headrace.kube.dialects.texts import Annotations, annotations_of
from headrace.kube.objects.validation import Raw

GPU_UUID = re.compile(r"GPU-[0-9a-f-]{1,64}")

# Its message is a JSON copy of the annotations below, as they were when the pod was bound.
GRANTED_CONDITION = "headrace.io/GpuGranted"
UNRESERVED_CONDITION = "headrace.io/GpuUnreserved"
_RECORDED = (
    *names.ASKING_ANNOTATIONS,
    names.CARDS_ANNOTATION,
    names.GROUPS_ANNOTATION,
    names.UUIDS_ANNOTATION,
)


def granted_condition(annotations: Annotations) -> Raw:
    record = {key: annotations[key] for key in _RECORDED if key in annotations}
    return {"type": GRANTED_CONDITION, "status": "True", "message": json.dumps(record)}


def annotations_as_granted(pod: Raw) -> Annotations:
    """An edit to a bound pod's annotations changes nothing in what its container has."""
    annotations = annotations_of(pod)
    if (record := _record(pod)) is None:
        return annotations
    return {key: text for key, text in annotations.items() if key not in _RECORDED} | record


def is_verified(pod: Raw) -> bool:
    """Whether a binder has vouched for the bound pod's fraction."""
    return _record(pod) is not None or is_warned(pod)


def is_warned(pod: Raw) -> bool:
    return true_condition(pod, UNRESERVED_CONDITION) is not None


def true_condition(pod: Raw, kind: str) -> Raw | None:
    for condition in _items(pod, "conditions"):
        if condition.get("type") == kind and condition.get("status") == "True":
            return condition
    return None


def identification(reservation: Raw) -> Raw:
    """The status of the init container by which a reservation pod reports its GPU."""
    return next(iter(_items(reservation, "initContainerStatuses")), {})


def report(reservation: Raw) -> Raw:
    """How that container last ended. Empty if it has not."""
    states = (_part(identification(reservation), key) for key in ("state", "lastState"))
    return next(filter(None, (_part(state, "terminated") for state in states)), {})


def reported_uuid(reservation: Raw) -> str | None:
    ending = report(reservation)
    said = ending.get("message")
    # The kubelet puts whatever the runtime has to say in front.
    named = GPU_UUID.findall(said) if isinstance(said, str) else []
    return named[0] if len(named) == 1 and ending.get("exitCode") == 0 else None


def _record(pod: Raw) -> Raw | None:
    condition = true_condition(pod, GRANTED_CONDITION)
    if condition and _part(pod, "spec").get("nodeName"):
        with suppress(TypeError, ValueError, RecursionError):
            if isinstance(record := json.loads(condition.get("message", "")), dict):
                return record
    return None


def _part(raw: Raw, key: str) -> Raw:
    part = raw.get(key)
    return part if isinstance(part, dict) else {}


def _items(pod: Raw, key: str) -> list[Raw]:
    listed = _part(pod, "status").get(key)
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
