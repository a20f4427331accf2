"""An explanation, for people."""

from collections import Counter
from collections.abc import Sequence

from rich.table import Column

from headrace.cli.terminal import print_table, rounded, say
from headrace.cli.views.queues import CLUSTER_SCALES, print_policies
from headrace.clock import timestamp
from headrace.core.message_texts import spell_instances
from headrace.history.explain import model
from headrace.history.explain.timeline import some_of
from headrace.simulation.forecasts import in_words
from headrace_schemas.devices import WHOLE_CARD_MILLI

_STAGES = {
    "waiting": "nominated",
    "reserved": "being bound",
    "foreign": "left to another scheduler",
}
_OUTCOMES = {"evicted": "Evicted", "failed": "Eviction refused", "open": "Being evicted"}
_WORDS = {"gpu": "GPU", "gpus": "GPUs", "cpu": "CPUs", "mib": "MiB", "hami": "HAMi"}


def print_explanation(found: model.Explanation) -> None:
    say(_headline(found), "bold")
    say(f"At offset {found.offset}, {timestamp(found.time_ms)}")
    say()
    _print_timeline(found)
    if found.eviction:
        _print_eviction(found.eviction)
    if found.placement:
        _print_placement(found.placement)
    if found.waiting and all(pod.stage == "deleted" for pod in found.pods):
        _print_last_wait(found.waiting)
    elif found.waiting:
        _print_waiting(found.waiting)


def _headline(found: model.Explanation) -> str:
    if found.kind == "job":
        stages = Counter(_STAGES.get(pod.stage, pod.stage) for pod in found.pods)
        return f"Job {found.name}: " + ", ".join(f"{n} {stage}" for stage, n in stages.items())
    (pod,) = found.pods
    where = f", on {pod.node}" if pod.node and pod.stage != "deleted" else ""
    return f"Pod {found.name}: {_STAGES.get(pod.stage, pod.stage)}{where}"


def _print_timeline(found: model.Explanation) -> None:
    by_pod = found.kind == "job"
    rows = (
        (
            str(entry.offset),
            timestamp(entry.time_ms),
            *([some_of(key.partition("/")[2] for key in entry.pods)] if by_pod else []),
            entry.message,
        )
        for entry in found.timeline
    )
    columns = (Column("Offset", justify="right"), Column("Time", no_wrap=True))
    title = "Timeline, without its start" if found.timeline_truncated else "Timeline"
    print_table(title, (*columns, *(["Pods"] if by_pod else []), "What happened"), rows)


def _print_eviction(found: model.Eviction) -> None:
    what = f"{_OUTCOMES[found.outcome]}: {found.pod} from {found.node}"
    say(f"{what}, decided at offset {found.offset}, {timestamp(found.time_ms)}", "bold")
    say(f"{found.message}.")
    if others := [key for key in found.victims if key != found.pod]:
        say(f"With it went {', '.join(others)}.")
    if found.min_runtime_ms and found.ran_ms is not None:
        ran_s, least_s = found.ran_ms // 1000, found.min_runtime_ms // 1000
        say(f"Its job had run for {ran_s} s, and its minimum runtime is {least_s} s.")
    say()
    _print_shares(found)


def _print_placement(found: model.Placement) -> None:
    what = f"{'Nominated' if found.held else 'Placed'}: {found.pod} on {found.seat.node}"
    say(f"{what}, decided at offset {found.offset}, {timestamp(found.time_ms)}", "bold")
    say(f"{found.message}.")
    say()
    _print_nodes(found.nodes, " without evictions" if found.decided_by == "eviction" else "")
    if len(found.options) > 1:
        names = list(dict.fromkeys(name for option in found.options for name in option.figures))
        rows = (
            (
                option.node,
                *(_number(option.figures.get(name)) for name in names),
                _label(option.lost_on) if option.lost_on else "(chosen)",
            )
            for option in found.options
        )
        print_table("The best nodes", ("Node", *map(_label, names), "Lost on"), rows)
    if found.card_message:
        _print_cards(found)
    _print_shares(found)


def _print_cards(found: model.Placement) -> None:
    cells = [_card_cells(option) for option in found.cards]
    names = [name for name in (cells[0] if cells else ()) if any(row[name] for row in cells)]
    rows = ([row[name] for name in names] for row in cells)
    print_table(f"Cards of {found.seat.node} then. {found.card_message}", names, rows)


