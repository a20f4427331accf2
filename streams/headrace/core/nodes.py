"""A node, and what its pods hold of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count, islice

from headrace.core.pods import PodState
from headrace.core.shapes import Shape
from headrace.core.tally import tally
from headrace_schemas.objects import MAX_CARDS_PER_NODE, WHOLE_CARD_MILLI, Node
from headrace_schemas.rules import HostPort


@dataclass(slots=True, eq=False)
class NodeState:
    row: int
    """Its place in every column. Rows are reused, so nothing may depend on their order."""
    name: str = ""
    node: Node | None = None
    """None in a spare row, and while pods name a node that is not there."""
    described_at: int = 0
    updated_at: int = 0
    pods: dict[str, PodState] = field(default_factory=dict)
    used: dict[str, int] = field(default_factory=dict)
    card_used_milli: dict[int, int] = field(default_factory=dict)
    gpu_used_milli: int = 0

    @property
    def card_count(self) -> int:
        return len(self.node.cards) if self.node else 0

    def free(self, resource: str) -> int:
        allocatable = self.node.allocatable.get(resource, 0) if self.node else 0
        return max(0, allocatable - self.used.get(resource, 0))

    def free_gpu_milli(self) -> int:
        """Less than the cards' sum when pods hold cards that the node no longer has."""
        return max(0, self.card_count * WHOLE_CARD_MILLI - self.gpu_used_milli)

    def free_per_card(self) -> list[int]:
        used = self.card_used_milli
        return [WHOLE_CARD_MILLI - used.get(index, 0) for index in range(self.card_count)]

    def port_taken(self, wanted: HostPort) -> bool:
        return any(
            held.port == wanted.port
            and held.protocol == wanted.protocol
            and (held.ip is None or wanted.ip is None or held.ip == wanted.ip)
            for pod in self.pods.values()
            for held in pod.shape.needs.host_ports or ()
        )

    def seats_for(self, shape: Shape) -> tuple[int, ...]:
        """Cards for a pod that came already bound. Past the last card, if the node is too full."""
        limit = WHOLE_CARD_MILLI - shape.card_milli
        open_cards = (index for index in count() if self.card_used_milli.get(index, 0) <= limit)
        return tuple(islice(open_cards, min(shape.card_count, MAX_CARDS_PER_NODE)))

    def charge(self, shape: Shape, cards: Iterable[int], sign: int) -> None:
        for resource, amount in shape.requests:
            tally(self.used, resource, sign * amount)
        for index in cards:
            tally(self.card_used_milli, index, sign * shape.card_milli)
        self.gpu_used_milli += sign * shape.gpu_milli
