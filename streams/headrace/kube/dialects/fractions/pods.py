"""Pods that ask for fractions of cards, and the reservation pods that hold those cards."""

import math
import re
from fractions import Fraction

from headrace.kube.dialects.fractions import environment, names, statuses
from headrace.kube.dialects.texts import (
    Annotations,
    GarbledError,
    annotation,
    card_indexes,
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

_DECIMAL = re.compile(r"\+?(?=\.?[0-9])[0-9]{0,32}(?:\.[0-9]{0,32})?(?:[eE][+-]?[0-9]{1,2})?")


def asking_annotation(annotations: Annotations) -> str | None:
    """Return the first annotation by which the pod asks for a fraction."""
    for key in names.ASKING_ANNOTATIONS:
        if annotations.get(key) not in (None, ""):
            return key
    return None


def read_request(annotations: Annotations, spec: SizedSpec, findings: Findings) -> GpuRequest:
    """A fraction of unknown size holds whole cards."""
    request = GpuRequest(count=1)
    try:
        devices = annotation(annotations, names.DEVICES_ANNOTATION) or "1"
        subject = f"the annotation {names.DEVICES_ANNOTATION}"
        request = GpuRequest(count=whole_number(devices, subject, 1, MAX_CARDS_PER_NODE))
        request = _sized(annotations, request.count)
        _check_container(annotation(annotations, names.CONTAINER_ANNOTATION), spec)
    except GarbledError as error:
        findings.note_unsupported(str(error))
    return request


def _sized(annotations: Annotations, count: int) -> GpuRequest:
    fraction = annotation(annotations, names.FRACTION_ANNOTATION)
    memory = annotation(annotations, names.MEMORY_ANNOTATION)
    if bool(fraction) == bool(memory):
        raise GarbledError(
            f"a fraction needs exactly one of the annotations {names.FRACTION_ANNOTATION} and "
            f"{names.MEMORY_ANNOTATION}"
            + ("" if memory else f", besides {names.DEVICES_ANNOTATION}")
        )
    if memory:
        subject = f"the annotation {names.MEMORY_ANNOTATION}, which counts MiB,"
        return GpuRequest(count=count, memory_mib=whole_number(memory, subject, 1, MAX_CARD_FIGURE))
    if not (_DECIMAL.fullmatch(fraction) and 0 < (part := Fraction(fraction)) < 1):
        raise GarbledError(
            f"the annotation {names.FRACTION_ANNOTATION} is {quote(fraction)}, "
            "but should be above 0 and below 1, such as 0.5"
        )
    milli = min(math.ceil(part * WHOLE_CARD_MILLI), WHOLE_CARD_MILLI - 1)
    return GpuRequest(count=count, milli=milli)


def _check_container(name: str, spec: SizedSpec) -> None:
    if name and all(each.name != name for each in (*spec.containers, *spec.init_containers)):
        raise GarbledError(
            f"the annotation {names.CONTAINER_ANNOTATION} is {quote(name)}, "
            "but no container has that name"
        )


def check_environment(pod: Raw, findings: Findings) -> None:
    """A pod's variables cannot be changed, so one that lacks ours can never be given a card."""
    try:
        if cause := environment.unreachable(pod):
            findings.note_unsupported(cause)
    except (AttributeError, KeyError, TypeError):
        findings.note_malformed("the names or the env of its containers cannot be read")


def read_portions(
    annotations: Annotations, metadata: Metadata, count: int, *, stored: bool
) -> tuple[Portion, ...] | None:
    """A manifest that no API server has `stored` may name a group and leave out its reservation."""
    if not (text := annotation(annotations, names.CARDS_ANNOTATION)):
        labels = metadata.labels.items()
        kais = sorted({group for key, group in labels if group and names.is_group_label(key)})
        portions = (Portion(card_id=group, reservation=group if stored else None) for group in kais)
        return tuple(portions) if len(kais) == count else None
    return tuple(
        Portion(
            card=card,
            card_id=group or None,
            reservation=(group if stored else None) if group else uuid or None,
        )
        for card, group, uuid in zip(
            card_indexes(text, names.CARDS_ANNOTATION, count),
            _column(annotations, names.GROUPS_ANNOTATION, count),
            _column(annotations, names.UUIDS_ANNOTATION, count),
            strict=True,
        )
    )


def _column(annotations: Annotations, key: str, count: int) -> list[str]:
    listed = annotation(annotations, key)
    items = [each.strip() for each in listed.split(",")] if listed else [""] * count
    if len(items) != count or max(map(len, items)) > MAX_NAME_CHARS:
        raise GarbledError(f"the annotation {key} should have one item for each card")
    return items


def reserved_card(pod: Raw, metadata: Metadata, our_namespace: str) -> Portion | None:
    """Anybody can set a label, so it counts only in a namespace that users cannot write to."""
    if metadata.namespace == our_namespace and (
        index := metadata.labels.get(names.RESERVED_CARD_LABEL)
    ):
        [card] = card_indexes(index, names.RESERVED_CARD_LABEL, 1)
        return Portion(card=card, reservation=statuses.reported_uuid(pod))
    if metadata.namespace == names.KAI_RESERVATION_NAMESPACE and (
        group := metadata.labels.get(names.KAI_GROUP_LABEL)
    ):
        return Portion(card_id=group)
    return None
