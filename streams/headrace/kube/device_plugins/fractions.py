"""Fractions of NVIDIA's whole cards, which pods ask for by KAI-Scheduler's annotations.

A container learns its cards from variables that read the pod's own annotations: the kubelet
resolves them after the Binding wrote them. What a pod has is recorded in its status, which its
author cannot write. Manifests are read too, so nothing in a status is taken to have the right type.
"""

import json
import math
import re
from contextlib import suppress
from fractions import Fraction
from functools import partial

from headrace.kube.device_plugins.adapter import (
    Adapter,
    Annotations,
    GarbledError,
    GpuPod,
    PodGpus,
    annotation,
    annotations_of,
    card_indexes,
    imported_late,
    whole_number,
)
from headrace.kube.objects.containers import SizedSpec
from headrace.kube.objects.metadata import Metadata
from headrace.kube.objects.validation import MAX_NAME_CHARS, Findings, Raw, quote
from headrace_schemas.devices import (
    MAX_CARD_FIGURE,
    MAX_CARDS_PER_NODE,
    WHOLE_CARD_MILLI,
    GpuRequest,
    Portion,
)

# On pods, by their users.
FRACTION_ANNOTATION = "gpu-fraction"
MEMORY_ANNOTATION = "gpu-memory"
DEVICES_ANNOTATION = "gpu-fraction-num-devices"
CONTAINER_ANNOTATION = "gpu-fraction-container-name"
ASKING_ANNOTATIONS = (FRACTION_ANNOTATION, MEMORY_ANNOTATION, DEVICES_ANNOTATION)

# On pods, by our binder: all but the last are comma lists of equal length. A group may be empty.
CARDS_ANNOTATION = "headrace.io/gpu-cards"
GROUPS_ANNOTATION = "headrace.io/gpu-groups"
UUIDS_ANNOTATION = "headrace.io/gpu-uuids"
CDI_DEVICES_ANNOTATION = "headrace.io/gpu-cdi-devices"
PORTION_ANNOTATION = "headrace.io/gpu-portion"
# On our reservation pods: the card's index.
RESERVED_CARD_LABEL = "headrace.io/reserved-card"

# A pod with several cards has the label `runai-gpu-group/GROUP: GROUP` for each instead.
KAI_GROUP_LABEL = "runai-gpu-group"
KAI_RESERVATION_NAMESPACE = "kai-resource-reservation"
KAI_UUID_ANNOTATION = "run.ai/reserve_for_gpu_index"

DEVICES_VARIABLE = "NVIDIA_VISIBLE_DEVICES"
PORTION_VARIABLE = "GPU_PORTION"

GPU_UUID = re.compile(r"GPU-[0-9a-f-]{1,64}")

# Its message is a JSON copy of the annotations below, as they were when the pod was bound.
GRANTED_CONDITION = "headrace.io/GpuGranted"
UNRESERVED_CONDITION = "headrace.io/GpuUnreserved"
_RECORDED = (*ASKING_ANNOTATIONS, CARDS_ANNOTATION, GROUPS_ANNOTATION, UUIDS_ANNOTATION)

_DECIMAL = re.compile(r"\+?(?=\.?[0-9])[0-9]{0,32}(?:\.[0-9]{0,32})?(?:[eE][+-]?[0-9]{1,2})?")


def read_pod(pod: GpuPod) -> PodGpus | None:
    if not asking_annotation(pod.annotations):
        return None
    request = _read_request(pod)
    if not pod.bound:
        if pod.stored and pod.agents.delivers_fractions:
            _check_environment(pod.raw, pod.findings)
        return PodGpus(request)
    # Whether a binder has vouched for its fraction.
    verified = _record(pod.raw) is not None or true_condition(pod.raw, UNRESERVED_CONDITION)
    shares = pod.if_bound(partial(_read_shares, pod, request.count))
    return PodGpus(request, portions=shares, unverified=None if verified else True)


