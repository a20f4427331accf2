"""What a cluster's administrators set up for sharing it."""

from typing import Literal

from headrace_schemas.base import Amount, Model
from headrace_schemas.identity import Listed


class Allowance(Model):
    """In thousandths of a GPU, millicores or bytes. -1 is unlimited."""

    quota: Amount | Literal[-1] = 0
    limit: Amount | Literal[-1] | None = None
    """Null allows nothing. From format 2 it is only that of a queue that names no GPUs."""
    weight_milli: Amount = 0


class Queue(Listed):
    kind: Literal["Queue"] = "Queue"
    created_ms: int = 0
    display_name: str | None = None
    parent: str | None = None
    priority: int = 100
    gpu: Allowance = Allowance()
    cpu: Allowance = Allowance()
    memory: Allowance = Allowance()
    preempt_min_runtime_ms: Amount | None = None
    reclaim_min_runtime_ms: Amount | None = None
    pool: str | None = None
    problem: str | None = None
    """Why the queue could not be read in full. Its jobs then stay pending."""


class PriorityClass(Listed):
    kind: Literal["PriorityClass"] = "PriorityClass"
    value: int
    global_default: bool = False
    preempts: bool = True
    """False for `preemptionPolicy: Never`: its jobs evict nobody."""


class Topology(Listed):
    kind: Literal["Topology"] = "Topology"
    levels: tuple[str, ...]
    """Node labels, widest first."""
    aliases: dict[str, str] | None = None
    """Other names for those labels."""
