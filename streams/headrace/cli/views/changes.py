"""What changed between two states, for people."""

from headrace.cli.terminal import print_table, say
from headrace.cli.views.queues import figure
from headrace.history.state_diff import Row, Tables, changed_fields, changed_rows


def print_changes(before: Tables, after: Tables) -> None:
    changed = changed_rows(after, before)
    for name in ("nodes", "queues", "jobs"):
        rows = ((key, _summary(before[name].get(key), row)) for key, row in changed[name].items())
        print_table(name.title(), ("Name", "Change"), rows)
    pods = (
        (key, _standing(before["pods"].get(key)), _standing(row))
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


def _standing(pod: Row | None) -> str:
    if pod is None:
        return "absent"
    if "node" in pod:
        return f"{pod['stage']} on {pod['node']}"
    return f"{pod['stage']}: {pod['message']}" if "message" in pod else str(pod["stage"])