def as_reservation(pod: GpuPod, request: GpuRequest | None) -> PodGpus | None:
    """If this pod, which asks for `nvidia.com/gpu`, keeps its card for fractions."""
    if not (pod.may_be_reservation_pod and request and request.count == 1) or request.dialect:
        return None
    card = pod.if_bound(
        partial(_reserved_card, pod.raw, pod.metadata, pod.agents.reservation_namespace)
    )
    return PodGpus(GpuRequest(count=1, placeholder=True), portions=(card,)) if card else None


def asking_annotation(annotations: Annotations) -> str | None:
    """Return the first annotation by which the pod asks for a fraction."""
    for key in ASKING_ANNOTATIONS:
        if annotations.get(key) not in (None, ""):
            return key
    return None


def _read_request(pod: GpuPod) -> GpuRequest:
    """A fraction of unknown size holds whole cards."""
    annotations, request = pod.annotations, GpuRequest(count=1)
    try:
        devices = annotation(annotations, DEVICES_ANNOTATION) or "1"
        subject = f"the annotation {DEVICES_ANNOTATION}"
        request = GpuRequest(count=whole_number(devices, subject, 1, MAX_CARDS_PER_NODE))
        request = _sized(annotations, request.count)
        _check_container(annotation(annotations, CONTAINER_ANNOTATION), pod.spec)
    except GarbledError as error:
        pod.findings.note_unsupported(str(error))
    return request


def _sized(annotations: Annotations, count: int) -> GpuRequest:
    fraction = annotation(annotations, FRACTION_ANNOTATION)
    memory = annotation(annotations, MEMORY_ANNOTATION)
    if bool(fraction) == bool(memory):
        raise GarbledError(
            f"a fraction needs exactly one of the annotations {FRACTION_ANNOTATION} and "
            f"{MEMORY_ANNOTATION}" + ("" if memory else f", besides {DEVICES_ANNOTATION}")
        )
    if memory:
        subject = f"the annotation {MEMORY_ANNOTATION}, which counts MiB,"
        return GpuRequest(count=count, memory_mib=whole_number(memory, subject, 1, MAX_CARD_FIGURE))
    if not (_DECIMAL.fullmatch(fraction) and 0 < (part := Fraction(fraction)) < 1):
        raise GarbledError(
            f"the annotation {FRACTION_ANNOTATION} is {quote(fraction)}, "
            "but should be above 0 and below 1, such as 0.5"
        )
    milli = min(math.ceil(part * WHOLE_CARD_MILLI), WHOLE_CARD_MILLI - 1)
    return GpuRequest(count=count, milli=milli)


def _check_container(name: str, spec: SizedSpec) -> None:
    if name and all(each.name != name for each in (*spec.containers, *spec.init_containers)):
        raise GarbledError(
            f"the annotation {CONTAINER_ANNOTATION} is {quote(name)}, "
            "but no container has that name"
        )


def _check_environment(pod: Raw, findings: Findings) -> None:
    """A pod's variables cannot be changed, so one that lacks ours can never be given a card."""
    try:
        if cause := unreachable(pod):
            findings.note_unsupported(cause)
    except (AttributeError, KeyError, TypeError):
        findings.note_malformed("the names or the env of its containers cannot be read")


def _read_shares(pod: GpuPod, count: int) -> tuple[Portion, ...] | None:
    """A manifest that no API server has `stored` may name a group and leave out its reservation."""
    annotations, stored = pod.annotations, pod.stored
    if not (text := annotation(annotations, CARDS_ANNOTATION)):
        labels = pod.metadata.labels.items()
        kais = sorted({group for key, group in labels if group and is_group_label(key)})
        shares = (Portion(card_id=group, reservation=group if stored else None) for group in kais)
        return tuple(shares) if len(kais) == count else None
    return tuple(
        Portion(
            card=card,
            card_id=group or None,
            reservation=(group if stored else None) if group else uuid or None,
        )
        for card, group, uuid in zip(
            card_indexes(text, CARDS_ANNOTATION, count),
            _column(annotations, GROUPS_ANNOTATION, count),
            _column(annotations, UUIDS_ANNOTATION, count),
            strict=True,
        )
    )


