"""The results of `audit`, `replay` and `shadow`."""

import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from tempfile import SpooledTemporaryFile
from typing import Any, Literal

from headrace.cli.terminal import OnProgress, csv_line, print_json, print_lines, print_table, say
from headrace.clock import timestamp
from headrace.core.message_texts import wording
from headrace.history.audit import listings
from headrace.history.audit.auditor import Audit
from headrace.history.audit.findings import MAX_KEPT_OF_A_KIND, Findings
from headrace.history.audit.hash_chain import Head
from headrace.history.audit.listings import Period, Selection
from headrace.history.replay import (
    Divergence,
    Part,
    Replay,
    SnapshotFindings,
    Unverified,
)
from headrace.history.shadow import Difference, ShadowReport
from headrace.log.interface import Log
from headrace_schemas.decisions import Verdict

MAX_BYTES_IN_MEMORY = 8 * 2**20
# A table is laid out whole, so a long list is several.
ROWS_PER_TABLE = 500
MAX_SHOWN_DIFFERENCES = 20

_WHY_UNCHECKED = {
    "trimmed": "which were trimmed or lost",
    "no_state": "which are in the log, but have no state before them",
    "gap": "which begin with a gap",
}
# The first of these that differs explains the rest.
_CAUSES_OF_DIVERGENCE = {
    "log_hash": "A record before it has been altered, dropped or inserted.",
    "existence": "There was nothing to decide at the offset at which it says it was made.",
}
_SHADOW_COUNTS = {
    "placed": "Pods that it placed",
    "agreed": "  Headrace agrees",
    "other_node": "  Headrace would have chosen another node",
    "left_pending": "  Headrace would have left pending",
    "would_place": "Pending pods that Headrace would have placed",
    "would_evict": "Pods that Headrace would have evicted",
    "would_partition": "Nodes that Headrace would have partitioned",
    "unjudged": "Pods placed while the watch was down",
}

Format = Literal["table", "json", "csv"]
Reader = Callable[[Callable[[Log, OnProgress], Awaitable[Any]]], Any]
"""Runs a function on the open log."""


def audit_document(result: Audit) -> dict[str, object]:
    violations, notices = result.report.violations, result.report.notices
    return {
        "violations": [asdict(each) for each in violations.in_order()],
        "violation_counts": violations.counts,
        "notices": [asdict(each) for each in notices.in_order()],
        "notice_counts": notices.counts,
        "unacknowledged": [str(each) for each in result.unacknowledged],
        "first_offset": result.first_offset,
        "from_snapshot": result.from_snapshot,
        "unchecked": [asdict(each) for each in result.unchecked],
        "records": result.records,
        "decisions": result.decisions,
        "passed_over": result.passed_over,
        "head": str(result.head) if result.head else None,
        "unsealed_from": result.unsealed_from,
    }


def print_audit(result: Audit, kept: Head | None) -> None:
    violations = result.report.violations
    _print_findings("Violations", violations)
    _print_findings("Notices, which are not the scheduler's doing", result.report.notices)
    scope = f"in {result.records:,} records with {result.decisions:,} decisions"
    if count := violations.counts.total():
        say(f"{count:,} violation{'s' * (count > 1)} {scope}.", "red")
    else:
        say(f"No violations {scope}.", "" if result.unacknowledged else "green")
        if kept:
            say(f"Up to offset {kept.offset}, it is the log that the kept head was taken of.")
    for fresh_start in result.unacknowledged:
        say(f"Nobody has acknowledged the fresh start at offset {fresh_start.offset}.", "red")
        say("If the scheduler's own logs tell of that loss, give this and every later audit:")
        say(f"--acknowledge {fresh_start}")
    for each in result.unchecked:
        why = _WHY_UNCHECKED[each.why]
        say(f"Not checked: offsets {each.first} to {each.last}, {why}.", "yellow")
    if result.from_snapshot is not None:
        say(f"The snapshot at offset {result.from_snapshot} was taken on trust.", "yellow")
    if "BrokenChain" in violations.counts:
        say("What was found after a break in the chain may only follow from the break.")
    if result.passed_over:
        say(f"Fenced or resent decisions, which changed nothing: {result.passed_over:,}.")
    if result.unsealed_from is not None:
        say(f"No hash in the log covers the records from offset {result.unsealed_from} on yet.")
    if result.head:
        say("Keep the head elsewhere, and give it to a later audit as --head:")
        say(str(result.head))