def _card_cells(option: model.CardOption) -> dict[str, str]:
    card, free = option.card, option.free_milli

    def used(part: int | None, whole: int | None) -> str:
        return "" if part is None or whole is None else f"{part}/{whole}"

    return {
        "Card": str(card.index),
        "Chosen": "yes" if option.chosen else "",
        "Free": _number(None if free is None else free / WHOLE_CARD_MILLI),
        "MiB used": used(card.used_memory_mib, card.memory_mib),
        "Cores used": used(card.used_cores, card.cores),
        "Slots used": used(card.used_slots, card.slots),
        "Score": _number(option.score),
        "Slices used": ", ".join(f"{s.used}/{s.count} {s.resource}" for s in card.slices or ()),
        "Instances": spell_instances(card.instances or ()),
        "Fault": card.fault or "",
        "Pods": some_of(card.pods),
    }


def _print_last_wait(found: model.Waiting) -> None:
    """It has no place in line, no start to expect and nothing left to change."""
    reason = f" ({found.reason})" if found.reason else ""
    say(
        f"Deleted before it started: {found.pod}{reason}, as of offset {found.basis_offset}", "bold"
    )
    say(f"{found.message}.")
    say()
    if found.nodes:
        _print_nodes(found.nodes, " this pod by itself")
    _print_shares(found)
    if found.remedies:
        say("What would have placed it", "bold")
    for remedy in found.remedies:
        say(f"  {_remedy(remedy)}.")


def _print_waiting(found: model.Waiting) -> None:
    reason = f" ({found.reason})" if found.reason else ""
    say(f"Waiting: {found.pod}{reason}, at offset {found.basis_offset}", "bold")
    say(f"{found.message}.")
    if found.line:
        say(_position(found.line, found.queues[0].name))
    say(f"{in_words(found.forecast)}.")
    say()
    if found.nodes:
        _print_nodes(found.nodes, " this pod by itself")
    _print_shares(found)
    _print_remedies(found)


def _print_remedies(found: model.Waiting) -> None:
    if found.remedies:
        say("What would place it, as found by running the allocator again", "bold")
        for remedy in found.remedies:
            say(f"  {_remedy(remedy)}.", "green")
            _print_instructions(remedy.changes)
    elif found.reason not in (None, "WaitingForRoom"):
        say("No remedy was found that makes the allocator place it", "bold")
    if found.next_steps:
        say("Next steps, though they do not place it at once", "bold")
    for change in found.next_steps:
        say(f"  {change.message}.")
        _print_instructions([change])
    if found.tried:
        say("Tried too, and not enough", "bold")
    for change in found.tried:
        say(f"  {change.message}.", "dim")
    if found.search_cut_short:
        say("  The search stopped at its limit, with changes left untried.", "dim")


def _print_instructions(changes: Sequence[model.Change]) -> None:
    for how in dict.fromkeys(change.how for change in changes if change.how):
        say(f"    {how}.")
    for change in changes:
        if change.command:
            say(f"    $ {change.command}")


def _position(place: model.QueuePosition, queue: str) -> str:
    text = f'Its job is number {place.position} of {place.length} waiting in queue "{queue}"'
    if place.ahead:
        more = place.position - 1 - len(place.ahead)
        text += f", after {', '.join(place.ahead)}{f' and {more} more' if more else ''}"
    first = f" Queues served first: {some_of(place.queues_ahead)}." if place.queues_ahead else ""
    return f"{text}.{first}"


def _remedy(remedy: model.Remedy) -> str:
    changes = "; and ".join(change.message for change in remedy.changes)
    evicts = f", evicting {some_of(remedy.evicts)}" if remedy.evicts else ""
    return f"{changes}: it gets {remedy.node}{evicts}"


def _print_nodes(nodes: model.NodeCount, qualifier: str) -> None:
    rows = [(str(nodes.fitting), f"fit{qualifier}")]
    rows += ((str(failure.nodes), failure.message) for failure in nodes.failed)
    print_table(f"All {nodes.total} nodes", (Column("Nodes", justify="right"), "Which"), rows)


def _print_shares(found: model.Finding) -> None:
    """Leaves out a resource that nothing bounds or nobody asks for."""
    rows = []
    for queue in found.queues:
        shares = (queue.allocated, queue.fair_share, queue.deserved, queue.limit, queue.request)
        for scale in CLUSTER_SCALES:
            figures = [getattr(share, scale.resource) / scale.unit for share in shares]
            if scale.resource == "gpu" or (max(figures[2:4]) >= 0 and figures[4]):
                rows.append(
                    (queue.name, scale.title, *("∞" if f < 0 else _number(f) for f in figures))
                )
    headings = ("Allocated", "Fair", "Quota", "Limit", "Request")
    columns = (Column(each, justify="right") for each in headings)
    print_table("Its queue's shares then", ("Queue", "Resource", *columns), rows)
    print_policies(found.queues)


def _number(value: float | None) -> str:
    return "" if value is None else rounded(value, 3)


def _label(name: str) -> str:
    text = " ".join(_WORDS.get(word, word) for word in name.split("_"))
    return text[0].upper() + text[1:]