def _column(annotations: Annotations, key: str, count: int) -> list[str]:
    listed = annotation(annotations, key)
    items = [each.strip() for each in listed.split(",")] if listed else [""] * count
    if len(items) != count or max(map(len, items)) > MAX_NAME_CHARS:
        raise GarbledError(f"the annotation {key} should have one item for each card")
    return items


def _reserved_card(pod: Raw, metadata: Metadata, our_namespace: str) -> Portion | None:
    """Anybody can set a label, so it counts only in a namespace that users cannot write to."""
    if metadata.namespace == our_namespace and (index := metadata.labels.get(RESERVED_CARD_LABEL)):
        [card] = card_indexes(index, RESERVED_CARD_LABEL, 1)
        return Portion(card=card, reservation=reported_uuid(pod))
    if metadata.namespace == KAI_RESERVATION_NAMESPACE and (
        group := metadata.labels.get(KAI_GROUP_LABEL)
    ):
        return Portion(card_id=group)
    return None


def is_group_label(key: str) -> bool:
    return key.partition("/")[0] == KAI_GROUP_LABEL


def variables(*, cdi: bool) -> list[Raw]:
    return [
        _reading(DEVICES_VARIABLE, CDI_DEVICES_ANNOTATION if cdi else UUIDS_ANNOTATION),
        _reading(PORTION_VARIABLE, PORTION_ANNOTATION),
    ]


def fraction_container(pod: Raw) -> Raw | None:
    """None if the pod names a container that it does not have."""
    name = pod["metadata"].get("annotations", {}).get(CONTAINER_ANNOTATION, "").strip()
    candidates = every_container(pod) if name else pod["spec"]["containers"]
    return next((each for each in candidates if name in ("", each["name"])), None)


def every_container(pod: Raw) -> list[Raw]:
    return [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]


def unreachable(pod: Raw) -> str | None:
    """Why the cards would not reach the pod's container, if they would not."""
    container = fraction_container(pod)
    if container is None:
        return f"the annotation {CONTAINER_ANNOTATION} names no container of the pod"
    # Of two variables with one name, the later one counts.
    devices = {each["name"]: each for each in container.get("env", ())}.get(DEVICES_VARIABLE, {})
    source = devices.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
    if source in (_field(UUIDS_ANNOTATION), _field(CDI_DEVICES_ANNOTATION)):
        return None
    return (
        f'container "{container["name"]}" would not get its GPU. Install `headrace webhook` or '
        f"bring it back up, or set {DEVICES_VARIABLE} from the fieldRef "
        f"{_field(UUIDS_ANNOTATION)}. Then create the pod again"
    )


def _reading(variable: str, annotation: str) -> Raw:
    field = {"apiVersion": "v1", "fieldPath": _field(annotation)}
    return {"name": variable, "valueFrom": {"fieldRef": field}}


def _field(annotation: str) -> str:
    return f"metadata.annotations['{annotation}']"


def granted_condition(annotations: Annotations) -> Raw:
    record = {key: annotations[key] for key in _RECORDED if key in annotations}
    return {"type": GRANTED_CONDITION, "status": "True", "message": json.dumps(record)}


def annotations_as_granted(pod: Raw) -> Annotations:
    """An edit to a bound pod's annotations changes nothing in what its container has."""
    annotations = annotations_of(pod)
    if (record := _record(pod)) is None:
        return annotations
    return {key: text for key, text in annotations.items() if key not in _RECORDED} | record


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


ADAPTER = Adapter(
    read_pod=read_pod,
    annotations=ASKING_ANNOTATIONS,
    dialect="fraction",
    deliver=imported_late("fractions_delivery:deliver"),
)
