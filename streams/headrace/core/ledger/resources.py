"""Amounts of resources, keyed by resource and flavor, and the shapes of what pods request.

One vector serves nodes, pods, quotas and bills. Pods with equal needs share one shape, so that work
done for one serves them all.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from headrace_schemas.devices import (
    MAX_CARDS_PER_NODE,
    WHOLE_CARD_MILLI,
    CardRules,
    ContainerGpus,
    Dialect,
    GpuRequest,
    Slice,
)
from headrace_schemas.dra import ClaimNeed, DeviceNeeds, DeviceRequest
from headrace_schemas.objects import Needs
from headrace_schemas.rules import NodeRules, PodTerm

# The resources that fair shares divide: thousandths of a GPU, millicores and bytes.
RESOURCES = ("gpu", "cpu", "memory")
# Above any sum of amounts, so that no comparison needs a special case.
UNLIMITED = 1 << 100

Basic = tuple[int, int, int]
"""The amounts of `RESOURCES`."""

GpusByModel = tuple[tuple[str | None, int], ...]
"""Thousandths. A model may come more than once."""

Key = TypeVar("Key")

POD_SLOTS = "pods"
WHOLE_GPUS = "nvidia.com/gpu"
NO_RULES = CardRules()
_NOT_IN_FOOTPRINT = dict.fromkeys(("pod_rules", "claims", "disks"))


class FlavorResource(NamedTuple):
    resource: str
    flavor: str = ""
    """The GPU's model."""


class Resources(NamedTuple):
    """Every cycle adds up the first three, so they have fields of their own."""

    gpu: int = 0
    """Of all models together."""
    cpu: int = 0
    memory: int = 0
    keyed: Mapping[FlavorResource, int] = {}
    """GPUs by model, and all other resources. It has no zeros, and is shared, so never changed."""

    def __hash__(self) -> int:
        return hash(self[:3])

    @classmethod
    def of(cls, gpu: int, by_name: Mapping[str, int]) -> "Resources":
        """From amounts under their Kubernetes names, which never include whole GPUs."""
        others = {FlavorResource(r): n for r, n in by_name.items() if n and r not in RESOURCES}
        return cls(gpu, by_name.get("cpu", 0), by_name.get("memory", 0), others)

    def with_gpus(self, milli: int, by_model: Iterable[tuple[str | None, int]] = ()) -> "Resources":
        """For a vector that has no GPUs by model yet. Those of an unknown model count in `gpu`."""
        keyed = dict(self.keyed)
        for model, amount in by_model:
            if model:
                tally(keyed, FlavorResource("gpu", model), amount)
        return Resources(milli, self.cpu, self.memory, keyed)

    @property
    def basic(self) -> Basic:
        return self[:3]

    @property
    def as_written(self) -> Basic:
        """Records and rows have -1 for unlimited."""
        gpu, cpu, memory = (-1 if amount == UNLIMITED else amount for amount in self.basic)
        return gpu, cpu, memory

    @property
    def gpus_by_model(self) -> dict[str, int]:
        return {key.flavor: amount for key, amount in sorted(self.keyed.items()) if key.flavor}


NOTHING = Resources()

# Skips the constructor's Python frame, which would cost as much as the sum.
_new = tuple.__new__


def plus(a: Resources, b: Resources, times: int = 1) -> Resources:
    # A job of one pod then shares that pod's vector, which saves both time and memory.
    if a is NOTHING and times == 1:
        return b
    if a is b and times == -1:
        return NOTHING
    (gpu, cpu, memory, keyed), (more_gpu, more_cpu, more_memory, more) = a, b
    if more:
        keyed = {**keyed}
        # `tally`, written out.
        for key in more:
            if amount := keyed.get(key, 0) + times * more[key]:
                keyed[key] = amount
            else:
                keyed.pop(key, None)
    sums = gpu + times * more_gpu, cpu + times * more_cpu, memory + times * more_memory, keyed
    return _new(Resources, sums)


def total(parts: Iterable[Resources]) -> Resources:
    gpu = cpu = memory = 0
    keyed: dict[FlavorResource, int] = {}
    for part in parts:
        if part is not NOTHING:
            gpu, cpu, memory = gpu + part.gpu, cpu + part.cpu, memory + part.memory
            for key, amount in part.keyed.items():
                keyed[key] = keyed.get(key, 0) + amount
    return _new(Resources, (gpu, cpu, memory, keyed))


