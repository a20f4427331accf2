"""The tree of queues, for people: one table with bars for each resource."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.table import Column, Table
from rich.text import Text

from headrace.cli.terminal import Cell, print_table, rounded, say, styled
from headrace.clock import timestamp
from headrace.core.message_texts import quantity
from headrace_schemas.rows import BudgetRow, QueueRow

BAR_CELLS = 10
# Deeper queues show their level as a number, which leaves room for their names.
MAX_LEVELS_DRAWN = 4
MAX_DIGITS_SHOWN = 5
MAX_NAMESPACES_NAMED = 8

_HEADINGS = ("Alloc", "Fair", "Quota", "Limit", "Request", "Non-pre")
_LEGEND = "█ allocated  ▓ over fair share  ░ unused fair share  | quota  ] limit"


class Scale(NamedTuple):
    resource: str
    title: str
    unit: int = 1


CLUSTER_SCALES = (
    Scale("gpu", "GPUs"),
    Scale("cpu", "CPU cores", 1000),
    Scale("memory", "GiB of memory", 2**30),
)


def print_queues(
    queues: Mapping[str, QueueRow],
    scales: Sequence[Scale] = CLUSTER_SCALES,
    *,
    with_usage: bool = False,
) -> None:
    if branches := list(_branches(queues)):
        for scale in scales:
            _print_resource(branches, scale, with_usage)
        say(_LEGEND, "dim")
        say()
    outside = ((name, queue.problem) for name, queue in queues.items() if queue.problem)
    print_policies(queues.values())
    print_table("Queues outside the tree", ("Queue", "Why it runs no jobs"), outside)


def print_policies(queues: Collection[QueueRow]) -> None:
    def right(*headings: str) -> Iterator[Column]:
        return (Column(heading, justify="right", no_wrap=True) for heading in headings)

    by_model = (
        (queue.name, pattern, *("" if each is None else figure(each) for each in amounts))
        for queue in queues
        for pattern, row in (queue.models or {}).items()
        for amounts in [(row.allocated, row.fair_share, row.quota, row.limit, row.non_preemptible)]
    )
    headings = right("Alloc", "Fair", "Quota", "Limit", "Non-pre")
    print_table("Queues: GPUs by model", ("Queue", "Model", *headings), by_model)
    others = (
        (queue.name, name, quantity(name, row.allocated), quantity(name, row.limit))
        for queue in queues
        for name, row in (queue.resources or {}).items()
    )
    print_table("Queues: other limits", ("Queue", "Resource", *right("Alloc", "Limit")), others)
    budgets = ((queue.name, *_budget_cells(queue.budget)) for queue in queues if queue.budget)
    headings = right("Budget", "Spent", "Left")
    print_table("Queues: GPU-hours", ("Queue", "Per", *headings, "Renews", ""), budgets)
    closed = ((queue.name, cell) for queue in queues for cell in _restrictions(queue))
    print_table("Queues: restrictions", ("Queue", "Restriction"), closed)


def _budget_cells(budget: BudgetRow) -> Iterator[Cell]:
    yield budget.per
    yield from map(figure, (budget.gpu_hours, budget.spent, budget.left))
    yield timestamp(budget.renews_ms).partition("T")[0]
    if budget.standing == "low":
        yield styled(f"{int(100 * budget.spent / budget.gpu_hours)}% spent", "yellow")
    else:
        yield styled("spent: no guarantee", "red") if budget.standing == "spent" else ""


def _restrictions(queue: QueueRow) -> Iterator[Cell]:
    if queue.policy_problem:
        yield styled(f"Starts no jobs. {queue.policy_problem}", "red")
    if queue.paused:
        yield styled("Paused", "yellow")
    if queue.namespaces is not None or queue.namespace_selector is not None:
        listed = queue.namespaces or ()
        ways = [", ".join(listed[:MAX_NAMESPACES_NAMED])] if listed else []
        if (more := len(listed) - MAX_NAMESPACES_NAMED) > 0:
            ways.append(f"{more} more")
        if queue.namespace_selector is not None:
            ways.append("those that its namespaceSelector matches")
        yield f"Namespaces: {' and '.join(ways) or 'none'}"


def _branches(queues: Mapping[str, QueueRow]) -> Iterator[tuple[str, QueueRow]]:
    """Each queue below its parent, with the lines that lead to it. No depth is too deep."""
    tops = [queue for queue in queues.values() if queue.parent is None and not queue.problem]
    stack = [(queue, 0, "", True) for queue in reversed(tops)]
    while stack:
        queue, depth, stems, last = stack.pop()
        if depth > MAX_LEVELS_DRAWN:
            yield f"{stems}[{depth + 1}] ", queue
        elif depth:
            yield stems + ("└ " if last else "├ "), queue
            if depth < MAX_LEVELS_DRAWN:
                stems += "  " if last else "│ "
        else:
            yield "", queue
        stack += (
            (queues[name], depth + 1, stems, name == queue.children[-1])
            for name in reversed(queue.children)
        )


def _print_resource(
    branches: Sequence[tuple[str, QueueRow]], scale: Scale, with_usage: bool
) -> None:
    # One scale for all bars, so that their lengths can be compared.
    full = max(
        getattr(share, scale.resource)
        for _, queue in branches
        for share in (queue.allocated, queue.fair_share, queue.deserved)
    )

    def cells(lines: str, queue: QueueRow) -> Iterator[Cell]:
        shares = (queue.allocated, queue.fair_share, queue.deserved, queue.limit)
        allocated, fair, quota, limit = (getattr(share, scale.resource) for share in shares)
        yield _label(lines, queue.name)
        yield _bar(allocated, fair, quota, limit, full)
        for share in (*shares, queue.request, queue.non_preemptible):
            yield figure(getattr(share, scale.resource) / scale.unit)
        if with_usage:
            yield f"{getattr(queue.usage, scale.resource):.0%}"

    headings = (*_HEADINGS, "Usage") if with_usage else _HEADINGS
    columns: tuple[str | Column, ...] = (
        "Queue",
        Column(no_wrap=True),
        *(Column(heading, justify="right", no_wrap=True) for heading in headings),
    )
    rows = (list(cells(*branch)) for branch in branches)
    print_table(f"Queues: {scale.title}", columns, rows, tight=True)


def _label(lines: str, name: str) -> Cell:
    if not lines:
        return name
    # A long name then folds beside the lines, not across them.
    label = Table.grid(Column(no_wrap=True), Column(overflow="fold"))
    label.add_row(Text(lines, "dim"), styled(name, ""))
    return label


def _bar(allocated: float, fair: float, quota: float, limit: float, full: float) -> Text:
    def cells(amount: float) -> int:
        return max(1, round(BAR_CELLS * amount / full)) if amount else 0

    used, due = cells(allocated), cells(fair)
    marks = [("█", "green")] * min(used, due)
    marks += [("▓", "yellow")] * (used - due) + [("░", "green")] * (due - used)
    marks += [("·", "dim")] * (BAR_CELLS - len(marks))
    # From the right, so that one mark does not shift the other.
    for amount, _, mark in sorted([(quota, 0, "|"), (limit, 1, "]")], reverse=True):
        if 0 <= amount <= full:
            marks.insert(cells(amount), (mark, "bold"))
    return Text.assemble(*marks)


def figure(amount: float) -> str:
    if amount < 0:
        return "∞"
    suffixes = iter("kMGTPEZY")
    suffix = ""
    while amount >= (1000 if suffix else 10**MAX_DIGITS_SHOWN):
        amount, suffix = amount / 1000, next(suffixes)
    decimals = min(3, MAX_DIGITS_SHOWN - 1 - len(suffix) - len(str(int(amount))))
    return rounded(amount, max(decimals, 0)) + suffix
