"""A pod's node selector, node affinity and tolerations."""

from functools import lru_cache
from typing import Annotated, Literal

from pydantic import Field, StrictInt

from headrace.kube.objects.selectors import (
    SelectorTerm,
    SelectorTerms,
    equalities,
    node_selector,
    node_term,
    note_unknown_operator,
)
from headrace.kube.objects.validation import Findings, Shape
from headrace_schemas import NodePreference, NodeRules, Toleration
from headrace_schemas.rules import TaintEffect

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
MAX_WEIGHT = 100
CACHED_TOLERATIONS = 1024

Weight = Annotated[StrictInt, Field(ge=1, le=MAX_WEIGHT)]

_PATH = "spec.affinity.nodeAffinity"
_TOLERATION_OPERATORS = ("Equal", "Exists")


class WeightedSelectorTerm(Shape):
    weight: Weight
    preference: SelectorTerm = SelectorTerm()


class NodeAffinity(Shape):
    required: SelectorTerms | None = Field(None, alias=REQUIRED)
    preferred: tuple[WeightedSelectorTerm, ...] = Field((), alias=PREFERRED)


class RawToleration(Shape):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: Literal["", TaintEffect] = ""


def node_rules(
    selector: dict[str, str] | None,
    affinity: NodeAffinity | None,
    raw_tolerations: tuple[RawToleration, ...],
    findings: Findings,
) -> NodeRules | None:
    required = None
    preferences = []
    if affinity is not None:
        if affinity.required is not None:
            required = node_selector(affinity.required, f"{_PATH}.{REQUIRED}", findings)
        for index, weighted in enumerate(affinity.preferred):
            path = f"{_PATH}.{PREFERRED}[{index}].preference"
            if term := node_term(weighted.preference, path, findings):
                preferences.append(NodePreference(weight=weighted.weight, term=term))
    tolerations = _tolerations(raw_tolerations, findings)
    if not (selector or preferences or tolerations) and required is None:
        return None
    return NodeRules(
        selector=equalities(selector) if selector else (),
        affinity=required,
        preferences=tuple(preferences),
        tolerations=tolerations,
    )


def _tolerations(listed: tuple[RawToleration, ...], findings: Findings) -> tuple[Toleration, ...]:
    readable = []
    for index, raw in enumerate(listed):
        if raw.operator and raw.operator not in _TOLERATION_OPERATORS:
            path = f"spec.tolerations[{index}]"
            note_unknown_operator(raw.operator, _TOLERATION_OPERATORS, path, findings)
        else:
            value = None if raw.operator == "Exists" else raw.value
            readable.append(_toleration(raw.key or None, value, raw.effect or None))
    return tuple(readable)


# The API server gives nearly every pod the same two.
@lru_cache(maxsize=CACHED_TOLERATIONS)
def _toleration(key: str | None, value: str | None, effect: TaintEffect | None) -> Toleration:
    return Toleration(key=key, value=value, effect=effect)
