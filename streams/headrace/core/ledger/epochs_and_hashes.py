"""Epochs and hashes.

The chain makes a deposed writer's record, or a resend, a no-op for every reader. It keeps a large
decision's parts until the decision comes. The digest shows whether two readers have the same
ledger.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from hashlib import blake2b, sha256
from typing import Protocol

from pydantic import ValidationError

from headrace_schemas.base import Model
from headrace_schemas.events import BINDER_EVENTS
from headrace_schemas.records import Claimed, Decision, DecisionPart, EventBatch, Version

GENESIS = bytes(32)
LOG_ID_DIGITS = 16
# After a record has proved to be another program's, its like raise no doubt for so many batches.
STRAY_MEMORY_BATCHES = 100
DIGEST_BYTES = 16
# The newest are kept. Older ones are of an attempt whose last record was lost.
MAX_DECISION_PARTS = 512

# Quicker to copy than to make.
_UNFED = blake2b(digest_size=DIGEST_BYTES)


class Rejection(StrEnum):
    FENCED = "Fenced"
    STALE_PARENT = "StaleParent"
    UNREADABLE = "Unreadable"
    RESENT = "Resent"
    INCOMPLETE = "Incomplete"


@dataclass(frozen=True, slots=True)
class Leader:
    """The worker that has claimed a role."""

    epoch: int = -1
    owner: str = ""
    version: int = 1
    engine_version: int | None = None
    release: str | None = None

    @classmethod
    def of(cls, offset: int, claim: Claimed) -> "Leader":
        return cls(offset, claim.owner, claim.version, claim.engine_version, claim.release)


@dataclass(frozen=True, slots=True)
class Batches:
    """Whether all that the informer has written in its epoch has been read."""

    next_seq: int = 0
    lost: bool = False
    """One was not. Only a new epoch, with its lists, makes up for that."""
    in_doubt: bool = False
    """An unreadable record may have been one. The next one's number will tell."""
    strays_until_seq: int = 0

    @property
    def whole(self) -> bool:
        return not (self.lost or self.in_doubt)


