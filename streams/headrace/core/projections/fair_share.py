"""Dividing one resource among sibling queues, in integers, as KAI-Scheduler does in floats."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby

from headrace.core.ledger.resources import UNLIMITED

USAGE_SCALE = 1_000_000
_MILLI = 1000


@dataclass(slots=True, eq=False)
class Claimant:
    deserved: int
    requestable: int
    weight: int
    usage: int
    """Past use, in millionths of the cluster."""
    priority: int
    seniority: tuple[int, str]
    share: int = 0
    remainder: Fraction | None = None

    @property
    def want(self) -> int:
        return self.requestable - self.share


def divide(total: int, claimants: Sequence[Claimant], unit: int, usage_weight_milli: int) -> int:
    """Set each claimant's share, and return what is left. Surplus goes in whole units if it can."""
    for each in claimants:
        each.share = min(total if each.deserved == UNLIMITED else each.deserved, each.requestable)
    left = max(0, total - sum(each.share for each in claimants))
    by_priority = sorted(claimants, key=lambda each: -each.priority)
    tiers = [list(tier) for _, tier in groupby(by_priority, lambda each: each.priority)]
    for tier in tiers:
        again = True
        while again and left:
            given, again = _round(left, tier, unit, usage_weight_milli)
            left -= given
    for tier in tiers:
        owed = [(-each.remainder, each.seniority, each) for each in tier if each.remainder]
        for *_, each in sorted(owed):
            # Never past what it may have, though that leaves part of a unit.
            given = min(unit, left, each.want)
            each.share += given
            left -= given
    return left


def _round(left: int, tier: list[Claimant], unit: int, k_milli: int) -> tuple[int, bool]:
    """Return how much was given, and whether anybody left part of an offer for the others."""
    members = [each for each in tier if each.want > 0 and each.weight]
    weights = sum(each.weight for each in members)
    # w + k(w - usage), where w is the weight's part of all weights, over a common denominator.
    pulls = [
        max(0, each.weight * USAGE_SCALE * (_MILLI + k_milli) - k_milli * each.usage * weights)
        for each in members
    ]
    whole, given, again = sum(pulls), 0, False
    for each, pull in zip(members, pulls, strict=True):
        if not pull:
            continue
        offer = left * pull
        if each.want * whole <= offer:
            again |= each.want * whole < offer
            amount, each.remainder = each.want, None
        else:
            units, rest = divmod(offer, whole * unit)
            amount = units * unit
            if rest:
                each.remainder = Fraction(rest, whole * unit)
        each.share += amount
        given += amount
    return given, again
