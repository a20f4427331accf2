"""nos: nodes whose agents partition cards into MIG instances or MPS slices on demand."""

import re
from collections import Counter

from headrace.kube.device_plugins import nvidia
from headrace.kube.device_plugins.adapter import (
    Adapter,
    Annotations,
    GarbledError,
    GpuNode,
    NodeGpus,
    annotation,
    whole_number,
)
from headrace.kube.device_plugins.mig_models import MIG_PREFIX, find_model
from headrace.kube.device_plugins.nvidia import GPU_RESOURCE
from headrace.kube.objects.validation import quote
from headrace_schemas.devices import (
    MAX_CARD_FIGURE,
    MAX_PARTITIONED_CARDS,
    Card,
    MigProfile,
    Partitioning,
    Slice,
)

PARTITIONING_LABEL = "nos.nebuly.com/gpu-partitioning"

# Followed by `INDEX-PROFILE`, and in a status by `-used` or `-free`.
SPEC_PREFIX = "nos.nebuly.com/spec-gpu-"
STATUS_PREFIX = "nos.nebuly.com/status-gpu-"
SPEC_PLAN_ANNOTATION = "nos.nebuly.com/spec-partitioning-plan"
STATUS_PLAN_ANNOTATION = "nos.nebuly.com/status-partitioning-plan"

MPS_RESERVED_ANNOTATION = "headrace.io/mps-reserved-mib"

DEFAULT_MPS_RESERVED_MIB = 27
MAX_SLICES_OF_A_SIZE = 1024

_PREFIXES = {"mig": MIG_PREFIX, "mps": nvidia.MPS_PREFIX}
_STATUS = re.compile(re.escape(STATUS_PREFIX) + r"([0-9]{1,4})-(.+)-(used|free)")
_PLAIN_PROFILE = re.compile(re.escape(MIG_PREFIX) + r"([1-9])g\.([0-9]+)gb(.*)")


def read_node(node: GpuNode) -> NodeGpus | None:
    labels, models, kind = node.labels, node.mig_models, node.labels.get(PARTITIONING_LABEL)
    if not kind or (kind == "mig" and _is_out_of_mig_mode(node)):
        return None
    if kind not in _PREFIXES:
        raise GarbledError(
            f"the label {PARTITIONING_LABEL} is {quote(kind)}, "
            "but nos has agents only for mig and mps"
        )
    count = _labelled_number(labels, nvidia.COUNT_LABEL, MAX_PARTITIONED_CARDS)
    product = _label(labels, nvidia.PRODUCT_LABEL)
    memory_mib = None
    if kind == "mps" or nvidia.MEMORY_LABEL in labels:
        memory_mib = _labelled_number(labels, nvidia.MEMORY_LABEL, MAX_CARD_FIGURE)
    cards = tuple(
        Card(model=product, memory_mib=memory_mib, slices=slices)
        for slices in _reported_slices(node.annotations, kind, count)
    )
    if kind == "mps":
        return NodeGpus(cards, "nos-mps", {}, Partitioning(reserved_mib=_reserved_mib(node)))
    advertised = {each.resource for card in cards for each in card.slices or ()}
    advertised.update(filter(nvidia.is_slice, node.allocatable))
    model = find_model(product, models)
    profiles = tuple(
        map(_as_nos_makes, _as_advertised(model.profiles, advertised) if model else ())
    )
    wanted_plan = annotation(node.annotations, SPEC_PLAN_ANNOTATION)
    settled = wanted_plan in ("", annotation(node.annotations, STATUS_PLAN_ANNOTATION))
    charges = nvidia.slice_charges(
        advertised | {each.resource for each in profiles}, labels, models
    )
    return NodeGpus(cards, "nos-mig", charges, Partitioning(profiles=profiles, settled=settled))


def should_offer(node: GpuNode, resource: str) -> bool:
    """The kubelet keeps the slices of an earlier geometry in its capacity for some minutes."""
    profile = re.escape(resource.removeprefix(MIG_PREFIX).removeprefix(nvidia.MPS_PREFIX))
    planned = re.compile(rf"({SPEC_PREFIX}|{STATUS_PREFIX})[0-9]+-{profile}(-used|-free)?")
    named = any(planned.fullmatch(str(key)) for key in node.annotations)
    return nvidia.is_slice(resource) and (named or resource in node.allocatable)