def within(a: Resources, bound: Resources) -> bool:
    """As the three functions below, it goes by `RESOURCES` alone."""
    return a.gpu <= bound.gpu and a.cpu <= bound.cpu and a.memory <= bound.memory


def least(a: Resources, b: Resources) -> Resources:
    return _new(Resources, (min(a[0], b[0]), min(a[1], b[1]), min(a[2], b[2]), NOTHING.keyed))


def most(a: Resources, b: Resources) -> Resources:
    return _new(Resources, (max(a[0], b[0]), max(a[1], b[1]), max(a[2], b[2]), NOTHING.keyed))


def resources_of(basic: Iterable[int]) -> Resources:
    gpu, cpu, memory = basic
    return _new(Resources, (gpu, cpu, memory, NOTHING.keyed))


def tally(totals: dict[Key, int], key: Key, change: int) -> None:
    """Dropping zeros lets a charge and its refund leave no trace, and bounds the dict."""
    if total := totals.get(key, 0) + change:
        totals[key] = total
    else:
        totals.pop(key, None)


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Shape:
    needs: Needs
    requests: tuple[tuple[str, int], ...]
    """By resource name, with the pod's own slot."""
    min_resources: Resources
    """The least that it takes of a node. Also its charge, unless that depends on its cards."""
    node_rules: NodeRules
    node_rules_key: bytes
    imposed: tuple[tuple[PodTerm, int | None], ...]
    """What a placed pod asks of later ones: a weight, or None where they must keep away."""
    unsized: bytes
    """Equal for shapes that differ only in how much they ask for."""
    footprint: bytes
    """Equal for shapes that differ only in their volumes, and in their rules about other pods."""

    gpu_needs: tuple[bytes, ...]
    """Equal for shapes that ask the same of cards and slices."""
    wants_gpus: bool
    slices: tuple[Slice, ...]
    is_charged_by_card: bool
    card_count: int = 0
    card_milli: int = 0
    card_mib: int = 0
    """For a fraction by memory, which has no `card_milli`."""
    dialect: Dialect | None = None
    containers: tuple[ContainerGpus, ...] = ()
    card_rules: CardRules = NO_RULES
    is_fraction: bool = False
    is_placeholder: bool = False
    is_simple: bool = False
    """It asks for so many thousandths of so many cards, and nothing else."""
    claims: tuple[ClaimNeed, ...] = ()
    """ResourceClaims. Those of volumes are in its `needs`."""
    unnamed_gpu_needs: tuple[bytes, ...] | None = None
    """Set if it names a claim: as `gpu_needs`, whatever those claims are called."""
    extended: tuple[DeviceRequest, ...] = ()
    plain: "Shape | None" = None
    """As the informer reported it, if the ledger has added to that from DRA's objects."""
    _charges: dict[object, Resources] = field(default_factory=dict, init=False)

    @property
    def gpu_milli(self) -> int:
        return self.min_resources.gpu

    @property
    def depends_on_nodes_alone(self) -> bool:
        """Whether nothing but the nodes' own objects says if it would fit an empty cluster."""
        needs, is_plain = self.needs, self.is_simple or not self.wants_gpus
        return is_plain and not (needs.pod_rules or needs.claims or needs.devices)

    def charge(
        self, gpu_milli: int, models: tuple[str | None, ...], by_claims: GpusByModel = ()
    ) -> Resources:
        """With that much GPU. What is not `by_claims` is in equal parts on cards of these models.

        Its pods share the one.
        """
        if (charge := self._charges.get(key := (gpu_milli, models, by_claims))) is None:
            each, odd = divmod(gpu_milli - sum(milli for _, milli in by_claims), len(models))
            parts = [(models[0], odd), *((model, each) for model in models), *by_claims]
            charge = self._charges[key] = self.min_resources.with_gpus(gpu_milli, parts)
        return charge

    def has_slice(self, resource: str) -> bool:
        return bool(self.slices) and any(each.resource == resource for each in self.slices)

    def is_at_least(self, other: "Shape") -> bool:
        """Whether it fits only where the other one would."""
        return self is other or (
            self.unsized == other.unsized
            and self.card_count >= other.card_count
            and self.card_milli >= other.card_milli
            # Whole cards can come from nodes that have no fractions.
            and (self.is_fraction or not other.is_fraction)
            and all(self.needs.requests.get(r, 0) >= n for r, n in other.needs.requests.items())
        )


