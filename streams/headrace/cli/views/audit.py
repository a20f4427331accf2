"""An audit's result, for people and as JSON."""

from dataclasses import asdict

from headrace.cli.terminal import print_table, say
from headrace.history.audit.auditor import Audit
from headrace.history.audit.findings import MAX_KEPT_OF_A_KIND, Findings
from headrace.history.audit.hash_chain import Head

_WHY = {
    "trimmed": "which were trimmed or lost",
    "no_state": "which are in the log, but have no state before them",
    "gap": "which begin with a gap",
}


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
        say(f"Not checked: offsets {each.first} to {each.last}, {_WHY[each.why]}.", "yellow")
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
