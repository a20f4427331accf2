"""What one cycle would do with a set of objects."""

from collections.abc import Sequence
from typing import Literal

from headrace.core.pods import PodState
from headrace.core.rows import queue_rows
from headrace.core.state import ClusterState
from headrace.simulation.cluster import Simulation
from headrace_schemas.base import Model
from headrace_schemas.decisions import Reason
from headrace_schemas.events import Policy
from headrace_schemas.objects import WHOLE_CARD_MILLI, AnyObject, Card
from headrace_schemas.rows import QueueRow

Outcome = Literal["running", "bind", "pending", "ignored"]


class Device(Model):
    index: int
    id: str | None
    memory_mib: int | None
    cores: int
    """Percent of the card."""


class PodPlan(Model):
    outcome: Outcome
    node: str | None = None
    devices: tuple[Device, ...] | None = None
    reason: Reason | None = None
    message: str | None = None


class Plan(Model):
    pods: dict[str, PodPlan]
    queues: dict[str, QueueRow]
    partitions: dict[str, dict[int, dict[str, int]]]


def make_plan(objects: Sequence[AnyObject], policy: Policy, now_ms: int) -> Plan:
    simulation = Simulation(policy, now_ms)
    simulation.create(objects)
    simulation.reserve()
    state = simulation.state
    pods = {key: _pod_plan(state, pod) for key, pod in state.pods.items()}
    return Plan(pods=pods, queues=queue_rows(state), partitions={})


def _pod_plan(state: ClusterState, pod: PodState) -> PodPlan:
    if pod.node is not None:
        node = state.ledger.nodes[pod.node].node
        cards = node.cards if node else ()
        devices = tuple(
            _device(index, cards[index] if index < len(cards) else Card(), pod.shape.card_milli)
            for index in pod.cards
        )
        return PodPlan(outcome="bind" if pod.command else "running", node=pod.node, devices=devices)
    if pod.report:
        told = pod.report.command
        return PodPlan(outcome="pending", reason=told.reason, message=told.message)
    if pod.stage == "foreign":
        return PodPlan(outcome="ignored", message=f"Its schedulerName is {pod.scheduler_name}")
    return PodPlan(outcome="ignored", message=f"It is {pod.stage}")


def _device(index: int, card: Card, milli: int) -> Device:
    return Device(
        index=index,
        id=card.id,
        memory_mib=card.memory_mib and card.memory_mib * milli // WHOLE_CARD_MILLI,
        cores=100 * milli // WHOLE_CARD_MILLI,
    )
