"""Cards that are shared, cut up or out of use, for people. Whole cards need no table."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from headrace.cli.terminal import Cell, print_table, styled
from headrace.core.messages import gpus, spell_slices
from headrace.kube.dialects.nvidia.slices import is_slice
from headrace_schemas import Card, CardRow, Node, NodeRow
from headrace_schemas.devices import WHOLE_CARD_MILLI, Geometry


def print_gpus(nodes: Sequence[Node | NodeRow]) -> None:
    """A `NodeRow` shows what is in use too."""
    rows = (row for node in nodes for row in _node_rows(node))
    print_table("Shared GPUs", ("Node", "Dialect", "Cards", "Model", "Each"), rows)
    problems = ((node.name, styled(node.gpu_problem, "red")) for node in nodes if node.gpu_problem)
    print_table("GPU problems", ("Node", "Why"), problems)


def print_partitions(nodes: Iterable[Node], wanted: Mapping[str, Mapping[int, Geometry]]) -> None:
    rows = []
    for node in nodes:
        for index, geometry in wanted.get(node.name, {}).items():
            present = {each.resource: each.count for each in node.cards[index].slices or ()}
            before, after = spell_slices(present), spell_slices(geometry)
            if before != after:
                rows.append((node.name, str(index), before, styled(after, "cyan")))
    print_table("Partitions", ("Node", "Card", "Now", "Cut into"), rows)


def _node_rows(node: Node | NodeRow) -> Iterator[tuple[Cell, ...]]:
    cards: Sequence[Card | CardRow] = node.cards
    if node.dialect or any(map(_holds_a_fraction, cards)):
        first = 0
        for (model, text, fault), alike in groupby((c.model, _contents(c), c.fault) for c in cards):
            last = first + len(list(alike)) - 1
            span = f"{first}-{last}" if last > first else str(first)
            each = styled(f"{fault}: {text}", "red") if fault else text
            yield node.name, node.dialect or "fractions", span, model or "", each
            first = last + 1
    if all(card.slices is None for card in cards) and (fixed := _fixed_slices(node)):
        yield node.name, "static", "", "", fixed


def _holds_a_fraction(card: Card | CardRow) -> bool:
    return isinstance(card, CardRow) and card.used_milli % WHOLE_CARD_MILLI > 0


def _fixed_slices(node: Node | NodeRow) -> str:
    used = node.used if isinstance(node, NodeRow) else {}
    return ", ".join(
        _slices(resource, count, used.get(resource, 0))
        for resource, count in node.allocatable.items()
        if is_slice(resource)
    )


def _slices(resource: str, count: int, used: int) -> str:
    return spell_slices({resource: count}) + (f" ({used} used)" if used else "")


def _contents(card: Card | CardRow) -> str:
    row = card if isinstance(card, CardRow) else None
    if card.slices is not None:
        present = ", ".join(_slices(each.resource, each.count, each.used) for each in card.slices)
        changing = row and row.wanted not in (None, {s.resource: s.count for s in card.slices})
        coming = f" → {spell_slices(row.wanted or {})}" if row and changing else ""
        return (present or "uncut") + coming
    if card.milli is not None:
        return f"{gpus(card.milli)} GPU" + (", in use" if row and row.used_milli else "")
    figures = (
        (row and row.used_memory_mib, card.memory_mib, "MiB"),
        (row and row.used_cores, card.cores, "cores"),
        (row and row.used_slots, card.slots, "slots"),
    )
    parts = [
        f"{used or 0}/" * bool(row) + f"{total} {unit}" for used, total, unit in figures if total
    ]
    if row and card.cores is None:
        parts.insert(0, f"{gpus(row.used_milli)}/1 GPU")
    return ", ".join(parts)
