"""Durations as Go writes them, such as `1h30m`."""

import math
import re
from fractions import Fraction
from typing import Annotated

from pydantic import PlainValidator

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
