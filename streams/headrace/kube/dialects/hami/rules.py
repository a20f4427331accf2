"""The annotations by which a pod tells HAMi which cards it accepts and prefers."""

from typing import Literal, get_args

from headrace.kube.dialects.hami import names
from headrace.kube.dialects.texts import (
    Annotations,
    GarbledError,
    annotation,
    comma_list,
    whole_number,
)
from headrace.kube.objects.quantities import MILLI
from headrace.kube.objects.validation import quote
from headrace_schemas.devices import CardKey, CardRules

MAX_LISTED = 1024
MAX_WEIGHT = 10_000

RULE_ANNOTATIONS = (
    names.USE_TYPE_ANNOTATION,
    names.NO_USE_TYPE_ANNOTATION,
    names.USE_UUID_ANNOTATION,
    names.NO_USE_UUID_ANNOTATION,
    names.MODE_ANNOTATION,
    names.NUMA_BIND_ANNOTATION,
    names.NODE_POLICY_ANNOTATION,
    names.CARD_POLICY_ANNOTATION,
    names.WEIGHTS_ANNOTATION,
)
_NODE_ORDERS: dict[str, Literal["binpack", "spread"]] = {"binpack": "binpack", "spread": "spread"}
_CARD_KEYS: dict[str, CardKey] = {key: key for key in get_args(CardKey)}
_WEIGHED = ("slot", "core", "memory")
# All that Go reads as true.
_TRUE = ("1", "t", "T", "true", "True", "TRUE")
_NO_RULES = CardRules()


def read_rules(annotations: Annotations) -> CardRules | None:
    if annotations.keys().isdisjoint(RULE_ANNOTATIONS):
        return None
    policies = dict.fromkeys(comma_list(annotation(annotations, names.CARD_POLICY_ANNOTATION)))
    rules = CardRules(
        models=_items(annotations, names.USE_TYPE_ANNOTATION, any_case=True),
        barred_models=_items(annotations, names.NO_USE_TYPE_ANNOTATION, any_case=True),
        ids=_items(annotations, names.USE_UUID_ANNOTATION),
        barred_ids=_items(annotations, names.NO_USE_UUID_ANNOTATION),
        modes=_items(annotations, names.MODE_ANNOTATION),
        one_numa_node=annotation(annotations, names.NUMA_BIND_ANNOTATION) in _TRUE,
        idle_only="mutex" in policies,
        node_order=_NODE_ORDERS.get(annotation(annotations, names.NODE_POLICY_ANNOTATION)),
        card_order=tuple(_CARD_KEYS[each] for each in policies if each in _CARD_KEYS),
        weights_milli=_weights(annotation(annotations, names.WEIGHTS_ANNOTATION)),
    )
    return None if rules == _NO_RULES else rules


def _items(annotations: Annotations, key: str, *, any_case: bool = False) -> tuple[str, ...]:
    text = annotation(annotations, key)
    items = set(comma_list(text.upper() if any_case else text))
    if len(items) > MAX_LISTED:
        raise GarbledError(f"the annotation {key} is over the limit of {MAX_LISTED:,} items")
    return tuple(sorted(items))


def _weights(text: str) -> tuple[int, int, int] | None:
    if not text:
        return None
    subject = f"the annotation {names.WEIGHTS_ANNOTATION}"
    pairs = [item.partition("=") for item in comma_list(text)]
    stated = {name.strip(): weight.strip() for name, _, weight in pairs}
    if len(pairs) != len(_WEIGHED) or stated.keys() != set(_WEIGHED):
        raise GarbledError(f"{subject} is {quote(text)}, but should be like slot=1,core=1,memory=3")
    slot, core, memory = (
        MILLI * whole_number(stated[name], f"{name} in {subject}", 0, MAX_WEIGHT)
        for name in _WEIGHED
    )
    if not (slot or core or memory):
        raise GarbledError(f"{subject} needs a weight above 0")
    return slot, core, memory
