"""The map of all nodes, and one node in full."""

from collections.abc import Iterator
from http import HTTPStatus

from headrace.core.ledger.nodes import NodeState
from headrace.core.rows import node_row, pod_row
from headrace.core.state import ClusterState
from headrace.web.cards import Drawing, drawings
from headrace.web.queries import NodeQuery, NodesQuery
from headrace.web.refusals import RefusalError
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.objects import Node

# Past this, cards leave out their pods' names, and so most of them are sent only once.
MAX_NAMED_NODES = 256


def node_map(state: ClusterState, query: NodesQuery) -> dict[str, object]:
    hosts = [(host, host.node) for _, host in sorted(state.ledger.nodes.items()) if host.node]
    found = [
        (host, node)
        for host, node in hosts
        if query.finds(_texts(host, node)) and _is_of_kind(host, node, query)
    ]
    named = len(found) <= MAX_NAMED_NODES
    cards: dict[Drawing, int] = {}
    nodes = [
        {
            "name": node.name,
            "model": node.cards[0].model if node.cards else None,
            "dialect": node.dialect,
            "fault": fault_of(node),
            "cpu": _percent_used(host, node, "cpu"),
            "memory": _percent_used(host, node, "memory"),
            "cards": [cards.setdefault(each, len(cards)) for each in drawings(host, named=named)],
        }
        for host, node in found
    ]
    return {"total": len(hosts), "nodes": nodes, "cards": list(map(_card, cards))}


def node_detail(state: ClusterState, query: NodeQuery) -> dict[str, object]:
    host = state.ledger.nodes.get(query.name)
    if host is None or host.node is None:
        raise RefusalError(
            HTTPStatus.NOT_FOUND,
            f"there is no node {query.name} at offset {state.chain.offset}",
            "Check the name, or look at another time.",
        )
    pods = [
        pod_row(pod).model_dump(exclude_none=True)
        | {"name": pod.replaces or key, "queue": pod.job.spec.queue if pod.job else None}
        for key, pod in sorted(host.pods.items())
    ]
    cards = list(map(_card, drawings(host, named=True)))
    return {"node": node_row(host, host.node), "cards": cards, "pods": pods}


def fault_of(node: Node) -> str | None:
    if node.problem or not node.ready or node.cordoned:
        return "unreadable" if node.problem else "cordoned" if node.ready else "not ready"
    return "GPU fault" if node.gpu_problem or any(card.fault for card in node.cards) else None


def _card(drawing: Drawing) -> dict[str, object]:
    parts = [{k: v for k, v in part._asdict().items() if v is not None} for part in drawing.parts]
    return drawing._asdict() | {"parts": parts}


def _percent_used(host: NodeState, node: Node, resource: str) -> int:
    used = sum(each.resources.get(resource, 0) for each in (host.staying, host.leaving))
    return round(100 * used / (node.allocatable.get(resource) or 1))


def _texts(host: NodeState, node: Node) -> Iterator[str | None]:
    yield from (node.name, node.dialect, fault_of(node))
    yield from {card.model for card in node.cards}
    yield from (f"{key}={value}" for key, value in node.labels.items())
    for key, pod in host.pods.items():
        yield from (key, pod.job.spec.queue if pod.job else None)


def _is_of_kind(host: NodeState, node: Node, query: NodesQuery) -> bool:
    match query.only:
        case "faulty":
            return fault_of(node) is not None
        case "changing":
            cutting = host.partitioning and host.partitioning.wanted
            return bool(cutting) or any(pod.held or pod.leaving for pod in host.pods.values())
        case "shared":
            cards = drawings(host, named=False)
            return any(part.milli < WHOLE_CARD_MILLI for card in cards for part in card.parts)
        case "free":
            usable = (card for card in drawings(host, named=False) if not card.fault)
            idle = any(all(part.state == "free" for part in card.parts) for card in usable)
            return idle and node.ready and not (node.cordoned or node.problem or node.gpu_problem)
    return True
