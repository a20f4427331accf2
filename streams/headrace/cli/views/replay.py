"""What a replay found, for people."""

from headrace.cli.terminal import print_table, say
from headrace.core.messages import wording
from headrace.history.replay import Divergence, Part, Replay, SnapshotFindings, Unverified
from headrace_schemas.decisions import Verdict

MAX_SHOWN_DIFFERENCES = 20

# The first of these that differs explains the rest.
_CAUSES_OF_DIVERGENCE = {
    "log_hash": "A record before it has been altered, dropped or inserted.",
    "existence": "There was nothing to decide at the offset that it names as its basis.",
}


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
        (f"{each.kind} {each.name}", _in_words(each.recorded), _in_words(each.remade))
        for each in first.differences[:MAX_SHOWN_DIFFERENCES]
    )
    print_table(f"Decision {first.seq}", ("Of", "Recorded", "Remade"), rows)
    if (more := len(first.differences) - MAX_SHOWN_DIFFERENCES) > 0:
        say(f"--json shows {more} more.")


def _in_words(parts: list[Part]) -> str:
    return "; ".join(map(_phrase, parts)) or "nothing"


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
