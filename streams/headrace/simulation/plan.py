"""What one cycle would do with a set of objects."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from pydantic import Field

from headrace.clock import timestamp
from headrace.core.ledger.nodes import NodeState
from headrace.core.ledger.pods import PodState
from headrace.core.message_texts import profile_name, yield_wording
from headrace.core.next_job_status import NextJobStatus, next_job_statuses
from headrace.core.projections.device_use import card_parts, claims_of
from headrace.core.reservation_status import ReservationStatus, reservation_statuses
from headrace.core.state import ClusterState
from headrace.core.table_rows import queue_rows
from headrace.simulation.cluster import Simulation
from headrace.simulation.forecasts import forecast, in_words
from headrace_schemas.base import Model
from headrace_schemas.commands import PartitionNode
from headrace_schemas.decisions import Reason
from headrace_schemas.devices import WHOLE_CARD_CORES, WHOLE_CARD_MILLI, Card, MigInstance
from headrace_schemas.events import Policy
from headrace_schemas.forecasts import Forecast, NoBasis
from headrace_schemas.objects import AnyObject
from headrace_schemas.rows import QueueRow

Outcome = Literal["running", "bind", "wait", "evict", "move", "pending", "ignored"]

_DIVIDED = ("fair_share", "allocatable", "request", "requestable")


class Device(Model):
    index: int
    id: str | None
    memory_mib: int | None
    cores: int
    """Percent of the card."""
    container: int | None = None
    """Its position among the containers that ask for GPUs, where the agent is told that."""
    instance: MigInstance | None = Field(None, exclude_if=lambda instance: instance is None)
    """In HAMi's MIG mode."""
    device: str | None = Field(None, exclude_if=lambda name: name is None)
    """Its name, if a ResourceClaim has it."""


class PodPlan(Model):
    outcome: Outcome
    node: str | None = None
    leaves: str | None = None
    """The node that it is evicted from."""
    devices: tuple[Device, ...] | None = None
    slices: dict[str, int] | None = None
    """By resource. The kubelet picks their cards."""
    claims: dict[str, tuple[str, ...]] | None = None
    """The names of the devices of each ResourceClaim. Those that are GPUs are in `devices` too."""
    gpus: float | None = None
    """What it costs its queue."""
    reason: Reason | None = None
    message: str | None = None
    position: int | None = None
    """From 1, in its queue's serving order."""
    expected_start: str | None = None
    earliest_start: str | None = None
    latest_start: str | None = None
    """Four starts in five are meant to fall between these two."""
    no_basis: NoBasis | None = None
    forecast: str | None = None
    """All that in words."""

    def document(self) -> dict[str, object]:
        """Without what does not apply. A pending pod says even that it has no expected start."""
        kept = ("position", "expected_start") if self.outcome == "pending" else ()
        fields = self.model_dump().items()
        return {name: value for name, value in fields if value is not None or name in kept}


class Plan(Model):
    pods: dict[str, PodPlan]
    queues: dict[str, QueueRow]
    partitions: dict[str, dict[int, dict[str, int]]]
    reservations: dict[str, ReservationStatus]
    next_jobs: dict[str, NextJobStatus]


def make_plan(objects: Sequence[AnyObject], policy: Policy, now_ms: int) -> Plan:
    simulation = Simulation(policy, now_ms)
    simulation.create(objects)
    state = simulation.state
    _count_time_run(state)
    # A cycle divides the shares before it acts.
    shares = queue_rows(state)
    simulation.cycle(whole=True)
    pods = {key: _pod_plan(state, pod) for key, pod in state.pods.items()}
    queues = {name: _as_divided(row, shares[name]) for name, row in queue_rows(state).items()}
    partitions = _partitions(state)
    reservations, next_jobs = reservation_statuses(state), next_job_statuses(state)
    # Last, since it uses the state up.
    for key, found in forecast(state, resubmits=False).pods.items():
        pods[key] = _with_forecast(pods[key], found)
    return Plan(
        pods=pods,
        queues=queues,
        partitions=partitions,
        reservations=reservations,
        next_jobs=next_jobs,
    )


def _count_time_run(state: ClusterState) -> None:
    """Manifests have no history, so the running pods are all that can have spent a budget."""
    for pod in state.pods.values() if state.catalog.queue_policies else ():
        if pod.job and pod.node and pod.started_ms:
            queue, queues = pod.job.spec.queue, state.catalog.queues
            state.spending.count_earlier(queue, pod.charge.gpu, pod.started_ms, queues)
    state.settle_budgets()


