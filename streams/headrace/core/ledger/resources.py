"""Sums of the three resources that queues share: thousandths of a GPU, millicores and bytes."""

from collections.abc import Iterable
from typing import TypeVar

Resources = tuple[int, int, int]

RESOURCES = ("gpu", "cpu", "memory")
NOTHING: Resources = (0, 0, 0)
# Above any sum of amounts, so that no comparison needs a special case.
UNLIMITED = 1 << 100

Key = TypeVar("Key")


def plus(a: Resources, b: Resources, times: int = 1) -> Resources:
    # A job of one pod then shares that pod's amounts, which saves both time and memory.
    if times == 1:
        return b if a is NOTHING else (a[0] + b[0], a[1] + b[1], a[2] + b[2])
    if times == -1:
        return NOTHING if a is b else (a[0] - b[0], a[1] - b[1], a[2] - b[2])
    return a[0] + times * b[0], a[1] + times * b[1], a[2] + times * b[2]


def total(parts: Iterable[Resources]) -> Resources:
    gpu = cpu = memory = 0
    for part in parts:
        gpu, cpu, memory = gpu + part[0], cpu + part[1], memory + part[2]
    return gpu, cpu, memory


def within(a: Resources, bound: Resources) -> bool:
    return a[0] <= bound[0] and a[1] <= bound[1] and a[2] <= bound[2]


def resources_of(values: Iterable[int]) -> Resources:
    gpu, cpu, memory = values
    return gpu, cpu, memory


def tally(totals: dict[Key, int], key: Key, change: int) -> None:
    """Dropping zeros lets a charge and its refund leave no trace, and bounds the dict."""
    if total := totals.get(key, 0) + change:
        totals[key] = total
    else:
        totals.pop(key, None)
