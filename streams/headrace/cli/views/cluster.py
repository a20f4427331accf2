"""A cluster's nodes, GPUs and pods, and what changed between two states."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from pydantic_core import to_json
from rich.text import Text

from headrace.cli.terminal import Cell, print_bytes, print_json, print_table, rounded, say, styled
from headrace.cli.views.queues import figure, print_queues
from headrace.clock import timestamp
from headrace.core.message_texts import gpus, spell_instances, spell_slices
from headrace.core.next_job_status import NextJobStatus, next_job_statuses
from headrace.core.projections.device_use import claims_of, spell_devices
from headrace.core.reservation_status import ReservationStatus, reservation_statuses
from headrace.core.state import ClusterState
from headrace.core.table_rows import node_rows, queue_rows
from headrace.history.explain.timeline import some_of
from headrace.history.state_diff import (
    Row,
    changed_fields,
    changed_rows,
    heading_of,
    state_document,
    tables_of,
)
from headrace.kube.device_plugins.nvidia import charge_milli, is_other_gpu, is_slice
from headrace_schemas import Card, CardRow, Node, NodeRow
from headrace_schemas.devices import WHOLE_CARD_MILLI, Geometry

MAX_CARDS_DRAWN = 16
MAX_PODS_NAMED = 4
_GIB = 2**30


def print_state(state: ClusterState, json: bool) -> None:
    if json:
        _print_tables(state_document(state))
    elif _print_heading(state):
        print_nodes(state)
        print_queues(queue_rows(state), with_usage=state.policy.usage_window_ms is not None)
        print_reservations(reservation_statuses(state), next_job_statuses(state))
        print_table("Leaving", ("Pod", "Node", "Why"), _leaving(state))
        print_table("Nominated", ("For", "Node", "Cards", "Why"), _nominated(state))
        print_table("Pending", ("Pod", "Why"), _pending(state))


def print_shares(state: ClusterState, json: bool) -> None:
    rows = queue_rows(state)
    if json:
        print_json({"queues": {k: row.model_dump(exclude_none=True) for k, row in rows.items()}})
    elif _print_heading(state):
        print_queues(rows, with_usage=state.policy.usage_window_ms is not None)


def print_nodes(state: ClusterState) -> None:
    headings = ("Node", "Cards", "GPUs", "CPU", "Memory GiB", "Pods")
    nodes = list(node_rows(state).values())
    print_table("Nodes", headings, map(_node_cells, nodes))
    by_model: dict[str, list[str]] = {}
    for node in nodes:
        for model in node.models or ():
            by_model.setdefault(model, []).append(node.name)
    print_table(
        "GPU models", ("Model", "Nodes"), ((m, some_of(by_model[m])) for m in sorted(by_model))
    )
    print_gpus(nodes)
    print_table("Claims", ("ResourceClaim", "Node", "Devices", "Pods"), _claims(state))


def print_reservations(
    reservations: Mapping[str, ReservationStatus], next_jobs: Mapping[str, NextJobStatus]
) -> None:
    rows = (
        (
            name,
            each.phase,
            each.start or "",
            each.end or "",
            ", ".join(each.queues) or ("(maintenance)" if each.start else ""),
            some_of(each.nodes),
            each.message,
        )
        for name, each in reservations.items()
    )
    print_table(
        "Reservations", ("Name", "Phase", "Start", "End", "Queues", "Nodes", "Status"), rows
    )
    jobs = ((name, each.job, each.phase, each.message) for name, each in next_jobs.items())
    print_table("Next in line", ("NextJob", "Job", "Phase", "Status"), jobs)


def _print_tables(document: dict[str, object]) -> None:
    # Python's own encoder takes a second to indent ten thousand pods.
    print_bytes([to_json(document, indent=2, ensure_ascii=True)])


def _print_heading(found: ClusterState) -> bool:
    """Say where in the log this is. False if there is no cluster to show."""
    if not found.now_ms and not found.watches:
        say("No cluster has been recorded up to this point.")
        return False
    say(f"At offset {found.chain.offset}, {timestamp(found.now_ms)}")
    if not found.current:
        say("A list was under way or a watch was lost, so this may be incomplete.", "yellow")
    say()
    return True


def _pending(state: ClusterState) -> Iterator[tuple[str, ...]]:
    for key, pod in sorted(state.pods.items()):
        if pod.stage == "pending":
            yield key, pod.report.command.message if pod.report else "Not considered yet"


def _claims(state: ClusterState) -> Iterator[tuple[str, ...]]:
    """Those that hold devices."""
    for key, claim in sorted(state.allocations.claims.by_key.items()):
        pods = sorted(name for name, pod in claim.holders.items() if not pod.nominated)
        held = [each.allocation for each in claim.bookings if each.stages != ("nominated",)]
        if held:
            devices = (state.allocations.inventory.find(d) for each in held for d in each.devices)
            nodes = sorted({each.node or "(many)" for each in devices if each})
            yield key, ", ".join(nodes), spell_devices(held), some_of(pods) or "(none)"


def _leaving(state: ClusterState) -> Iterator[tuple[str, ...]]:
    for key, pod in sorted(state.pods.items()):
        if pod.stage == "terminating" and pod.node is not None:
            done = "Evicted" if pod.evicted else "Being deleted"
            yield key, pod.node, pod.eviction.message if pod.eviction else done


def _nominated(state: ClusterState) -> Iterator[tuple[str, ...]]:
    for key, pod in sorted((state.pods | state.replacements).items()):
        if pod.nominated:
            if pod.replaces:
                why = "It was evicted to restart here, and its replacement is awaited"
            else:
                why = pod.report.command.message if pod.report else "Waiting for others to leave"
            claimed = (name for names in (claims_of(pod) or {}).values() for name in names)
            yield (
                pod.replaces or key,
                pod.node or "",
                ",".join([*map(str, pod.cards), *claimed]),
                why,
            )


def _node_cells(node: NodeRow) -> tuple[str | Text, ...]:
    def usage(resource: str, unit: int) -> str:
        used, total = node.used.get(resource, 0), node.allocatable.get(resource, 0)
        return f"{rounded(used / unit, 2)}/{rounded(total / unit, 2)}"

    troubles = {"unreadable": node.problem, "not ready": not node.ready, "cordoned": node.cordoned}
    troubles["more pods than cards"] = bool(node.beyond_cards_milli)
    remark = "".join(f" ({trouble})" for trouble, applies in troubles.items() if applies)
    more = len(node.pods) - MAX_PODS_NAMED
    # A replica or an instance is only a part of a GPU.
    sizes = [(card.used_milli, card.milli or WHOLE_CARD_MILLI) for card in node.cards]
    total_milli = sum(size for _, size in sizes)
    sizes.append((node.beyond_cards_milli or 0, sizes[0][1] if sizes else WHOLE_CARD_MILLI))
    used_milli = sum(used * size // WHOLE_CARD_MILLI for used, size in sizes)
    for resource in filter(is_other_gpu, node.allocatable):
        used_milli += charge_milli(resource) * node.used.get(resource, 0)
        total_milli += charge_milli(resource) * node.allocatable[resource]
    return (
        Text.assemble(styled(node.name, ""), styled(remark, "red")),
        _card_marks(node.cards[:MAX_CARDS_DRAWN]),
        f"{gpus(used_milli)}/{gpus(total_milli)}",
        usage("cpu", 1000),
        usage("memory", _GIB),
        ", ".join(node.pods[:MAX_PODS_NAMED]) + (f" and {more} more" if more > 0 else ""),
    )


def _card_marks(cards: Iterable[CardRow]) -> Text:
    marks = {0: ("·", "dim"), WHOLE_CARD_MILLI: ("■", "green")}
    shared, faulty = ("◧", "yellow"), ("✗", "red")
    return Text.assemble(
        *(faulty if card.fault else marks.get(card.used_milli, shared) for card in cards)
    )


def print_gpus(nodes: Sequence[Node | NodeRow]) -> None:
    """A `NodeRow` shows what is in use too."""
    rows = (row for node in nodes for row in _gpu_rows(node))
    print_table("Shared GPUs", ("Node", "Sharing", "Cards", "Model", "Each"), rows)
    problems = (
        (node.name, styled(problem, "red"))
        for node in nodes
        for problem in filter(None, (node.gpu_problem, node.cordon_problem))
    )
    print_table("GPU problems", ("Node", "Why"), problems)


def print_partitions(nodes: Iterable[Node], wanted: Mapping[str, Mapping[int, Geometry]]) -> None:
    rows = []
    for node in nodes:
        for index, geometry in wanted.get(node.name, {}).items():
            present = {each.resource: each.count for each in node.cards[index].slices or ()}
            before, after = spell_slices(present), spell_slices(geometry)
            if before != after:
                rows.append((node.name, str(index), before, styled(after, "cyan")))
    print_table("Partitions", ("Node", "Card", "Now", "Wanted"), rows)


def _gpu_rows(node: Node | NodeRow) -> Iterator[tuple[Cell, ...]]:
    # Those of DRA are in the table of claims.
    cards: Sequence[Card | CardRow] = [c for c in node.cards if not getattr(c, "device", None)]
    if node.dialect or any(map(_has_a_fraction, cards)):
        first = 0
        for (model, text, fault), alike in groupby((c.model, _contents(c), c.fault) for c in cards):
            last = first + len(list(alike)) - 1
            span = f"{first}-{last}" if last > first else str(first)
            each = styled(f"{fault}: {text}", "red") if fault else text
            yield node.name, node.dialect or "fractions", span, model or "", each
            first = last + 1
    if all(card.slices is None for card in cards) and (fixed := _fixed_slices(node)):
        yield node.name, "static", "", "", fixed


def _has_a_fraction(card: Card | CardRow) -> bool:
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
        return (present or "unpartitioned") + coming
    if row and row.instances is not None:
        return f"MIG: {spell_instances(row.instances) or 'no instances'}"
    if isinstance(card, Card) and card.profiles:
        return f"MIG on demand: {', '.join(each.name for each in card.profiles)}"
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


def print_changes(earlier: ClusterState, later: ClusterState, json: bool) -> None:
    before, after = tables_of(earlier), tables_of(later)
    changed = changed_rows(after, before)
    if json:
        since = heading_of(earlier) | changed_rows(before, after)
        _print_tables(heading_of(later) | changed | {"since": since})
        return
    say(f"From offset {earlier.chain.offset} to {later.chain.offset}")
    say()
    for name in ("nodes", "queues", "reservations", "next_jobs", "jobs"):
        rows = ((key, _summary(before[name].get(key), row)) for key, row in changed[name].items())
        print_table(name.replace("_", " ").capitalize(), ("Name", "Change"), rows)
    pods = (
        (key, _status(before["pods"].get(key)), _status(row))
        for key, row in changed["pods"].items()
    )
    print_table("Pods", ("Pod", "Before", "After"), pods)
    if not any(changed.values()):
        say("Nothing changed.")


def _summary(before: Row | None, after: Row | None) -> str:
    if before is None or after is None:
        return "added" if after else "removed"
    names = changed_fields(before, after)
    return ", ".join(_change(name, before.get(name), after.get(name)) for name in names)


def _change(field: str, before: object, after: object) -> str:
    label = field.removesuffix("_ms").replace("_", " ")
    old, new = _in_brief(before), _in_brief(after)
    return label if old == new or field.endswith("_ms") else f"{label} {old} → {new}"


def _in_brief(value: object) -> str:
    """Shares by their GPUs, and lists by their length."""
    match value:
        case {"gpu": float(amount)} | float(amount):
            return figure(amount)
        case dict():
            return ""
        case tuple():
            return str(len(value))
        case bool():
            return "yes" if value else "no"
    return "none" if value is None else str(value)


def _status(pod: Row | None) -> str:
    if pod is None:
        return "absent"
    if "node" in pod:
        return f"{pod['stage']} on {pod['node']}"
    return f"{pod['stage']}: {pod['message']}" if "message" in pod else str(pod["stage"])
