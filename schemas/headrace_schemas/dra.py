"""Dynamic Resource Allocation: the `resource.k8s.io` objects, and what their selectors came to.

No reader evaluates CEL. An expression is known by a hash of its text, its *selector id*, and the
informer logs its results. Opaque configuration is never logged: the binder copies it.

Capacities and counters are in thousandths of their unit.
"""

from typing import Annotated, Literal

from pydantic import Field

from headrace_schemas.base import Amount, Model
from headrace_schemas.devices import Figure, Milli
from headrace_schemas.identity import Listed, Namespaced
from headrace_schemas.rules import NodeSelector, Taint, Toleration

# The API server's own limits.
MAX_DEVICES_PER_CLAIM = 32
MAX_CLAIM_CONSUMERS = 256

Attributes = dict[str, str]
"""By name, as the driver wrote it. A value begins with its type: `s:`, `i:`, `b:` or `v:`."""
CounterSets = dict[str, dict[str, Amount]]
"""By counter set, and then by counter."""


class Capacity(Model):
    """With its `requestPolicy`, which counts only on a device that is `shareable`."""

    value: Amount
    default: Amount | None = None
    valid_values: tuple[Amount, ...] | None = None
    """Ascending."""
    min: Amount | None = None
    max: Amount | None = None
    step: Annotated[Amount, Field(ge=1)] | None = None


class DeviceGpu(Model):
    """The GPU that a device is, or is a part of."""

    card: str
    """Equal for the devices of a pool that are parts of one GPU. Its UUID, where that is known."""
    milli: Milli = 1000
    """The part of that GPU that the whole device costs a queue."""
    model: str | None = None
    memory_mib: Figure | None = None
    """The device's own."""


class Device(Model):
    name: str
    attributes: Attributes | None = None
    capacity: dict[str, Capacity] | None = None
    consumes: CounterSets | None = None
    shareable: bool | None = None
    """Its `allowMultipleAllocations`."""
    taints: tuple[Taint, ...] | None = None
    """Only `NoSchedule` and `NoExecute`."""
    node: str | None = None
    node_selector: NodeSelector | None = None
    all_nodes: bool | None = None
    """One of these three is set if none is on its slice."""
    binds_to_node: bool | None = None
    binding_conditions: tuple[str, ...] | None = None
    binding_failure_conditions: tuple[str, ...] | None = None
    gpu: DeviceGpu | None = None
    """Null for a device that costs no GPU, such as a channel or a NIC."""
    problem: str | None = None
    """What is not understood of it. It is then never allocated."""


class ResourceSlice(Listed):
    kind: Literal["ResourceSlice"] = "ResourceSlice"
    driver: str
    pool: str
    generation: int = 0
    slice_count: int = 1
    node: str | None = None
    node_selector: NodeSelector | None = None
    all_nodes: bool | None = None
    content: str = ""
    """A hash of all that a selector can see of its devices, in their order."""
    attributes: Attributes | None = None
    """Those that all its devices have in common, which then leave them out."""
    devices: tuple[Device, ...] = ()
    counters: CounterSets | None = None
    problem: str | None = None
    """Why it could not be read in full. Nothing is then allocated from its pool."""


class SelectorResult(Model):
    """Each of these selectors gave these verdicts on each of these slices."""

    selectors: tuple[str, ...]
    contents: tuple[str, ...]
    """The slices, by their `content`."""
    verdicts: Annotated[str, Field(pattern="^[01e]*$")]
    """One for each device: 1 for true, 0 for false, and e for an error."""
    error: str | None = None
    """The first of the errors, with the start of its expression."""


class SelectorResults(Listed):
    """The informer's own object, under any name. It never changes, and several may overlap.

    Both halves of a result's key are hashes, so it cannot be taken for that of another expression,
    or of another version of a device. A node with a slice that lacks a result takes no such claim.
    """

    kind: Literal["SelectorResults"] = "SelectorResults"
    results: tuple[SelectorResult, ...] = ()
    expressions: dict[str, str] | None = None
    """By selector id, beside its first results. `what-if` evaluates them on the slices it adds."""


class DeviceClass(Listed):
    kind: Literal["DeviceClass"] = "DeviceClass"
    selectors: tuple[str, ...] = ()
    extended_resource: str | None = None
    created_ms: int = 0
    """Of two classes with one extended resource, the later serves it."""
    has_config: bool = False
    problem: str | None = None
    """What is not understood of it. Its claims then stay unallocated."""


