"""A decision that is too large for one record: cutting it into parts, and reading it back."""

from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from hashlib import sha256

from headrace.log.interface import Message, Stream
from headrace.log.records import record_in
from headrace_schemas.base import Model
from headrace_schemas.decisions import Charge, Deferral, Group, Step
from headrace_schemas.records import Decision, DecisionPart

# Of a part's contents. A decision that is no larger than this has no parts.
MAX_PART_BYTES = 768 * 1024


@dataclass(slots=True)
class _Contents:
    continues: bool = False
    groups: list[tuple[Group, list[Step]]] = field(default_factory=list)
    """Each without its steps, and those of them that this part has."""
    charges: list[Charge] = field(default_factory=list)
    deferrals: list[Deferral] = field(default_factory=list)
    size_bytes: int = 0


def decision_messages(decision: Decision) -> list[Message]:
    """In the order in which they must be appended. It takes effect at the last."""
    whole = Message.of(decision)
    if len(whole.value) <= MAX_PART_BYTES or decision.version < 2:
        return [whole]
    parts = [Message.of(part) for part in _parts_of(decision)]
    hashes = tuple(sha256(part.value).hexdigest() for part in parts)
    rest = {"parts": hashes or None, "groups": (), "charges": None, "deferrals": ()}
    return [*parts, Message.of(decision.model_copy(update=rest))]


def _parts_of(decision: Decision) -> Iterator[DecisionPart]:
    for index, contents in enumerate(_cut(decision)):
        groups = (g.model_copy(update={"steps": tuple(steps)}) for g, steps in contents.groups)
        yield DecisionPart(
            epoch=decision.epoch,
            seq=decision.seq,
            basis_offset=decision.basis_offset,
            index=index,
            continues=contents.continues or None,
            groups=tuple(groups),
            charges=tuple(contents.charges),
            deferrals=tuple(contents.deferrals),
        )


def _cut(decision: Decision) -> list[_Contents]:
    parts: list[_Contents] = []

    def part_for(size_bytes: int) -> _Contents:
        if not parts or parts[-1].size_bytes + size_bytes > MAX_PART_BYTES:
            parts.append(_Contents())
        parts[-1].size_bytes += size_bytes
        return parts[-1]

    for group in decision.groups:
        empty = group.model_copy(update={"steps": ()})
        part = part_for(_size(empty))
        part.groups.append((empty, []))
        for step in group.steps:
            if part is not (part := part_for(_size(step))):
                part.continues = True
                part.groups.append((empty, []))
            part.groups[-1][1].append(step)
    for charge in decision.charges or ():
        part_for(_size(charge)).charges.append(charge)
    for deferral in decision.deferrals:
        part_for(_size(deferral)).deferrals.append(deferral)
    return parts


def _size(item: Model) -> int:
    return len(item.encode()) + len(",")


async def read_whole(history: Stream, offset: int, decision: Decision) -> Decision | None:
    """For a reader that does not fold. None if the log lacks one of its parts."""
    if not (wanted := set(decision.parts or ())):
        return decision
    found: dict[str, DecisionPart] = {}
    first = max(decision.basis_offset + 1, await history.start())
    async with aclosing(history.read(first, offset)) as entries:
        async for entry in entries:
            name = sha256(entry.value).hexdigest()
            if name in wanted and isinstance(part := record_in(entry.value), DecisionPart):
                found[name] = part
            if len(found) == len(wanted):
                break
    return decision.with_parts(found)
