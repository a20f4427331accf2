"""The exact value of a Kubernetes quantity. CEL's process loads this, so it needs no pydantic.

`kubernetes.utils.parse_quantity` takes "1K", "1_0" and "NaN", which the API server refuses, and
rounds to 28 digits.
"""

import re
from fractions import Fraction

MAX_QUANTITY_CHARS = 256
# Beyond this power of ten, any digits that fit the length limit are capped or round up to 1n.
MAX_EXPONENT = 2 * MAX_QUANTITY_CHARS
NOT_A_QUANTITY = "should be a quantity such as 2, 500m or 16Gi"

_POWERS_OF_TEN = {"n": -9, "u": -6, "m": -3, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_POWERS_OF_TWO = {"Ki": 10, "Mi": 20, "Gi": 30, "Ti": 40, "Pi": 50, "Ei": 60}
_SPELLING = re.compile(
    r"(?P<sign>[+-]?)(?=\.?\d)(?P<whole>\d*)(?:\.(?P<fraction>\d*))?"
    r"(?:[eE](?P<exponent>[+-]?\d+)|(?P<suffix>[KMGTPE]i|[numkMGTPE]))?",
    re.ASCII,
)


def parse_quantity(text: str) -> Fraction:
    """Raises `ValueError`."""
    if len(text) > MAX_QUANTITY_CHARS:
        raise ValueError(f"should have at most {MAX_QUANTITY_CHARS} characters")
    parts = _SPELLING.fullmatch(text.strip())
    if parts is None:
        raise ValueError(NOT_A_QUANTITY)
    fraction = parts["fraction"] or ""
    digits = int(parts["sign"] + parts["whole"] + fraction)
    exponent = int(parts["exponent"] or _POWERS_OF_TEN.get(parts["suffix"], 0))
    exponent = max(-MAX_EXPONENT, min(exponent, MAX_EXPONENT)) - len(fraction)
    return (digits << _POWERS_OF_TWO.get(parts["suffix"], 0)) * Fraction(10) ** exponent
