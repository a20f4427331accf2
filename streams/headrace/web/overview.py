"""The cluster's totals and its queues, at one moment."""

from collections import Counter

from headrace.core.ledger.resources import NOTHING, Resources, plus
from headrace.core.rows import share, tree_rows
from headrace.core.state import ClusterState
from headrace.web.colours import Colours
from headrace.web.nodes import fault_of


def overview(state: ClusterState, colours: Colours) -> dict[str, object]:
    tree = state.queue_tree()
    nodes = [node.object for node in state.nodes.values() if node.object]
    allocated, request = totals(state)
    return {
        "pool": state.pool,
        "current": state.current,
        "nodes": len(nodes),
        "faulty_nodes": sum(fault_of(described) is not None for described in nodes),
        "pods": Counter(pod.stage for pod in state.pods.values()),
        "capacity": share(state.allocations.shareable),
        "allocated": share(allocated),
        "request": share(request),
        "queues": list(tree_rows(tree, state.chain.offset).values()),
        "colours": colours.of(tree),
    }


def totals(state: ClusterState) -> tuple[Resources, Resources]:
    """What all jobs have, and what they ask for."""
    allocated = request = NOTHING
    for demand in state.job_index.demand.values():
        allocated, request = plus(allocated, demand.allocated), plus(request, demand.request)
    return allocated, request