def _as_divided(row: QueueRow, first: QueueRow) -> QueueRow:
    models = row.models and {
        pattern: each.model_copy(update={"fair_share": (first.models or {})[pattern].fair_share})
        for pattern, each in row.models.items()
    }
    shares = {figure: getattr(first, figure) for figure in _DIVIDED}
    return row.model_copy(update=shares | {"models": models})


def _with_forecast(pod: PodPlan, found: Forecast) -> PodPlan:
    times = {
        "expected_start": found.expected_ms,
        "earliest_start": found.earliest_ms,
        "latest_start": found.latest_ms,
    }
    fields = {"position": found.position, "no_basis": found.no_basis, "forecast": in_words(found)}
    spelled = {name: timestamp(time_ms) for name, time_ms in times.items() if time_ms is not None}
    return pod.model_copy(update=fields | spelled)


def _partitions(state: ClusterState) -> dict[str, dict[int, dict[str, int]]]:
    return {
        command.node: {
            index: {profile_name(resource): count for resource, count in geometry.items()}
            for index, geometry in enumerate(command.cards)
        }
        for command in state.open_commands()
        if isinstance(command, PartitionNode)
    }


def _pod_plan(state: ClusterState, pod: PodState) -> PodPlan:
    told = pod.report.command if pod.report else None
    if pod.eviction:
        replacement = state.replacements.get(pod.replacement_key)
        placed = _placed(state, replacement, "move") if replacement else PodPlan(outcome="evict")
        return placed.model_copy(update={"message": pod.eviction.message, "leaves": pod.node})
    if pod.node is not None:
        placed = _placed(
            state, pod, "wait" if pod.nominated else "bind" if pod.command else "running"
        )
        ignored = state.grouping_of(pod).ignored() if pod.job else None
        warning = yield_wording(pod.yields_to or (), state.catalog.reservations)
        message = ". ".join(filter(None, (told.message if told else None, warning, ignored)))
        return placed.model_copy(update={"message": message or None})
    if told:
        return PodPlan(outcome="pending", reason=told.reason, message=told.message)
    if pod.stage == "pending":
        message = "It came to fit after it was tried in this cycle, so the next one can place it"
        return PodPlan(outcome="pending", reason="WaitingForRoom", message=message)
    if pod.stage == "foreign":
        return PodPlan(outcome="ignored", message=f"Its schedulerName is {pod.scheduler_name}")
    return PodPlan(outcome="ignored", message=f"It is {pod.stage}")


def _placed(state: ClusterState, pod: PodState, outcome: Outcome) -> PodPlan:
    node = state.nodes[pod.node or ""]
    return PodPlan(
        outcome=outcome,
        node=pod.node,
        devices=(*_devices(pod, dict(enumerate(node.cards))), *_claimed_gpus(pod, node)),
        claims=claims_of(pod),
        slices={profile_name(each.resource): each.count for each in pod.shape.slices} or None,
        gpus=pod.charge.gpu / WHOLE_CARD_MILLI,
    )


def _claimed_gpus(pod: PodState, node: NodeState) -> Iterator[Device]:
    results = [each for held in pod.allocation.claims for each in held.allocation.devices]
    for index, device, milli in card_parts(node, results) if results else ():
        gpu = device.object.gpu
        assert gpu is not None
        yield Device(
            index=index,
            id=gpu.card,
            device=device.object.name,
            memory_mib=gpu.memory_mib and gpu.memory_mib * milli // gpu.milli,
            cores=WHOLE_CARD_CORES * milli // WHOLE_CARD_MILLI,
        )


def _devices(pod: PodState, cards: Mapping[int, Card]) -> Iterator[Device]:
    for portion in pod.allocation.portions or ():
        if portion.card is not None:
            yield Device(
                index=portion.card,
                id=portion.card_id,
                memory_mib=portion.memory_mib,
                cores=portion.cores,
                container=portion.container,
                instance=portion.instance,
            )
    for index in () if pod.allocation.portions else pod.cards:
        card = cards.get(index, Card())
        milli = (
            pod.allocation.charge // len(pod.cards)
            if pod.allocation.loads
            else pod.allocation.milli
        )
        memory_mib = card.memory_mib and card.memory_mib * milli // WHOLE_CARD_MILLI
        yield Device(
            index=index,
            id=card.id,
            memory_mib=pod.shape.card_mib or memory_mib,
            cores=WHOLE_CARD_CORES * milli // WHOLE_CARD_MILLI,
        )
