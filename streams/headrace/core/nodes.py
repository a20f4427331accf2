"""A node, and the pods that are on it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from headrace.core.amounts import NOTHING, Amounts, amounts_of
from headrace.core.devices.grants import Grant
from headrace.core.devices.partitioning import PartitioningState
from headrace.core.devices.prices import Tariff
from headrace.core.node_room import NodeRoom, View
from headrace.core.pods import PodState
from headrace.core.shapes import Shape
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.objects import Node
from headrace_schemas.rules import HostPort

__all__ = ["NodeState", "View"]

_NO_TARIFF = Tariff()


@dataclass(slots=True, eq=False)
class NodeState(NodeRoom):
    row: int
    """Its place in every column. Rows are reused, so nothing may depend on their order."""
    name: str = ""
    described_at: int = 0
    updated_at: int = 0
    pods: dict[str, PodState] = field(default_factory=dict)
    foreign: Amounts = NOTHING
    tariff: Tariff = _NO_TARIFF
    worth_milli: int = 0
    """All its GPUs that can be used, at the prices that queues pay."""

    def describe(self, node: Node | None) -> None:
        self.node, self.tariff = node, Tariff.of(node)
        self.rooms.clear()
        self.cards, self.dialect = (node.cards, node.dialect) if node else ((), None)
        prices = self.tariff.slice_milli
        self.other_gpus = tuple(sorted(p for p in prices if not p[0].startswith("nvidia.com/")))
        self.is_only_counted = bool(node and not (node.dialect or node.gpu_problem))
        self.worth_milli = sum(c.milli or WHOLE_CARD_MILLI for c in self.cards if not c.fault)
        if node and node.partitioning:
            self.partitioning = self.partitioning or PartitioningState()
            self.partitioning.describe(node)
        else:
            self.partitioning = None
            for resource, milli in self.tariff.slice_milli:
                self.worth_milli += milli * self.free(resource, View.EMPTY)

    @property
    def can_be_cut(self) -> bool:
        """Whether room may be held here for slices that are yet to be made."""
        state = self.partitioning
        if state is None or state.resting or self.staying.card_milli or self.leaving.card_milli:
            return False
        return state.steady or state.wanted is not None

    @property
    def overpromised(self) -> bool:
        """Whether the pods that stay leave less than has been promised. Slices to cut aside."""
        staying, held = self.staying, self.held
        allocatable = self.node.allocatable if self.node else {}
        return (
            any(
                n + staying.resources.get(r, 0) > allocatable.get(r, 0)
                for r, n in held.resources.items()
                if not (self.partitioning and r in held.slices)
            )
            or not all(self._holds(i, View.LATER) for i in held.card_milli.keys() | held.loads)
            or bool(
                held.gpu_milli
                and held.gpu_milli + staying.gpu_milli > self.card_count * WHOLE_CARD_MILLI
            )
        )

    def pods_in(self, view: View) -> Iterator[PodState]:
        if view is not View.EMPTY:
            yield from (pod for pod in self.pods.values() if view is View.NOW or not pod.vacates)

    def port_taken(self, wanted: HostPort, view: View) -> bool:
        return any(
            held.port == wanted.port
            and held.protocol == wanted.protocol
            and (held.ip is None or wanted.ip is None or held.ip == wanted.ip)
            for pod in self.pods_in(view)
            for held in pod.shape.needs.host_ports or ()
        )

    def has_room(self, shape: Shape, grant: Grant, view: View) -> bool:
        """Whether slices that are yet to be made ever can be is not judged here."""
        cut = {each.resource for each in shape.slices} if self.partitioning else ()
        for resource, amount in shape.requests:
            if resource not in cut:
                if amount > self.free(resource, view):
                    return False
            elif view is View.NOW and amount > self.free_slices(resource, view):
                return False
        ports = shape.needs.host_ports
        if ports and any(self.port_taken(port, view) for port in ports):
            return False
        return self._has_cards(shape, grant, view)

    def shareable(self) -> Amounts:
        """What it adds to the total that queues divide."""
        node = self.node
        if node is None or not node.ready or node.cordoned or node.problem or node.pool:
            return NOTHING
        whole = self.worth_milli, self.free("cpu", View.EMPTY), self.free("memory", View.EMPTY)
        return amounts_of(max(0, a - b) for a, b in zip(whole, self.foreign, strict=True))
