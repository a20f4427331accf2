"""What the rest of a partly used card is worth: its best filling, at the going prices of shares.

The prices are a smoothed dual of the cutting-stock programme. Every way to fill a card has a
weight that grows exponentially with its price, and each size's price moves until open and fresh
cards together would absorb just the expected number of that size. Python's integers hold the
weights, which span 200 bits.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import isqrt
from operator import mul

from headrace_schemas.devices import WHOLE_CARD_MILLI

# Logarithms and powers of two are in fixed point, since floats differ from one CPU to the next.
FRACTION_BITS = 24
ONE = 1 << FRACTION_BITS
_HALVINGS = 6
STEPS_PER_DOUBLING = 1 << _HALVINGS
_LEADING_BITS = 16

# Worth is counted in millionths of a card.
WORTH_PER_MILLI = 1000
CARD_WORTH = WHOLE_CARD_MILLI * WORTH_PER_MILLI
# Shares and remainders are counted in hundredths of a card.
LEVELS = 100
MILLI_PER_LEVEL = WHOLE_CARD_MILLI // LEVELS
# A filling that is dearer by a 180th of a card has twice the weight.
CARD_PRICE = 180 * STEPS_PER_DOUBLING
ROUNDS = 8
MAX_PRICE_MOVE = 3 * STEPS_PER_DOUBLING
# Keeps a count of cards from vanishing when it is divided by a weight.
_HEADROOM_BITS = 400


def adjusted_prices(
    prices: Mapping[int, int], expected: Mapping[int, int], open_cards: Sequence[int]
) -> dict[int, int]:
    """By size. `expected` is in parts of `ONE`, and `open_cards` counts those at each level."""
    prices = {size: prices.get(size, size * CARD_PRICE // LEVELS) for size in sorted(expected)}
    fresh = (sum(expected.values()) << _HEADROOM_BITS) // power(CARD_PRICE)
    for _ in range(ROUNDS if prices else 0):
        weights = {size: power(price) for size, price in prices.items()}
        fillings = _fillings(weights)
        cards = zip(open_cards, fillings[:LEVELS], strict=True)
        starts = [(count << _HEADROOM_BITS + FRACTION_BITS) // ways for count, ways in cards]
        reached = _spread([fresh, *reversed(starts)], weights)[::-1]
        for size, weight in weights.items():
            absorbed = weight * sum(map(mul, reached[size:], fillings))
            wanted = expected[size] << _HEADROOM_BITS + FRACTION_BITS
            excess = logarithm(wanted) - logarithm(absorbed)
            move = max(-MAX_PRICE_MOVE, min(excess * 2 // 5, MAX_PRICE_MOVE))
            # At any higher price, a fresh card full of this size alone would beat its own cost.
            prices[size] = max(0, min(prices[size] + move, CARD_PRICE // (LEVELS // size)))
    return prices


def remainder_worths(prices: Mapping[int, int]) -> list[int]:
    """By level, up to a whole card."""
    if not prices:
        return [level * CARD_WORTH // LEVELS for level in range(LEVELS + 1)]
    fillings = _fillings({size: power(price) for size, price in prices.items()})
    best = (min(logarithm(ways), CARD_PRICE) for ways in fillings[:LEVELS])
    return [*(price * CARD_WORTH // CARD_PRICE for price in best), CARD_WORTH]


def _fillings(weights: Mapping[int, int]) -> list[int]:
    """For each level, the weight of all the ways to put shares into a remainder that large."""
    return list(accumulate(_spread([ONE] + [0] * LEVELS, weights)))


def _spread(sources: list[int], weights: Mapping[int, int]) -> list[int]:
    """The weight that arrives at each position, from those before it, by any run of shares."""
    by_size = [weights.get(size, 0) for size in range(1, LEVELS + 1)]
    totals: list[int] = []
    for source in sources:
        carried = sum(map(mul, by_size, reversed(totals)))
        totals.append(source + (carried >> FRACTION_BITS))
    return totals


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
