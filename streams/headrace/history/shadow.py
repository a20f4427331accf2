"""Reading a shadow log for the places where we would have decided otherwise.

Its events are folded into a simulation, in which the followed pods are ours. That is asked to
decide, but no decision is ever folded, so it only ever describes what really happened.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import aclosing
from copy import copy
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import BaseModel

from headrace.core.engine.decide import decide
from headrace.core.ledger.clock_steps import step_of
from headrace.core.ledger.epochs_and_hashes import Chain
from headrace.core.ledger.nodes import View
from headrace.core.ledger.pods import PodState
from headrace.core.message_texts import gpus, wording
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.history.shadow_policy import DEFAULT_PATIENCE_MS, is_marked, unmarked
from headrace.log.cursor import OnProgress
from headrace.log.interface import Entry, Log, Message
from headrace.log.records import record_in
from headrace.log.snapshots import earliest
from headrace.simulation.cluster import Simulation
from headrace_schemas.decisions import Bind, Evict, Group, Hold, Partition, Reason, Step
from headrace_schemas.dra import ResourceClaim
from headrace_schemas.events import Event, ObjectUpserted, Policy, PolicyChanged, Ticked
from headrace_schemas.objects import Pod
from headrace_schemas.records import Claimed, EventBatch

DifferenceKind = Literal[
    "other_node", "left_pending", "would_place", "would_evict", "would_partition"
]

# For the stretches of a log in which Headrace itself was the scheduler.
_NOBODY = Policy(scheduler_names=())


@dataclass(frozen=True, slots=True)
class Difference:
    kind: DifferenceKind
    subject: str
    """A pod's `namespace/name`, or the node that would be partitioned."""
    message: str
    their_node: str | None = None
    our_node: str | None = None
    reason: Reason | None = None
    offset: int = 0
    time_ms: int = 0


class ShadowCounts(BaseModel):
    placed: int = 0
    """By the other scheduler, and judged. The next three add up to it."""
    agreed: int = 0
    other_node: int = 0
    left_pending: int = 0
    would_place: int = 0
    would_evict: int = 0
    would_partition: int = 0
    unjudged: int = 0
    """Placed while a list was under way or a watch was lost."""

    def count(self, difference: Difference) -> None:
        setattr(self, difference.kind, getattr(self, difference.kind) + 1)


@dataclass(frozen=True, slots=True)
class ShadowReport:
    schedulers: list[str]
    counts: dict[str, int]
    pending_reasons: dict[str, int]
    """Why we would have left pods pending, commonest first."""
    differences: list[Difference]
    """The latest ones."""
    left_out: int
    first_offset: int


async def report(log: Log, patience_ms: int, limit: int, on_progress: OnProgress) -> ShadowReport:
    shadow, end, total = ShadowScheduler(patience_ms), await log.history.end(), 0
    latest: deque[Difference] = deque(maxlen=limit)
    reasons: Counter[str] = Counter()
    oldest = await earliest(log)
    start = oldest.first_offset
    if oldest.label:
        shadow.resume(oldest.state)
    async with aclosing(log.history.read(start, end)) as entries:
        async for entry in entries:
            found = shadow.read(entry)
            latest += found
            total += len(found)
            reasons.update(each.reason for each in found if each.reason)
            on_progress(entry.offset + 1, end)
    if not shadow.scheduler_names:
        raise HeadraceError("no shadow has written to this log", "Start `headrace run --shadow`.")
    return ShadowReport(
        schedulers=sorted(shadow.scheduler_names),
        counts=shadow.counts.model_dump(),
        pending_reasons=dict(reasons.most_common()),
        differences=list(latest),
        left_out=total - len(latest),
        first_offset=start,
    )


