"""What happened to some pods, by the records that name them, from one UID to the next."""

from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import groupby

from headrace.core.ledger.epochs_and_hashes import Rejection
from headrace.core.ledger.pods import PodState
from headrace.core.message_texts import same_cause, wording
from headrace.core.projections.device_use import spell_devices
from headrace.core.state import ClusterState
from headrace.history.explain.model import EventType, TimelineEntry
from headrace.simulation.objects import described
from headrace_schemas.decisions import (
    Bind,
    Deferral,
    Evict,
    Group,
    Hold,
    Partition,
    Release,
    Seat,
    Verdict,
)
from headrace_schemas.events import (
    BindFailed,
    BindSucceeded,
    Event,
    EvictionFailed,
    EvictionSucceeded,
    ObjectDeleted,
    ObjectsConfirmed,
    ObjectUpserted,
    SyncFinished,
    SyncStarted,
)
from headrace_schemas.objects import Pod
from headrace_schemas.records import Claimed, Decision, EventBatch

# The oldest are dropped first.
MAX_NOTES = 50_000

MAX_NAMED = 4

PodStep = Bind | Hold | Release | Evict

_WHY_IGNORED = {
    Rejection.FENCED: "its allocator had been replaced",
    Rejection.STALE_PARENT: "it did not follow the last decision",
    Rejection.INCOMPLETE: "a part of it was lost",
    None: "events had overtaken it",
}


@dataclass(slots=True, eq=False)
class DecidedGroup:
    """One group of one decision."""

    offset: int
    basis_offset: int
    position: int
    took_effect: bool | None
    """None while nothing in the log has shown it either way."""
    rejection: Rejection | None = None


@dataclass(slots=True)
class Note:
    """One thing that the log says of one pod."""

    offset: int
    time_ms: int
    event: EventType
    pod: str
    uid: str
    message: str
    decided: DecidedGroup | None = None
    """It happened only if this took effect."""
    step: PodStep | None = None
    was_nominated: bool = False
    """The step's group first released the pod's nomination."""
    outcome: "Note | None" = None
    """The outcome of its command."""

    @property
    def happened(self) -> bool:
        return self.decided is None or bool(self.decided.took_effect)


@dataclass(slots=True)
class TrackedPod:
    """The latest pod of one name."""

    seen: Pod
    described_at: int
    node: str | None = None
    terminating_at: int | None = None
    deleted_at: int | None = None
    reported: tuple[Note, Verdict] | None = None
    """Its last reason for waiting. New figures alone get no note."""
    last_step: Note | None = None


