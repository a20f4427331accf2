"""What the log says of a pod, a note at a time, and the timeline that the notes add up to."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from headrace.core.ledger.chain import Rejection
from headrace.history.explain.model import Happening, TimelineEntry
from headrace_schemas.decisions import Bind, Evict, Group, Hold, Release, Seat

MAX_NAMED = 4

PodStep = Bind | Hold | Release | Evict

_WHY_IGNORED = {
    Rejection.FENCED: "its allocator had been replaced",
    Rejection.STALE_PARENT: "it did not follow the last decision",
    None: "events had overtaken it",
}


@dataclass(slots=True, eq=False)
class Act:
    """One group of one decision."""

    offset: int
    basis_offset: int
    position: int
    took_effect: bool | None
    """None while nothing in the log has shown it either way."""
    rejection: Rejection | None = None


@dataclass(slots=True)
class Note:
    offset: int
    time_ms: int
    event: Happening
    pod: str
    uid: str
    message: str
    act: Act | None = None
    """It happened only if this took effect."""
    step: PodStep | None = None
    was_held: bool = False
    """The step's group first gave up room that was held for the pod."""
    answer: "Note | None" = None
    """The outcome of its command."""

    @property
    def happened(self) -> bool:
        return self.act is None or bool(self.act.took_effect)


def describe(step: PodStep, group: Group, cut_nodes: Container[str]) -> tuple[Happening, str]:
    if isinstance(step, Release):
        return "released", "give up the room that is held for it"
    if isinstance(step, Bind):
        borrowed = f", in room kept for {job_title(step.backfill_for)}" if step.backfill_for else ""
        return "placed", f"bind to {seat_wording(step)}{borrowed}"
    if isinstance(step, Hold):
        cutting = ", while its cards are cut anew" if step.node in cut_nodes else ""
        return "held", f"hold room on {seat_wording(step)}{_evictions(group)}{cutting}"
    why = f"for {job_title(group.job)} ({group.action})"
    if step.rule == "stale_gang":
        why = f"for {job_title(group.job)}, since its own gang has stayed below its minimum"
    elif group.action == "evict_stale":
        why = "since its gang has stayed below its minimum"
    if step.move_to:
        return "moving", f"move to {step.move_to.node} {why}"
    return "evicting", f"evict {why}"


def seat_wording(seat: Seat) -> str:
    if not seat.cards:
        return seat.node
    plural = "s" if len(seat.cards) > 1 else ""
    return f"{seat.node}, card{plural} {','.join(map(str, seat.cards))}"


def job_title(job_id: str) -> str:
    """A lone pod's job has the id `namespace/name/pod`."""
    return "/".join(job_id.split("/")[:2])


def some_of(names: Iterable[str]) -> str:
    listed = list(names)
    rest = f" and {len(listed) - MAX_NAMED} more" if len(listed) > MAX_NAMED else ""
    return ", ".join(listed[:MAX_NAMED]) + rest


def entries_of(notes: Iterable[Note]) -> Iterator[TimelineEntry]:
    """Pods to which one record did the same thing share an entry."""
    for (offset, time_ms), together in groupby(notes, key=lambda note: (note.offset, note.time_ms)):
        pods: dict[tuple[Happening, str], list[str]] = {}
        for note in together:
            if note.happened or note.step:
                pods.setdefault(_told(note), []).append(note.pod)
        for (event, message), keys in pods.items():
            yield TimelineEntry(
                offset=offset, time_ms=time_ms, event=event, pods=tuple(keys), message=message
            )


def _told(note: Note) -> tuple[Happening, str]:
    act, text = note.act, note.message
    if act is None or note.step is None:
        return note.event, text
    if act.took_effect:
        return note.event, f"Decided to {text}"
    if act.took_effect is None:
        return "unconfirmed", f"Proposed to {text}. Explain it at this offset to see if that stood"
    return "ignored", f"A proposal to {text} had no effect: {_WHY_IGNORED[act.rejection]}"


def _evictions(group: Group) -> str:
    if victims := [step.pod for step in group.steps if isinstance(step, Evict)]:
        return f", evicting {some_of(sorted(victims))} ({group.action})"
    return ""