class ShadowScheduler:
    def __init__(self, patience_ms: int = DEFAULT_PATIENCE_MS) -> None:
        self._simulation = Simulation(_NOBODY)
        self._pending = _Intents(patience_ms)
        self._chain = Chain()
        self._now_ms = 0
        """The log's. The simulation's clock is never set, so its own time may differ."""
        self._has_been_current = False
        self.counts = ShadowCounts()
        self.scheduler_names: set[str] = set()

    @property
    def _state(self) -> ClusterState:
        return self._simulation.state

    def resume(self, state: ClusterState) -> None:
        """Go on from a snapshot, which is used up. Call it before anything is read."""
        self._chain, self._now_ms = copy(state.chain), state.now_ms
        self._has_been_current = state.current
        self._simulation.resume(state)
        self._simulation.publish([self._following(state.policy)])

    def read(self, entry: Entry) -> list[Difference]:
        record, chain = record_in(entry.value), self._chain
        chain.offset = entry.offset
        if isinstance(record, Claimed) and record.role == "informer":
            chain.claim(record)
            self._simulation.append(Message(entry.type, entry.value))
        if not isinstance(record, EventBatch) or record.epoch is None:
            return []
        if chain.admit(record) or chain.batches.lost:
            return []
        set_to_ms = self._now_ms + step_of(record, self._now_ms)
        self._now_ms = max(set_to_ms, record.time_ms)
        found = [*self._pass_time(self._now_ms - set_to_ms), *self._take(record.events)]
        self._has_been_current |= self._state.current
        for difference in found:
            self.counts.count(difference)
        return [replace(each, offset=entry.offset, time_ms=self._now_ms) for each in found]

    def _pass_time(self, elapsed_ms: int) -> Iterator[Difference]:
        unchanged_since_ms = self._state.now_ms
        self._simulation.now_ms = unchanged_since_ms + elapsed_ms
        if self._pending.is_due(self._simulation.now_ms):
            self._simulation.publish([Ticked()])
            yield from self._pending.look(self._state, unchanged_since_ms)

    def _take(self, events: Iterable[Event]) -> Iterator[Difference]:
        """A pod's creation and its binding often share a batch, so batches are taken apart."""
        run: list[Event] = [Ticked()]
        for event in events:
            match event:
                case PolicyChanged(policy=policy):
                    event = self._following(policy)
                case ObjectUpserted(object=Pod(node=str(node)) as pod):
                    if not self._is_placed(pod):
                        self._simulation.publish(run)
                        run = []
                        yield from self._compare(pod, node)
            run.append(event)
        self._simulation.publish(run)

    def _following(self, recorded: Policy) -> PolicyChanged:
        followed = unmarked(recorded) if is_marked(recorded) else _NOBODY
        self.scheduler_names.update(followed.scheduler_names)
        return PolicyChanged(policy=followed)

    def _is_placed(self, seen: Pod) -> bool:
        pod = self._state.pods.get(seen.key)
        return pod is not None and pod.uid == seen.uid and (pod.node is not None or pod.finished)

    def _compare(self, seen: Pod, node: str) -> Iterator[Difference]:
        state = self._state
        if seen.scheduler_name not in state.policy.scheduler_names or self._is_placed(seen):
            return
        pod = state.pods.get(seen.key)
        if not state.current:
            self.counts.unjudged += self._has_been_current
        # A watch shows each pod unbound first, unless it was created with its node already named.
        elif pod and pod.uid == seen.uid and pod.stage == "pending":
            self.counts.placed += 1
            # The other scheduler writes its choice of devices before it binds.
            written = list(_claims_of_one(state, seen))
            cleared = {"allocation": None, "reserved_for": ()}
            self._simulation.create(each.model_copy(update=cleared) for each in written)
            difference = _compare_placement(state, pod, node)
            self._simulation.create(written)
            if difference:
                yield difference
            else:
                self.counts.agreed += 1


def _claims_of_one(state: ClusterState, pod: Pod) -> Iterator[ResourceClaim]:
    """Those that are reserved for this pod alone."""
    for name in (*(each.claim for each in pod.resource_claims or ()), pod.extended_claim):
        claim = state.catalog.find("ResourceClaim", f"{pod.namespace}/{name}")
        if isinstance(claim, ResourceClaim) and claim.reserved_for == (pod.uid,):
            yield claim