@dataclass(slots=True)
class Chain:
    offset: int = -1
    """The last record folded."""
    log_id: str = ""
    format: Version = 1
    """The level that records are folded at. It only rises, and only with a claim."""
    log_hash: bytes = GENESIS
    informer: Leader = Leader()
    batches: Batches = Batches()
    allocator: Leader = Leader()
    seq: int = 0
    """The last decision accepted."""
    head_hash: str = GENESIS.hex()
    parts: dict[str, DecisionPart] = field(default_factory=dict)
    """Of the next decision, by hash. Replaced and never changed, since copies share it."""

    def extend(self, offset: int, value: bytes) -> None:
        if offset != self.offset + 1:
            raise AssertionError(f"record {offset} was folded after record {self.offset}")
        self.offset = offset
        self.log_hash = sha256(self.log_hash + value).digest()
        if offset == 0:
            self.log_id = log_id(value)

    def claim(self, claimed: Claimed) -> None:
        leader = Leader.of(self.offset, claimed)
        self.format = max(self.format, claimed.version)
        if claimed.role == "informer":
            self.informer, self.batches = leader, Batches()
        else:
            self.allocator, self.parts = leader, {}

    def admit(self, batch: EventBatch) -> Rejection | None:
        """Count the batch, or say why its events do not count."""
        if batch.epoch is not None:
            return self.admit_numbered(batch.epoch, batch.seq)
        if self.format >= 2 and not all(isinstance(each, BINDER_EVENTS) for each in batch.events):
            return Rejection.FENCED
        return None

    def admit_numbered(self, epoch: int, seq: int | None) -> Rejection | None:
        seen = self.batches
        if epoch != self.informer.epoch:
            # Its claim is missing, so the last informer that we know of has stopped.
            if seq is not None and self.informer.epoch < epoch < self.offset:
                self.batches = replace(seen, lost=True)
            return Rejection.FENCED
        # Neither level 1 nor a simulation numbers its batches.
        if seq is None or self.format < 2:
            return Rejection.FENCED if seen.next_seq else None
        if seq < seen.next_seq:
            return Rejection.RESENT
        until_seq = seq + STRAY_MEMORY_BATCHES if seen.in_doubt else seen.strays_until_seq
        self.batches = Batches(seq + 1, seen.lost or seq > seen.next_seq, False, until_seq)
        return None

    def pass_over(self, unreadable: bytes) -> None:
        seen = self.batches
        if not seen.next_seq or _is_of_another_type(unreadable):
            return
        our_epoch = rb'"epoch":\s*%d\b' % self.informer.epoch
        if b'"EventBatch"' in unreadable and re.search(our_epoch, unreadable):
            self.batches = replace(seen, lost=True)
        elif seen.next_seq < seen.strays_until_seq:
            # Or a stream of them would stop all decisions. A loss still shows in the numbers.
            self.batches = replace(seen, strays_until_seq=seen.next_seq + STRAY_MEMORY_BATCHES)
        else:
            self.batches = replace(seen, in_doubt=True)

    def admit_part(self, part: DecisionPart, value: bytes) -> Rejection | None:
        """Keep it for its decision, or say why that cannot come."""
        if part.epoch != self.allocator.epoch or self.format < 2:
            return Rejection.FENCED
        if part.seq != self.seq + 1:
            return Rejection.STALE_PARENT
        if (name := sha256(value).hexdigest()) in self.parts:
            return Rejection.RESENT
        self.parts = dict([*self.parts.items(), (name, part)][-MAX_DECISION_PARTS:])
        return None

    def rejection(self, decision: Decision) -> Rejection | None:
        """Say why a decision does not extend the chain, if it does not."""
        if decision.epoch != self.allocator.epoch:
            return Rejection.FENCED
        # An append that timed out may have landed, so resends are normal.
        if decision.prev_hash != self.head_hash or decision.seq != self.seq + 1:
            return Rejection.STALE_PARENT
        return None

    def admit_decision(self, decision: Decision, value: bytes) -> Decision | Rejection:
        """Extend the chain and return the decision with its parts, or say why it does not count."""
        if rejection := self.rejection(decision):
            return rejection
        whole, self.parts = decision.with_parts(self.parts), {}
        if whole is None:
            return Rejection.INCOMPLETE
        self.seq += 1
        self.head_hash = sha256(value).hexdigest()
        return whole


class Part(Protocol):
    def fingerprint(self, level: int) -> str: ...


class Digest:
    """The XOR of one hash for each named part, so it costs only what changes."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._parts: dict[str, int] = {}
        self._total = 0
        self.changed: dict[str, Part] = {}
        """Hashed only when the digest is read, since most change again, or go, before that."""

    def put(self, name: str, content: str) -> None:
        hasher = _UNFED.copy()
        hasher.update(f"{name}\n{content}".encode())
        self.put_hash(name, int.from_bytes(hasher.digest()))

    def put_hash(self, name: str, part: int) -> None:
        self._total ^= self._parts.get(name, 0) ^ part
        self._parts[name] = part

    def drop(self, name: str) -> None:
        self.changed.pop(name, None)
        self._total ^= self._parts.pop(name, 0)

    def clear(self) -> None:
        self._parts, self._total, self.changed = {}, 0, {}

    def hashes(self) -> Iterator[tuple[str, int]]:
        self._catch_up()
        return ((name, self._parts[name]) for name in sorted(self._parts))

    def hex(self) -> str:
        self._catch_up()
        return self._total.to_bytes(DIGEST_BYTES).hex()

    def _catch_up(self) -> None:
        for name, part in self.changed.items():
            self.put(name, part.fingerprint(self._chain.format))
        self.changed.clear()


class _Typed(Model):
    type: str


def _is_of_another_type(value: bytes) -> bool:
    try:
        return _Typed.model_validate_json(value).type not in ("EventBatch", "Claimed")
    except ValidationError:
        return False


def log_id(first_value: bytes) -> str:
    """A log opens with a claim by a unique owner, so its first record tells it from others."""
    return sha256(first_value).hexdigest()[:LOG_ID_DIGITS]
