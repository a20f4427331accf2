"""Pods that ask for fractions of cards, and the reservation pods that hold those cards."""

import math
import re
from fractions import Fraction

from headrace.kube.dialects.fractions import names
from headrace.kube.dialects.texts import (
    Annotations,
    GarbledError,
    annotation,
    card_indexes,
    whole_number,
)
from headrace.kube.objects.metadata import MAX_NAME_CHARS, Metadata
from headrace.kube.objects.requests import SizedSpec
from headrace.kube.objects.validation import Findings, quote
from headrace_schemas.devices import (
    MAX_CARD_FIGURE,
    MAX_CARDS_PER_NODE,
    WHOLE_CARD_MILLI,
    GpuRequest,
    Portion,
)

ASKING_ANNOTATIONS = (names.FRACTION_ANNOTATION, names.MEMORY_ANNOTATION, names.DEVICES_ANNOTATION)
_DECIMAL = re.compile(r"\+?(?=\.?[0-9])[0-9]{0,32}(?:\.[0-9]{0,32})?(?:[eE][+-]?[0-9]{1,2})?")


def asking_annotation(annotations: Annotations) -> str | None:
    """Return the first annotation by which the pod asks for a fraction."""
    for key in ASKING_ANNOTATIONS:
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


def read_portions(
    annotations: Annotations, labels: dict[str, str], count: int
) -> tuple[Portion, ...] | None:
    if text := annotation(annotations, names.CARDS_ANNOTATION):
        cards = card_indexes(text, names.CARDS_ANNOTATION, count)
        listed = annotation(annotations, names.GROUPS_ANNOTATION)
        groups = [each.strip() for each in listed.split(",")] if listed else [""] * count
        if len(groups) != count or max(map(len, groups)) > MAX_NAME_CHARS:
            return None
        return tuple(
            Portion(card=card, card_id=group or None)
            for card, group in zip(cards, groups, strict=True)
        )
    kais = {group for key, group in labels.items() if group and names.is_group_label(key)}
    return tuple(Portion(card_id=group) for group in sorted(kais)) if len(kais) == count else None


def reserved_card(metadata: Metadata, our_namespace: str) -> Portion | None:
    """Anybody can set a label, so it counts only in a namespace that users cannot write to."""
    if metadata.namespace == our_namespace and (
        index := metadata.labels.get(names.RESERVED_CARD_LABEL)
    ):
        return Portion(card=card_indexes(index, names.RESERVED_CARD_LABEL, 1)[0])
    if metadata.namespace == names.KAI_RESERVATION_NAMESPACE and (
        group := metadata.labels.get(names.KAI_GROUP_LABEL)
    ):
        return Portion(card_id=group)
    return None
