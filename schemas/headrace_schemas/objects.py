"""Kubernetes objects, cut down to what scheduling needs.

Resource amounts are keyed by their Kubernetes names: `cpu` is in millicores, and the rest are in
bytes or plain counts. `nvidia.com/gpu` is never among them: nodes have `cards`, and pods ask for
`gpus`. Slices and TKE's resources are, since the kubelet counts them like any other.
"""

from typing import Annotated, Literal

from pydantic import Field

from headrace_schemas.base import Amount, Model
from headrace_schemas.devices import (
    MAX_CARDS_PER_NODE,
    Card,
    Dialect,
    GpuRequest,
    Milli,
    Partitioning,
    Portion,
    Slice,
    UnhealthyDevices,
)
from headrace_schemas.dra import (
    DeviceClass,
    DeviceNeeds,
    DeviceTaintRule,
    PodClaim,
    ResourceClaim,
    ResourceSlice,
    SelectorResults,
)
from headrace_schemas.groups import DisruptionBudget, Membership, PodGroup, Workload
from headrace_schemas.identity import Listed, Namespaced
from headrace_schemas.queues import PriorityClass, Queue, QueuePolicy, Topology
from headrace_schemas.reservations import NextJob, Reservation
from headrace_schemas.rules import HostPort, NodeRules, NodeSelector, PodRules, Selector, Taint

# The name of a collection: `Listed.collection`.
Kind = str
Phase = Literal["Pending", "Running", "Succeeded", "Failed", "Unknown"]


class Node(Listed):
    kind: Literal["Node"] = "Node"
    labels: dict[str, str] = Field(default_factory=dict)
    allocatable: dict[str, Amount] = Field(default_factory=dict)
    cards: Annotated[tuple[Card, ...], Field(max_length=MAX_CARDS_PER_NODE)] = ()
    dialect: Dialect | None = None
    slice_milli: dict[str, Milli] | None = None
    """By resource, the part of a GPU that a slice costs. An MPS slice goes by its memory."""
    single_replicas: bool | None = None
    """Its plugin fails a container that asks for several renamed replicas, as it does with MPS."""
    partitioning: Partitioning | None = None
    gpu_slots: Amount | None = None
    """The kubelet's `nvidia.com/gpu`, if that is less than the slots of its cards."""
    unhealthy: UnhealthyDevices | None = None
    unsupported_gpus: tuple[str, ...] | None = None
    """GPU resources that it advertises, but that cannot be had beside its `dialect`."""
    gpu_problem: str | None = None
    """Why its GPUs could not be read. It then has none, but takes other pods."""
    gpu_model: str | None = None
    """Of its slices, if it has no cards to tell."""
    cordoned_gpus: tuple[str, ...] | None = None
    """Indexes, ids or DRA devices' names, from its annotation. Such a card has a `fault` too."""
    cordon_problem: str | None = None
    """Why some of those may still be given to pods."""
    taints: tuple[Taint, ...] = ()
    cordoned: bool = False
    ready: bool = True
    pool: str | None = None
    """Null is the default pool."""
    problem: str | None = None
    """Why the node could not be read in full. It then takes no pods."""


class ClaimUse(Model):
    name: str
    ephemeral: bool = False
    """An ephemeral volume's claim counts only if this very pod owns it."""


class InlineDisk(Model):
    """A disk that a pod names itself, without a claim."""

    handle: str
    driver: str | None = None
    """The CSI driver against whose attach limit it counts."""
    exclusive: bool = False
    """No other pod of the node may name it."""


class Obstacle(Model):
    """Something in the pod itself that keeps it pending, whatever the cluster holds."""

    reason: Literal["Unsupported", "Malformed", "ClaimNotReady"]
    """Only the ledger sets `ClaimNotReady`."""
    detail: str


class Needs(Model):
    """Everything that a pod asks of its place. Replicas have equal needs."""

    requests: dict[str, Amount] = Field(default_factory=dict)
    """Summed as Kubernetes does, without zeros and without the pod's own slot in `pods`."""
    gpus: GpuRequest | None = None
    slices: tuple[Slice, ...] | None = None
    """Those of its `requests` that are slices of a GPU."""
    node_rules: NodeRules | None = None
    pod_rules: PodRules | None = None
    host_ports: tuple[HostPort, ...] | None = None
    claims: tuple[ClaimUse, ...] | None = None
    disks: tuple[InlineDisk, ...] | None = None
    gates: tuple[str, ...] | None = None
    obstacle: Obstacle | None = None
    devices: DeviceNeeds | None = None
    """Only the ledger sets it."""


