"""How a node's partitioning advances: a plan is made, and is then shown, fails or lapses."""

from collections import Counter

from headrace.core.ledger.devices.partitioning import needs_repartition, reported_in_use
from headrace.core.ledger.ledger import Ledger
from headrace.core.ledger.nodes import NodeState
from headrace.core.ledger.pods import PodState, next_backoff
from headrace_schemas.commands import CommandId, PartitionNode
from headrace_schemas.decisions import Partition
from headrace_schemas.events import PartitionFailed, PartitionSucceeded
from headrace_schemas.objects import Node

PARTITION_LIFETIME_MS = 5 * 60_000
FIRST_RETRY_MS = 2 * 60_000


def may_begin(ledger: Ledger, step: Partition, basis_offset: int) -> bool:
    node = ledger.nodes.get(step.node)
    return bool(
        node
        and node.object
        and node.object.uid == step.uid
        and node.described_at <= basis_offset
        and node.partitioning
        and node.partitioning.wanted is None
        and len(step.cards) == node.card_count
    )


def begin(ledger: Ledger, step: Partition, command_id: CommandId) -> PartitionNode:
    node = ledger.nodes[step.node]
    assert node.partitioning is not None
    command = PartitionNode(
        id=command_id,
        node=step.node,
        uid=step.uid,
        dialect="nos-mps" if node.dialect == "nos-mps" else "nos-mig",
        cards=step.cards,
        previous=node.partitioning.present,
        expires_ms=ledger.now_ms + PARTITION_LIFETIME_MS,
    )
    node.partitioning.wanted, node.partitioning.answered = command, False
    _changed(ledger, node)
    return command


def note_description(ledger: Ledger, node: NodeState, before: Node | None) -> None:
    """Call once the node has its new description, or none."""
    partitioning, described = node.partitioning, node.object
    if partitioning and described:
        reported = reported_in_use(described.cards)
        if before is None or before.partitioning is None or before.uid != described.uid:
            partitioning.wanted = None
            partitioning.unclaimed = dict(reported - _slices_of(node, running_only=False))
        else:
            # Later use is by pods that the log shows. A report lags behind them as they end.
            unexplained = reported - _slices_of(node, running_only=True)
            partitioning.unclaimed = dict(Counter(partitioning.unclaimed) & unexplained)
            if partitioning.report_due_ms is not None and before.cards != described.cards:
                partitioning.report_due_ms = (
                    ledger.now_ms + PARTITION_LIFETIME_MS if _lags(node) else None
                )
        if (
            partitioning.wanted
            and partitioning.steady
            and partitioning.present == partitioning.wanted.cards
        ):
            partitioning.wanted = partitioning.backoff = None
    _index(ledger, node)


def note_arrival(ledger: Ledger, node: NodeState, pod: PodState) -> None:
    """It came already bound, so it may be who uses the slices that nobody was known to."""
    if node.partitioning and node.partitioning.unclaimed:
        its = Counter({each.resource: each.count for each in pod.shape.slices})
        node.partitioning.unclaimed = dict(Counter(node.partitioning.unclaimed) - its)
        ledger.hash_node(node)


def note_departure(ledger: Ledger, pod: PodState) -> None:
    """Call before it gives up its place."""
    node = ledger.nodes[pod.node] if pod.shape.slices and pod.node and not pod.nominated else None
    if node and node.partitioning and node.partitioning.report_due_ms is None:
        node.partitioning.report_due_ms = ledger.now_ms + PARTITION_LIFETIME_MS
        _index(ledger, node)


def apply_outcome(
    ledger: Ledger, outcome: PartitionSucceeded | PartitionFailed, time_ms: int
) -> None:
    node = ledger.partitioning.get(outcome.node)
    partitioning = node and node.partitioning
    if not (
        node and partitioning and partitioning.wanted and partitioning.wanted.id == outcome.command
    ):
        return
    if isinstance(outcome, PartitionSucceeded):
        # The informer may be behind the binder, and its last geometry must not be bound to.
        partitioning.answered = True
    else:
        partitioning.backoff = next_backoff(
            partitioning.backoff, node.name, outcome.cause, time_ms, FIRST_RETRY_MS
        )
        partitioning.wanted, partitioning.backing_off = None, True
    _changed(ledger, node)


def pass_time(ledger: Ledger) -> None:
    for node in list(ledger.partitioning.values()):
        partitioning = node.partitioning
        assert partitioning is not None
        if (
            partitioning.wanted
            and partitioning.answered
            and ledger.now_ms > partitioning.wanted.expires_ms
        ):
            partitioning.wanted = None
        elif (
            partitioning.backing_off
            and partitioning.backoff
            and ledger.now_ms >= partitioning.backoff.retry_ms
        ):
            partitioning.backing_off = False
        elif partitioning.report_due_ms is not None and ledger.now_ms > partitioning.report_due_ms:
            if lagging := _lags(node):
                if not needs_repartition(node):
                    continue
                # The agent is stuck. Pods that wait for these slices to be free go elsewhere.
                partitioning.unclaimed = dict(Counter(partitioning.unclaimed) + lagging)
            partitioning.report_due_ms = None
        else:
            continue
        _changed(ledger, node)


def _lags(node: NodeState) -> Counter[str]:
    """The slices that are reported in use by pods that have ended."""
    assert node.partitioning is not None
    known = _slices_of(node, running_only=False) + Counter(node.partitioning.unclaimed)
    return reported_in_use(node.cards) - known


def _slices_of(node: NodeState, *, running_only: bool) -> Counter[str]:
    slices = Counter[str]()
    for pod in node.pods.values():
        if not pod.nominated and (pod.phase == "Running" or not running_only):
            slices.update({each.resource: each.count for each in pod.shape.slices})
    return slices


def _changed(ledger: Ledger, node: NodeState) -> None:
    node.updated_at = ledger.chain.offset
    ledger.allocations.changed_nodes.note(node.row)
    ledger.revision += 1
    _index(ledger, node)


def _index(ledger: Ledger, node: NodeState) -> None:
    each, part = node.partitioning, f"Partitioning {node.name}"
    if each and (each.wanted or each.backing_off or each.report_due_ms is not None):
        ledger.partitioning[node.name] = node
        if ledger.chain.format < 2:
            ledger.digest.put(part, f"{each.wanted and each.wanted.id.seq} {each.answered}")
    elif ledger.partitioning.pop(node.name, None):
        ledger.digest.drop(part)
    ledger.hash_node(node)
