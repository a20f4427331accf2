"""The check that subgroups form a tree."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from headrace.kube.objects.validation import Findings, quote
from headrace_schemas.groups import MAX_SUBGROUPS, Subgroup


def checked(subgroups: Sequence[Subgroup], path: str, findings: Findings) -> tuple[Subgroup, ...]:
    """Return the subgroups, or none of them if they are not a tree."""
    if fault := _fault(subgroups):
        findings.note_malformed(f"{path} {fault}")
        return ()
    return tuple(subgroups)


def _fault(subgroups: Sequence[Subgroup]) -> str | None:
    if len(subgroups) > MAX_SUBGROUPS:
        return f"makes {len(subgroups):,} subgroups, over the limit of {MAX_SUBGROUPS}"
    parents: dict[str, list[str]] = {}
    for each in subgroups:
        if each.name in parents:
            return f"has two subgroups named {quote(each.name)}"
        parents[each.name] = [each.parent] if each.parent else []
    for each in subgroups:
        if each.parent and each.parent not in parents:
            return f"gives {quote(each.name)} the parent {quote(each.parent)}, which is not listed"
    try:
        TopologicalSorter(parents).prepare()
    except CycleError as error:
        return f"has a cycle: {quote(error.args[1][0])} is its own ancestor"
    return None
