"""The records of the log topic."""

from collections.abc import Mapping
from typing import Annotated, Final, Literal

from pydantic import Field, TypeAdapter, ValidationError

from headrace_schemas.base import Model
from headrace_schemas.decisions import (
    Bind,
    Charge,
    Deferral,
    Evict,
    Group,
    Hold,
    Pause,
    ReservedNodes,
)
from headrace_schemas.events import Event

# The format level that this release writes at. A claim raises a log to its own version, and no
# record of that version comes before it.
FORMAT_VERSION: Final = 2
Version = Literal[1, 2]
# The names that this release understands in a record's `requires`. No feature needs one yet.
FEATURES: Final[frozenset[str]] = frozenset()


class _Record(Model):
    requires: tuple[str, ...] | None = None
    """Features that a reader must have. Without one it would misread this record, so it stops."""


class Claimed(_Record):
    """A worker takes over a role for this pool. The record's offset is its epoch."""

    type: Literal["Claimed"] = "Claimed"
    version: Version = 1
    """The log's format level from here on, if that was lower."""
    role: Literal["informer", "allocator"]
    owner: str
    """Unique to one run of one process."""
    pool: str | None = None
    """Null is the default pool."""
    cause: str | None = None
    """With `afresh`: how the log was found to be lost."""
    afresh: bool | None = None
    """True after a loss. No earlier record counts any more, and the log's hash starts again."""
    engine_version: int | None = None
    """An allocator's, which each decision of this epoch must name too. Null at level 1."""
    release: str | None = None
    """The release of Headrace that has that engine."""
    relist: bool | None = None
    """True if the allocator finds that the log lacks something. The informer then claims again."""


class EventBatch(_Record):
    type: Literal["EventBatch"] = "EventBatch"
    version: Version = 1
    epoch: int | None = None
    """The informer's epoch. The binder's outcomes have none: they hold whoever reports them."""
    seq: Annotated[int, Field(ge=0)] | None = None
    """An informer numbers the batches of its epoch from 0, so that a lost one shows."""
    time_ms: int
    stepped_ms: int | None = None
    """So much of the change in `time_ms` is the clock being set, and not time that has passed."""
    own_clock_ahead_ms: int | None = None
    """Of `time_ms`, on the informer's machine. Only the next informer has a use for it."""
    events: tuple[Event, ...]


class DecisionPart(_Record):
    """Some of a decision that is too large for one record. By itself it changes nothing."""

    type: Literal["DecisionPart"] = "DecisionPart"
    version: Literal[2] = 2
    epoch: int
    """Its decision's."""
    seq: int
    """Its decision's."""
    basis_offset: int
    """Its decision's."""
    index: int
    """Its position among that decision's `parts`."""
    continues: bool | None = None
    """True if its first group is more of the last group of the part before."""
    groups: tuple[Group, ...] = ()
    """The next of the decision's."""
    charges: tuple[Charge, ...] = ()
    """The next of the decision's. Steps name them by their position in the whole."""
    deferrals: tuple[Deferral, ...] = ()
    """The next of the decision's."""


class Decision(_Record):
    type: Literal["Decision"] = "Decision"
    version: Version = 1
    epoch: int
    seq: int
    basis_offset: int
    """The last record that was folded before deciding."""
    log_hash: str
    """Covers every record up to the basis."""
    state_digest: str
    prev_hash: str
    """The hash of the last accepted decision."""
    engine_version: int
    time_ms: int
    parts: tuple[str, ...] | None = None
    """The SHA-256 of each `DecisionPart` that has its groups, charges and deferrals, in order."""
    groups: tuple[Group, ...] = ()
    charges: tuple[Charge, ...] | None = None
    """Each once, since most pods have their like. Steps name them by position."""
    deferrals: tuple[Deferral, ...] = ()
    wake_ms: int | None = None
    """Something waits for this time, so the informer ticks each second in the minute before."""
    pause: Pause | None = None
    reserved_nodes: tuple[ReservedNodes, ...] | None = None
    """Only the choices that are new."""

    def charge_of(self, step: Bind | Hold | Evict) -> Charge | None:
        charges, position = self.charges or (), step.charge
        return charges[position] if position is not None and position < len(charges) else None

    def with_parts(self, by_hash: Mapping[str, DecisionPart]) -> "Decision | None":
        """The whole decision, or None if one of its parts is not among these."""
        if not self.parts:
            return self
        parts = [by_hash[name] for name in dict.fromkeys(self.parts) if name in by_hash]
        if len(parts) < len(self.parts):
            return None
        groups: list[Group] = []
        for part in parts:
            more = list(part.groups)
            if part.continues and groups and more:
                steps = groups[-1].steps + more.pop(0).steps
                groups[-1] = groups[-1].model_copy(update={"steps": steps})
            groups += more
        contents = {
            "groups": tuple(groups),
            "charges": tuple(each for part in parts for each in part.charges) or None,
            "deferrals": tuple(each for part in parts for each in part.deferrals),
        }
        return self.model_copy(update=contents)

    def follows_its_basis(self, offset: int) -> bool:
        """Whether, at this offset, nothing but its own parts has come since its basis."""
        return offset == self.basis_offset + len(self.parts or ()) + 1


Record = Claimed | EventBatch | Decision | DecisionPart


class NewerFormatError(Exception):
    """A later release wrote this record. Reading on without it would give a wrong state."""


class _Versioned(_Record):
    """A new type follows a claim of its version, so an unknown one is another program's."""

    type: Literal["Claimed", "EventBatch", "Decision", "DecisionPart"]
    version: int


_RECORD: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="type")])


def decode_record(value: bytes) -> Record:
    """Read one value of the log topic. Raises `NewerFormatError` or `ValidationError`."""
    try:
        record = _RECORD.validate_json(value)
    except ValidationError:
        header = _Versioned.model_validate_json(value)
        require_known_format(header.version, header.requires)
        raise
    if record.requires:
        require_known_format(record.version, record.requires)
    return record


def require_known_format(version: int, requires: tuple[str, ...] | None = None) -> None:
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"the log has a record of format {version}, and this release reads up to "
            f"{FORMAT_VERSION}"
        ) from None
    if lacking := [name for name in requires or () if name not in FEATURES]:
        raise NewerFormatError(
            f"the log has a record that requires {lacking[0][:64]!r}, which this release lacks"
        ) from None
