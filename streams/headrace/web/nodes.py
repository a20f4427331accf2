"""The map of all nodes, and one node in full, with its GPUs as they are drawn."""

from collections.abc import Iterator
from http import HTTPStatus
from typing import Literal, NamedTuple

from headrace.core.ledger.device_model import slices_charge
from headrace.core.ledger.mig_instances import profile_of
from headrace.core.ledger.nodes import NodeState
from headrace.core.ledger.pods import PodState
from headrace.core.message_texts import profile_name
from headrace.core.projections.device_use import DraCard, dra_cards
from headrace.core.state import ClusterState
from headrace.core.table_rows import beyond_cards_milli, node_row, pod_row
from headrace.kube.device_plugins.nvidia import mps_memory_mib
from headrace.web.queries import NodeQuery, NodesQuery, RefusalError
from headrace_schemas.devices import WHOLE_CARD_MILLI, Slice
from headrace_schemas.objects import Node

# A node can advertise any number.
MAX_SLICES_DRAWN = 1024
# The sevenths of a MIG card are rounded, and may add up to a little over the whole.
ROUNDING_MILLI = 7
# Past this, cards leave out their pods' names, and so most of them are sent only once.
MAX_NAMED_NODES = 256


class Part(NamedTuple):
    milli: int
    state: Literal["used", "leaving", "held", "free"] = "free"
    queue: str | None = None
    pod: str | None = None
    profile: str | None = None
    replacement: bool | None = None
    """It is held for the pod that will take the place of the one named."""


class Drawing(NamedTuple):
    parts: tuple[Part, ...]
    fault: str | None = None
    """Why it takes no new pods: its own fault, or its node's."""
    cutting: bool = False
    """Its parts are the slices that it is being repartitioned into."""


def node_map(state: ClusterState, query: NodesQuery) -> dict[str, object]:
    nodes = [(node, node.object) for _, node in sorted(state.nodes.items()) if node.object]
    windows = state.reservations.by_start if state.catalog.reservations else ()
    active = [(r.name, rows) for r, rows in windows if r.start_ms <= state.now_ms < r.end_ms]

    def reservation_of(node: NodeState) -> str | None:
        return next((name for name, rows in active if rows[node.row]), None)

    found = [
        (node, described)
        for node, described in nodes
        if query.finds(_texts(node, described))
        and _is_of_kind(node, described, query)
        and not (query.only == "free" and reservation_of(node))
    ]
    named = len(found) <= MAX_NAMED_NODES
    cards: dict[Drawing, int] = {}
    entries = [
        {
            "name": described.name,
            "model": node.models[0],
            "dialect": described.dialect,
            "fault": _fault_with_pods(node, described),
            "reservation": reservation_of(node),
            "cpu": _percent_used(node, described, "cpu"),
            "memory": _percent_used(node, described, "memory"),
            "cards": [cards.setdefault(each, len(cards)) for each in drawings(node, named=named)],
        }
        for node, described in found
    ]
    return {"total": len(nodes), "nodes": entries, "cards": list(map(_card, cards))}


def node_detail(state: ClusterState, query: NodeQuery) -> dict[str, object]:
    node = state.nodes.get(query.name)
    if node is None or node.object is None:
        raise RefusalError(
            HTTPStatus.NOT_FOUND,
            f"there is no node {query.name} at offset {state.chain.offset}",
            "Check the name, or look at another time.",
        )
    pods = [
        pod_row(pod).model_dump(exclude_none=True)
        | {"name": pod.replaces or key, "queue": pod.job.spec.queue if pod.job else None}
        | {"replacement": bool(pod.replaces)}
        for key, pod in sorted(node.pods.items())
    ]
    cards = list(map(_card, drawings(node, named=True)))
    reservations = [
        {"name": r.name, "start_ms": r.start_ms, "end_ms": r.end_ms, "queues": r.queues}
        for r, nodes in (state.reservations.by_start if state.catalog.reservations else ())
        if nodes[node.row]
    ]
    row = node_row(node, node.object)
    return {"node": row, "cards": cards, "pods": pods, "reservations": reservations}


