"""What administrators say of the future: who has which nodes when, and which job is next."""

from typing import Literal

from headrace_schemas.identity import Listed
from headrace_schemas.rules import Selector


class Reservation(Listed):
    """Nodes that only some queues may use, from `start_ms` until `end_ms`. From format 2."""

    kind: Literal["Reservation"] = "Reservation"
    created_ms: int = 0
    start_ms: int = 0
    end_ms: int = 0
    nodes: tuple[str, ...] = ()
    selector: Selector | None = None
    """In the place of `nodes`."""
    count: int | None = None
    """So many of the nodes that match, which a decision chooses. Null is all of them."""
    last_chosen: tuple[str, ...] | None = None
    """What its status says. It counts only until a decision of this log has chosen."""
    pool: str | None = None
    """The one that `count` is taken from, if that is another."""
    queues: tuple[str, ...] = ()
    """With those below them. With none, it is a maintenance window."""
    problem: str | None = None
    """Why it could not be read in full. It then has no nodes."""


class NextJob(Listed):
    """Puts a waiting job ahead of all others. From format 2."""

    kind: Literal["NextJob"] = "NextJob"
    created_ms: int = 0
    job: str = ""
    """`namespace/name`"""
    problem: str | None = None
    """Why it could not be read in full. It then names no job."""
