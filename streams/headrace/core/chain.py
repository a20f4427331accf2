"""Hashes and epochs: what makes a zombie's record, or a resend, a no-op for every reader."""

from dataclasses import dataclass
from enum import StrEnum
from hashlib import sha256

from headrace_schemas.records import Claimed, Decision, Version

GENESIS = bytes(32)
LOG_ID_DIGITS = 16


class Rejection(StrEnum):
    FENCED = "Fenced"
    STALE_PARENT = "StaleParent"
    UNREADABLE = "Unreadable"


@dataclass(frozen=True, slots=True)
class Tenure:
    epoch: int = -1
    owner: str = ""
    version: int = 1


@dataclass(slots=True)
class Chain:
    offset: int = -1
    """The last record folded."""
    log_id: str = ""
    format: Version = 1
    """The level that records are folded at. It only rises, and only with a claim."""
    log_hash: bytes = GENESIS
    informer: Tenure = Tenure()
    allocator: Tenure = Tenure()
    seq: int = 0
    """The last decision accepted."""
    head_hash: str = GENESIS.hex()

    def extend(self, offset: int, value: bytes) -> None:
        if offset != self.offset + 1:
            raise AssertionError(f"record {offset} was folded after record {self.offset}")
        self.offset = offset
        self.log_hash = sha256(self.log_hash + value).digest()
        if offset == 0:
            self.log_id = log_id(value)

    def claim(self, claimed: Claimed) -> None:
        tenure = Tenure(self.offset, claimed.owner, claimed.version)
        self.format = max(self.format, claimed.version)
        if claimed.role == "informer":
            self.informer = tenure
        else:
            self.allocator = tenure

    def rejection(self, decision: Decision) -> Rejection | None:
        """Say why a decision does not extend the chain, if it does not."""
        if decision.epoch != self.allocator.epoch:
            return Rejection.FENCED
        # An append that timed out may have landed, so resends are normal.
        if decision.prev_hash != self.head_hash or decision.seq != self.seq + 1:
            return Rejection.STALE_PARENT
        return None

    def accept(self, value: bytes) -> None:
        self.seq += 1
        self.head_hash = sha256(value).hexdigest()


def log_id(first_value: bytes) -> str:
    """A log opens with a claim by a unique owner, so its first record tells it from others."""
    return sha256(first_value).hexdigest()[:LOG_ID_DIGITS]
