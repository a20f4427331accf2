"""What a cluster's administrators set up for sharing it."""

from typing import Literal

from pydantic import Field

from headrace_schemas.base import Amount, Model
from headrace_schemas.identity import Listed
from headrace_schemas.rules import Selector

Period = Literal["day", "week", "month", "quarter", "year"]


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


class ModelAllowance(Model):
    """In thousandths of a GPU, of all the models that match, together."""

    pattern: str
    """`*` matches anything, and case does not count."""
    quota: Amount | Literal[-1] | None = None
    """-1 is unlimited. Null leaves it to the Queue's quota."""
    limit: Amount | None = None


class Budget(Model):
    gpu_hours_milli: Amount
    per: Period
    """Of the calendar, in UTC."""


class QueuePolicy(Listed):
    """For the Queue of the same name, and for those below it. From format 2."""

    kind: Literal["QueuePolicy"] = "QueuePolicy"
    namespaces: tuple[str, ...] | None = None
    namespace_selector: Selector | None = None
    """A namespace may use the queue if either admits it, or if both are null."""
    paused: bool = False
    models: tuple[ModelAllowance, ...] = ()
    limits: dict[str, Amount] = Field(default_factory=dict)
    """By resource, in the units of a pod's `requests`."""
    budget: Budget | None = None
    order: Literal["fifo"] | None = None
    """Null is the order with the least waiting."""
    problem: str | None = None
    """Why it could not be read in full. The jobs of its queues then stay pending."""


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
