"""The names of a log's pools."""

import re
from collections.abc import Sequence

from headrace.errors import HeadraceError

MAX_POOLS = 256

# A pool is chosen by a label, so its name is a label's value.
_NAME = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)


def check_pool_names(pools: Sequence[str]) -> None:
    if len(pools) > MAX_POOLS:
        raise HeadraceError(f"{len(pools)} pools are over the limit of {MAX_POOLS}", "Give fewer.")
    for name in pools:
        if not _NAME.fullmatch(name):
            raise HeadraceError(
                f"{name[:80]!r} cannot be a pool's name",
                "Use a label's value: up to 63 letters and digits, with - _ or . between them.",
            )
        if pools.count(name) > 1:
            raise HeadraceError(f"the pool {name} is named twice", "Name each pool once.")


def partition_of(name: str, pools: Sequence[str]) -> int:
    if name not in pools:
        known = "one pool is" if len(pools) == 1 else "pools are"
        raise HeadraceError(f"the log has no pool {name}", f"Its {known} {', '.join(pools)}.")
    return pools.index(name)
