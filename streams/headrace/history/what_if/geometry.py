"""How a node's cards are cut follows from decisions, so a rerun keeps its own."""

from headrace_schemas.objects import Node


def with_present_geometry(recorded: Node, present: Node | None) -> Node:
    if not (present and present.partitioning and recorded.partitioning):
        return recorded
    if (present.dialect, len(present.cards)) != (recorded.dialect, len(recorded.cards)):
        return recorded
    cards = tuple(
        card.model_copy(update={"slices": cut.slices})
        for card, cut in zip(recorded.cards, present.cards, strict=True)
    )
    slices = {
        piece.resource for card in (*recorded.cards, *present.cards) for piece in card.slices or ()
    }
    allocatable = {name: n for name, n in recorded.allocatable.items() if name not in slices}
    allocatable |= {name: n for name, n in present.allocatable.items() if name in slices}
    partitioning = recorded.partitioning.model_copy(update={"settled": True})
    return recorded.model_copy(
        update={"cards": cards, "allocatable": allocatable, "partitioning": partitioning}
    )
