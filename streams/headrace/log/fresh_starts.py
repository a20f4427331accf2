"""How a pool goes on after its history was lost.

A claim with `afresh` makes every reader drop its state and begin an empty one, with a new log id
and a new hash. Nothing is decided until an informer has claimed and listed the cluster again.
"""

from contextlib import suppress
from typing import Literal

from pydantic import ValidationError

from headrace.core.chain import Chain, log_id
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.log.interface import Entry
from headrace_schemas.base import Model
from headrace_schemas.records import Claimed


class FreshStart(Claimed):
    cause: str
    afresh: Literal[True]


class Fence(Model):
    """In the commands topic: from here on, only this log's commands count."""

    type: Literal["Fence"]
    version: Literal[1] = 1
    log: str


def is_fresh_start(entry: Entry) -> bool:
    # Asked of every record, so nearly all are told by their last bytes.
    if entry.value.endswith(b'"afresh":true}'):
        with suppress(ValidationError):
            return "type" in FreshStart.model_validate_json(entry.value).model_fields_set
    return False


def state_before(fresh_start: Entry, pool: str) -> ClusterState:
    state = ClusterState(pool)
    state.chain = Chain(offset=fresh_start.offset - 1, log_id=log_id(fresh_start.value))
    return state


def refuse_to_cross(chain: Chain, entry: Entry) -> None:
    """For a reader whose answer is about one unbroken history."""
    if entry.offset and is_fresh_start(entry) and chain.log_id != log_id(entry.value):
        raise HeadraceError(
            f"the log starts afresh at offset {entry.offset}, after a loss",
            "Ask about a period that ends before that, or begins after it.",
        )


def fenced_id(command: Entry) -> str | None:
    if command.type == "Fence":
        with suppress(ValidationError):
            return Fence.model_validate_json(command.value).log
    return None
