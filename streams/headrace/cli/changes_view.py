"""What changed between two states, for people."""

from headrace.cli.terminal import print_table, say
from headrace.history.changes import Row, Tables, changed_fields, changed_rows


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
    return ", ".join(changed_fields(before, after)).replace("_", " ")


def _standing(pod: Row | None) -> str:
    if pod is None:
        return "absent"
    if "node" in pod:
        return f"{pod['stage']} on {pod['node']}"
    return f"{pod['stage']}: {pod['message']}" if "message" in pod else str(pod["stage"])
