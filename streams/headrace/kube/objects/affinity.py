"""A pod's node selector, tolerations, affinity to nodes and to other pods, and topology spread."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import Field, StrictInt

from headrace.kube.objects.membership import PodMetadata
from headrace.kube.objects.metadata import DEFAULT_NAMESPACE, Int32
from headrace.kube.objects.selectors import (
    LabelSelector,
    SelectorTerm,
    SelectorTerms,
    canonical,
    equalities,
    label_selector,
    node_selector,
    node_term,
    note_unknown_operator,
)
from headrace.kube.objects.validation import Findings, Shape
from headrace_schemas import (
    NodePreference,
    NodeRules,
    PodPreference,
    PodRules,
    PodTerm,
    Requirement,
    Spread,
    Toleration,
)
from headrace_schemas.rules import Operator, Selector, TaintEffect

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
MAX_WEIGHT = 100
CACHED_TOLERATIONS = 1024

Positive = Annotated[Int32, Field(ge=1)]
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
    tolerations = read_tolerations(raw_tolerations, "spec", findings)
    if not (selector or preferences or tolerations) and required is None:
        return None
    return NodeRules(
        selector=equalities(selector) if selector else (),
        affinity=required,
        preferences=tuple(preferences),
        tolerations=tolerations,
    )


def read_tolerations(
    listed: tuple[RawToleration, ...], above: str, findings: Findings
) -> tuple[Toleration, ...]:
    readable = []
    for index, raw in enumerate(listed):
        if raw.operator and raw.operator not in _TOLERATION_OPERATORS:
            path = f"{above}.tolerations[{index}]"
            note_unknown_operator(raw.operator, _TOLERATION_OPERATORS, path, findings)
        else:
            value = None if raw.operator == "Exists" else raw.value
            readable.append(_toleration(raw.key or None, value, raw.effect or None))
    return tuple(readable)


# The API server gives nearly every pod the same two.
@lru_cache(maxsize=CACHED_TOLERATIONS)
def _toleration(key: str | None, value: str | None, effect: TaintEffect | None) -> Toleration:
    return Toleration(key=key, value=value, effect=effect)


class AffinityTerm(Shape):
    topology_key: str = Field(min_length=1)
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class WeightedAffinityTerm(Shape):
    weight: Weight
    pod_affinity_term: AffinityTerm


class PodAffinity(Shape):
    required: tuple[AffinityTerm, ...] = Field((), alias=REQUIRED)
    preferred: tuple[WeightedAffinityTerm, ...] = Field((), alias=PREFERRED)


class SpreadConstraint(Shape):
    topology_key: str = Field(min_length=1)
    max_skew: Positive
    when_unsatisfiable: Literal["DoNotSchedule", "ScheduleAnyway"] = "DoNotSchedule"
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    min_domains: Positive = 1
    node_affinity_policy: Literal["Honor", "Ignore"] = "Honor"
    node_taints_policy: Literal["Honor", "Ignore"] = "Ignore"


class Affinity(Shape):
    node_affinity: NodeAffinity | None = None
    pod_affinity: PodAffinity | None = None
    pod_anti_affinity: PodAffinity | None = None


def pod_rules(
    raw: Affinity, constraints: Sequence[SpreadConstraint], pod: PodMetadata, findings: Findings
) -> PodRules | None:
    if not (raw.pod_affinity or raw.pod_anti_affinity or constraints):
        return None
    near, likes = _terms(raw.pod_affinity, "podAffinity", 1, pod, findings)
    apart, dislikes = _terms(raw.pod_anti_affinity, "podAntiAffinity", -1, pod, findings)
    spread = tuple(
        _spread(each, f"spec.topologySpreadConstraints[{index}]", pod, findings)
        for index, each in enumerate(constraints)
    )
    if not (near or apart or likes or dislikes or spread):
        return None
    return PodRules(affinity=near, anti_affinity=apart, preferences=likes + dislikes, spread=spread)


def _terms(
    raw: PodAffinity | None, field: str, sign: int, pod: PodMetadata, findings: Findings
) -> tuple[tuple[PodTerm, ...], tuple[PodPreference, ...]]:
    if raw is None:
        return (), ()
    required = tuple(
        _term(term, f"spec.affinity.{field}.{REQUIRED}[{index}]", pod, findings)
        for index, term in enumerate(raw.required)
    )
    preferred = []
    for index, weighted in enumerate(raw.preferred):
        term_path = f"spec.affinity.{field}.{PREFERRED}[{index}].podAffinityTerm"
        term = _term(weighted.pod_affinity_term, term_path, pod, findings)
        preferred.append(PodPreference(weight=sign * weighted.weight, term=term))
    return required, tuple(preferred)


def _term(raw: AffinityTerm, path: str, pod: PodMetadata, findings: Findings) -> PodTerm:
    selector = label_selector(raw.label_selector, f"{path}.labelSelector", findings)
    if selector is not None:
        selector = _with_label_keys(selector, raw.match_label_keys, "In", pod)
        selector = _with_label_keys(selector, raw.mismatch_label_keys, "NotIn", pod)
    namespaces = tuple(sorted(set(raw.namespaces)))
    by_label = label_selector(raw.namespace_selector, f"{path}.namespaceSelector", findings)
    own = (pod.namespace or DEFAULT_NAMESPACE,) if by_label is None else ()
    return PodTerm(
        selector=selector,
        namespaces=namespaces or own,
        namespace_selector=by_label,
        topology_key=raw.topology_key,
    )


def _with_label_keys(
    selector: Selector, keys: Sequence[str], operator: Operator, pod: PodMetadata
) -> Selector:
    # The server merges these keys once, at creation, and its value stands if the label changes.
    if pod.resource_version:
        merged = {
            each.key for each in selector if each.operator == operator and len(each.values) == 1
        }
        keys = [key for key in keys if key not in merged]
    return canonical(selector + _own_labels(keys, operator, pod))


def _own_labels(keys: Sequence[str], operator: Operator, pod: PodMetadata) -> Selector:
    return tuple(
        Requirement(key=key, operator=operator, values=(pod.labels[key],))
        for key in keys
        if key in pod.labels
    )


def _spread(raw: SpreadConstraint, path: str, pod: PodMetadata, findings: Findings) -> Spread:
    selector = label_selector(raw.label_selector, f"{path}.labelSelector", findings)
    if selector is not None:
        # Here kube-scheduler adds the current labels itself, whatever the server merged.
        selector = canonical(selector + _own_labels(raw.match_label_keys, "In", pod))
    return Spread(
        # Unlike everywhere else, kube-scheduler counts no pods for an empty selector.
        selector=selector or None,
        topology_key=raw.topology_key,
        max_skew=raw.max_skew,
        min_domains=raw.min_domains,
        required=raw.when_unsatisfiable == "DoNotSchedule",
        honors_affinity=raw.node_affinity_policy == "Honor",
        honors_taints=raw.node_taints_policy == "Honor",
    )
