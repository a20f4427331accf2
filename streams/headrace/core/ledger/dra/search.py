"""The depth-first search for the devices of all of one pod's requests, on one node."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from headrace.core.ledger.dra.inventory import Candidate
from headrace.core.ledger.dra.pools import Usage
from headrace_schemas.dra import MAX_DEVICES_PER_CLAIM, DeviceConstraint, DeviceRequest

# For one pod on one node. A step tries one device, or one choice among the alternatives.
MAX_STEPS = 2_000


class Option(NamedTuple):
    """A request, or one of its alternatives, for which enough devices are free."""

    claim: int
    request: DeviceRequest
    needed: int
    free: Sequence[Candidate]
    constraints: tuple[tuple[int, DeviceConstraint], ...]
    """Those that cover it, each with its position in the claim."""


Pick = tuple[Option, Candidate]


class Search:
    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._steps = 0
        self._values: dict[tuple[int, int], list[str]] = {}
        """By claim and constraint, the attribute of each device so far."""
        self._taken: set[tuple[int, object]] = set()
        """By claim. It matters for admin access, which consumes nothing."""

    @property
    def gave_up(self) -> bool:
        return self._steps > MAX_STEPS

    def solve(self, requests: Sequence[Sequence[Option]]) -> list[Pick] | None:
        """In the order of the requests, with the earliest alternatives that can be had together."""
        for options in product(*requests):
            self._steps += len(options)
            if self.gave_up:
                return None
            if _may_suffice(options) and (picks := self._pick(options)) is not None:
                positions = {id(option): position for position, option in enumerate(options)}
                return sorted(picks, key=lambda pick: positions[id(pick[0])])
        return None

    def _pick(self, options: Sequence[Option]) -> list[Pick] | None:
        # The request with the least choice goes first, which spares most backtracking.
        tightest_first = sorted(options, key=lambda option: len(option.free) - option.needed)
        slots = [
            (option, left) for option in tightest_first for left in range(option.needed, 0, -1)
        ]
        chosen: list[int] = []
        start = 0
        while len(chosen) < len(slots):
            option, left = slots[len(chosen)]
            if (index := next(self._allowed(option, start, left), None)) is not None:
                self._take(option, option.free[index], +1)
                chosen.append(index)
                # One request's devices ascend, so no set is tried in two orders.
                start = index + 1 if left > 1 else 0
            elif chosen:
                index, (option, _) = chosen.pop(), slots[len(chosen)]
                self._take(option, option.free[index], -1)
                start = index + 1
            else:
                return None
        return [(option, option.free[i]) for (option, _), i in zip(slots, chosen, strict=True)]

    def _allowed(self, option: Option, start: int, left: int) -> Iterator[int]:
        for index in range(start, len(option.free) - left + 1):
            self._steps += 1
            if self.gave_up:
                return
            device, _, amounts, _ = option.free[index]
            if (option.claim, device) in self._taken and not device.object.shareable:
                continue
            for position, constraint in option.constraints:
                values = self._values.get((option.claim, position))
                is_met = device.attribute(constraint.attribute) in (values or ())
                if values and is_met == bool(constraint.distinct):
                    break
            else:
                if not amounts or self._usage.fits(device, amounts):
                    yield index

    def _take(self, option: Option, candidate: Candidate, sign: int) -> None:
        device = candidate.device
        self._usage.take(device, candidate.amounts, sign)
        (self._taken.add if sign > 0 else self._taken.discard)((option.claim, device))
        for position, constraint in option.constraints:
            values = self._values.setdefault((option.claim, position), [])
            if sign > 0:
                values.append(device.attribute(constraint.attribute) or "")
            else:
                values.pop()


def likeness(requests: Sequence[Sequence[Option]], usage: Usage) -> Hashable:
    """Equal for the searches of one shape that would take the same steps, on whichever nodes."""
    numbers: dict[object, int] = {}

    def number(*thing: object) -> int:
        return numbers.setdefault(thing, len(numbers))

    def of(option: Option, candidate: Candidate) -> Hashable:
        device, amounts = candidate.device, candidate.amounts
        values = tuple(number(device.attribute(each.attribute)) for _, each in option.constraints)
        counters = tuple(
            (number(device.pool, counter), amount, usage.figures(device.pool, counter))
            for counter, amount in amounts + device.draws
        )
        return number(device), device.object.shareable, len(amounts), values, counters

    return tuple(
        tuple(
            (o.claim, o.request.name, o.needed, *(of(o, each) for each in o.free)) for o in options
        )
        for options in requests
    )


def _may_suffice(options: Sequence[Option]) -> bool:
    """Counting rules out what a search would take longest to."""
    if len(options) == 1:
        return True
    per_claim: dict[int, int] = {}
    for option in options:
        per_claim[option.claim] = per_claim.get(option.claim, 0) + option.needed
    exclusive = [
        option
        for option in options
        if not (option.request.admin_access or any(c.device.object.shareable for c in option.free))
    ]
    pools = [{each.device for each in option.free} for option in exclusive]
    # Those that can use only these devices must all find theirs among them.
    return max(per_claim.values(), default=0) <= MAX_DEVICES_PER_CLAIM and all(
        sum(o.needed for o, own in zip(exclusive, pools, strict=True) if own <= some) <= len(some)
        for some in (*pools, set().union(*pools))
    )
