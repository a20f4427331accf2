"""ResourceSlices and DeviceTaintRules, and which of a driver's devices are GPUs."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated

import orjson
from pydantic import Field, StrictBool

from headrace.kube.device_plugins.mig_models import (
    BUILT_IN_MODELS,
    USUAL_COMPUTE_SLICES,
    MigModels,
    compute_slices,
    find_model,
)
from headrace.kube.device_plugins.nvidia import charge_milli, part_milli
from headrace.kube.objects.metadata import Int64, Metadata, Name, in_key_order
from headrace.kube.objects.quantities import MILLI
from headrace.kube.objects.resource_claims import (
    Expressions,
    Selectors,
    Thousandths,
    selector_ids,
    short_hash,
)
from headrace.kube.objects.selectors import SelectorTerms, node_selector
from headrace.kube.objects.validation import (
    Findings,
    Raw,
    Reading,
    Shape,
    WholeShape,
    note_unknown_fields,
    quote,
    validate,
    within_limit,
)
from headrace_schemas.devices import MAX_CARD_FIGURE, WHOLE_CARD_MILLI
from headrace_schemas.dra import (
    Attributes,
    Capacity,
    CounterSets,
    Device,
    DeviceGpu,
    DeviceTaintRule,
    ResourceSlice,
)
from headrace_schemas.rules import NodeSelector, Taint

# The API server's own limit.
MAX_DEVICES_PER_SLICE = 128
# NVIDIA's, AMD's and Intel's drivers are all named so.
GPU_DRIVER_PREFIX = "gpu."

_OTHER_TYPES = re.compile("channel|daemon")
_CARD_ATTRIBUTES = ("parentUUID", "parentPciAddr", "uuid", "pciAddr")
_NOT_IN_A_LABEL = re.compile(r"[^A-Za-z0-9_. -]")


class Attribute(WholeShape):
    string: Name | None = None
    whole: Int64 | None = Field(None, alias="int")
    truth: StrictBool | None = Field(None, alias="bool")
    version: Name | None = None

    def tagged(self) -> list[str]:
        truth = None if self.truth is None else str(self.truth).lower()
        values = {"s": self.string, "i": self.whole, "b": truth, "v": self.version}
        return [f"{tag}:{value}" for tag, value in values.items() if value is not None]


class Counter(WholeShape):
    value: Thousandths


class ValidRange(WholeShape):
    min: Thousandths = 0
    max: Thousandths | None = None
    step: Thousandths | None = None


class RequestPolicy(WholeShape):
    default: Thousandths | None = None
    valid_values: tuple[Thousandths, ...] = ()
    valid_range: ValidRange | None = None


class RawCapacity(Counter):
    request_policy: RequestPolicy = RequestPolicy()


class CounterSet(WholeShape):
    name: Name
    counters: dict[str, Counter] = Field(default_factory=dict)


class Consumption(WholeShape):
    counter_set: Name
    counters: dict[str, Counter] = Field(default_factory=dict)


class DeviceTaint(Shape):
    key: str = Field(min_length=1)
    value: Name = ""
    effect: Name = ""

    def slim(self) -> Taint | None:
        """The API asks that other effects be ignored."""
        if self.effect == "NoSchedule" or self.effect == "NoExecute":
            return Taint(key=self.key, value=self.value, effect=self.effect)
        return None


class Reach(WholeShape):
    node_name: Name = ""
    node_selector: SelectorTerms | None = None
    all_nodes: StrictBool = False

    @property
    def ways(self) -> int:
        return sum(map(bool, (self.node_name, self.node_selector, self.all_nodes)))

    def terms(self, path: str, findings: Findings) -> NodeSelector | None:
        raw = self.node_selector
        return node_selector(raw, f"{path}.nodeSelector", findings) if raw else None


class RawDevice(Reach):
    name: Name
    attributes: dict[str, Attribute] = Field(default_factory=dict)
    capacity: dict[str, RawCapacity] = Field(default_factory=dict)
    consumes_counters: tuple[Consumption, ...] = ()
    taints: tuple[DeviceTaint, ...] = ()
    binds_to_node: StrictBool = False
    binding_conditions: tuple[Name, ...] = ()
    binding_failure_conditions: tuple[Name, ...] = ()
    allow_multiple_allocations: StrictBool = False


class RawPool(WholeShape):
    name: Name = ""
    generation: Int64 = 0
    resource_slice_count: Annotated[Int64, Field(ge=1)] = 1


class SliceSpec(Reach):
    driver: Name = ""
    pool: RawPool = RawPool()
    per_device_node_selection: StrictBool = False
    devices: tuple[RawDevice, ...] = Field((), max_length=MAX_DEVICES_PER_SLICE)
    shared_counters: tuple[CounterSet, ...] = ()
    partition_type_attribute: Name = ""
    """It only names an attribute, for reports."""


def read_slice(raw: Raw, mig_models: MigModels = BUILT_IN_MODELS) -> Reading:
    findings = Findings()
    metadata = validate(Metadata, raw, findings, "metadata")
    spec = validate(SliceSpec, raw, findings, "spec")
    # What is not understood of one device costs only that device.
    note_unknown_fields(spec.model_copy(update={"devices": ()}), "spec", findings)
    if not (spec.driver and spec.pool.name):
        findings.note_malformed(f"spec.{'pool.name' if spec.driver else 'driver'} is missing")
    if spec.ways + spec.per_device_node_selection != 1:
        findings.note_malformed(
            "spec should have one of nodeName, nodeSelector, allNodes and perDeviceNodeSelection"
        )
    counters = {each.name: _amounts(each.counters) for each in spec.shared_counters}
    devices = [_device(spec, index, counters, mig_models) for index in range(len(spec.devices))]
    common = _common_attributes(devices)
    slim = ResourceSlice(
        name=metadata.name,
        uid=metadata.uid,
        driver=spec.driver,
        pool=spec.pool.name,
        generation=spec.pool.generation,
        slice_count=spec.pool.resource_slice_count,
        node=spec.node_name or None,
        node_selector=spec.terms("spec", findings),
        all_nodes=spec.all_nodes or None,
        content=_content(spec.driver, devices),
        attributes=common or None,
        devices=tuple([_without(common, each) for each in devices]),
        counters=in_key_order(counters) or None,
        problem=findings.any_fault,
    )
    cut = {"content": "", "devices": ()} | dict.fromkeys(
        ("attributes", "counters", "node_selector")
    )
    slim_or_cut, problem = within_limit(slim, slim.problem, lambda why: [cut | {"problem": why}])
    return Reading(slim_or_cut, problem or next((d.problem for d in devices if d.problem), None))


def _amounts(counters: dict[str, Counter]) -> dict[str, int]:
    return {name: each.value for name, each in sorted(counters.items())}


def _device(spec: SliceSpec, index: int, counters: CounterSets, mig_models: MigModels) -> Device:
    raw, path, findings = spec.devices[index], f"spec.devices[{index}]", Findings()
    note_unknown_fields(raw, path, findings)
    if raw.ways != spec.per_device_node_selection:
        findings.note_malformed(
            f"{path} should have one of nodeName, nodeSelector and allNodes "
            "with perDeviceNodeSelection, and none without"
        )
    attributes = dict(_attributes(raw, path, findings))
    capacity = {name: _capacity(each) for name, each in sorted(raw.capacity.items())}
    consumes = {each.counter_set: _amounts(each.counters) for each in raw.consumes_counters}
    device = Device(
        name=raw.name,
        attributes=attributes or None,
        capacity=capacity or None,
        consumes=in_key_order(consumes) or None,
        shareable=raw.allow_multiple_allocations or None,
        taints=tuple([taint for each in raw.taints if (taint := each.slim())]) or None,
        node=raw.node_name or None,
        node_selector=raw.terms(path, findings),
        all_nodes=raw.all_nodes or None,
        binds_to_node=raw.binds_to_node or None,
        binding_conditions=raw.binding_conditions or None,
        binding_failure_conditions=raw.binding_failure_conditions or None,
        problem=findings.any_fault,
    )
    return device.model_copy(update={"gpu": _gpu(spec.driver, device, counters, mig_models)})


def _attributes(raw: RawDevice, path: str, findings: Findings) -> Iterator[tuple[str, str]]:
    for name, attribute in sorted(raw.attributes.items()):
        if len(values := attribute.tagged()) == 1:
            yield name, values[0]
        else:
            findings.note_unsupported(
                f"the attribute {quote(name)} of {path} is not one string, int, bool or version"
            )


def _capacity(raw: RawCapacity) -> Capacity:
    policy, valid = raw.request_policy, raw.request_policy.valid_range
    return Capacity(
        value=raw.value,
        default=policy.default,
        valid_values=tuple(sorted(policy.valid_values)) or None,
        min=valid.min if valid else None,
        max=valid.max if valid else None,
        step=(valid.step or None) if valid else None,
    )


def _common_attributes(devices: Sequence[Device]) -> Attributes:
    each = [(device.attributes or {}).items() for device in devices]
    return dict(sorted(set(each[0]).intersection(*each))) if each else {}


def _without(common: Attributes, device: Device) -> Device:
    own = {name: value for name, value in (device.attributes or {}).items() if name not in common}
    return device.model_copy(update={"attributes": own or None})


def _content(driver: str, devices: Sequence[Device]) -> str:
    seen = [
        (d.attributes, {n: c.value for n, c in (d.capacity or {}).items()}, d.shareable, d.problem)
        for d in devices
    ]
    return short_hash(orjson.dumps([driver, seen]))


def _gpu(
    driver: str, device: Device, counters: CounterSets, mig_models: MigModels
) -> DeviceGpu | None:
    if not driver.startswith(GPU_DRIVER_PREFIX):
        return None
    own = f"{driver}/"
    texts = {name.removeprefix(own): value[2:] for name, value in (device.attributes or {}).items()}
    if _OTHER_TYPES.search(texts.get("type", "")):
        return None
    product = texts.get("productName") or texts.get("model") or ""
    if slices := compute_slices(texts.get("profile", "")):
        model = find_model(product, mig_models)
        milli = part_milli(slices, model.compute_slices if model else USUAL_COMPUTE_SLICES)
    elif texts.get("type") == "amdgpu-partition":
        milli = charge_milli(f"amd.com/{texts.get('partitionProfile')}")
    else:
        milli = _part_by_counters(device.consumes or {}, counters)
    cards = (*map(texts.get, _CARD_ATTRIBUTES), *(device.consumes or ()))
    memory = next(
        (c for n, c in (device.capacity or {}).items() if n in ("memory", own + "memory")), None
    )
    return DeviceGpu(
        card=next(filter(None, cards), device.name),
        milli=milli,
        # As GPU feature discovery spells it in a node's label.
        model="-".join(_NOT_IN_A_LABEL.sub("", product).split()) or None,
        memory_mib=(memory and min(memory.value // MILLI // 2**20, MAX_CARD_FIGURE)) or None,
    )


def _part_by_counters(consumes: CounterSets, counters: CounterSets) -> int:
    """Its mean part of the counters of the sets that it draws on, if they are in its slice."""
    parts = [
        min(consumes[name].get(counter, 0), total) * WHOLE_CARD_MILLI // total
        for name in consumes.keys() & counters.keys()
        for counter, total in counters[name].items()
        if total
    ]
    return part_milli(sum(parts), WHOLE_CARD_MILLI * len(parts)) if parts else WHOLE_CARD_MILLI


class TaintSelector(WholeShape):
    driver: Name | None = None
    pool: Name | None = None
    device: Name | None = None
    device_class_name: Name | None = None
    selectors: Selectors = ()


class RuleSpec(WholeShape):
    device_selector: TaintSelector | None = None
    taint: DeviceTaint | None = None


def read_taint_rule(raw: Raw, expressions: Expressions | None = None) -> Reading:
    """A condition that cannot be read is left out, so the rule taints more and not less."""
    findings = Findings()
    metadata = validate(Metadata, raw, findings, "metadata")
    spec = validate(RuleSpec, raw, findings, "spec")
    note_unknown_fields(spec, "spec", findings)
    selector = spec.device_selector or TaintSelector()
    slim = DeviceTaintRule(
        name=metadata.name,
        uid=metadata.uid,
        driver=selector.driver,
        pool=selector.pool,
        device=selector.device,
        device_class=selector.device_class_name,
        selectors=selector_ids(selector.selectors, "spec.deviceSelector", findings, expressions),
        taint=spec.taint.slim() if spec.taint and spec.device_selector else None,
    )
    return within_limit(slim, findings.any_fault, lambda _: [{"taint": None}])
