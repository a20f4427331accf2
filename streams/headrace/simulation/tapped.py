"""A simulation whose records go to a listener instead of into a list."""

from collections.abc import Callable
from typing import Self

from headrace.core.fold.records import Folded
from headrace.core.ledger.chain import Batches
from headrace.core.state import ClusterState
from headrace.log.interface import Message
from headrace.simulation.cluster import Simulation
from headrace_schemas.events import Policy

Tap = Callable[[Message, Folded], None]


class TappedSimulation(Simulation):
    def __init__(self, policy: Policy, now_ms: int, tap: Tap) -> None:
        self._tap = tap
        super().__init__(policy, now_ms)

    @classmethod
    def resuming(cls, state: ClusterState, tap: Tap) -> Self:
        """Go on from this state, under the epochs that it has."""
        simulation = cls(state.policy, state.now_ms, lambda message, folded: None)
        simulation.state, simulation._tap = state, tap
        # Its own batches have no numbers.
        state.chain.batches = Batches()
        return simulation

    def append(self, message: Message) -> Folded:
        folded = super().append(message)
        self._tap(message, folded)
        return folded
