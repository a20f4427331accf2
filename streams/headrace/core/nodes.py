"""A node, and what its pods hold of it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count, islice

from headrace.core.amounts import NOTHING, Amounts, amounts_of
from headrace.core.pods import PodState
from headrace.core.shapes import Shape
from headrace.core.tally import tally
from headrace_schemas.devices import MAX_CARDS_PER_NODE, WHOLE_CARD_MILLI
from headrace_schemas.objects import Node
from headrace_schemas.rules import HostPort


class View(IntEnum):
    """Whose room counts as taken."""

    NOW = 0
    """For a bind: it must fit both today and once the pods that wait have come."""
    LATER = 1
    """For a hold: once the pods that are leaving have left."""
    EMPTY = 2
    """Nobody's."""


@dataclass(slots=True)
class Usage:
    resources: dict[str, int] = field(default_factory=dict)
    card_milli: dict[int, int] = field(default_factory=dict)
    gpu_milli: int = 0

    def charge(self, shape: Shape, cards: Iterable[int], sign: int) -> None:
        for resource, amount in shape.requests:
            tally(self.resources, resource, sign * amount)
        for index in cards:
            tally(self.card_milli, index, sign * shape.card_milli)
        self.gpu_milli += sign * shape.gpu_milli


_UNUSED = Usage()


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
    staying: Usage = field(default_factory=Usage)
    leaving: Usage = field(default_factory=Usage)
    held: Usage = field(default_factory=Usage)
    """Promised. It may overlap `leaving`, whose place it takes."""
    foreign: Amounts = NOTHING

    @property
    def card_count(self) -> int:
        return len(self.node.cards) if self.node else 0

    @property
    def overpromised(self) -> bool:
        """Whether the pods that stay leave less than has been promised to those that wait."""
        staying, held = self.staying, self.held
        allocatable = self.node.allocatable if self.node else {}
        return (
            any(
                n + staying.resources.get(r, 0) > allocatable.get(r, 0)
                for r, n in held.resources.items()
            )
            or any(
                n + staying.card_milli.get(i, 0) > WHOLE_CARD_MILLI
                for i, n in held.card_milli.items()
            )
            or bool(
                held.gpu_milli
                and held.gpu_milli + staying.gpu_milli > self.card_count * WHOLE_CARD_MILLI
            )
        )

    def usage_of(self, pod: PodState) -> Usage:
        return self.held if pod.held else self.leaving if pod.leaving else self.staying

    def pods_in(self, view: View) -> Iterator[PodState]:
        if view is not View.EMPTY:
            yield from (pod for pod in self.pods.values() if view is View.NOW or not pod.leaving)

    def free(self, resource: str, view: View) -> int:
        staying, leaving, held = self._counted(view)
        used = staying.resources.get(resource, 0) + max(
            leaving.resources.get(resource, 0), held.resources.get(resource, 0)
        )
        return max(0, self.node.allocatable.get(resource, 0) - used) if self.node else 0

    def free_gpu_milli(self, view: View) -> int:
        """Less than the cards' sum when pods hold cards that the node no longer has."""
        staying, leaving, held = self._counted(view)
        used = staying.gpu_milli + max(leaving.gpu_milli, held.gpu_milli)
        return max(0, self.card_count * WHOLE_CARD_MILLI - used)

    def free_amounts(self, view: View) -> Amounts:
        return self.free_gpu_milli(view), self.free("cpu", view), self.free("memory", view)

    def free_per_card(self, view: View) -> list[int]:
        staying, leaving, held = (usage.card_milli for usage in self._counted(view))
        free = [WHOLE_CARD_MILLI - staying.get(index, 0) for index in range(self.card_count)]
        for index in leaving.keys() | held.keys():
            if index < len(free):
                free[index] -= max(leaving.get(index, 0), held.get(index, 0))
        return free

    def port_taken(self, wanted: HostPort, view: View) -> bool:
        return any(
            held.port == wanted.port
            and held.protocol == wanted.protocol
            and (held.ip is None or wanted.ip is None or held.ip == wanted.ip)
            for pod in self.pods_in(view)
            for held in pod.shape.needs.host_ports or ()
        )

    def has_room(self, shape: Shape, cards: tuple[int, ...], view: View) -> bool:
        free = self.free_per_card(view) if cards else []
        return (
            shape.gpu_milli <= self.free_gpu_milli(view)
            and len(cards) == len(set(cards)) == shape.card_count
            and all(index < len(free) and free[index] >= shape.card_milli for index in cards)
            and all(amount <= self.free(resource, view) for resource, amount in shape.requests)
            and not any(self.port_taken(port, view) for port in shape.needs.host_ports or ())
        )

    def seats_for(self, shape: Shape) -> tuple[int, ...]:
        """Cards for a pod that came already bound. Past the last card, if the node is too full."""
        staying, leaving = self.staying.card_milli, self.leaving.card_milli
        limit = WHOLE_CARD_MILLI - shape.card_milli
        open_cards = (i for i in count() if staying.get(i, 0) + leaving.get(i, 0) <= limit)
        return tuple(islice(open_cards, min(shape.card_count, MAX_CARDS_PER_NODE)))

    def shareable(self) -> Amounts:
        """What it adds to the total that queues divide."""
        node = self.node
        if node is None or not node.ready or node.cordoned or node.problem or node.pool:
            return NOTHING
        whole = self.free_amounts(View.EMPTY)
        return amounts_of(max(0, a - b) for a, b in zip(whole, self.foreign, strict=True))

    def _counted(self, view: View) -> tuple[Usage, Usage, Usage]:
        if view is View.NOW:
            return self.staying, self.leaving, self.held
        return (self.staying, _UNUSED, self.held) if view is View.LATER else (_UNUSED,) * 3
