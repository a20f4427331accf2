"""Hiding the names of other namespaces' objects in an answer.

Such a name is always written `namespace/name`, in a field or in a message. Whatever has that form
is hidden unless it is known to be harmless, so a new field or message needs no care here.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

HIDDEN = "(hidden)"

_NAME = re.compile(
    r"(?<![\w./-])(?!\d+/\d+ nodes fit)([a-z0-9](?:[a-z0-9-]*[a-z0-9])?)/[a-z0-9](?:[\w./#-]*\w)?"
)
# These hold a resource, a label or a taint, or a command on the user's own objects.
_NO_NAMES = frozenset(("command", "resource"))
# What a job of another namespace still shows, so that a user can see who is ahead.
_PUBLIC = frozenset(
    (
        *("pool", "queue", "status", "position", "priority", "pods", "gpus", "submitted"),
        *("started", "expected_start", "wait_s", "gpu_hours", "evictions", "reason"),
    )
)


def namespaces_in(document: Any) -> set[str]:
    found: set[str] = set()

    def note(name: re.Match[str]) -> str:
        found.add(name[1])
        return name[0]

    _rewritten(document, note)
    return found


def redacted(document: Any, visible: Collection[str], harmless: Collection[str] = ()) -> Any:
    """`harmless` are whole words that only look like names, such as the resource `rdma/hca`."""
    return _rewritten(document, lambda m: m[0] if m[1] in visible or m[0] in harmless else HIDDEN)


def visible_jobs(rows: list[dict[str, Any]], visible: Collection[str]) -> list[dict[str, Any]]:
    """Other namespaces' jobs lose their names, and are left out once they have ended."""
    return [
        row
        if row["namespace"] in visible
        else {key: value if key in _PUBLIC else None for key, value in row.items()}
        | {"name": HIDDEN}
        for row in rows
        if row["namespace"] in visible or row["status"] != "ended"
    ]


def _rewritten(value: Any, replace: Callable[[re.Match[str]], str]) -> Any:
    if isinstance(value, str):
        return _NAME.sub(replace, value) if "/" in value else value
    if isinstance(value, list):
        return [_rewritten(each, replace) for each in value]
    if isinstance(value, dict):
        return {
            _rewritten(key, replace): each if key in _NO_NAMES else _rewritten(each, replace)
            for key, each in value.items()
        }
    return value
