"""How many more nodes like a given one bring a wait down to a target."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from headrace.errors import HeadraceError
from headrace.history.what_if.figures import Outcome
from headrace.manifests.cluster import HOSTNAME_LABEL
from headrace_schemas.devices import Card
from headrace_schemas.dra import ResourceSlice
from headrace_schemas.objects import AnyObject, Node

Statistic = Literal["mean", "p50", "p95"]

# Kubernetes sets these for a node's condition, which a new node would not share.
_CONDITION_TAINTS = "node.kubernetes.io/"
_SLICE_NAMES = ("name", "uid", "pool", "node")


@dataclass(frozen=True, slots=True)
class Question:
    like: str
    """The name of a recorded or an applied node."""
    queue: str | None = None
    """With the queues below it. None is the whole cluster."""
    statistic: Statistic = "p95"
    percent: float = 50
    """Of the baseline's figure, unless there is a `wait_ms`."""
    wait_ms: int | None = None
    max_nodes: int = 256

    def wait_s(self, outcome: Outcome) -> float | None:
        """Of jobs. None if there are none."""
        every = outcome.parents | outcome.queues
        figures = outcome.total if self.queue is None else every.get(self.queue)
        return getattr(figures, f"job_wait_{self.statistic}_s", None)


@dataclass(frozen=True, slots=True)
class Trial:
    nodes: int
    wait_s: float
    allocation_percent: float


@dataclass(frozen=True, slots=True)
class Answer:
    like: str
    queue: str | None
    statistic: Statistic
    baseline_s: float
    target_s: float
    nodes: int | None
    """So many reach the target, and one fewer does not. None if no number that was tried does."""
    trials: list[Trial]


def search(
    question: Question, baseline: Outcome, with_more: Callable[[int], Outcome]
) -> tuple[Answer, int, Outcome]:
    """Double, and then bisect. Also returns the run to show, and its number of nodes."""
    if (baseline_s := question.wait_s(baseline)) is None:
        known = ", ".join(sorted(baseline.parents | baseline.queues)[:10])
        where = "this period" if question.queue is None else f"the queue {question.queue}"
        raise HeadraceError(
            f"no job had to be scheduled in {where}",
            f"These queues had some: {known}." if baseline.total.jobs else "Give a longer period.",
        )
    by_percent = baseline_s * question.percent / 100
    target_s = by_percent if question.wait_ms is None else question.wait_ms / 1000
    outcomes: dict[int, Outcome] = {}

    def is_enough(nodes: int) -> bool:
        outcomes[nodes] = with_more(nodes)
        return (question.wait_s(outcomes[nodes]) or 0) <= target_s

    # With a node for each pod, no more can help.
    most = min(question.max_nodes, baseline.total.pods)
    too_few, nodes = -1, 0
    while not (found := is_enough(nodes)) and nodes < most:
        too_few, nodes = nodes, min(most, 2 * nodes or 1)
    while found and nodes - too_few > 1:
        middle = (too_few + nodes) // 2
        too_few, nodes = (too_few, middle) if is_enough(middle) else (middle, nodes)
    trials = [
        Trial(count, question.wait_s(outcome) or 0, outcome.allocation_percent)
        for count, outcome in sorted(outcomes.items())
    ]
    asked = question.like, question.queue, question.statistic
    answer = Answer(*asked, baseline_s, target_s, nodes if found else None, trials)
    return answer, nodes, outcomes[nodes]


class NodeTemplate:
    """A node, as it would be if it were new: empty, and in working order."""

    def __init__(self, name: str, objects: Iterable[AnyObject]) -> None:
        """From every version of every object, in order."""
        named = [
            item
            for item in objects
            if name == (item.node if isinstance(item, ResourceSlice) else item.key)
        ]
        versions = [item for item in named if isinstance(item, Node) and not item.problem]
        if not versions:
            raise HeadraceError(
                f"this history has no Node {name} to add more of",
                "`headrace state` shows the names, and --apply adds a node of a new kind.",
            )
        # A node may be seen before its device plugin is, or after a GPU has failed.
        node = max(reversed(versions), key=lambda node: len(node.cards))
        taints = tuple(each for each in node.taints if not each.key.startswith(_CONDITION_TAINTS))
        cards = tuple(map(_unused, node.cards))
        new = {"ready": True, "cordoned": False, "taints": taints, "cards": cards}
        self._node = node.model_copy(update=new)
        self._drivers = [item for item in named if item.collection == "CSINode"][-1:]
        # Those of a pool's older generations are passed over when they are folded.
        self._slices = {item.name: item for item in named if isinstance(item, ResourceSlice)}

    def copies(self, count: int) -> Iterator[AnyObject]:
        for number in range(1, count + 1):
            # No real node can have such a name.
            names = dict.fromkeys(("name", "uid"), f"{self._node.name}+{number}")
            labels = self._node.labels | {HOSTNAME_LABEL: names["name"]}
            yield self._node.model_copy(update={**names, "labels": labels})
            yield from (item.model_copy(update=names) for item in self._drivers)
            for item in self._slices.values():
                own = {field: f"{getattr(item, field)}+{number}" for field in _SLICE_NAMES}
                yield item.model_copy(update=own)


def _unused(card: Card) -> Card:
    slices = card.slices and tuple(each.model_copy(update={"used": 0}) for each in card.slices)
    return card.model_copy(update={"fault": None, "slices": slices})