class DeviceTaintRule(Listed):
    """It taints the devices that match all that is set. One that selects nothing has no taint."""

    kind: Literal["DeviceTaintRule"] = "DeviceTaintRule"
    driver: str | None = None
    pool: str | None = None
    device: str | None = None
    device_class: str | None = None
    selectors: tuple[str, ...] = ()
    taint: Taint | None = None


class DeviceRequest(Model):
    """An `exactly` request, or one subrequest of a `firstAvailable`."""

    name: str
    """A subrequest's is `request/subrequest`."""
    device_class: str
    selectors: tuple[str, ...] = ()
    count: Annotated[Amount, Field(ge=1)] = 1
    all: bool | None = None
    """Allocation mode `All`, in the place of `count`."""
    admin_access: bool | None = None
    tolerations: tuple[Toleration, ...] | None = None
    capacity: dict[str, Amount] | None = None


class DeviceConstraint(Model):
    attribute: str
    """With its domain."""
    distinct: bool | None = None
    """True for `distinctAttribute`, and null for `matchAttribute`."""
    requests: tuple[str, ...] = ()
    """With none, it covers the whole claim."""


class ClaimSpec(Model):
    requests: tuple[Annotated[tuple[DeviceRequest, ...], Field(min_length=1)], ...] = ()
    """For each request, its alternatives in order. An `exactly` request has one."""
    constraints: tuple[DeviceConstraint, ...] = ()


class AllocatedDevice(Model):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None
    consumed: dict[str, Amount] | None = None
    """Set, even if empty, for a share of a `shareable` device. The binder adds the `shareID`."""
    binding_conditions: tuple[str, ...] | None = None
    binding_failure_conditions: tuple[str, ...] | None = None


class Allocation(Model):
    devices: tuple[AllocatedDevice, ...] = ()
    node_selector: NodeSelector | None = None
    """Null allows every node."""


class ResourceClaim(Namespaced):
    kind: Literal["ResourceClaim"] = "ResourceClaim"
    spec: ClaimSpec = ClaimSpec()
    allocation: Allocation | None = None
    """Whoever wrote it. It must be here even if the claim has a `problem`."""
    reserved_for: tuple[str, ...] = ()
    """The UIDs of its consumers."""
    owner_uid: str | None = None
    """Of its controller."""
    extended: bool | None = None
    """A scheduler made it for the extended resources of the pod that owns it."""
    awaited: str | None = None
    """The first of its devices' binding conditions that is not true yet."""
    failed: str | None = None
    """The first of their binding failure conditions that is true."""
    terminating: bool = False
    problem: str | None = None
    """What is not understood of it. Its pods then stay pending."""


class PodClaim(Model):
    """An entry of a pod's `spec.resourceClaims`, unless its status says that it needs no claim."""

    entry: str
    claim: str | None = None
    """Null until the claim has been made from its template."""
    generated: bool | None = None
    """It is from a template, and counts only if this very pod owns it."""


class ClaimAllocation(Allocation):
    """What one of a pod's claims is to hold once the pod is bound. It may hold that already."""

    claim: str
    uid: str | None = None
    """Null for the claim that the binder creates for the pod's extended resources."""
    classes: dict[str, str] | None = None
    """For that claim, the class of each resource. Its devices' `request` is the resource's name."""
    replaces: bool | None = None
    """It has another allocation, which no other pod reserves. That is cleared first."""
    paid_by_another: bool | None = None
    """It is shared, and is in the charge of another of its pods."""


class ClaimNeed(Model):
    spec: ClaimSpec
    """Each request's selectors begin with those of its class."""
    key: str | None = None
    """Null if it is unallocated and the pod's alone, so that its name makes no difference."""
    counted: bool = True
    """In its queue's demand, a shared claim counts for only one of its pods."""


class DeviceNeeds(Model):
    """What a pod asks of DRA. The ledger works this out from its claims; no record has it."""

    claims: tuple[ClaimNeed, ...] = ()
    extended: tuple[DeviceRequest, ...] = ()
    """Each is named for a resource, and counts on the nodes that do not advertise that."""
    whole_gpu_milli: int = 0
    """The least that its claims take in whole cards."""
    counted_gpu_milli: int = 0
    most_gpu_milli: int = 0
    """The most that those which are `counted` could cost, and that all could."""