def _print_findings(title: str, findings: Findings) -> None:
    if max(findings.counts.values(), default=0) > MAX_KEPT_OF_A_KIND:
        title += f" (the first {MAX_KEPT_OF_A_KIND} of each kind)"
    rows = ((str(f.offset), f.kind, f.subject, f.message) for f in findings.in_order())
    print_table(title, ("Offset", "Kind", "Subject", "What"), rows)


def print_decisions(read: Reader, period: Period, selection: Selection, form: Format) -> None:
    async def spool_all(log: Log, on_progress: OnProgress) -> None:
        async for row in listings.list_decisions(log, period, selection, on_progress):
            spool.write(f"{json.dumps(row._asdict())}\n")

    # Printed only at the end, so that a failure leaves no list that looks complete.
    with SpooledTemporaryFile(MAX_BYTES_IN_MEMORY, "w+") as spool:
        read(spool_all)
        spool.seek(0)
        rows = (_cells(json.loads(line).values()) for line in spool)
        if form == "json":
            print_lines(_json_list("decisions", (line.rstrip() for line in spool)))
        elif form == "csv":
            _print_csv(listings.StepRow._fields, rows)
        else:
            _print_pages(rows)


def print_gpu_hours(read: Reader, period: Period, selection: Selection, form: Format) -> None:
    found = read(lambda log, on_progress: listings.gpu_hours(log, period, selection, on_progress))
    total = round(sum(row.gpu_hours for row in found.queues), 6)
    if form == "json":
        queues = {
            row.queue: {"parent": row.parent, "gpu_hours": row.gpu_hours} for row in found.queues
        }
        ends = {"since_ms": found.since_ms, "until_ms": found.until_ms}
        print_json(ends | {"gpu_hours": total, "queues": queues})
    elif form == "csv":
        _print_csv(listings.QueueHours._fields, map(_cells, found.queues))
    elif found.since_ms is None or found.until_ms is None:
        say("The log has no time in that period.")
    else:
        rows = ((row.queue, row.parent or "", f"{row.gpu_hours:,.2f}") for row in found.queues)
        print_table("GPU-hours", ("Queue", "Parent", "GPU-hours"), rows)
        say(
            f"{total:,.2f} in all, from {timestamp(found.since_ms)} to {timestamp(found.until_ms)}."
        )


def _cells(values: Iterable[object]) -> list[str]:
    return [_cell(value) for value in values]


def _cell(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.6f}"
        case list():
            return "|".join(map(str, value))
    return str(value)


