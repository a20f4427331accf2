"""How a node's partitioning advances: a plan is made, and is then shown, fails or lapses."""

from collections import Counter

from headrace.core.ledger.devices.partitioning import reported_in_use
from headrace.core.ledger.devices.slices import needs_repartition
from headrace.core.ledger.nodes import NodeState
from headrace.core.ledger.pods import PodState, next_backoff
from headrace.core.state import ClusterState
from headrace_schemas.commands import CommandId, PartitionNode
from headrace_schemas.decisions import Partition
from headrace_schemas.events import PartitionFailed, PartitionSucceeded
from headrace_schemas.objects import Node

PARTITION_LIFETIME_MS = 5 * 60_000
FIRST_REST_MS = 2 * 60_000


def may_begin(state: ClusterState, step: Partition, basis_offset: int) -> bool:
    host = state.nodes.get(step.node)
    return bool(
        host
        and host.node
        and host.node.uid == step.uid
        and host.described_at <= basis_offset
        and host.partitioning
        and host.partitioning.wanted is None
        and len(step.cards) == host.card_count
    )


def begin(state: ClusterState, step: Partition, command_id: CommandId) -> PartitionNode:
    host = state.nodes[step.node]
    assert host.partitioning is not None
    command = PartitionNode(
        id=command_id,
        node=step.node,
        uid=step.uid,
        dialect="nos-mps" if host.dialect == "nos-mps" else "nos-mig",
        cards=step.cards,
        previous=host.partitioning.present,
        expires_ms=state.now_ms + PARTITION_LIFETIME_MS,
    )
    host.partitioning.wanted, host.partitioning.answered = command, False
    _changed(state, host)
    return command


def note_description(state: ClusterState, host: NodeState, before: Node | None) -> None:
    """Call once the host has its new description, or none."""
    partitioning, node = host.partitioning, host.node
    if partitioning and node:
        reported = reported_in_use(node.cards)
        if before is None or before.partitioning is None or before.uid != node.uid:
            partitioning.wanted = None
            partitioning.unclaimed = dict(reported - _slices_of(host, running_only=False))
        else:
            # Later use is by pods that the log shows. A report lags behind them as they end.
            unexplained = reported - _slices_of(host, running_only=True)
            partitioning.unclaimed = dict(Counter(partitioning.unclaimed) & unexplained)
            if partitioning.report_due_ms is not None and before.cards != node.cards:
                partitioning.report_due_ms = (
                    state.now_ms + PARTITION_LIFETIME_MS if _lags(host) else None
                )
        if (
            partitioning.wanted
            and partitioning.steady
            and partitioning.present == partitioning.wanted.cards
        ):
            partitioning.wanted = partitioning.setback = None
    _index(state, host)


def note_arrival(host: NodeState, pod: PodState) -> None:
    """It came already bound, so it may be who uses the slices that nobody was known to."""
    if host.partitioning and host.partitioning.unclaimed:
        its = Counter({each.resource: each.count for each in pod.shape.slices})
        host.partitioning.unclaimed = dict(Counter(host.partitioning.unclaimed) - its)


def note_departure(state: ClusterState, pod: PodState) -> None:
    """Call before it gives up its place."""
    host = state.nodes[pod.node] if pod.shape.slices and pod.node and not pod.nominated else None
    if host and host.partitioning and host.partitioning.report_due_ms is None:
        host.partitioning.report_due_ms = state.now_ms + PARTITION_LIFETIME_MS
        _index(state, host)


def apply_outcome(
    state: ClusterState, outcome: PartitionSucceeded | PartitionFailed, time_ms: int
) -> None:
    host = state.partitioning.get(outcome.node)
    partitioning = host and host.partitioning
    if not (
        host and partitioning and partitioning.wanted and partitioning.wanted.id == outcome.command
    ):
        return
    if isinstance(outcome, PartitionSucceeded):
        # The informer may be behind the binder, and its last geometry must not be bound to.
        partitioning.answered = True
    else:
        partitioning.setback = next_backoff(
            partitioning.setback, host.name, outcome.cause, time_ms, FIRST_REST_MS
        )
        partitioning.wanted, partitioning.resting = None, True
    _changed(state, host)


def pass_time(state: ClusterState) -> None:
    for host in list(state.partitioning.values()):
        partitioning = host.partitioning
        assert partitioning is not None
        if (
            partitioning.wanted
            and partitioning.answered
            and state.now_ms > partitioning.wanted.expires_ms
        ):
            partitioning.wanted = None
        elif (
            partitioning.resting
            and partitioning.setback
            and state.now_ms >= partitioning.setback.retry_ms
        ):
            partitioning.resting = False
        elif partitioning.report_due_ms is not None and state.now_ms > partitioning.report_due_ms:
            if lagging := _lags(host):
                if not needs_repartition(host):
                    continue
                # The agent is stuck. Pods that wait for these slices to be free go elsewhere.
                partitioning.unclaimed = dict(Counter(partitioning.unclaimed) + lagging)
            partitioning.report_due_ms = None
        else:
            continue
        _changed(state, host)


def _lags(host: NodeState) -> Counter[str]:
    """The slices that are reported in use by pods that have ended."""
    assert host.partitioning is not None
    known = _slices_of(host, running_only=False) + Counter(host.partitioning.unclaimed)
    return reported_in_use(host.cards) - known


def _slices_of(host: NodeState, *, running_only: bool) -> Counter[str]:
    slices = Counter[str]()
    for pod in host.pods.values():
        if not pod.nominated and (pod.phase == "Running" or not running_only):
            slices.update({each.resource: each.count for each in pod.shape.slices})
    return slices


def _changed(state: ClusterState, host: NodeState) -> None:
    host.updated_at = state.chain.offset
    state.allocations.changed_nodes.note(host.row)
    state.revision += 1
    _index(state, host)


def _index(state: ClusterState, host: NodeState) -> None:
    partitioning = host.partitioning
    if partitioning and (
        partitioning.wanted or partitioning.resting or partitioning.report_due_ms is not None
    ):
        state.partitioning[host.name] = host
        plan = partitioning.wanted and partitioning.wanted.id.seq
        state.digest.put(f"Partitioning {host.name}", f"{plan} {partitioning.answered}")
    elif state.partitioning.pop(host.name, None):
        state.digest.drop(f"Partitioning {host.name}")