class PodHistory:
    def __init__(self, keys: Set[str], start: ClusterState) -> None:
        self.keys = keys
        self.pods: dict[str, TrackedPod] = {}
        self.notes: deque[Note] = deque(maxlen=MAX_NOTES)
        self.members: set[str] = set()
        """The pods that name one of the keys as their group."""
        self.decided_for: set[str] = set()
        """The pods that decisions treated as part of a job with one of the keys for its name."""
        self._commands: dict[tuple[str, int, bool], Note] = {}
        """Those with no outcome yet: by pod, decision, and whether it is a bind."""
        self._alive: dict[str, TrackedPod] = {}
        self.offset, self.time_ms = start.chain.offset, start.now_ms
        self.start_offset = start.chain.offset
        """Of the oldest state that the log still has."""
        for pod in start.pods.values():
            if pod.key in keys or pod.membership.group:
                self._inherit(pod)
        self._listed = set(start.listed["Pod"] & keys) if "Pod" in start.listed else None

    @property
    def needs_lists(self) -> bool:
        return bool(self._alive)

    def take(
        self, offset: int, record: Claimed | EventBatch | Decision, rejection: Rejection | None
    ) -> None:
        if isinstance(record, Claimed):
            if record.role == "informer":
                self._listed = None
            return
        self.offset, self.time_ms = offset, record.time_ms
        if isinstance(record, EventBatch):
            for event in record.events:
                self._take_event(event)
            return
        for position, group in enumerate(record.groups):
            self._take_group(record, position, group, rejection)
        for deferral in () if rejection else record.deferrals:
            self._take_deferral(deferral, record.basis_offset)

    def _inherit(self, pod: PodState) -> None:
        """Of a pod whose first records were trimmed."""
        node = None if pod.nominated or pod.command else pod.node
        seen = described(pod).model_copy(update={"node": node, "terminating": pod.leaving})
        self._note_membership(seen)
        if pod.key in self.keys:
            self.pods[pod.key] = self._alive[pod.key] = TrackedPod(seen, pod.described_at, node)
            where = f", on {node}" if node else ""
            self._note("created", seen, f"Already there when the kept history starts{where}")
            if pod.report:
                deferral = Deferral(verdict=pod.report.verdict, pods=(pod.key,))
                self._take_deferral(deferral, self.offset)

    def _take_event(self, event: Event) -> None:
        match event:
            case ObjectUpserted(object=Pod() as seen):
                self._upsert(seen)
            case ObjectDeleted(kind="Pod", key=key, uid=uid):
                if (tracked := self._alive.get(key)) and tracked.seen.uid == uid:
                    self._delete(tracked, "Deleted")
            case BindSucceeded() | BindFailed() | EvictionSucceeded() | EvictionFailed():
                self._take_outcome(event)
            case SyncStarted(kind="Pod"):
                self._listed = set()
            case ObjectsConfirmed(kind="Pod") if self._listed is not None:
                self._listed.update(self.keys & set(event.keys))
            case SyncFinished(kind="Pod") if self._listed is not None:
                for key in sorted(self._alive.keys() - self._listed):
                    self._delete(self._alive[key], "Found to be gone when pods were listed again")
                self._listed = None

    def _note_membership(self, seen: Pod) -> None:
        group = seen.membership and seen.membership.group
        if group and f"{seen.namespace}/{group.name}" in self.keys:
            self.members.add(seen.key)

    def _upsert(self, seen: Pod) -> None:
        self._note_membership(seen)
        if seen.key not in self.keys:
            return
        if self._listed is not None:
            self._listed.add(seen.key)
        tracked = self._alive.get(seen.key)
        if tracked and tracked.seen.uid != seen.uid:
            self._delete(tracked, "Replaced by a pod of the same name")
            tracked = None
        if tracked is None:
            again = seen.key in self.pods
            self._note("created", seen, "A new pod of the same name" if again else "First seen")
            blank = seen.model_copy(update={"phase": "Pending", "terminating": False})
            tracked = self.pods[seen.key] = self._alive[seen.key] = TrackedPod(blank, self.offset)
        self._note_differences(tracked, seen)
        tracked.seen, tracked.described_at = seen, self.offset

    def _note_differences(self, tracked: TrackedPod, seen: Pod) -> None:
        before = tracked.seen
        if seen.needs != before.needs:
            self._note("changed", seen, "Its requests, constraints or gates changed")
        if seen.node:
            self._bind(tracked, seen.node)
        elif before.node:
            tracked.node = None
            self._note("changed", seen, f"No longer on {before.node}, as after a restore of etcd")
        if seen.phase != before.phase and seen.phase == "Running":
            self._note("started", seen, "Running")
        if seen.terminating and not before.terminating:
            tracked.terminating_at = self.offset
            self._note("terminating", seen, "Terminating")
        if seen.phase != before.phase and seen.phase in ("Succeeded", "Failed"):
            self._note("finished", seen, seen.phase)

    def _bind(self, tracked: TrackedPod, node: str) -> None:
        if tracked.node != node:
            tracked.node = node
            self._note("bound", tracked.seen, f"Bound to {node}")

    def _delete(self, tracked: TrackedPod, message: str) -> None:
        tracked.deleted_at = self.offset
        del self._alive[tracked.seen.key]
        self._note("deleted", tracked.seen, message)

    def _take_outcome(
        self, outcome: BindSucceeded | BindFailed | EvictionSucceeded | EvictionFailed
    ) -> None:
        is_bind = isinstance(outcome, BindSucceeded | BindFailed)
        order = self._commands.pop((outcome.pod, outcome.command.seq, is_bind), None)
        if order is None or order.decided is None:
            return
        # Only a group that the fold has accepted becomes commands.
        order.decided.took_effect = True
        tracked = self.pods.get(order.pod)
        tracked = tracked if tracked and tracked.seen.uid == order.uid else None
        match outcome:
            case BindSucceeded() if tracked:
                self._bind(tracked, outcome.node)
            case BindFailed() if not (tracked and tracked.node):
                order.outcome = self._note("bind_failed", order, f"Bind failed: {outcome.cause}")
            case EvictionFailed():
                message = f"Not evicted: {outcome.cause}"
                order.outcome = self._note("eviction_failed", order, message)
            case EvictionSucceeded():
                order.outcome = self._note("evicted", order, "Evicted")

    def _take_group(
        self, decision: Decision, position: int, group: Group, rejection: Rejection | None
    ) -> None:
        steps = [step for step in group.steps if not isinstance(step, Partition)]
        # A group that evicts for a job may also place others' pods.
        own = ("allocate", "evict_stale") if decision.version == 1 else ("allocate",)
        if group.job in self.keys and group.action in own:
            self.decided_for.update(step.pod for step in steps)
        # With no record since its basis, the fold finds what the allocator did.
        certain = True if decision.follows_its_basis(self.offset) else None
        took_effect = False if rejection else certain
        decided = DecidedGroup(self.offset, decision.basis_offset, position, took_effect, rejection)
        ours = [step for step in steps if step.pod in self.keys]
        released = {step.pod for step in ours if isinstance(step, Release)}
        # Of a release and the bind that follows it, only the bind is news.
        news = list({step.pod: step for step in ours}.values())
        repartitioned = _repartitioned_nodes(decision) if news else ()
        for step, event, message in describe(news, group, repartitioned):
            note = self._note(event, step, message)
            note.decided, note.step, note.was_nominated = decided, step, step.pod in released
            if not rejection:
                self._follow_up(note, decision.seq)

    def _follow_up(self, note: Note, seq: int) -> None:
        if isinstance(note.step, Bind | Evict):
            self._commands[note.pod, seq, isinstance(note.step, Bind)] = note
        tracked = self._alive.get(note.pod)
        if tracked and tracked.seen.uid == note.uid:
            last, tracked.last_step = tracked.last_step, note
            # It had no node before that nomination, and has one now.
            if (
                note.was_nominated
                and last
                and last.decided
                and last.event == "held"
                and not last.was_nominated
            ):
                last.decided.took_effect = True

    def _take_deferral(self, deferral: Deferral, basis_offset: int) -> None:
        verdict = deferral.verdict
        for key in deferral.pods:
            tracked = self._alive.get(key)
            if tracked is None or tracked.described_at > basis_offset:
                continue
            step, reported = tracked.last_step, tracked.reported
            if verdict.reason == "WaitingForRoom" and step and step.event == "held":
                continue
            # A step in between makes even the same reason news.
            is_latest = (
                reported
                and not (step and step.offset > reported[0].offset)
                and reported[0].happened
            )
            if reported and is_latest and same_cause(reported[1], verdict):
                continue
            event: EventType = "held" if verdict.reason == "WaitingForRoom" else "pending"
            note = self._note(event, tracked.seen, wording(verdict))
            # A pod is pending again only if the same decision's release of it stood.
            note.decided = step.decided if step and step.offset == self.offset else None
            tracked.reported = note, verdict

    def _note(self, event: EventType, subject: Pod | Note | PodStep, message: str) -> Note:
        key = subject.key if isinstance(subject, Pod) else subject.pod
        self.notes.append(Note(self.offset, self.time_ms, event, key, subject.uid, message))
        return self.notes[-1]


