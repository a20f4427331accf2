"""A cluster's state, for people."""

from collections.abc import Iterable, Iterator

from rich.text import Text

from headrace.cli.terminal import print_table, rounded, styled
from headrace.cli.views.gpus import print_gpus
from headrace.cli.views.queues import print_queues
from headrace.core.messages import gpus
from headrace.core.rows import node_rows, queue_rows
from headrace.core.state import ClusterState
from headrace.kube.dialects.other_vendors import is_other_gpu, price_milli
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.rows import CardRow, NodeRow

MAX_CARDS_DRAWN = 16
MAX_PODS_NAMED = 4
_GIB = 2**30


def print_nodes(state: ClusterState) -> None:
    headings = ("Node", "Cards", "GPUs", "CPU", "Memory GiB", "Pods")
    nodes = list(node_rows(state).values())
    print_table("Nodes", headings, map(_node_cells, nodes))
    print_gpus(nodes)


def print_cluster(state: ClusterState) -> None:
    print_nodes(state)
    print_queues(queue_rows(state), with_usage=state.policy.usage_window_ms is not None)
    print_table("Leaving", ("Pod", "Node", "Why"), _leaving(state))
    print_table("Held room", ("For", "Node", "Cards", "Why"), _held(state))
    pending = (
        (key, pod.report.command.message if pod.report else "Not considered yet")
        for key, pod in sorted(state.pods.items())
        if pod.stage == "pending"
    )
    print_table("Pending", ("Pod", "Why"), pending)


def _leaving(state: ClusterState) -> Iterator[tuple[str, ...]]:
    for key, pod in sorted(state.pods.items()):
        if pod.stage == "terminating" and pod.node is not None:
            done = "Evicted" if pod.evicted else "Being deleted"
            yield key, pod.node, pod.eviction.message if pod.eviction else done


def _held(state: ClusterState) -> Iterator[tuple[str, ...]]:
    for key, pod in sorted((state.pods | state.replacements).items()):
        if pod.nominated:
            if pod.replaces:
                why = "It was moved, and its replacement is awaited"
            else:
                why = pod.report.command.message if pod.report else "Waiting for others to leave"
            yield pod.replaces or key, pod.node or "", ",".join(map(str, pod.cards)), why


def _node_cells(node: NodeRow) -> tuple[str | Text, ...]:
    def usage(resource: str, unit: int) -> str:
        used, total = node.used.get(resource, 0), node.allocatable.get(resource, 0)
        return f"{rounded(used / unit, 2)}/{rounded(total / unit, 2)}"

    troubles = {"unreadable": node.problem, "not ready": not node.ready, "cordoned": node.cordoned}
    remark = "".join(f" ({trouble})" for trouble, applies in troubles.items() if applies)
    more = len(node.pods) - MAX_PODS_NAMED
    # A replica or an instance is only a part of a GPU.
    sizes = [(card.used_milli, card.milli or WHOLE_CARD_MILLI) for card in node.cards]
    used_milli = sum(used * size // WHOLE_CARD_MILLI for used, size in sizes)
    total_milli = sum(size for _, size in sizes)
    for resource in filter(is_other_gpu, node.allocatable):
        used_milli += price_milli(resource) * node.used.get(resource, 0)
        total_milli += price_milli(resource) * node.allocatable[resource]
    return (
        Text.assemble(styled(node.name, ""), styled(remark, "red")),
        _cards(node.cards[:MAX_CARDS_DRAWN]),
        f"{gpus(used_milli)}/{gpus(total_milli)}",
        usage("cpu", 1000),
        usage("memory", _GIB),
        ", ".join(node.pods[:MAX_PODS_NAMED]) + (f" and {more} more" if more > 0 else ""),
    )


def _cards(cards: Iterable[CardRow]) -> Text:
    marks = {0: ("·", "dim"), WHOLE_CARD_MILLI: ("■", "green")}
    shared, faulty = ("◧", "yellow"), ("✗", "red")
    return Text.assemble(
        *(faulty if card.fault else marks.get(card.used_milli, shared) for card in cards)
    )
