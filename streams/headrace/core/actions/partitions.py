"""Cutting the cards of the nodes where slices have been promised that are not there."""

from headrace.core.actions.cycle import Cycle
from headrace.core.devices.slices import cut_for_holds, needs_cutting
from headrace_schemas.decisions import Partition


def partition_for_holds(cycle: Cycle) -> None:
    """Last in a cycle, so that each node is cut once for all the pods that wait there."""
    ledger = cycle.state.ledger
    if not ledger.prices.has_partitioning:
        return
    for name in sorted({pod.node for pod in cycle.held_pods() if pod.node and pod.shape.slices}):
        host = ledger.nodes[name]
        idle = host.partitioning and host.partitioning.wanted is None
        if host.node and idle and host.can_be_cut and needs_cutting(host):
            cards = cut_for_holds(host)
            if cards and host.partitioning and cards != host.partitioning.present:
                cycle.record_partition(Partition(node=name, uid=host.node.uid, cards=cards))
