"""One scheduling cycle, as a pure function of the state."""

from headrace.core.allocate import allocate
from headrace.core.budget import Budget
from headrace.core.deferrals import defer
from headrace.core.state import ClusterState
from headrace.core.trial import Trial
from headrace_schemas.records import Decision

# Raise it with any change that makes the same state give another decision.
ENGINE_VERSION = 1


def decide(state: ClusterState) -> Decision | None:
    """Return the next decision, or None if there is nothing to say. The state is left as it was."""
    if not state.current:
        return None
    budget = Budget()
    with Trial(state.ledger) as trial:
        groups = allocate(state, trial, budget)
        # Reasons are worked out on the cluster as it will be, so they wait for the last bind.
        deferrals, wake_ms = ((), None) if budget.exhausted else defer(state, budget)
    if not (groups or deferrals or _needs_earlier_wake(state, wake_ms)):
        return None
    chain = state.chain
    return Decision(
        epoch=chain.allocator.epoch,
        seq=chain.seq + 1,
        basis_offset=chain.offset,
        log_hash=chain.log_hash.hex(),
        state_digest=state.digest.hex(),
        prev_hash=chain.head_hash,
        engine_version=ENGINE_VERSION,
        time_ms=state.now_ms,
        groups=tuple(groups),
        deferrals=deferrals,
        wake_ms=wake_ms,
    )


def wake_is_due(state: ClusterState, last_look_ms: int) -> bool:
    """Whether time alone, since the last cycle, may have given `decide` something to say."""
    return state.wake_ms is not None and last_look_ms < state.wake_ms <= state.now_ms


def _needs_earlier_wake(state: ClusterState, wake_ms: int | None) -> bool:
    if wake_ms is None:
        return False
    return state.wake_ms is None or not state.now_ms < state.wake_ms <= wake_ms
