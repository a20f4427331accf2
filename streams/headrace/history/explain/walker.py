"""One state, moved about a log as cheaply as it can be."""

from collections.abc import Callable
from contextlib import aclosing

from headrace.core.fold.records import Folded, fold
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.history.dismantling import dismantle
from headrace.history.moments import state_at
from headrace.log.fresh_starts import is_fresh_start
from headrace.log.interface import Entry, Log, entry_at
from headrace_schemas.records import Decision, decode_record

# Folding this much takes about as long as restoring a large cluster's snapshot.
MAX_STRIDE_BYTES = 8 * 2**20


class Walker:
    def __init__(self, log: Log, on_progress: Callable[[int, int], None]) -> None:
        self._log, self._on_progress = log, on_progress
        self._state: ClusterState | None = None

    async def to(self, offset: int) -> ClusterState:
        """The state after this record. It is valid until the next move."""
        if self._state and (stride := await self._stride(self._state, offset)) is not None:
            for entry in stride:
                fold(self._state, entry.offset, entry.value)
        else:
            # Let go first, so that two states are never in memory.
            self.close()
            self._state = await state_at(self._log, offset, self._on_progress)
        return self._state

    def close(self) -> None:
        if self._state:
            dismantle(self._state)
        self._state = None

    async def over(self, offset: int) -> Folded:
        """What the fold makes of this record."""
        return fold(await self.to(offset - 1), offset, await self._value(offset))

    async def to_basis(self, offset: int) -> tuple[ClusterState, Decision]:
        """The decision at this offset, and the state that it was made from."""
        decision = decode_record(await self._value(offset))
        assert isinstance(decision, Decision)
        if 0 <= decision.basis_offset < offset:
            state = await self.to(decision.basis_offset)
            if state.chain.log_hash.hex() == decision.log_hash:
                return state, decision
        raise HeadraceError(
            f"the decision at offset {offset} was not made from the records before it",
            "The log has been altered; `headrace audit` shows where.",
        )

    async def _value(self, offset: int) -> bytes:
        return (await entry_at(self._log.history, offset)).value

    async def _stride(self, state: ClusterState, offset: int) -> list[Entry] | None:
        if offset < state.chain.offset:
            return None
        stride, size_bytes = [], 0
        async with aclosing(self._log.history.read(state.chain.offset + 1, offset + 1)) as entries:
            async for entry in entries:
                stride.append(entry)
                size_bytes += len(entry.value)
                if size_bytes > MAX_STRIDE_BYTES or is_fresh_start(entry):
                    return None
        return stride
