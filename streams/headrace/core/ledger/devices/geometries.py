"""The legal ways to partition a card by MIG or MPS, and the one that adds the slices wanted."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from itertools import combinations, islice, product
from math import gcd
from typing import NamedTuple

from headrace_schemas.devices import MAX_MIG_POSITIONS, MigProfile

# Five times as many as any real model has. Further ones are never chosen.
MAX_LAYOUTS = 20_000

Counts = tuple[tuple[str, int], ...]
"""Slices by resource, in order and without zeros."""
_Layout = frozenset[tuple[str, int]]
"""Each instance's resource and first position."""

# One search gives up after trying this many cards, which only a nearly full node can need.
MAX_STEPS = 400
MAX_MPS_FILLINGS = 64
# An MPS server's limit on its clients.
MAX_MPS_SLICES = 48


def counts_of(slices: Mapping[str, int]) -> Counts:
    return tuple(sorted(item for item in slices.items() if item[1] > 0))


class MigModel:
    def __init__(self, profiles: tuple[MigProfile, ...]) -> None:
        self.profiles = {profile.resource: profile for profile in profiles}
        self._layouts: dict[Counts, list[_Layout]] = {}
        full: set[Counts] = set()
        for layout in islice(self._extensions(frozenset(), 0), MAX_LAYOUTS):
            counts = counts_of(Counter(resource for resource, _ in layout))
            self._layouts.setdefault(counts, []).append(layout)
            if not any(self._takes(layout, p, at) for p in profiles if p.base for at in p.starts):
                full.add(counts)
        self.geometries = sorted(full)
        """Those with a layout that has no space left for any base profile."""
        self.coarsest = min(self.geometries, key=lambda g: sum(n for _, n in g), default=())
        self.surely_reaches = lru_cache(4096)(self._surely_reaches)

    def _surely_reaches(self, present: Counts, pinned: Counts, target: Counts) -> bool:
        """Whether the target can be laid out around the pinned instances, wherever those are.

        Agents report counts and no positions, so anything less than this may fail.
        """
        for layout in self._layouts.get(present, ()):
            choices = (combinations([i for i in layout if i[0] == r], n) for r, n in pinned)
            for choice in product(*choices):
                kept = {instance for instances in choice for instance in instances}
                if not any(kept <= each for each in self._layouts[target]):
                    return False
        return not pinned or present in self._layouts

    def _extensions(self, layout: _Layout, position: int) -> Iterator[_Layout]:
        if position >= MAX_MIG_POSITIONS:
            yield layout
            return
        for profile in self.profiles.values():
            if position in profile.starts and self._takes(layout, profile, position):
                grown = layout | {(profile.resource, position)}
                yield from self._extensions(grown, position + profile.size)
        yield from self._extensions(layout, position + 1)

    def _takes(self, layout: _Layout, profile: MigProfile, start: int) -> bool:
        others = [(self.profiles[resource], at) for resource, at in layout]
        return sum(other is profile for other, _ in others) < profile.max_count and not any(
            (at < start + profile.size and start < at + other.size)
            or (profile.media and other.media)
            for other, at in others
        )


mig_model = lru_cache(64)(MigModel)


class CardSlices(NamedTuple):
    """One card to be partitioned."""

    present: Counts
    pinned: Counts
    """The slices that may be in use."""
    space: int
    """In MIG positions, or in MiB beside the MPS server."""


class Demand(NamedTuple):
    """The slices that a node's cards are to give."""

    cards: tuple[CardSlices, ...]
    slices: Counts
    """Over all the cards, with the slices in use."""
    sizes: Counts
    """Of every resource above, in the unit of `CardSlices.space`."""
    model: MigModel | None
    """None for MPS."""


@lru_cache(4096)
def any_geometry(demand: Demand) -> tuple[Counts, ...] | None:
    return _Search(demand, only_sure=False).run(len(demand.cards))


def closest_geometry(demand: Demand) -> tuple[Counts, ...] | None:
    """One that changes as few cards as possible and, among those, one that cannot fail."""
    found = any_geometry(demand)
    if found is None:
        return None
    changed = sum(new != card.present for new, card in zip(found, demand.cards, strict=True))
    for most in range(changed + 1):
        for only_sure in (True, False):
            if smaller := _Search(demand, only_sure).run(most):
                return smaller
    return found


