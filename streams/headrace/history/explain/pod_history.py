"""Following some pods through the records that name them, from one UID to the next."""

from collections import deque
from collections.abc import Set
from dataclasses import dataclass

from headrace.core.ledger.chain import Rejection
from headrace.core.ledger.pods import PodState
from headrace.core.messages import same_cause, wording
from headrace.core.state import ClusterState
from headrace.history.explain.model import Happening
from headrace.history.explain.notes import Act, Note, PodStep, describe
from headrace.simulation.objects import described
from headrace_schemas.decisions import Bind, Deferral, Evict, Group, Partition, Release, Verdict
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
from headrace_schemas.records import Claimed, Decision, EventBatch, Record

# The oldest are dropped first.
MAX_NOTES = 50_000


@dataclass(slots=True)
class Life:
    """The latest pod of one name."""

    seen: Pod
    described_at: int
    node: str | None = None
    terminating_at: int | None = None
    deleted_at: int | None = None
    told: tuple[Note, Verdict] | None = None
    """Its last reason for waiting. New figures alone get no note."""
    last_step: Note | None = None


class PodHistory:
    def __init__(self, keys: Set[str], start: ClusterState) -> None:
        self.keys = keys
        self.lives: dict[str, Life] = {}
        self.notes: deque[Note] = deque(maxlen=MAX_NOTES)
        self.members: set[str] = set()
        """The pods that name one of the keys as their group."""
        self.decided_for: set[str] = set()
        """The pods that decisions treated as part of a job with one of the keys for its name."""
        self._commands: dict[tuple[str, int, bool], Note] = {}
        """Those with no outcome yet: by pod, decision, and whether it is a bind."""
        self._alive: dict[str, Life] = {}
        self._offset, self._time_ms = start.chain.offset, start.now_ms
        self.start_offset = start.chain.offset
        """Of the oldest state that the log still has."""
        for pod in start.pods.values():
            if pod.key in keys or pod.membership.group:
                self._inherit(pod)
        self._listed = set(start.listed["Pod"] & keys) if "Pod" in start.listed else None

    @property
    def needs_lists(self) -> bool:
        return bool(self._alive)

    def take(self, offset: int, record: Record, rejection: Rejection | None) -> None:
        if isinstance(record, Claimed):
            if record.role == "informer":
                self._listed = None
            return
        self._offset, self._time_ms = offset, record.time_ms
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
            self.lives[pod.key] = self._alive[pod.key] = Life(seen, pod.described_at, node)
            where = f", on {node}" if node else ""
            self._note("created", seen, f"Already there when the kept history starts{where}")
            if pod.report:
                deferral = Deferral(verdict=pod.report.verdict, pods=(pod.key,))
                self._take_deferral(deferral, self._offset)

    def _take_event(self, event: Event) -> None:
        match event:
            case ObjectUpserted(object=Pod() as seen):
                self._upsert(seen)
            case ObjectDeleted(kind="Pod", key=key, uid=uid):
                if (life := self._alive.get(key)) and life.seen.uid == uid:
                    self._delete(life, "Deleted")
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
        life = self._alive.get(seen.key)
        if life and life.seen.uid != seen.uid:
            self._delete(life, "Replaced by a pod of the same name")
            life = None
        if life is None:
            again = seen.key in self.lives
            self._note("created", seen, "A new pod of the same name" if again else "First seen")
            blank = seen.model_copy(update={"phase": "Pending", "terminating": False})
            life = self.lives[seen.key] = self._alive[seen.key] = Life(blank, self._offset)
        self._note_differences(life, seen)
        life.seen, life.described_at = seen, self._offset

    def _note_differences(self, life: Life, seen: Pod) -> None:
        before = life.seen
        if seen.needs != before.needs:
            self._note("changed", seen, "Its requests, constraints or gates changed")
        if seen.node:
            self._bind(life, seen.node)
        elif before.node:
            life.node = None
            self._note("changed", seen, f"No longer on {before.node}, as after a restore of etcd")
        if seen.phase != before.phase and seen.phase == "Running":
            self._note("started", seen, "Running")
        if seen.terminating and not before.terminating:
            life.terminating_at = self._offset
            self._note("terminating", seen, "Terminating")
        if seen.phase != before.phase and seen.phase in ("Succeeded", "Failed"):
            self._note("finished", seen, seen.phase)

    def _bind(self, life: Life, node: str) -> None:
        if life.node != node:
            life.node = node
            self._note("bound", life.seen, f"Bound to {node}")

    def _delete(self, life: Life, message: str) -> None:
        life.deleted_at = self._offset
        del self._alive[life.seen.key]
        self._note("deleted", life.seen, message)

    def _take_outcome(
        self, outcome: BindSucceeded | BindFailed | EvictionSucceeded | EvictionFailed
    ) -> None:
        is_bind = isinstance(outcome, BindSucceeded | BindFailed)
        order = self._commands.pop((outcome.pod, outcome.command.seq, is_bind), None)
        if order is None or order.act is None:
            return
        # Only a group that the fold has accepted becomes commands.
        order.act.took_effect = True
        life = self.lives.get(order.pod)
        life = life if life and life.seen.uid == order.uid else None
        match outcome:
            case BindSucceeded() if life:
                self._bind(life, outcome.node)
            case BindFailed() if not (life and life.node):
                order.answer = self._note("bind_failed", order, f"Bind failed: {outcome.cause}")
            case EvictionFailed():
                message = f"Not evicted: {outcome.cause}"
                order.answer = self._note("eviction_failed", order, message)
            case EvictionSucceeded():
                order.answer = self._note("evicted", order, "Evicted")

    def _take_group(
        self, decision: Decision, position: int, group: Group, rejection: Rejection | None
    ) -> None:
        steps = [step for step in group.steps if not isinstance(step, Partition)]
        # A group that evicts for a job may also place others' pods.
        own = ("allocate", "evict_stale") if decision.version == 1 else ("allocate",)
        if group.job in self.keys and group.action in own:
            self.decided_for.update(step.pod for step in steps)
        # With no record since its basis, the fold finds what the allocator did.
        certain = True if decision.basis_offset == self._offset - 1 else None
        fate = False if rejection else certain
        act = Act(self._offset, decision.basis_offset, position, fate, rejection)
        ours = [step for step in steps if step.pod in self.keys]
        released = {step.pod for step in ours if isinstance(step, Release)}
        # Of a release and the bind that follows it, only the bind is news.
        for step in {step.pod: step for step in ours}.values():
            event, message = describe(step, group, _cut_nodes(decision))
            note = self._note(event, step, message)
            note.act, note.step, note.was_held = act, step, step.pod in released
            if not rejection:
                self._follow_up(note, decision.seq)

    def _follow_up(self, note: Note, seq: int) -> None:
        if isinstance(note.step, Bind | Evict):
            self._commands[note.pod, seq, isinstance(note.step, Bind)] = note
        life = self._alive.get(note.pod)
        if life and life.seen.uid == note.uid:
            last, life.last_step = life.last_step, note
            # It had no room before that hold, and has some now.
            if note.was_held and last and last.act and last.event == "held" and not last.was_held:
                last.act.took_effect = True

    def _take_deferral(self, deferral: Deferral, basis_offset: int) -> None:
        verdict = deferral.verdict
        for key in deferral.pods:
            life = self._alive.get(key)
            if life is None or life.described_at > basis_offset:
                continue
            step, told = life.last_step, life.told
            if verdict.reason == "WaitingForRoom" and step and step.event == "held":
                continue
            # A step in between makes even the same reason news.
            is_latest = told and not (step and step.offset > told[0].offset) and told[0].happened
            if told and is_latest and same_cause(told[1], verdict):
                continue
            event: Happening = "held" if verdict.reason == "WaitingForRoom" else "pending"
            note = self._note(event, life.seen, wording(verdict))
            # A pod is pending again only if the same decision's release of it stood.
            note.act = step.act if step and step.offset == self._offset else None
            life.told = note, verdict

    def _note(self, event: Happening, subject: Pod | Note | PodStep, message: str) -> Note:
        key = subject.key if isinstance(subject, Pod) else subject.pod
        self.notes.append(Note(self._offset, self._time_ms, event, key, subject.uid, message))
        return self.notes[-1]


def _cut_nodes(decision: Decision) -> set[str]:
    groups = (group for group in decision.groups if group.action == "partition")
    return {step.node for group in groups for step in group.steps if isinstance(step, Partition)}
