"""Rows of the tables. Each `offset` is that of the last log record that changed the row."""

from typing import Literal

from headrace_schemas.base import Model
from headrace_schemas.decisions import Reason
from headrace_schemas.devices import Dialect, Geometry, MigInstance, Portion, Slice
from headrace_schemas.forecasts import Forecast
from headrace_schemas.queues import Period
from headrace_schemas.rules import Selector, Taint

Stage = Literal["pending", "waiting", "reserved", "bound", "terminating", "finished", "foreign"]


class CardRow(Model):
    index: int
    id: str | None = None
    model: str | None = None
    memory_mib: int | None = None
    cores: int | None = None
    slots: int | None = None
    numa: int | None = None
    fault: str | None = None
    milli: int | None = None
    """For a replica or an instance, the part of a GPU that it is."""
    used_milli: int
    """Of whichever is the fuller, its memory or its cores."""
    used_memory_mib: int | None = None
    used_cores: int | None = None
    used_slots: int | None = None
    slices: tuple[Slice, ...] | None = None
    """Its present geometry, as the node's agent reports it."""
    instances: tuple[MigInstance, ...] | None = None
    """In HAMi's MIG mode, those that pods have, by position."""
    wanted: Geometry | None = None
    """The geometry that it is being cut into."""
    device: str | None = None
    """For a GPU that a DRA driver publishes, the name of its largest device."""
    claims: dict[str, tuple[str, ...]] | None = None
    """By `namespace/name`, the ResourceClaims that have it or parts of it, with their devices."""
    pods: tuple[str, ...]
    """Pods with slices are the node's only, since the kubelet picks their card."""


class DeviceCount(Model):
    driver: str
    count: int
    used: int


class NodeRow(Model):
    version: Literal[1] = 1
    offset: int
    name: str
    ready: bool
    cordoned: bool
    problem: str | None = None
    dialect: Dialect | None = None
    gpu_problem: str | None = None
    """Why its GPUs are out of use, or cannot be cut anew for now."""
    cordon_problem: str | None = None
    """Why a GPU that its annotation cordons may still be given to pods."""
    models: tuple[str, ...] | None = None
    """Of its GPUs, as quotas name them."""
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    allocatable: dict[str, int]
    used: dict[str, int]
    cards: tuple[CardRow, ...]
    devices: tuple[DeviceCount, ...] | None = None
    """Its DRA devices that are no GPUs, such as channels and NICs."""
    beyond_cards_milli: int | None = None
    """What its pods have besides, in thousandths of a card, when it has lost cards under them."""
    pods: tuple[str, ...]
    """The `namespace/name` of each pod that holds room here, whoever placed it."""
    held_for: tuple[str, ...] = ()
    """The pods for which room is held here. `used` leaves them out."""
    omitted: dict[str, int] | None = None
    """In a row that would be too large for its table: by field, how many entries were left out."""


class PodRow(Model):
    name: str
    uid: str
    stage: Stage
    node: str | None = None
    cards: tuple[int, ...] = ()
    portions: tuple[Portion, ...] | None = None
    claims: dict[str, tuple[str, ...]] | None = None
    """Once it has a place, the devices of each of its ResourceClaims."""
    gpu_milli: int = 0
    """What it costs its queue, over all its cards. An estimate until it has a place."""
    requests: dict[str, int]
    reason: Reason | None = None
    message: str | None = None
    blocking_queue: str | None = None
    """The queue whose limit or quota keeps it pending."""
    count: int | None = None
    """Set if the entry is the sum of this many pods, in a row too large to list them all.

    They share `stage` and `reason`. `name`, `uid` and any `node` are `*`.
    """


class Share(Model):
    """GPUs, millicores and bytes. Where a figure may be unlimited, that is -1."""

    gpu: float
    cpu: int
    memory: int


class Ratios(Model):
    gpu: float
    cpu: float
    memory: float


class JobRow(Model):
    """Pods that are scheduled as one. A pod outside any group is a job by itself."""

    version: Literal[1] = 1
    offset: int
    namespace: str
    name: str
    group: str | None = None
    """The collection of the PodGroup that defines it, if one does."""
    queue: str
    priority: int
    preemptible: bool
    min_member: int
    started_ms: int | None = None
    stale_since_ms: int | None = None
    allocated: Share
    request: Share
    pods: tuple[PodRow, ...]
    forecast: Forecast | None = None
    """The latest that was logged, while any of its pods waits."""


class ModelRow(Model):
    """In GPUs, of all the models that one pattern of a QueuePolicy matches."""

    quota: float | None = None
    """-1 is unlimited. Null leaves it to the Queue's quota."""
    limit: float | None = None
    fair_share: float
    allocated: float
    non_preemptible: float


class LimitRow(Model):
    """In the units of a pod's `requests`."""

    limit: int
    allocated: int


class BudgetRow(Model):
    """In GPU-hours, with those of the queues below."""

    gpu_hours: float
    per: Period
    spent: float
    left: float
    renews_ms: int
    standing: Literal["ok", "low", "spent"]
    """`low` from 80% on."""


class QueueRow(Model):
    version: Literal[1] = 1
    offset: int
    name: str
    display_name: str | None = None
    parent: str | None = None
    children: tuple[str, ...] = ()
    priority: int
    implicit: bool = False
    """It stands in for Queue objects in a cluster that has none."""
    problem: str | None = None
    """Why it is outside the tree. Its jobs stay pending, and its shares are zero."""
    deserved: Share
    limit: Share
    over_quota_weight: Ratios
    fair_share: Share
    allocated: Share
    allocated_by_model: dict[str, float] | None = None
    """The GPUs of `allocated` whose model is known."""
    non_preemptible: Share
    request: Share
    requestable: Share
    allocatable: Share
    usage: Ratios
    """Past use, as a part of the cluster's capacity over the same time."""
    dominant_share: float
    paused: bool | None = None
    policy_problem: str | None = None
    """These two may come from the QueuePolicy of a queue above it. The rest are its own."""
    namespaces: tuple[str, ...] | None = None
    namespace_selector: Selector | None = None
    models: dict[str, ModelRow] | None = None
    resources: dict[str, LimitRow] | None = None
    budget: BudgetRow | None = None
    omitted: dict[str, int] | None = None
    """In a row that would be too large for its table: by field, how many entries were left out."""
