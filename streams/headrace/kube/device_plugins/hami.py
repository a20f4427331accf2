"""HAMi's device plugin: cards shared by memory and cores, and the strings that list them."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from headrace.core.ledger.device_model import UNHEALTHY
from headrace.kube.device_plugins import hami_mig, tke
from headrace.kube.device_plugins.adapter import (
    Adapter,
    Annotations,
    CardRequests,
    GarbledError,
    GpuContainer,
    GpuNode,
    GpuPod,
    NodeGpus,
    PodGpus,
    annotation,
    comma_list,
    imported_late,
    peak_cards,
    read_requests,
    whole_number,
)
from headrace.kube.device_plugins.nvidia import GPU_RESOURCE, has_replicas, is_advertised
from headrace.kube.objects.quantities import MILLI, whole_units
from headrace.kube.objects.validation import MAX_NAME_CHARS, Findings, quote
from headrace_schemas.devices import (
    MAX_CARD_FIGURE,
    MAX_CARDS_PER_NODE,
    MAX_MIG_PROFILES,
    WHOLE_CARD_CORES,
    Card,
    CardKey,
    CardRules,
    ContainerGpus,
    Figure,
    GpuRequest,
    InstanceProfile,
    Portion,
)

MEMORY_RESOURCE = "nvidia.com/gpumem"
MEMORY_PERCENT_RESOURCE = "nvidia.com/gpumem-percentage"
CORES_RESOURCE = "nvidia.com/gpucores"
PRIORITY_RESOURCE = "nvidia.com/priority"
SHARE_RESOURCES = (MEMORY_RESOURCE, MEMORY_PERCENT_RESOURCE, CORES_RESOURCE)

DEVICE_TYPE = "NVIDIA"

# On nodes.
REGISTER_ANNOTATION = "hami.io/node-nvidia-register"
CORDON_ANNOTATION = "hami.io/device-cordon"
LOCK_ANNOTATION = "hami.io/mutex.lock"

# On pods, by the scheduler and the device plugin. The first is a label too.
NODE_ANNOTATION = "hami.io/vgpu-node"
TIME_ANNOTATION = "hami.io/vgpu-time"
TO_ALLOCATE_ANNOTATION = "hami.io/vgpu-devices-to-allocate"
ALLOCATED_ANNOTATION = "hami.io/vgpu-devices-allocated"
BIND_PHASE_ANNOTATION = "hami.io/bind-phase"
BIND_TIME_ANNOTATION = "hami.io/bind-time"

# On pods, by their users.
USE_TYPE_ANNOTATION = "nvidia.com/use-gputype"
NO_USE_TYPE_ANNOTATION = "nvidia.com/nouse-gputype"
USE_UUID_ANNOTATION = "nvidia.com/use-gpuuuid"
NO_USE_UUID_ANNOTATION = "nvidia.com/nouse-gpuuuid"
MODE_ANNOTATION = "nvidia.com/vgpu-mode"
NUMA_BIND_ANNOTATION = "nvidia.com/numa-bind"
NODE_POLICY_ANNOTATION = "hami.io/node-scheduler-policy"
CARD_POLICY_ANNOTATION = "hami.io/gpu-scheduler-policy"
WEIGHTS_ANNOTATION = "hami.io/device-scoring-weights"
RULE_ANNOTATIONS = (
    USE_TYPE_ANNOTATION,
    NO_USE_TYPE_ANNOTATION,
    USE_UUID_ANNOTATION,
    NO_USE_UUID_ANNOTATION,
    MODE_ANNOTATION,
    NUMA_BIND_ANNOTATION,
    NODE_POLICY_ANNOTATION,
    CARD_POLICY_ANNOTATION,
    WEIGHTS_ANNOTATION,
)

_ALL_MEMORY_PERCENT = 100
# What the suffixes M and Mi multiply by. No card comes near that many MiB.
_SUFFIX_FACTORS = (10**6, 2**20)

MAX_LISTED = 1024
MAX_WEIGHT = 10_000

_NODE_ORDERS: dict[str, Literal["binpack", "spread"]] = {"binpack": "binpack", "spread": "spread"}
_CARD_KEYS: dict[str, CardKey] = {key: key for key in get_args(CardKey)}
_WEIGHED = ("slot", "core", "memory")
# All that Go reads as true.
_TRUE = ("1", "t", "T", "true", "True", "TRUE")
_NO_RULES = CardRules()

DEFAULT_MODE = "hami-core"

_REGISTER = f"the annotation {REGISTER_ANNOTATION}"
_ALLOCATED = f"the annotation {ALLOCATED_ANNOTATION}"
# In the order of the older encodings, the oldest of which lacks the last two.
_FIELDS = ("id", "count", "devmem", "devcore", "type", "numa", "health", "index", "mode")
_FILLER = ",,0,0"


class Registered(BaseModel):
    """One card. Go's JSON leaves out zero values, so a card without `health` is unhealthy."""

    model_config = ConfigDict(frozen=True, str_max_length=MAX_NAME_CHARS)

    # With a separator in it, no pod could be given the card.
    id: str = Field(pattern=r"^[^,:;\[\s]+$")
    slots: Figure = Field(0, alias="count")
    memory_mib: Figure = Field(0, alias="devmem")
    cores: Figure = Field(0, alias="devcore")
    type: str = ""
    numa: int = Field(0, ge=-1, le=MAX_CARD_FIGURE)
    healthy: bool = Field(False, alias="health")
    index: Figure = 0
    mode: str = ""
    mig_profiles: list[hami_mig.RegisteredProfile] = Field(
        [], alias="migProfiles", max_length=MAX_MIG_PROFILES
    )

    @property
    def profiles(self) -> tuple[InstanceProfile, ...]:
        return hami_mig.read_profiles(self.mig_profiles) if self.mode == hami_mig.MODE else ()