def _as_nos_makes(profile: MigProfile) -> MigProfile:
    """The mig-agent gives NVML the name in its annotation's key, where `+me` can only be `.me`."""
    parts = _PLAIN_PROFILE.fullmatch(profile.resource)
    if parts and not parts[3]:
        return profile
    return profile.model_copy(update={"fixed": True, "base": False})


def _is_out_of_mig_mode(node: GpuNode) -> bool:
    """NVIDIA's plugin offers a card whole only if it is, and the mig-agent cannot turn MIG on."""
    return (
        str(node.count(GPU_RESOURCE)) == node.labels.get(nvidia.COUNT_LABEL)
        and GPU_RESOURCE in node.allocatable
        and not any(map(nvidia.is_slice, node.allocatable))
    )


def _reported_slices(annotations: Annotations, kind: str, count: int) -> list[tuple[Slice, ...]]:
    """What the agent of a `mig` or `mps` node last reported of each of its `count` cards."""
    totals: list[Counter[str]] = [Counter() for _ in range(count)]
    used: Counter[tuple[int, str]] = Counter()
    for key in sorted(key for key in map(str, annotations) if key.startswith(STATUS_PREFIX)):
        parts = _STATUS.fullmatch(key)
        if parts is None or not nvidia.is_slice(resource := _PREFIXES[kind] + parts[2]):
            raise GarbledError(f"the annotation {quote(key)} names no {kind.upper()} slice")
        if (index := int(parts[1])) >= count:
            raise GarbledError(
                f"the annotation {key} is about a card past {nvidia.COUNT_LABEL}, {count}"
            )
        text = annotation(annotations, key)
        number = whole_number(text, f"the annotation {key}", 0, MAX_SLICES_OF_A_SIZE)
        totals[index][resource] += number
        used[index, resource] += number if parts[3] == "used" else 0
    return [
        tuple(
            Slice(
                resource=name,
                count=n,
                used=used[index, name],
                memory_mib=nvidia.mps_memory_mib(name),
            )
            for name, n in sorted(total.items())
            if n
        )
        for index, total in enumerate(totals)
    ]


def _label(labels: dict[str, str], key: str) -> str:
    if not labels.get(key):
        raise GarbledError(f"the label {key} is missing: nos needs GPU feature discovery")
    return labels[key]


def _labelled_number(labels: dict[str, str], key: str, most: int) -> int:
    return whole_number(_label(labels, key), f"the label {key}", 1, most)


def _reserved_mib(node: GpuNode) -> int:
    key = MPS_RESERVED_ANNOTATION
    text = annotation(node.annotations, key) or str(DEFAULT_MPS_RESERVED_MIB)
    return whole_number(text, f"the annotation {key}", 0, MAX_CARD_FIGURE)


def _as_advertised(
    profiles: tuple[MigProfile, ...], advertised: set[str]
) -> tuple[MigProfile, ...]:
    """Drivers round a profile's memory differently, so that `7g.80gb` may be `7g.79gb`."""
    others = sorted(advertised - {each.resource for each in profiles})
    spelled = []
    for profile in profiles:
        name = next((each for each in others if _is_alike(each, profile.resource)), None)
        if name is not None and profile.resource not in advertised:
            others.remove(name)
            profile = profile.model_copy(update={"resource": name})
        spelled.append(profile)
    return tuple(spelled)


def _is_alike(one: str, other: str) -> bool:
    first, second = _PLAIN_PROFILE.fullmatch(one), _PLAIN_PROFILE.fullmatch(other)
    if first is None or second is None:
        return False
    return first.group(1, 3) == second.group(1, 3) and abs(int(first[2]) - int(second[2])) <= 1


# Pods ask for slices as they do of NVIDIA's plugin, and the Binding is all that they need.
ADAPTER = Adapter(read_node)