class Shapes:
    """Hands out the one shape for each distinct `Needs`, for as long as anything uses it."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[bytes, Shape] = WeakValueDictionary()

    def of(self, needs: Needs) -> Shape:
        key = needs.encode()
        shape = self._known.get(key)
        if shape is None:
            shape = _build(needs)
            is_unready = needs.obstacle and needs.obstacle.reason == "ClaimNotReady"
            if needs.devices or is_unready:
                added = {"devices": None} | ({"obstacle": None} if is_unready else {})
                plain = self.of(needs.model_copy(update=added))
                shape = _with_claims(replace(shape, plain=plain), needs.devices or DeviceNeeds())
            self._known[key] = shape
        return shape


def _build(needs: Needs) -> Shape:
    requests = {name: amount for name, amount in needs.requests.items() if amount}
    gpus, slices = needs.gpus, tuple(each for each in needs.slices or () if each.count)
    imposed: list[tuple[PodTerm, int | None]] = []
    if rules := needs.pod_rules:
        imposed += [(term, None) for term in rules.anti_affinity]
        imposed += [(preference.term, preference.weight) for preference in rules.preferences]
    other_milli = sum(each.count * (each.milli or 0) for each in slices)
    shape = Shape(
        needs=needs,
        requests=tuple(sorted((requests | {POD_SLOTS: 1}).items())),
        min_resources=Resources.of(other_milli, requests),
        node_rules=needs.node_rules or NodeRules(),
        node_rules_key=needs.node_rules.encode() if needs.node_rules else b"",
        imposed=tuple(imposed),
        unsized=needs.model_copy(update={"requests": {}, "gpus": None}).encode(),
        footprint=needs.model_copy(update=_NOT_IN_FOOTPRINT).encode(),
        gpu_needs=tuple(each.encode() for each in (gpus, *slices) if each),
        wants_gpus=bool(gpus or slices),
        slices=slices,
        is_charged_by_card=bool(slices),
    )
    return _with_cards(shape, gpus) if gpus else shape


def _with_claims(shape: Shape, devices: DeviceNeeds) -> Shape:
    whole, most = devices.whole_gpu_milli, devices.most_gpu_milli
    # On a node that advertises its GPUs, such a pod is like any other.
    only_gpus = not devices.claims and [each.name for each in devices.extended] == [WHOLE_GPUS]
    unnamed = None
    if any(need.key for need in devices.claims):
        claims = tuple(ClaimNeed(spec=need.spec, key=need.key and "") for need in devices.claims)
        alike = devices.model_copy(update={"claims": claims, "counted_gpu_milli": 0})
        unnamed = *shape.gpu_needs, alike.encode()
    return replace(
        shape,
        min_resources=shape.min_resources.with_gpus(shape.min_resources.gpu + whole),
        unsized=shape.plain.unsized if only_gpus and shape.plain else shape.unsized,
        gpu_needs=(*shape.gpu_needs, devices.encode()),
        wants_gpus=shape.wants_gpus or most > 0,
        is_charged_by_card=shape.is_charged_by_card or whole != most,
        is_simple=shape.is_simple and only_gpus,
        claims=devices.claims,
        unnamed_gpu_needs=unnamed,
        extended=devices.extended,
    )


def _with_cards(shape: Shape, gpus: GpuRequest) -> Shape:
    in_thousandths = not (gpus.dialect or gpus.memory_mib or gpus.placeholder)
    is_simple = in_thousandths and not (gpus.rules or shape.slices)
    whole = ContainerGpus(count=min(gpus.count, MAX_CARDS_PER_NODE))
    return replace(
        shape,
        min_resources=shape.min_resources.with_gpus(
            gpus.count * gpus.milli if in_thousandths else 0
        ),
        unsized=shape.unsized + (b"" if is_simple and not gpus.containers else gpus.encode()),
        is_charged_by_card=shape.is_charged_by_card or bool(gpus.dialect or gpus.memory_mib),
        card_count=gpus.count,
        card_milli=0 if gpus.memory_mib else gpus.milli,
        card_mib=gpus.memory_mib or 0,
        dialect=gpus.dialect,
        containers=gpus.containers or (whole,),
        card_rules=gpus.rules or NO_RULES,
        is_fraction=bool(gpus.memory_mib) or gpus.milli < WHOLE_CARD_MILLI,
        is_placeholder=bool(gpus.placeholder),
        is_simple=is_simple,
    )