_CARDS: TypeAdapter[list[Registered]] = TypeAdapter(
    Annotated[list[Registered], Field(max_length=MAX_CARDS_PER_NODE, fail_fast=True)]
)


class Allocated(NamedTuple):
    card_id: str
    memory_mib: int
    """Zero is unlimited."""
    cores: int


def read_node(node: GpuNode) -> NodeGpus | None:
    """None if the annotation is left over. The handshake is no guide: newer plugins ignore it."""
    if REGISTER_ANNOTATION not in node.annotations:
        return None
    if GPU_RESOURCE not in node.allocatable and (
        is_advertised(node) or tke.CORES_RESOURCE in node.allocatable
    ):
        return None
    registered = decode_register(annotation(node.annotations, REGISTER_ANNOTATION))
    if not registered:
        raise GarbledError(f"{_REGISTER} lists no cards")
    [(commonest, times)] = Counter(each.id for each in registered).most_common(1)
    if times > 1:
        raise GarbledError(f"{_REGISTER} lists {quote(commonest)} more than once")
    slots = sum(each.slots for each in registered)
    if _is_nvidias_plugin(node, len(registered), slots):
        return None
    cordoned = set(comma_list(annotation(node.annotations, CORDON_ANNOTATION)))
    cards = tuple(
        Card(
            id=each.id,
            model=each.type or None,
            memory_mib=each.memory_mib,
            cores=each.cores,
            slots=each.slots,
            numa=each.numa,
            mode=each.mode or DEFAULT_MODE,
            fault=_fault(each, cordoned, node),
            profiles=each.profiles or None,
        )
        # The plugin lists them in a different order from one scan to the next.
        for each in sorted(registered, key=lambda each: (each.index, each.id))
    )
    offered = node.allocatable.get(GPU_RESOURCE, 0)
    return NodeGpus(cards, "hami", slots=offered if offered < slots else None)


def _is_nvidias_plugin(node: GpuNode, cards: int, slots: int) -> bool:
    """HAMi's plugin lists a device for each slot, and NVIDIA's one for each card or replica."""
    devices = node.count(GPU_RESOURCE)
    return 0 < devices != slots and (devices <= cards or has_replicas(node))


