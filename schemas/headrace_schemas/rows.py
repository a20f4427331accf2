"""Rows of the tables. Each `offset` is that of the last log record that changed the row."""

from typing import Literal

from headrace_schemas.base import Model
from headrace_schemas.decisions import Reason
from headrace_schemas.rules import Taint

Stage = Literal["pending", "waiting", "reserved", "bound", "terminating", "finished", "foreign"]


class CardRow(Model):
    index: int
    id: str | None = None
    model: str | None = None
    memory_mib: int | None = None
    used_milli: int
    pods: tuple[str, ...]


class NodeRow(Model):
    version: Literal[1] = 1
    offset: int
    name: str
    ready: bool
    cordoned: bool
    problem: str | None = None
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    allocatable: dict[str, int]
    used: dict[str, int]
    cards: tuple[CardRow, ...]
    pods: tuple[str, ...]
    """The `namespace/name` of each pod that holds room here, whoever placed it."""
    held_for: tuple[str, ...] = ()
    """The pods for which room is held here. `used` leaves them out."""


class PodRow(Model):
    name: str
    uid: str
    stage: Stage
    node: str | None = None
    cards: tuple[int, ...] = ()
    gpu_milli: int = 0
    """Over all its cards."""
    requests: dict[str, int]
    reason: Reason | None = None
    message: str | None = None
    blocking_queue: str | None = None
    """The queue whose limit or quota keeps it pending."""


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
    non_preemptible: Share
    request: Share
    requestable: Share
    allocatable: Share
    usage: Ratios
    """Past use, as a part of the cluster's capacity over the same time."""
    dominant_share: float