def _repartitioned_nodes(decision: Decision) -> set[str]:
    groups = (group for group in decision.groups if group.action == "partition")
    return {step.node for group in groups for step in group.steps if isinstance(step, Partition)}


def describe(
    steps: Sequence[PodStep], group: Group, repartitioned: Container[str]
) -> Iterator[tuple[PodStep, EventType, str]]:
    """Some of the group's steps, each with its words."""
    evictions = _evictions(group) if steps else ""
    return ((step, *_step_wording(step, group, repartitioned, evictions)) for step in steps)


def _step_wording(
    step: PodStep, group: Group, repartitioned: Container[str], evictions: str
) -> tuple[EventType, str]:
    if isinstance(step, Release):
        return "released", "give up its nomination"
    first = f", as NextJob {group.next_job} had put it next in line" if group.next_job else ""
    if isinstance(step, Bind):
        borrowed = f", as backfill for {job_title(step.backfill_for)}" if step.backfill_for else ""
        if step.yields_to:
            borrowed += f", as a last resort until Reservation {step.yields_to[0]} starts"
        return "placed", f"bind to {_placement_wording(step)}{borrowed}{first}"
    if isinstance(step, Hold):
        meanwhile = ", while its cards are repartitioned" if step.node in repartitioned else ""
        return "held", f"nominate to {_placement_wording(step)}{evictions}{meanwhile}{first}"
    why = f"for {job_title(group.job)} ({group.action_for(step)})"
    if step.rule == "stale_gang":
        why = f"for {job_title(group.job)}, since its own gang has stayed below its minimum"
    elif group.action == "evict_stale":
        why = "since its gang has stayed below its minimum"
    elif step.reservation:
        why = f"since Reservation {step.reservation} has started"
    if step.move_to:
        return "moving", f"evict {why}, to restart on {step.move_to.node}"
    return "evicting", f"evict {why}"


def _placement_wording(step: Seat) -> str:
    devices = f", {spell_devices(step.claims)}" if step.claims else ""
    if not step.cards:
        return step.node + devices
    plural = "s" if len(step.cards) > 1 else ""
    return f"{step.node}, card{plural} {','.join(map(str, step.cards))}{devices}"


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
        pods: dict[tuple[EventType, str], list[str]] = {}
        for note in together:
            if note.happened or note.step:
                pods.setdefault(_entry_wording(note), []).append(note.pod)
        for (event, message), keys in pods.items():
            yield TimelineEntry(
                offset=offset, time_ms=time_ms, event=event, pods=tuple(keys), message=message
            )


def _entry_wording(note: Note) -> tuple[EventType, str]:
    decided, text = note.decided, note.message
    if decided is None or note.step is None:
        return note.event, text
    if decided.took_effect:
        return note.event, f"Decided to {text}"
    if decided.took_effect is None:
        return "unconfirmed", f"Proposed to {text}. Explain it at this offset to see if that stood"
    return "ignored", f"A proposal to {text} had no effect: {_WHY_IGNORED[decided.rejection]}"


def _evictions(group: Group) -> str:
    if victims := [step.pod for step in group.steps if isinstance(step, Evict)]:
        return f", evicting {some_of(sorted(victims))} ({group.action})"
    return ""