class Pod(Namespaced):
    kind: Literal["Pod"] = "Pod"
    resource_version: str = ""
    """As of the last change that was logged; the API server's may be later."""
    created_ms: int = 0
    labels: dict[str, str] = Field(default_factory=dict)
    scheduler_name: str
    priority: int = 0
    phase: Phase = "Pending"
    terminating: bool = False
    deletion_ms: int | None = None
    """Its `deletionTimestamp`: when it should be gone."""
    grace_ms: int | None = None
    """Its `deletionGracePeriodSeconds`."""
    node: str | None = None
    nominated_node: str | None = None
    """The `status.nominatedNodeName` of another scheduler's pending pod."""
    started_ms: int | None = None
    needs: Needs = Needs()
    resource_claims: tuple[PodClaim, ...] | None = None
    """Apart from its `needs`, since replicas have claims of different names."""
    extended_claim: str | None = None
    """The claim in its `status.extendedResourceClaimStatus`."""
    membership: Membership | None = None
    portions: tuple[Portion, ...] | None = None
    """What its annotations say that it has on its node, by container, without those that ended."""
    unverified: bool | None = None
    """It is a bound fraction of which no binder left a record.

    It holds and costs no GPU until a reservation pod of its node has been seen for each portion.
    """
    yields_to: tuple[str, ...] | None = None
    """As the binder annotated it. That counts only for a pod that is first seen on its node."""


class Namespace(Listed):
    kind: Literal["Namespace"] = "Namespace"
    labels: dict[str, str] = Field(default_factory=dict)


class VolumeClaim(Namespaced):
    """A PersistentVolumeClaim."""

    kind: Literal["VolumeClaim"] = "VolumeClaim"
    storage_class: str = ""
    attributes_class: str = ""
    size_bytes: Amount = 0
    access_modes: tuple[str, ...] = ()
    volume_mode: str = "Filesystem"
    selector: Selector = ()
    volume: str | None = None
    bound: bool = False
    """The volume controller has finished binding it to `volume`."""
    lost: bool = False
    terminating: bool = False
    selected_node: str | None = None
    owner_uid: str | None = None
    problem: str | None = None
    """Why the claim could not be read in full. Its pods then stay pending."""


class Volume(Listed):
    """A PersistentVolume."""

    kind: Literal["Volume"] = "Volume"
    labels: dict[str, str] = Field(default_factory=dict)
    storage_class: str = ""
    attributes_class: str = ""
    size_bytes: Amount = 0
    access_modes: tuple[str, ...] = ()
    volume_mode: str = "Filesystem"
    affinity: NodeSelector | None = None
    """Null allows every node."""
    zones: tuple[NodeSelector, ...] = ()
    """One selector for each zone or region label; all must match once the volume is bound."""
    available: bool = False
    terminating: bool = False
    claim: str | None = None
    """The `namespace/name` of the claim that it is kept for."""
    claim_uid: str | None = None
    driver: str | None = None
    """The CSI driver that attaches it, and knows it by `handle`."""
    handle: str | None = None


class StorageClass(Listed):
    kind: Literal["StorageClass"] = "StorageClass"
    waits_for_consumer: bool = False
    provisions: bool = True
    topologies: NodeSelector | None = None
    """Where it can provision. Null allows every node."""
    provisioner: str | None = None
    migrated_to: str | None = None
    """The CSI driver that has taken over from an in-tree provisioner."""


class CSINode(Listed):
    """It has the name of its node."""

    kind: Literal["CSINode"] = "CSINode"
    attach_limits: dict[str, Amount] = Field(default_factory=dict)
    """By driver. One that is not here has no limit."""
    problem: str | None = None
    """Why it could not be read in full. Its node then takes no more CSI volumes."""


class CSIDriver(Listed):
    kind: Literal["CSIDriver"] = "CSIDriver"
    publishes_capacity: bool = False
    """If so, it provisions only where a `CSIStorageCapacity` says that it can."""


class CSIStorageCapacity(Namespaced):
    kind: Literal["CSIStorageCapacity"] = "CSIStorageCapacity"
    storage_class: str = ""
    topology: Selector | None = None
    """Null is no node."""
    largest_bytes: Amount = 0
    """Its `maximumVolumeSize`, or else its `capacity`."""


class VolumeAttachment(Listed):
    kind: Literal["VolumeAttachment"] = "VolumeAttachment"
    node: str
    driver: str
    volume: str | None = None
    """Null for an inline disk."""


AnyObject = (
    Node
    | Pod
    | Namespace
    | VolumeClaim
    | Volume
    | StorageClass
    | CSINode
    | CSIDriver
    | CSIStorageCapacity
    | VolumeAttachment
    | ResourceSlice
    | DeviceClass
    | DeviceTaintRule
    | ResourceClaim
    | SelectorResults
    | Queue
    | QueuePolicy
    | Reservation
    | NextJob
    | PriorityClass
    | Topology
    | PodGroup
    | Workload
    | DisruptionBudget
)
