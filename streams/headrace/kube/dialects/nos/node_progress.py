"""A node as the API server has it now, measured against a partition command."""

from collections import Counter
from collections.abc import Iterable, Sequence

from headrace.kube.api import Api, Json, cluster_scoped, pods_on
from headrace.kube.dialects.nos.marks import read_mark
from headrace.kube.dialects.nvidia.slices import is_slice
from headrace.kube.objects.containers import pod_requests
from headrace.kube.objects.nodes import read_node
from headrace.kube.objects.pods import RawPod
from headrace.kube.objects.quantities import amounts
from headrace.kube.objects.validation import Findings, salvage
from headrace_schemas.commands import PartitionNode
from headrace_schemas.devices import Geometry
from headrace_schemas.objects import Node

Cards = list[Counter[str]]


class NodeProgress:
    def __init__(self, raw: Json, command: PartitionNode) -> None:
        node = read_node(raw).object
        assert isinstance(node, Node)
        self.raw, self.node = raw, node
        self.labels: dict[str, str] = raw["metadata"].get("labels", {})
        self.annotations: dict[str, str] = raw["metadata"].get("annotations", {})
        mark = read_mark(self.annotations)
        self.later = mark if mark and mark.overtakes(command) else None
        """A later command's."""
        self.mark = mark if mark and mark.command == command.id else None
        """This command's own."""
        slices = [card.slices or () for card in node.cards]
        self.cards = tallies({each.resource: each.count for each in card} for card in slices)
        self.used = tallies({each.resource: each.used for each in card} for card in slices)
        self.allocatable = _slices(node.allocatable)

    def reports(self, cards: Sequence[Geometry]) -> bool:
        return self.cards == tallies(cards)

    def offers(self, cards: Sequence[Geometry]) -> bool:
        """Whether the kubelet would admit pods for just these slices."""
        return self.allocatable == _total(tallies(cards))

    def dropped_by(self, cards: Sequence[Geometry]) -> Cards:
        """The used slices that this geometry does not keep."""
        return [used - kept for used, kept in zip(self.used, tallies(cards), strict=False)]


async def survey(api: Api, command: PartitionNode) -> NodeProgress | None:
    """Of the very node that the command is for, and never a namesake."""
    raw = await api.find(cluster_scoped("nodes", command.node))
    return NodeProgress(raw, command) if raw and raw["metadata"]["uid"] == command.uid else None


async def unaccounted(api: Api, seen: NodeProgress) -> str | None:
    """Why the agent's `used` cannot be trusted to cover the node's pods yet."""
    requested = Counter[str]()
    for raw in await pods_on(api, seen.node.name):
        pod = salvage(RawPod, raw, Findings())
        slices = _slices(amounts(pod_requests(pod.spec, pod.status)))
        # Counts alone would let the slice of a pod that has just left stand in for this one's.
        if slices and pod.status.phase == "Pending" and pod.status.start_time is None:
            return f"the kubelet has not admitted {pod.metadata.namespace}/{pod.metadata.name}"
        requested += slices
    if missing := requested - _total(seen.used):
        return f"the agent does not report the {spell(missing)} of bound pods as used"
    return None


def tallies(cards: Iterable[Geometry]) -> Cards:
    return [+Counter(card) for card in cards]


def spell(slices: Geometry) -> str:
    return ", ".join(f"{count} x {name}" for name, count in sorted(slices.items())) or "nothing"


def spell_cards(cards: Sequence[Geometry]) -> str:
    spelled = (f"{spell(card)} on card {index}" for index, card in enumerate(cards) if card)
    return "; ".join(spelled) or "nothing"


def _total(cards: Cards) -> Counter[str]:
    return sum(cards, Counter())


def _slices(resources: dict[str, int]) -> Counter[str]:
    return Counter({name: n for name, n in resources.items() if is_slice(name)})
