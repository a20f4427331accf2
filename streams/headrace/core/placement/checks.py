"""A constraint judged over every node, and the causes that a list of them adds up to."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace_schemas.decisions import Cause, Constraint

Mask = NDArray[np.bool_]
Ints = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Check:
    constraint: Constraint
    subject: str
    passes: Mask
    needed: int | Ints | None = None
    free: Ints | None = None
    """Negative where there is no figure."""


def passing(nodes: Mask, checks: Iterable[Check]) -> Mask:
    for check in checks:
        nodes = nodes & check.passes
    return nodes


def causes(nodes: Mask, checks: Iterable[Check]) -> tuple[Cause, ...]:
    """Blame each of these nodes on the first check that it fails."""
    found: dict[tuple[Constraint, str], Cause] = {}
    for check in checks:
        failing = nodes & ~check.passes
        if count := int(np.count_nonzero(failing)):
            needed, most_free = _figures(check, failing)
            # Nodes of two kinds may lack the same thing, by checks of their own.
            if alike := found.get(key := (check.constraint, check.subject)):
                count += alike.nodes
                if (alike.most_free or 0) >= (most_free or 0):
                    needed, most_free = alike.needed, alike.most_free
            found[key] = Cause(
                constraint=check.constraint,
                subject=check.subject,
                nodes=count,
                needed=needed,
                most_free=most_free,
            )
            nodes = nodes & check.passes
    return tuple(found.values())


def _figures(check: Check, failing: Mask) -> tuple[int | None, int | None]:
    """Of the node that has the most."""
    if check.free is None or check.needed is None:
        return None, None
    most = int(check.free[failing].max())
    if isinstance(check.needed, int):
        return check.needed, most
    needed = int(check.needed[failing & (check.free == most)].min())
    return (None, None) if needed < 0 else (needed, max(0, most))
