"""Which engine may have made a decision, and which release can make it again."""

from dataclasses import replace
from typing import NamedTuple

from headrace.core.ledger.epochs_and_hashes import Chain, Leader
from headrace_schemas.records import Claimed, Decision, Record

MAX_RELEASE_CHARS = 40


class Engine(NamedTuple):
    format: int
    """The level of the logs that it decides on."""
    release: str | None
    """None if it was replaced before any release."""


ENGINES = {
    1: Engine(1, None),
    2: Engine(1, None),
    3: Engine(1, "0.1.0"),
    4: Engine(2, "0.2.0"),
}


class EngineCheck:
    """A decision of another engine cannot be verified, so it must not be free to name one."""

    def __init__(self, start: Chain) -> None:
        self._levels_from: dict[int, int] = {start.format: max(start.offset, 0)}
        self._claims = {start.allocator.epoch: start.allocator}
        """The allocators', by epoch. Those of level 1 name no engine."""
        self._first_released_epoch: int | None = None

    def read(self, offset: int, record: Record | None) -> str | None:
        """Call with each record in turn. For a decision, say what is wrong with its engine."""
        if isinstance(record, Claimed):
            if record.version > max(self._levels_from):
                self._levels_from[record.version] = offset
            if record.role == "allocator":
                self._claims[offset] = Leader.of(offset, record)
        if not isinstance(record, Decision):
            return None
        if fault := self._fault(record):
            return f"It names engine {record.engine_version}, {fault}"
        self._note(record)
        return None

    def _fault(self, decision: Decision) -> str | None:
        claim, named = self._claims.get(decision.epoch), decision.engine_version
        if claim and claim.engine_version not in (None, named):
            return f"but the allocator of epoch {claim.epoch} has engine {claim.engine_version}"
        if (engine := ENGINES.get(named)) is None:
            unknown = "which no release up to this one has"
            if claim and claim.release:
                release = ascii(claim.release[:MAX_RELEASE_CHARS])
                return f"{unknown}. Its claim names release {release}: if that exists, use it"
            return unknown
        reached = (level for level, at in self._levels_from.items() if at <= decision.basis_offset)
        if (level := max(reached, default=decision.version)) != engine.format:
            return f"which never decided on a log of format level {level}"
        first = self._first_released_epoch
        if engine.release is None and first is not None and first <= decision.epoch:
            return "which no release had, although a released engine came before it"
        return None

    def _note(self, decision: Decision) -> None:
        # One process has one engine, whether or not its claim says which.
        if claim := self._claims.get(decision.epoch):
            self._claims[claim.epoch] = replace(claim, engine_version=decision.engine_version)
        if self._first_released_epoch is None and ENGINES[decision.engine_version].release:
            self._first_released_epoch = decision.epoch