def _compare_placement(state: ClusterState, pod: PodState, node: str) -> Difference | None:
    """None if the core agrees. The pod must be pending."""
    assert pod.job is not None
    # Room that we would give to other jobs is in truth still free, so they are left out.
    decision = decide(state, whole_cycle=True, only=pod.job)
    groups = decision.groups if decision else ()
    steps = [step for group in groups if group.job == pod.job.spec.id for step in group.steps]
    binds = [step for step in steps if isinstance(step, Bind)]
    # Equal pods of one job can swap places.
    if any(bind.node == node and _are_alike(state.pods[bind.pod], pod) for bind in binds):
        return None
    for step in steps:
        if isinstance(step, Bind) and step.pod == pod.key:
            message = f"{_free(state, node)}, and {_free(state, step.node)}"
            return Difference("other_node", pod.key, message, node, step.node)
        if isinstance(step, Hold) and step.pod == pod.key:
            message = f"It would wait for room on {step.node}{_prerequisites(steps)}"
            return Difference("left_pending", pod.key, message, node, step.node, "WaitingForRoom")
    for deferral in decision.deferrals if decision else ():
        if pod.key in deferral.pods:
            verdict = deferral.verdict
            return Difference("left_pending", pod.key, wording(verdict), node, None, verdict.reason)
    message = "It would wait for a later cycle"
    return Difference("left_pending", pod.key, message, node, None, "WaitingForRoom")


def _are_alike(one: PodState, other: PodState) -> bool:
    return (one.job, one.shape, one.subgroup) == (other.job, other.shape, other.subgroup)


def _free(state: ClusterState, node_name: str) -> str:
    node = state.nodes.get(node_name)
    if node is None or node.object is None:
        return f"{node_name} had not been seen"
    return f"{node_name} had {gpus(node.free_gpu_milli(View.NOW))} GPUs free"


def _prerequisites(steps: list[Step]) -> str:
    victims = [step.pod for step in steps if isinstance(step, Evict)]
    if victims:
        others = f" and {len(victims) - 1} more" if victims[1:] else ""
        return f", after evicting {victims[0]}{others}"
    return ", after partitioning it" if any(isinstance(step, Partition) for step in steps) else ""


@dataclass(slots=True)
class _Intent:
    since_ms: int
    told: bool = False


class _Intents:
    """An intent counts once it has lasted, since the other scheduler may merely be slower."""

    def __init__(self, patience_ms: int) -> None:
        self._patience_ms = patience_ms
        self._intents: dict[tuple[str, str], _Intent] = {}
        self._next_ms = 0

    def is_due(self, now_ms: int) -> bool:
        return now_ms >= self._next_ms

    def look(self, state: ClusterState, unchanged_since_ms: int) -> Iterator[Difference]:
        self._next_ms = state.now_ms + self._patience_ms
        decision = decide(state, whole_cycle=True)
        earlier, self._intents = self._intents, {}
        for group in decision.groups if decision else ():
            for uid, difference in _differences(state, group):
                name = difference.kind, uid
                intent = self._intents.setdefault(
                    name, earlier.get(name) or _Intent(unchanged_since_ms)
                )
                if not intent.told and state.now_ms - intent.since_ms >= self._patience_ms:
                    intent.told = True
                    yield difference


def _differences(state: ClusterState, group: Group) -> Iterator[tuple[str, Difference]]:
    for step in group.steps:
        match step:
            case Bind() | Hold():
                when = "now" if isinstance(step, Bind) else "once room is made"
                message = f"It stays pending, but would start on {step.node} {when}"
                yield step.uid, Difference("would_place", step.pod, message, our_node=step.node)
            case Evict():
                message = state.eviction_message(group, step)
                there = state.pods[step.pod].node
                moved_to = step.move_to.node if step.move_to else None
                yield step.uid, Difference("would_evict", step.pod, message, there, moved_to)
            case Partition():
                cards = "; ".join(
                    ", ".join(f"{count} {resource}" for resource, count in card.items()) or "none"
                    for card in step.cards
                )
                message = f"Its cards would be repartitioned into: {cards}"
                yield step.uid, Difference("would_partition", step.node, message, None, step.node)