def _fault(card: Registered, cordoned: set[str], node: GpuNode) -> str | None:
    faults = {
        UNHEALTHY: not card.healthy,
        "cordoned": card.id in cordoned,
        "in the MIG mode of HAMi before 2.10": card.mode == hami_mig.MODE and not card.profiles,
        f"not of type {DEVICE_TYPE}": DEVICE_TYPE not in card.type,
        "registered without memory": not card.memory_mib,
        "not offered by the device plugin": GPU_RESOURCE not in node.allocatable,
    }
    return next((fault for fault, applies in faults.items() if applies), None)


def decode_register(text: str) -> list[Registered]:
    try:
        if text.startswith(("[", "{")):
            return _CARDS.validate_json(text, strict=True)
        return _CARDS.validate_python([_fields(card) for card in text.split(":") if card])
    except ValidationError as failure:
        error = failure.errors(include_url=False)[0]
        place = ""
        if path := error["loc"]:
            place = " in " + " of ".join([*map(str, path[1:]), f"entry {int(path[0]) + 1}"])
        raise GarbledError(f"{_REGISTER} is garbled{place}: {error['msg']}") from None


def _fields(card: str) -> dict[str, str]:
    values = card.split(",")
    if len(values) not in (len(_FIELDS) - 2, len(_FIELDS)):
        raise GarbledError(f"{_REGISTER} has the entry {quote(card)}, which needs 7 or 9 fields")
    return {"mode": DEFAULT_MODE} | dict(zip(_FIELDS, values, strict=False))


def read_pod(pod: GpuPod) -> PodGpus | None:
    """Any pod that asks for `nvidia.com/gpu`, which is a HAMi pod only if it asks for a share."""
    milli = pod.requests.pop(GPU_RESOURCE, 0)
    shared = not pod.requests.keys().isdisjoint(SHARE_RESOURCES)
    for resource in (*SHARE_RESOURCES, PRIORITY_RESOURCE):
        pod.requests.pop(resource, None)
    requested = read_requests(pod.spec, read_request, pod.findings)
    if pod.bound:
        # Without a count the kubelet has not asked the plugin for a card.
        requested = [
            (container, gpus) for container, gpus in requested if container.amount(GPU_RESOURCE)
        ]
    if not (milli or requested):
        return None
    shared = shared and bool(requested)
    detailed = shared or len(requested) > 1 or any(container.passing for container, _ in requested)
    rules = None
    try:
        rules = _read_rules(pod.annotations)
    except GarbledError as error:
        pod.findings.note_unsupported(str(error))
    request = GpuRequest(
        count=max(whole_units(milli), peak_cards([gpus for _, gpus in requested])),
        dialect="hami" if shared else None,
        containers=pod.listed(requested) if detailed else None,
        rules=rules,
    )
    return PodGpus(request, portions=pod.if_bound(partial(_read_shares, pod, requested), requested))


