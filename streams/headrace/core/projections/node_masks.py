"""Arrays with an element for each node, and the checks that filters make of them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace_schemas.decisions import Constraint

Mask = NDArray[np.bool_]
Ints = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Check:
    constraint: Constraint
    subject: str
    """With the constraint `Other`, it is the whole reason, in words that follow "3 nodes"."""
    passes: Mask
    needed: int | Ints | None = None
    free: Ints | None = None
    """Negative where there is no figure."""


def passing(nodes: Mask, checks: Iterable[Check]) -> Mask:
    for check in checks:
        nodes = nodes & check.passes
    return nodes
