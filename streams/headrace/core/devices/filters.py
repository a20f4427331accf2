"""Which cards a pod's own rules accept."""

from collections.abc import Sequence

from headrace_schemas.devices import Card, CardRules

NO_RULES = CardRules()


def accepts(rules: CardRules, card: Card) -> bool:
    if rules is NO_RULES:
        return True
    model = (card.model or "").upper()
    return (
        (not rules.models or any(part in model for part in rules.models))
        and not any(part in model for part in rules.barred_models)
        and (not rules.ids or card.id in rules.ids)
        # Where the kubelet picks the card, it might pick a barred one.
        and not (rules.barred_ids and card.id in (None, *rules.barred_ids))
        and (not rules.modes or card.mode in rules.modes)
    )


def on_one_numa_node(cards: Sequence[Card], best_first: list[int], count: int) -> list[int]:
    """Those of the first NUMA node that has enough of them, or none."""
    by_node: dict[int | None, list[int]] = {}
    for index in best_first:
        by_node.setdefault(cards[index].numa, []).append(index)
    known = (each for numa, each in by_node.items() if numa is not None or count == 1)
    return next((each for each in known if len(each) >= count), [])
