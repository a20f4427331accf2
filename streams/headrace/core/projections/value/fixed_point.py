"""Logarithms and powers of two in integers, since floats differ from one CPU to the next."""

from math import isqrt

from headrace_schemas.devices import WHOLE_CARD_MILLI

FRACTION_BITS = 24
ONE = 1 << FRACTION_BITS
# Worth is counted in millionths of a card.
WORTH_PER_MILLI = 1000
CARD_WORTH = WHOLE_CARD_MILLI * WORTH_PER_MILLI

_HALVINGS = 6
STEPS_PER_DOUBLING = 1 << _HALVINGS
_LEADING_BITS = 16


def _root(step: int) -> int:
    root = 1 << (step + FRACTION_BITS * STEPS_PER_DOUBLING)
    for _ in range(_HALVINGS):
        root = isqrt(root)
    return root


_ROOTS = tuple(map(_root, range(STEPS_PER_DOUBLING)))


def power(steps: int) -> int:
    """`ONE`, doubled for every `STEPS_PER_DOUBLING` steps."""
    doublings, rest = divmod(steps, STEPS_PER_DOUBLING)
    return _ROOTS[rest] << doublings if doublings >= 0 else _ROOTS[rest] >> -doublings


def logarithm(number: int) -> int:
    """The steps from `ONE` to this number, rounded down."""
    dropped = max(0, number.bit_length() - _LEADING_BITS)
    raised: int = (number >> dropped) ** STEPS_PER_DOUBLING
    return raised.bit_length() - 1 + (dropped - FRACTION_BITS) * STEPS_PER_DOUBLING
