"""The record with which this release takes over a role."""

from functools import cache
from importlib.metadata import version
from typing import Literal

from headrace.core.engine.decide import ENGINE_VERSION
from headrace_schemas.records import FORMAT_VERSION, Claimed


def claim_by(
    owner: str, role: Literal["informer", "allocator"], pool: str | None = None
) -> Claimed:
    decides = role == "allocator"
    return Claimed(
        version=FORMAT_VERSION,
        role=role,
        owner=owner,
        pool=pool,
        engine_version=ENGINE_VERSION if decides else None,
        release=this_release() if decides else None,
    )


@cache
def this_release() -> str:
    return version("headrace")
