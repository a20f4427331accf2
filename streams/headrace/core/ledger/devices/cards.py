"""Which cards a pod accepts, and how much of a card its containers load."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from headrace_schemas.devices import WHOLE_CARD_MILLI, Card, CardRules, ContainerGpus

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


class Load(NamedTuple):
    slots: int = 0
    cores: int = 0
    memory_mib: int = 0

    def plus(self, other: "Load", times: int = 1) -> "Load":
        return Load(
            self.slots + times * other.slots,
            self.cores + times * other.cores,
            self.memory_mib + times * other.memory_mib,
        )

    def at_least(self, other: "Load") -> "Load":
        return Load(*map(max, self, other))

    def fits(self, card: Card) -> bool:
        return (
            (card.slots is None or self.slots <= card.slots)
            and self.cores <= (card.cores or 0)
            and self.memory_mib <= (card.memory_mib or 0)
        )

    def milli_of(self, card: Card) -> int:
        """Of whichever is the fuller, the card's memory or its cores. Rounded up."""
        return max(_part(self.memory_mib, card.memory_mib), _part(self.cores, card.cores))


NO_LOAD = Load()


def load_of(ask: ContainerGpus, card: Card) -> Load:
    if ask.memory_mib is not None:
        return Load(1, ask.cores, ask.memory_mib)
    return Load(1, ask.cores, (card.memory_mib or 0) * ask.memory_percent // 100)


def peak(containers: Iterable[tuple[int, bool]]) -> int:
    """The most in use at once, given each container's amount and whether it is passing.

    An init container runs beside only those sidecars that come before it.
    """
    lasting = most = 0
    for amount, passing in containers:
        most = max(most, lasting + amount)
        lasting += 0 if passing else amount
    return most


def _part(amount: int, whole: int | None) -> int:
    if not whole:
        return WHOLE_CARD_MILLI if amount else 0
    return -(-amount * WHOLE_CARD_MILLI // whole)
