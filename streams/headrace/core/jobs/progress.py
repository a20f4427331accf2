"""What a gang's present pods do not show: how it started, and what it has completed."""

from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(slots=True)
class Successes:
    collected: int = 0
    """Pods that succeeded, and have since been deleted."""
    reported: int = 0
    """Pods that succeeded by their Jobs' own count, which may be ahead of ours or behind it."""


@dataclass(slots=True)
class Progress:
    started_with: dict[str, int] | None = None
    """By subgroup, the minimum of the gang that is running."""
    successes: dict[str, dict[str, Successes]] = field(default_factory=dict)
    """By the owner's UID, and then by subgroup."""

    def of(self, owner_uid: str, subgroup: str) -> Successes:
        return self.successes.setdefault(owner_uid, {}).setdefault(subgroup, Successes())

    def by_subgroup(self) -> Iterator[tuple[str, Successes]]:
        return (each for owner in self.successes.values() for each in owner.items())