class _Search:
    def __init__(self, demand: Demand, only_sure: bool) -> None:
        self._demand, self._only_sure, self._sizes = demand, only_sure, dict(demand.sizes)
        # Cards in use are repartitioned first, which keeps the idle ones whole.
        self._indexes = sorted(
            range(len(demand.cards)), key=lambda i: -self._size_of(dict(demand.cards[i].pinned))
        )
        self._cards = [demand.cards[index] for index in self._indexes]
        # Memory that is less than any sum of slices is no space, and would prolong lost searches.
        grain = gcd(*self._sizes.values()) or 1
        self._spaces = [
            # Others may have partitioned it more generously than we would.
            max(card.space // grain * grain, self._size_of(dict(card.present)))
            for card in self._cards
        ]
        self._failed: set[tuple[int, Counts, int]] = set()
        self._steps = 0

    def run(self, most_changes: int) -> tuple[Counts, ...] | None:
        found = self._geometries(0, self._demand.slices, most_changes)
        return found and tuple(each for _, each in sorted(zip(self._indexes, found, strict=True)))

    def _geometries(self, at: int, lacking: Counts, changes: int) -> tuple[Counts, ...] | None:
        """Geometries for the cards from `at` on, which must give what is `lacking`."""
        rest = self._cards[at:]
        short = _less(lacking, *(card.present for card in rest))
        if not short:
            return tuple(card.present for card in rest)
        spaces = sorted(self._spaces[at:], reverse=True)
        if (
            self._size_of(dict(short)) > sum(spaces[:changes])
            or self._size_of(dict(lacking)) > sum(spaces)
            or (at, lacking, changes) in self._failed
            or self._steps >= MAX_STEPS
        ):
            return None
        self._steps += 1
        card, wanted = rest[0], _less(lacking, *(card.present for card in rest[1:]))
        for geometry in sorted(self._options(card, lacking), key=partial(self._rank, card, wanted)):
            left = changes - (geometry != card.present)
            if (found := self._geometries(at + 1, _less(lacking, geometry), left)) is not None:
                return geometry, *found
        self._failed.add((at, lacking, changes))
        return None

    def _options(self, card: CardSlices, lacking: Counts) -> set[Counts]:
        model = self._demand.model
        if model is None:
            # The plugin numbers a size's slices from 0, so having fewer may drop a used one's id.
            in_use = dict(card.pinned)
            kept = tuple(each for each in card.present if each[0] in in_use)
            base = card._replace(pinned=kept) if self._only_sure else card
            return {card.present, *islice(self._fillings(base, lacking), MAX_MPS_FILLINGS)}
        asked = dict(lacking)
        return {card.present} | {
            geometry
            for geometry in model.geometries
            if not _less(card.pinned, geometry)
            and all(model.profiles[r].base or r in asked for r, _ in _less(geometry, card.pinned))
            and (not self._only_sure or model.surely_reaches(card.present, card.pinned, geometry))
        }

    def _rank(self, card: CardSlices, wanted: Counts, geometry: Counts) -> tuple[object, ...]:
        """Most of what is wanted; least destroyed; then spares, since more such pods may come."""
        spares = sum(count for resource, count in geometry if resource in dict(wanted))
        return (
            self._size_of(dict(_less(wanted, geometry))),
            geometry != card.present,
            self._size_of(dict(_less(card.present, geometry))),
            -spares if self._demand.model else spares,
            sum(count for _, count in geometry),
            geometry,
        )

    def _fillings(self, card: CardSlices, lacking: Counts) -> Iterator[Counts]:
        def fill(geometry: dict[str, int], wanted: Counts) -> Iterator[Counts]:
            if not wanted:
                for resource, count in _less(card.present, counts_of(geometry)):
                    kept = min(count, self._takes(card, geometry, resource))
                    geometry = _plus(geometry, resource, kept)
                yield counts_of(geometry)
                return
            resource, count = wanted[0]
            for taken in range(min(count, self._takes(card, geometry, resource)), -1, -1):
                yield from fill(_plus(geometry, resource, taken), wanted[1:])

        largest_first = sorted(_less(lacking, card.pinned), key=lambda w: -self._sizes[w[0]])
        return fill(dict(card.pinned), tuple(largest_first))

    def _takes(self, card: CardSlices, geometry: dict[str, int], resource: str) -> int:
        by_memory = (card.space - self._size_of(geometry)) // self._sizes[resource]
        return max(0, min(by_memory, MAX_MPS_SLICES - sum(geometry.values())))

    def _size_of(self, counts: dict[str, int]) -> int:
        return sum(self._sizes[resource] * count for resource, count in counts.items())


def _plus(counts: dict[str, int], resource: str, more: int) -> dict[str, int]:
    return counts | {resource: counts.get(resource, 0) + more}


def _less(counts: Counts, *supplies: Counts) -> Counts:
    left = dict(counts)
    for supply in supplies:
        for resource, count in supply:
            if resource in left:
                left[resource] -= count
    return tuple(item for item in left.items() if item[1] > 0)