def _print_csv(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print_lines([csv_line(headings)])
    print_lines(map(csv_line, rows))


def _json_list(name: str, items: Iterator[str]) -> Iterator[str]:
    yield f'{{"{name}": ['
    if last := next(items, None):
        for item in items:
            yield f"  {last},"
            last = item
        yield f"  {last}"
    yield "]}"


def _print_pages(rows: Iterator[list[str]]) -> None:
    headings = [name.replace("_", " ").capitalize() for name in listings.StepRow._fields]
    count = 0
    while page := list(islice(rows, ROWS_PER_TABLE)):
        print_table("Decisions, continued" if count else "Decisions", headings, page, tight=True)
        count += len(page)
    say(f"{count:,} step{'s' * (count != 1)}." if count else "No decision matches.")


def print_replay(result: Replay) -> None:
    others = result.other_engines
    if result.first_offset:
        say(f"The records before offset {result.first_offset} were not checked.", "yellow")
    if result.from_snapshot is not None:
        say(f"Started from the snapshot at offset {result.from_snapshot}.")
    if first := result.first_divergence:
        say(f"{result.diverged} of {result.decisions} decisions came out differently.", "red")
        _print_divergence(first)
    elif result.unverified or result.unchecked:
        total = result.decisions + result.unchecked
        say(f"{result.verified} of {total} decisions in {result.records} records reproduced.")
    else:
        say(f"All {result.decisions} decisions in {result.records} records reproduced.", "green")
    for each in result.unverified:
        _print_unverified(each)
    if first := others.first_difference:
        say(
            f"{others.differed} of the {others.decisions} decisions that other versions of the "
            f"engine made differ from this one's, version {result.engine_version}.",
            "yellow",
        )
        say("Their hashes are sound, so these may be differences between versions.")
        _print_divergence(first, f" by version {first.engine_version},")
    if result.unsealed and not result.diverged:
        say(f"No decision's hash covers the last {result.unsealed} of the records yet.")
    if result.unchecked:
        say(f"{result.unchecked} decisions go back to trimmed records, and were not checked.")
    if result.unreadable:
        say(
            f"{result.unreadable} unreadable records were passed over; `events` shows where.", "red"
        )
    _print_snapshots(result.snapshots, is_log_sound=not result.diverged)


def _print_unverified(found: Unverified) -> None:
    how = "No release can verify them."
    if found.release:
        how = f"To verify them, run `replay --to {found.last_offset}` with release {found.release}."
    say(
        f"Not verified: {found.decisions} decisions of engine {found.engine_version}, at offsets "
        f"{found.first_offset} to {found.last_offset}. {how}",
        "yellow",
    )


def _print_divergence(first: Divergence, maker: str = "") -> None:
    say(f"The first, at offset {first.offset},{maker} differs in: {', '.join(first.fields)}.")
    if causes := [why for name, why in _CAUSES_OF_DIVERGENCE.items() if name in first.fields]:
        say(causes[0])
    if first.engine_fault:
        say(f"{first.engine_fault}.")
    elif not first.differences and "existence" not in first.fields:
        say("It says the same of every pod and node, in another order or grouping.")
    say()
    rows = (
        (f"{each.kind} {each.name}", *_both_in_words(each.recorded, each.remade))
        for each in first.differences[:MAX_SHOWN_DIFFERENCES]
    )
    print_table(f"Decision {first.seq}", ("Of", "Recorded", "Remade"), rows)
    if (more := len(first.differences) - MAX_SHOWN_DIFFERENCES) > 0:
        say(f"--json shows {more} more.")


def _both_in_words(*sides: list[Part]) -> list[str]:
    """Charges are long, so they are shown only where nothing else differs."""
    brief = [[part | {"charge": None} for part in side] for side in sides]
    shown = sides if brief[0] == brief[1] else brief
    return ["; ".join(map(_phrase, parts)) or "nothing" for parts in shown]


def _phrase(part: Part) -> str:
    if "value" in part:
        return "none" if part["value"] is None else str(part["value"])
    if "verdict" in part:
        verdict = Verdict.model_validate(part["verdict"])
        return f"{verdict.reason}: {wording(verdict)}"
    details = (f"{name} {value}" for name, value in part.items() if value and name != "step")
    return f"{part['step']}: {', '.join(details)}"


def _print_snapshots(found: SnapshotFindings, *, is_log_sound: bool) -> None:
    if found.wrong:
        # If a record was altered, the snapshots may be all that is left of the truth.
        advice = " Delete the snapshots, as docs/history.md says." if is_log_sound else ""
        say(
            f"{len(found.wrong)} snapshots do not hold the log's state, the first at offset "
            f"{found.wrong[0]}.{advice}",
            "red",
        )
    if found.good:
        say(f"{found.good} snapshots match the log.")
    if found.unusable:
        say(f"{found.unusable} snapshots are damaged or another log's, and are not used.", "yellow")
    if found.other_release:
        say(f"{found.other_release} snapshots are of a newer format, and are not used.", "yellow")


def print_shadow(found: ShadowReport) -> None:
    headings = ("Time", "Difference", "Subject", "Their node", "Our node", "Why")
    print_table("Differences", headings, map(_difference_cells, found.differences))
    if found.left_out:
        say(f"{found.left_out} earlier differences are left out; --latest shows more.")
        say()
    reasons = ((reason, str(pods)) for reason, pods in found.pending_reasons.items())
    print_table("Why Headrace would have left pods pending", ("Reason", "Pods"), reasons)
    counts = ((_SHADOW_COUNTS[name], str(count)) for name, count in found.counts.items())
    print_table(f"Beside {', '.join(found.schedulers)}", ("What", "Count"), counts)


def _difference_cells(each: Difference) -> tuple[str, ...]:
    kind, nodes = each.kind.replace("_", " "), (each.their_node or "", each.our_node or "")
    return timestamp(each.time_ms), kind, each.subject, *nodes, each.message
