"""Rows of the tables. Each `offset` is that of the last log record that changed the row."""

from typing import Literal

from headrace_schemas.base import Model
from headrace_schemas.decisions import Reason
from headrace_schemas.rules import Taint

Stage = Literal["pending", "reserved", "bound", "terminating", "finished", "foreign"]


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


class JobRow(Model):
    """Pods that are scheduled as one. A pod outside any group is a job by itself."""

    version: Literal[1] = 1
    offset: int
    namespace: str
    name: str
    queue: str
    priority: int
    pods: tuple[PodRow, ...]


class Share(Model):
    """GPUs, millicores and bytes."""

    gpu: float
    cpu: int
    memory: int


class QueueRow(Model):
    version: Literal[1] = 1
    offset: int
    name: str
    fair_share: Share
    allocated: Share
    request: Share
