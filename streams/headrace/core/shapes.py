"""Pods with equal needs share one shape, so that work done for one serves them all."""

from dataclasses import dataclass
from weakref import WeakValueDictionary

from headrace.core.amounts import Amounts
from headrace_schemas.objects import Needs
from headrace_schemas.rules import NodeRules, PodTerm

POD_SLOTS = "pods"


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Shape:
    needs: Needs
    requests: tuple[tuple[str, int], ...]
    """By resource name, with the pod's own slot."""
    card_count: int
    card_milli: int
    gpu_milli: int
    amounts: Amounts
    """What it costs its queue."""
    node_rules: NodeRules
    imposed: tuple[tuple[PodTerm, int | None], ...]
    """What a placed pod asks of later ones: a weight, or None where they must keep away."""
    unsized: bytes
    """Equal for shapes that differ only in how much they ask for."""

    def is_at_least(self, other: "Shape") -> bool:
        """Whether it fits only where the other one would."""
        return self is other or (
            self.unsized == other.unsized
            and self.card_count >= other.card_count
            and self.card_milli >= other.card_milli
            and all(self.needs.requests.get(r, 0) >= n for r, n in other.needs.requests.items())
        )


class Shapes:
    """Hands out the one shape for each distinct `Needs`, for as long as anything uses it."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[bytes, Shape] = WeakValueDictionary()

    def of(self, needs: Needs) -> Shape:
        key = needs.encode()
        shape = self._known.get(key)
        if shape is None:
            shape = self._known[key] = _build(needs)
        return shape


def _build(needs: Needs) -> Shape:
    requests = {name: amount for name, amount in needs.requests.items() if amount}
    count, milli = (needs.gpus.count, needs.gpus.milli) if needs.gpus else (0, 0)
    imposed: list[tuple[PodTerm, int | None]] = []
    if rules := needs.pod_rules:
        imposed += [(term, None) for term in rules.anti_affinity]
        imposed += [(preference.term, preference.weight) for preference in rules.preferences]
    return Shape(
        needs=needs,
        requests=tuple(sorted((requests | {POD_SLOTS: 1}).items())),
        card_count=count,
        card_milli=milli,
        gpu_milli=count * milli,
        amounts=(count * milli, requests.get("cpu", 0), requests.get("memory", 0)),
        node_rules=needs.node_rules or NodeRules(),
        imposed=tuple(imposed),
        unsized=needs.model_copy(update={"requests": {}, "gpus": None}).encode(),
    )