def read_request(container: GpuContainer, findings: Findings) -> ContainerGpus | None:
    count = container.amount(GPU_RESOURCE)
    if not count:
        share = next(filter(container.amount, SHARE_RESOURCES), None)
        if share is None:
            return None
        findings.note_unsupported(
            f"{container.field(share)} is set, but {GPU_RESOURCE} is not, "
            f"so the container would get no GPU: add {GPU_RESOURCE}: 1"
        )
    # To HAMi a zero is as good as nothing, except for cores.
    memory_mib = container.amount(MEMORY_RESOURCE) or None
    percent = container.amount(MEMORY_PERCENT_RESOURCE)
    if memory_mib or not percent or percent > _ALL_MEMORY_PERCENT:
        percent = _ALL_MEMORY_PERCENT
    cores = container.amount(CORES_RESOURCE)
    if cores is None:
        cores = WHOLE_CARD_CORES if not memory_mib and percent == _ALL_MEMORY_PERCENT else 0
    if memory_mib and _had_a_unit(memory_mib):
        findings.note_unsupported(
            f"{container.field(MEMORY_RESOURCE)} is {memory_mib:,} MiB, but it counts MiB "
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


def _read_shares(pod: GpuPod, requested: CardRequests) -> tuple[Portion, ...] | None:
    """Null unless the annotation gives each container as many cards as it asks for.

    A pod's author can write the annotation, so it says which cards, and the requests how much.
    """
    text = annotation(pod.annotations, ALLOCATED_ANNOTATION)
    entries = [entry for entry in decode_allocation(text) if entry]
    served = list(enumerate(requested))
    if len(entries) < len(requested):
        # Schedulers before 2.9 ignore init containers.
        served = [(position, ask) for position, ask in served if not ask[0].init]
    if not entries or list(map(len, entries)) != [gpus.count for _, (_, gpus) in served]:
        return None
    given = [
        (position, gpus, card.card_id)
        for (position, (_, gpus)), entry in zip(served, entries, strict=True)
        for card in entry
    ]
    text = annotation(pod.annotations, hami_mig.ALLOCATIONS_ANNOTATION)
    instances = hami_mig.decode_instances(text, [card_id for *_, card_id in given])
    return tuple(
        Portion(
            container=position,
            card_id=card_id,
            memory_mib=gpus.memory_mib,
            memory_percent=gpus.memory_percent % _ALL_MEMORY_PERCENT or None,
            cores=gpus.cores,
            passing=gpus.passing or None,
            instance=instances[at] if instances else None,
        )
        for at, (position, gpus, card_id) in enumerate(given)
        # The plugin keeps an init container's instance.
        if instances or not (gpus.passing and pod.initialised)
    )


def _read_rules(annotations: Annotations) -> CardRules | None:
    if annotations.keys().isdisjoint(RULE_ANNOTATIONS):
        return None
    policies = dict.fromkeys(comma_list(annotation(annotations, CARD_POLICY_ANNOTATION)))
    rules = CardRules(
        models=_items(annotations, USE_TYPE_ANNOTATION, any_case=True),
        barred_models=_items(annotations, NO_USE_TYPE_ANNOTATION, any_case=True),
        ids=_items(annotations, USE_UUID_ANNOTATION),
        barred_ids=_items(annotations, NO_USE_UUID_ANNOTATION),
        modes=_items(annotations, MODE_ANNOTATION),
        one_numa_node=annotation(annotations, NUMA_BIND_ANNOTATION) in _TRUE,
        idle_only="mutex" in policies,
        node_order=_NODE_ORDERS.get(annotation(annotations, NODE_POLICY_ANNOTATION)),
        card_order=tuple(_CARD_KEYS[each] for each in policies if each in _CARD_KEYS),
        weights_milli=_weights(annotation(annotations, WEIGHTS_ANNOTATION)),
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
    subject = f"the annotation {WEIGHTS_ANNOTATION}"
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


def encode_allocation(shares: Sequence[Portion], asking: Sequence[bool]) -> str:
    """`asking` says of every container, init containers first, whether it asks for GPUs."""
    entries, asked = [], 0
    for requested in asking:
        own = [each for each in shares if requested and each.container == asked]
        entries += [f"{p.card_id},{DEVICE_TYPE},{p.memory_mib or 0},{p.cores}:" for p in own]
        entries.append(";")
        asked += requested
    return "".join(entries)


def decode_allocation(text: str) -> list[list[Allocated]]:
    """One list for each entry. Versions differ in which containers get an empty one."""
    return [
        [_allocated(card) for card in entry.split(":") if card and card != _FILLER]
        for entry in text.removesuffix(";").split(";")
    ]


def _allocated(card: str) -> Allocated:
    values = card.split(",")
    # Before 2.10, a MIG instance is written as its card's id followed by `[template-slot]`.
    card_id = values[0].partition("[")[0]
    if len(values) < 4 or not 0 < len(card_id) <= MAX_NAME_CHARS:
        raise GarbledError(f"{_ALLOCATED} has the garbled entry {quote(card)}")
    memory_mib, cores = (whole_number(each, _ALLOCATED, 0, MAX_CARD_FIGURE) for each in values[2:4])
    return Allocated(card_id, memory_mib, cores)


ADAPTER = Adapter(
    read_node,
    read_pod,
    resources=(*SHARE_RESOURCES, GPU_RESOURCE),
    annotations=(*RULE_ANNOTATIONS, ALLOCATED_ANNOTATION),
    dialect="hami",
    deliver=imported_late("hami_delivery:deliver"),
    follow_up=imported_late("hami_delivery:unlock_when_served"),
)