def closure_of(node: Node) -> str | None:
    """Why it takes no new pods."""
    if node.problem or not node.ready or node.cordoned:
        return "unreadable" if node.problem else "cordoned" if node.ready else "not ready"
    return None


def fault_of(node: Node) -> str | None:
    if closure := closure_of(node):
        return closure
    return "GPU fault" if node.gpu_problem or any(card.fault for card in node.cards) else None


def _fault_with_pods(node: NodeState, described: Node) -> str | None:
    return fault_of(described) or ("more pods than cards" if beyond_cards_milli(node) else None)


def _card(drawing: Drawing) -> dict[str, object]:
    parts = [{k: v for k, v in part._asdict().items() if v is not None} for part in drawing.parts]
    return drawing._asdict() | {"parts": parts}


def _percent_used(node: NodeState, described: Node, resource: str) -> int:
    used = node.running().get(resource, 0)
    return round(100 * used / (described.allocatable.get(resource) or 1))


def _texts(node: NodeState, described: Node) -> Iterator[str | None]:
    yield from (described.name, described.dialect, _fault_with_pods(node, described))
    yield from (*node.models, "dra" if node.published else None)
    yield from (f"{key}={value}" for key, value in described.labels.items())
    for key, pod in node.pods.items():
        yield from (key, pod.job.spec.queue if pod.job else None)


def _is_of_kind(node: NodeState, described: Node, query: NodesQuery) -> bool:
    match query.only:
        case "faulty":
            return _fault_with_pods(node, described) is not None
        case "changing":
            wanted = node.partitioning and node.partitioning.wanted
            return bool(wanted) or any(pod.nominated or pod.leaving for pod in node.pods.values())
        case "shared":
            cards = drawings(node, named=False)
            return any(part.milli < WHOLE_CARD_MILLI for card in cards for part in card.parts)
        case "free":
            usable = (card for card in drawings(node, named=False) if not card.fault)
            return any(all(part.state == "free" for part in card.parts) for card in usable)
    return True


def drawings(node: NodeState, *, named: bool) -> list[Drawing]:
    """Without names, cards that look alike are equal."""
    cards, described = _cards(node, named), node.object
    fault = described and (closure_of(described) or (described.gpu_problem and "GPU fault"))
    return [card._replace(fault=card.fault or fault) for card in cards] if fault else cards


def _cards(node: NodeState, named: bool) -> list[Drawing]:
    pods = [pod for _, pod in sorted(node.pods.items()) if not pod.shape.is_placeholder]
    users: dict[str, list[PodState]] = {}
    # Nominated pods last, since they get the slices that the others leave over.
    for pod in sorted((pod for pod in pods if pod.shape.slices), key=lambda pod: pod.nominated):
        for each in pod.shape.slices:
            users.setdefault(each.resource, []).extend([pod] * min(each.count, MAX_SLICES_DRAWN))
    if node.partitioning:
        return _partitioned_cards(node, users, pods, named)
    cards = _shared_cards(node, pods, named)
    if node.cards and (milli := node.cards[0].milli):
        cards = _gathered(cards, milli)
    cards += _fixed_slices(node, users, named) if node.rates.slice_milli else []
    return cards + [_dra_card(each, named) for each in dra_cards(node)]


def _dra_card(card: DraCard, named: bool) -> Drawing:
    parts = []
    for use in card.uses:
        profile = (use.device.attribute("profile") or "")[2:] or None
        # A claim that no pod has still keeps its device from others.
        idle = Part(use.gpu_milli, "used", profile=profile)
        parts.append(_part(use.gpu_milli, use.pods[0], named, profile) if use.pods else idle)
    return Drawing(tuple(parts), "cordoned" if card.is_cordoned else None)


def _part(milli: int, pod: PodState | None, named: bool, profile: str | None = None) -> Part:
    if pod is None:
        return Part(milli, profile=profile)
    state: Literal["used", "leaving", "held"]
    state = "held" if pod.nominated else "leaving" if pod.leaving else "used"
    name = (pod.replaces or pod.key) if named else None
    is_replacement = bool(name and pod.replaces) or None
    return Part(
        milli, state, pod.job.spec.queue if pod.job else None, name, profile, is_replacement
    )


