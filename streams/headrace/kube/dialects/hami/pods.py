"""What a pod asks of HAMi, which cards it accepts, and what it was given."""

from typing import Literal, get_args

from headrace.kube.dialects.asks import Asker, Asks
from headrace.kube.dialects.hami import names
from headrace.kube.dialects.hami.codec import decode_allocation
from headrace.kube.dialects.nvidia.names import GPU_RESOURCE
from headrace.kube.dialects.texts import (
    Annotations,
    GarbledError,
    annotation,
    comma_list,
    whole_number,
)
from headrace.kube.objects.quantities import MILLI
from headrace.kube.objects.validation import Findings, quote
from headrace_schemas.devices import (
    MAX_CARD_FIGURE,
    WHOLE_CARD_CORES,
    CardKey,
    CardRules,
    ContainerGpus,
    Portion,
)

_ALL_MEMORY_PERCENT = 100
# What the suffixes M and Mi multiply by. No card comes near that many MiB.
_SUFFIX_FACTORS = (10**6, 2**20)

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


def read_asks(containers: list[Asker], findings: Findings) -> Asks:
    return [(each, gpus) for each in containers if (gpus := _ask(each, findings))]


def _ask(container: Asker, findings: Findings) -> ContainerGpus | None:
    count = container.amount(GPU_RESOURCE)
    if not count:
        share = next(filter(container.amount, names.SHARE_RESOURCES), None)
        if share is None:
            return None
        findings.note_unsupported(
            f"{container.field(share)} is set, but {GPU_RESOURCE} is not, "
            f"so the container would get no GPU: add {GPU_RESOURCE}: 1"
        )
    # To HAMi a zero is as good as nothing, except for cores.
    memory_mib = container.amount(names.MEMORY_RESOURCE) or None
    percent = container.amount(names.MEMORY_PERCENT_RESOURCE)
    if memory_mib or not percent or percent > _ALL_MEMORY_PERCENT:
        percent = _ALL_MEMORY_PERCENT
    cores = container.amount(names.CORES_RESOURCE)
    if cores is None:
        cores = WHOLE_CARD_CORES if not memory_mib and percent == _ALL_MEMORY_PERCENT else 0
    if memory_mib and _had_a_unit(memory_mib):
        findings.note_unsupported(
            f"{container.field(names.MEMORY_RESOURCE)} is {memory_mib:,} MiB, but it counts MiB "
            "and takes no unit: write 16384 for 16Gi"
        )
        memory_mib = None
    return ContainerGpus(
        count=container.cards(count or 1, GPU_RESOURCE, findings),
        memory_mib=memory_mib,
        memory_percent=percent,
        cores=min(cores, WHOLE_CARD_CORES),
        passing=container.passing,
    )


def _had_a_unit(memory_mib: int) -> bool:
    return memory_mib > MAX_CARD_FIGURE or any(memory_mib % each == 0 for each in _SUFFIX_FACTORS)


def read_portions(
    annotations: Annotations, asks: Asks, initialised: bool
) -> tuple[Portion, ...] | None:
    """Null unless the annotation gives each container as many cards as it asks for.

    A pod's author can write the annotation, so it says which cards, and the requests how much.
    """
    text = annotation(annotations, names.ALLOCATED_ANNOTATION)
    entries = [entry for entry in decode_allocation(text) if entry]
    served = list(enumerate(asks))
    if len(entries) < len(asks):
        # Schedulers before 2.9 ignore init containers.
        served = [(position, ask) for position, ask in served if not ask[0].init]
    if not entries or list(map(len, entries)) != [gpus.count for _, (_, gpus) in served]:
        return None
    return tuple(
        Portion(
            container=position,
            card_id=card.card_id,
            memory_mib=gpus.memory_mib,
            memory_percent=gpus.memory_percent % _ALL_MEMORY_PERCENT or None,
            cores=gpus.cores,
            passing=gpus.passing or None,
        )
        for (position, (_, gpus)), entry in zip(served, entries, strict=True)
        if not (gpus.passing and initialised)
        for card in entry
    )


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
