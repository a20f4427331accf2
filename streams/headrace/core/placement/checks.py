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
    needed: int | None = None
    free: Ints | None = None


def passing(nodes: Mask, checks: Iterable[Check]) -> Mask:
    for check in checks:
        nodes = nodes & check.passes
    return nodes


def causes(nodes: Mask, checks: Iterable[Check]) -> tuple[Cause, ...]:
    """Blame each of these nodes on the first check that it fails."""
    found = []
    for check in checks:
        failing = nodes & ~check.passes
        if count := int(np.count_nonzero(failing)):
            found.append(
                Cause(
                    constraint=check.constraint,
                    subject=check.subject,
                    nodes=count,
                    needed=check.needed,
                    most_free=None if check.free is None else int(check.free[failing].max()),
                )
            )
            nodes = nodes & check.passes
    return tuple(found)
