"""Waiting for a condition, instead of sleeping for a guessed time."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

POLL_SECONDS = 0.1


def eventually(check: Callable[[], T | None], timeout: float = 60) -> T:
    """Return the first truthy value of `check`. An exception from it is not retried."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := check()):
        if time.monotonic() >= deadline:
            raise AssertionError(f"still {value!r} after {timeout} s")
        time.sleep(POLL_SECONDS)
    return value
