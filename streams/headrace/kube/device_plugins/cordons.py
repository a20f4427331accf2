"""The annotation that keeps new pods off single GPUs of a node."""

from typing import NamedTuple

from headrace.kube.device_plugins.adapter import (
    Annotations,
    GarbledError,
    NodeGpus,
    annotation,
    comma_list,
)
from headrace.kube.objects.validation import MAX_NAME_CHARS, quote
from headrace_schemas.devices import Card

CORDON_ANNOTATION = "headrace.io/cordoned-gpus"
CORDONED = "cordoned"
MAX_CORDONED = 64


class Cordon(NamedTuple):
    cards: tuple[Card, ...]
    """The node's, with a fault on those that are cordoned."""
    names: tuple[str, ...] = ()
    problem: str | None = None


def read_cordon(annotations: Annotations, gpus: NodeGpus) -> Cordon:
    try:
        names = tuple(sorted(set(comma_list(annotation(annotations, CORDON_ANNOTATION)))))
    except GarbledError as error:
        return Cordon(gpus.cards, problem=str(error))
    if len(names) > MAX_CORDONED or any(len(name) > MAX_NAME_CHARS for name in names):
        limits = f"{MAX_CORDONED} names of {MAX_NAME_CHARS} characters"
        return Cordon(gpus.cards, problem=f"{CORDON_ANNOTATION} is over the limit of {limits}")
    # Without a device plugin, they may be DRA's.
    if not (names and (gpus.cards or gpus.slice_milli)):
        return Cordon(gpus.cards, names)
    if gpus.dialect != "hami":
        chooser = "TKE's gpu-manager" if gpus.dialect == "tke" else "the kubelet"
        problem = (
            f"{CORDON_ANNOTATION} has no effect, since {chooser} chooses this node's cards. "
            "Cordon the node, or have its device plugin stop offering the card"
        )
        return Cordon(gpus.cards, names, problem)
    known = [{str(index), card.id} for index, card in enumerate(gpus.cards)]
    cards = tuple(
        card if card.fault or own.isdisjoint(names) else card.model_copy(update={"fault": CORDONED})
        for card, own in zip(gpus.cards, known, strict=True)
    )
    if stray := next((name for name in names if not any(name in own for own in known)), None):
        problem = f"{CORDON_ANNOTATION} names {quote(stray)}, which is no card's index or UUID"
        return Cordon(cards, names, problem)
    return Cordon(cards, names)
