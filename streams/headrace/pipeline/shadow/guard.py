"""Keeping a shadow out of a scheduler's own log."""

from headrace.errors import HeadraceError
from headrace.history.shadow.marking import is_marked
from headrace.log.cursor import state_at
from headrace.log.interface import Log


async def refuse_foreign_log(log: Log) -> None:
    """The shadow's informer would fence that log's own, and all scheduling would stop."""
    state = await state_at(log, None)
    used = state.watches or state.now_ms or state.chain.allocator.owner
    if used and not is_marked(state.policy):
        raise HeadraceError(
            "this log holds a history that is not a shadow's",
            "Give --log a new file or topic prefix.",
        )
