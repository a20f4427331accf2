"""The chosen node's cards, and what decided among them."""

from typing import Any

from headrace.core.ledger.devices.shared_cards import SCORE_SCALE, card_scores
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.shapes import Shape
from headrace.core.rows import node_row
from headrace.history.explain.model import CardOption
from headrace_schemas.decisions import Seat
from headrace_schemas.events import Policy

_HAMI_KEYS = {"binpack": "the highest score", "spread": "the lowest score", "numa": "NUMA node"}


def card_choice(
    policy: Policy, host: NodeState, shape: Shape, seat: Seat, view: View
) -> dict[str, Any]:
    """The `cards` and `card_message` of a placement."""
    if host.node is None or not shape.wants_gpus:
        return {}
    scores = None
    if host.dialect == "hami" and shape.card_count:
        # Each container is scored apart. This is the first to choose.
        ask = min(shape.containers, key=lambda each: each.passing)
        scores = card_scores(host.cards, host.card_loads(view), ask, shape.card_rules, policy)
    free = host.free_per_card(view)
    cards = [
        CardOption(
            card=row,
            chosen=row.index in seat.cards,
            free_milli=None if shape.slices else max(0, free[row.index]),
            score=scores[row.index] / SCORE_SCALE if scores else None,
        )
        for row in node_row(host, host.node).cards
    ]
    return {"cards": cards, "card_message": _rule(policy, host, shape)}


def _rule(policy: Policy, host: NodeState, shape: Shape) -> str | None:
    """None for whole cards, which are alike, and which the kubelet picks."""
    if not shape.card_count:
        return "The kubelet picks the card of each slice"
    if host.dialect == "tke":
        return "TKE takes the card that fits with the fewest free cores, then the least free memory"
    if host.dialect == "hami":
        chain = shape.card_rules.card_order or (policy.hami_card_order,)
        keys = ", then ".join(_HAMI_KEYS[key] for key in chain)
        by_numa = shape.card_rules.one_numa_node or policy.hami_scoring == "classic"
        if by_numa and chain in (("binpack",), ("spread",)):
            keys = f"NUMA node, then {keys}"
        return f"Among the cards that fit, HAMi's {','.join(chain)} goes by {keys}"
    if shape.is_fraction and shape.card_count == 1 and policy.placement == "value":
        return "value takes the card that loses the least worth to later pods"
    if shape.is_fraction:
        which = "emptiest" if policy.placement == "spread" else "fullest"
        return f"{policy.placement} takes the {which} card that fits, then the lowest index"
    return None
