"""The geometries that a model's MIG profiles allow."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import combinations, islice, product

from headrace_schemas.devices import MAX_MIG_POSITIONS, MigProfile

# Five times as many as any real model has. Further ones are never chosen.
MAX_LAYOUTS = 20_000

Counts = tuple[tuple[str, int], ...]
"""Slices by resource, in order and without zeros."""
_Layout = frozenset[tuple[str, int]]
"""Each instance's resource and first position."""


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
        """Those with a layout that has no room left for any base profile."""
        self.coarsest = min(self.geometries, key=lambda cut: sum(n for _, n in cut), default=())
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
