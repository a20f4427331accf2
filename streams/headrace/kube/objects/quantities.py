"""Kubernetes quantities and Go durations, read exactly.

`kubernetes.utils.parse_duration` refuses "1.5s", and durationpy takes "1d".
"""

import math
import re
from fractions import Fraction
from functools import lru_cache
from typing import Annotated

from pydantic import PlainValidator

from headrace.kube.objects.quantity_syntax import NOT_A_QUANTITY, parse_quantity
from headrace_schemas.base import MAX_AMOUNT

MILLI = 1000
MAX_MILLI = MAX_AMOUNT * MILLI
CACHED_QUANTITIES = 8192

MAX_DURATION_CHARS = 256
# Go counts nanoseconds in 64 bits.
MAX_DURATION_MS = (2**63 - 1) // 10**6

_UNIT_NS = {
    "ns": 1,
    "us": 10**3,
    "\N{MICRO SIGN}s": 10**3,
    "\N{GREEK SMALL LETTER MU}s": 10**3,
    "ms": 10**6,
    "s": 10**9,
    "m": 60 * 10**9,
    "h": 3600 * 10**9,
}
_TERM = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNIT_NS)})")
_DURATION = re.compile(rf"[+-]?(?:0|(?:{_TERM.pattern})+)")


def parse_milli(value: object) -> int:
    """Return a quantity in thousandths, or raise `ValueError`.

    The API server rounds each entry of a resource list up to a thousandth before anything is
    summed, so nothing finer can matter.
    """
    if isinstance(value, str):
        return _parse_text(value)
    if isinstance(value, int | float):
        return _parse_text(repr(value))
    raise ValueError(NOT_A_QUANTITY)


@lru_cache(maxsize=CACHED_QUANTITIES)
def _parse_text(text: str) -> int:
    if (value := parse_quantity(text)) < 0:
        raise ValueError("should not be negative")
    return min(math.ceil(value * MILLI), MAX_MILLI)


Milli = Annotated[int, PlainValidator(parse_milli)]
ResourceList = dict[str, Milli]


def whole_units(milli: int) -> int:
    return min(-(-milli // MILLI), MAX_AMOUNT)


def amounts(resources: ResourceList) -> dict[str, int]:
    """Convert thousandths to the models' units, in name order and without zeros."""
    return {
        name: min(milli, MAX_AMOUNT) if name == "cpu" else whole_units(milli)
        for name, milli in sorted(resources.items())
        if milli
    }


def parse_duration_ms(value: object) -> int:
    """Return a duration in milliseconds, rounded up, or raise `ValueError`."""
    if not (
        isinstance(value, str) and len(value) <= MAX_DURATION_CHARS and _DURATION.fullmatch(value)
    ):
        raise ValueError("should be a duration such as 0s, 10m or 1h30m, in units up to hours")
    total_ns = sum(Fraction(number) * _UNIT_NS[unit] for number, unit in _TERM.findall(value))
    if total_ns and value.startswith("-"):
        raise ValueError("should not be negative")
    return min(math.ceil(Fraction(total_ns, 10**6)), MAX_DURATION_MS)


DurationMs = Annotated[int, PlainValidator(parse_duration_ms)]