def _shared_cards(node: NodeState, pods: list[PodState], named: bool) -> list[Drawing]:
    cards = node.cards
    parts: list[list[Part]] = [[] for _ in cards]
    for pod in pods:
        loads = pod.allocation.loads
        for position, index in enumerate(pod.allocation.cards):
            if index >= len(cards):
                continue
            held = (each for at, each in pod.allocation.instances if at == index)
            if profiles := [known for each in held if (known := profile_of(each, cards[index]))]:
                parts[index] += (_part(each.milli, pod, named, each.name) for each in profiles)
            else:
                milli = loads[position].milli_of(cards[index]) if loads else pod.allocation.milli
                parts[index].append(_part(milli, pod, named))
    return [Drawing(tuple(each), card.fault) for each, card in zip(parts, cards, strict=True)]


def _gathered(replicas: list[Drawing], milli: int) -> list[Drawing]:
    """Replicas and instances are advertised as if each were a card."""
    per_card = (WHOLE_CARD_MILLI + ROUNDING_MILLI) // milli
    cards = []
    for start in range(0, len(replicas), per_card):
        together = replicas[start : start + per_card]
        parts = (p._replace(milli=milli) for each in together for p in each.parts or [Part(0)])
        fault = next(filter(None, (each.fault for each in together)), None)
        cards.append(Drawing(tuple(parts), fault))
    return cards


def _partitioned_cards(
    node: NodeState, users: dict[str, list[PodState]], pods: list[PodState], named: bool
) -> list[Drawing]:
    """The kubelet picks a pod's slice unseen, so pods go first where the agent reports use."""
    assert node.partitioning is not None
    present, command = node.partitioning.present, node.partitioning.wanted
    coming = (*command.cards, *present[len(command.cards) :]) if command else present
    places = []
    for index, (card, geometry) in enumerate(zip(node.cards, coming, strict=False)):
        used = {each.resource: each.used for each in card.slices or ()}
        for resource, count in geometry.items():
            drawn = range(min(count, MAX_SLICES_DRAWN))
            places += [(n >= used.get(resource, 0), index, resource) for n in drawn]
    slices: list[list[Part]] = [[] for _ in node.cards]
    for _, index, resource in sorted(places):
        slices[index].append(_slice(node, resource, users, named))
    return [
        Drawing((*card.parts, *sorted(parts, key=lambda p: -p.milli)), card.fault, now != then)
        for card, parts, now, then in zip(
            _shared_cards(node, pods, named), slices, present, coming, strict=False
        )
    ]


def _fixed_slices(node: NodeState, users: dict[str, list[PodState]], named: bool) -> list[Drawing]:
    """The node does not say which card has which, so they are packed, largest first."""
    cards: list[list[Part]] = []
    for part in _advertised(node, users, named):
        most = WHOLE_CARD_MILLI + ROUNDING_MILLI - part.milli
        card = next((each for each in cards if sum(p.milli for p in each) <= most), None)
        if card is None:
            cards.append([part])
        else:
            card.append(part)
    return [Drawing(tuple(parts)) for parts in cards]


def _advertised(node: NodeState, users: dict[str, list[PodState]], named: bool) -> Iterator[Part]:
    allocatable = node.object.allocatable if node.object else {}
    for resource, _ in sorted(node.rates.slice_milli, key=lambda each: (-each[1], each[0])):
        for _ in range(min(allocatable.get(resource, 0), MAX_SLICES_DRAWN)):
            yield _slice(node, resource, users, named)


def _slice(node: NodeState, resource: str, users: dict[str, list[PodState]], named: bool) -> Part:
    one = Slice.model_construct(resource=resource, count=1, memory_mib=mps_memory_mib(resource))
    pod = waiting.pop(0) if (waiting := users.get(resource)) else None
    return _part(slices_charge(node.rates, (one,)) or 0, pod, named, profile_name(resource))
