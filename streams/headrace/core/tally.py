"""Running totals that forget what has returned to zero."""

from typing import TypeVar

Key = TypeVar("Key")


def tally(totals: dict[Key, int], key: Key, change: int) -> None:
    """Dropping zeros lets a charge and its refund leave no trace, and bounds the dict."""
    if total := totals.get(key, 0) + change:
        totals[key] = total
    else:
        totals.pop(key, None)
