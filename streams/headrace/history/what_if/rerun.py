"""The record, beside its rerun as it was and its rerun as it might have been."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, aclosing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import chain
from tempfile import TemporaryFile

from headrace.core.engine.decide import wake_is_due
from headrace.core.fork import fork
from headrace.core.ledger.fold import Folded, fold
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.history.what_if.controllers import LAST, Controllers, Finalizers, Timers
from headrace.history.what_if.figures import Meter, Outcome
from headrace.history.what_if.lifecycle import (
    PodTracker,
    Transition,
    is_reservation_pod,
)
from headrace.history.what_if.node_search import Answer, NodeTemplate, Question, search
from headrace.history.what_if.recording import Arrival, Decided, Recording, Script, Step, Update
from headrace.history.what_if.scenario import Recorded, Scenario
from headrace.log.cursor import Cursor, Moment, OnProgress, refuse_fresh_start, state_at
from headrace.log.interface import Log, Message
from headrace.log.records import new_claim
from headrace.log.snapshots import Start, origin
from headrace.simulation.cluster import OWNER, Simulation
from headrace.simulation.objects import deletion, described, objects_besides_pods, unplaced
from headrace_schemas.events import Event, ObjectDeleted, ObjectUpserted, PolicyChanged, Ticked
from headrace_schemas.objects import AnyObject, Node, Pod

Progress = Callable[[str], AbstractContextManager[OnProgress]]


@dataclass(frozen=True, slots=True)
class Comparison:
    since_ms: int
    until_ms: int
    changes: list[str]
    reproduced: bool
    """The baseline has the record's placements and evictions, at their times, and its figures."""
    other_scheduler: bool
    """Another scheduler made the record, so the baseline is what Headrace would have done."""
    recorded: Outcome
    baseline: Outcome
    """Rerun with no change. How far it is from the record is the model's error."""
    rerun: Outcome
    assumptions: list[str]
    search: Answer | None = None
    """With it, `rerun` has the nodes that were found, or else the most that were tried."""


async def what_if(
    log: Log,
    scenario: Scenario,
    since: Moment,
    until: Moment,
    progress: Progress,
    question: Question | None = None,
) -> Comparison:
    async def read_state(moment: int | datetime) -> ClusterState:
        with progress("Reading") as on_progress:
            return await state_at(log, moment, on_progress)

    opening = (await origin(log)).state if since is None else await read_state(since)
    state = fork(opening)
    if isinstance(until, int):
        # A rerun cannot stop between an event and the decision that answers it.
        until = datetime.fromtimestamp((await read_state(until)).now_ms / 1000, UTC)
    end = await log.history.end() if until is None else (await read_state(until)).chain.offset + 1
    if state.chain.offset >= end:
        raise HeadraceError("--since is later than --until", "Swap them.")
    with TemporaryFile() as steps, TemporaryFile() as tasks:
        script = Script(steps, tasks)
        recording = Recording(state, scenario, script)
        with progress("Reading") as on_progress:
            cursor = Cursor(log, Start(state), refuse_fresh_start)
            async with aclosing(cursor.read(end, on_progress)) as records:
                async for _, folded in records:
                    recording.read(folded)
        recorded, since_ms = recording.close(), recording.start_ms
        if since_ms is None:
            raise HeadraceError(
                "no cluster has been recorded up to this point", "Give a log with some history."
            )
        scenario.check_against(recording.overridden)
        scenario = scenario.with_selector_results(_versions(opening, script, scenario))
        if opening.chain.format < state.chain.format and not opening.watches:
            _raise_level(opening, state.pool)
        keeps_time = state.chain.informer.owner != OWNER

        def rerun(label: str, under: Scenario) -> Outcome:
            player = Rerun(fork(opening), script, under, keeps_time=keeps_time)
            with progress(label) as on_progress:
                return player.play(since_ms, recording.overridden, on_progress)

        def with_more(count: int) -> Outcome:
            more = template.copies(count) if template else ()
            under = replace(scenario, applied=[*scenario.applied, *more])
            label = f"Rerunning with {count} more nodes" if count else "Rerunning with the changes"
            return rerun(label, under) if under.changes_anything else baseline

        template = question and NodeTemplate(question.like, _versions(opening, script, scenario))
        baseline = rerun("Rerunning", Scenario(scheduler_names=scenario.scheduler_names))
        changes = scenario.in_words(recording.overridden)
        if question:
            answer, count, changed = search(question, baseline, with_more)
            changes += [f"add {count} more of Node {question.like}"] if count else []
        else:
            answer, changed = None, with_more(0)
        followed = scenario.policy_from(state.policy).scheduler_names
        return Comparison(
            since_ms=since_ms,
            until_ms=state.now_ms,
            changes=changes,
            reproduced=baseline == recorded,
            other_scheduler=not set(followed) <= set(state.policy.scheduler_names),
            recorded=recorded,
            baseline=baseline,
            rerun=changed,
            assumptions=_assumptions(script),
            search=answer,
        )


def _raise_level(opening: ClusterState, pool: str) -> None:
    """A script has no claims, so a rerun from a log's start would be made under level 1's rules."""
    for claim in new_claim("informer", pool, OWNER), new_claim("allocator", pool, OWNER):
        fold(opening, opening.chain.offset + 1, claim.encode())


def _versions(opening: ClusterState, script: Script, scenario: Scenario) -> Iterator[AnyObject]:
    applied = {(item.collection, item.key) for item in scenario.applied}
    logged = (step.what.object for step in script.steps() if isinstance(step.what, ObjectUpserted))
    for item in chain(objects_besides_pods(opening), logged):
        if (item.collection, item.key) not in applied:
            yield item
    yield from scenario.applied


def _assumptions(script: Script) -> list[str]:
    return [
        "Pods arrive at their recorded times, and run as long on any node as they did. One that "
        "was deleted while pending is deleted then too, unless it has started.",
        f"Pods that never ran or were cut short ({script.unfinished} here) run for the median of "
        "their queue's longer runs, or to the end if it has none.",
        "An eviction loses no work: the replacement runs for the time that was left. A recorded "
        "replacement comes only if its predecessor is evicted again, after the recorded delays.",
        f"A newly evicted pod has a termination grace of {script.grace_ms / 1000:g} s, and is "
        "then replaced.",
        "Other schedulers' pods, and pods first seen on a node, stay where they were recorded, "
        "even if that overfills the node. Volumes and disruption budgets stay as recorded.",
        "Binds and partitions take no time, and never fail.",
        "A wait runs from when the pod was first seen in this period. A pod that never started "
        "counts with its wait up to its deletion or the period's end. A job waits from its first "
        "pod's arrival until its minimum of pods has started.",
    ]


class Rerun:
    def __init__(
        self, state: ClusterState, script: Script, scenario: Scenario, *, keeps_time: bool
    ) -> None:
        """The state is used up. With `keeps_time` the allocator is woken whenever it asks to be.

        A live informer does that. A simulation's clock stops only where something happens.
        """
        self._state, self._script, self._scenario = state, script, scenario
        self._keeps_time = keeps_time
        self._tracker, self._meter = PodTracker(state, scenario.scheduler_names), Meter(state)
        self._timers, self._finalizers = Timers(), Finalizers()
        self._controllers = Controllers(script, self._timers, self._finalizers, self._emit)
        self._simulation = Simulation(state.policy)
        self._simulation.resume(state)
        self._simulation.on_append = self._on_append
        self._unsent: list[Event] = []
        self._decided_at_ms, self._seen_revision = -1, -1
        self._wake_ms: int | None = None
        self._has_news = True
        """Whether anything has happened since the allocator last ran."""

    def play(self, start_ms: int, overridden: Recorded, on_progress: OnProgress) -> Outcome:
        self._simulation.now_ms = start_ms
        self._apply_scenario(overridden)
        for done, step in enumerate(self._script.steps(), 1):
            self._catch_up(step.time_ms, step.serial)
            self._take(step)
            on_progress(done, self._script.length)
        while self._catch_up(self._simulation.now_ms, LAST + 1) or self._end_instant():
            pass
        return self._meter.close()

    def _apply_scenario(self, overridden: Recorded) -> None:
        state, scenario = self._state, self._scenario
        # The script says what these lists drop.
        state.listed.clear()
        for transition in self._tracker.inherit():
            self._meter.count(transition)
            if not transition.tracked.followed and self._is_left_out(transition.tracked.pod):
                self._emit(deletion(transition.tracked.pod))
        for _, pod in sorted(state.pods.items()):
            if pod.cards and any(each.reservation for each in pod.portions or ()):
                placed = {"node": pod.node, "portions": pod.portions}
                self._emit(ObjectUpserted(object=described(pod).model_copy(update=placed)))
        for item in objects_besides_pods(state):
            self._finalizers.upsert(item)
            if scenario.removes(item.collection, item.key):
                self._emit(deletion(item))
        if (policy := scenario.policy_from(state.policy)) != state.policy:
            self._emit(PolicyChanged(policy=policy))
        for item in scenario.objects(overridden):
            self._apply(item)

    def _apply(self, item: AnyObject) -> None:
        self._emit(ObjectUpserted(object=item))
        # The clock must stop at these even if the record's did not.
        for time_ms in (item.start_ms, item.end_ms) if item.kind == "Reservation" else ():
            if time_ms > self._simulation.now_ms:
                self._timers.add(time_ms, LAST, self._flush)

    def _catch_up(self, time_ms: int, serial: int) -> bool:
        """Do all that comes before this place. Return whether there was anything."""
        busy = False
        while True:
            place = self._timers.next_place
            due = place if place and place < (time_ms, serial) else None
            if (next_ms := due[0] if due else time_ms) > self._simulation.now_ms:
                # What the allocator does now may bring a timer that is sooner still.
                if not self._end_instant():
                    self._simulation.now_ms = next_ms
                    self._emit(Ticked())
            elif due:
                self._timers.do_next()
                busy = True
            else:
                return busy

    def _end_instant(self) -> bool:
        """Let the allocator run if a live one would. Return whether anything was left to do."""
        if self._unsent:
            self._flush()
            return True
        state = self._state
        wanted = state.revision != self._seen_revision or wake_is_due(state, self._decided_at_ms)
        return wanted and self._schedule()

    def _schedule(self) -> bool:
        self._flush()
        if not self._has_news:
            return False
        state = self._state
        self._simulation.schedule()
        self._has_news = False
        self._decided_at_ms, self._seen_revision = state.now_ms, state.revision
        wake_ms = state.wake_ms
        if self._keeps_time and wake_ms and wake_ms > state.now_ms and wake_ms != self._wake_ms:
            self._wake_ms = wake_ms
            self._timers.add(wake_ms, LAST, self._flush)
        return True

    def _emit(self, event: Event) -> None:
        if isinstance(event, ObjectUpserted) and isinstance(pod := event.object, Pod):
            event = ObjectUpserted(object=_without_reservation_pods(pod)) if pod.portions else event
        self._unsent.append(event)
        self._has_news = True

    def _flush(self) -> None:
        events, self._unsent = self._unsent, []
        self._simulation.publish(events)

    def _on_append(self, _: Message, folded: Folded) -> None:
        self._meter.advance()
        for transition in self._tracker.read(folded):
            if isinstance(transition, Transition):
                self._meter.count(transition)
                if transition.change == "started":
                    self._controllers.on_start(transition.tracked.pod, self._state.now_ms)
                elif transition.change == "evicted":
                    self._controllers.on_eviction(transition.tracked.pod, self._state.now_ms)

    def _take(self, step: Step) -> None:
        match what := step.what:
            case Decided():
                self._schedule()
            case Arrival():
                self._arrive(what)
            case Update():
                self._controllers.update(what.task, what.pod)
            case PolicyChanged():
                self._emit(PolicyChanged(policy=self._scenario.policy_from(what.policy)))
                # The next batch starts the clock of past use, as it did in the record.
                self._flush()
            case ObjectUpserted():
                self._upsert(what.object)
            case ObjectDeleted():
                if not self._scenario.overrides(what.kind, what.key):
                    for due in self._finalizers.delete(what):
                        self._emit(due)
            case _:
                self._emit(what)

    def _arrive(self, arrival: Arrival) -> None:
        task, pod, inherited = arrival
        if self._is_on_removed_node(pod):
            self._controllers.create(task, unplaced(pod, uid=f"{pod.uid}-rerun"))
        elif not inherited:
            self._controllers.create(task, pod)
        else:
            self._controllers.adopt(task, pod)
            if pod.node:
                self._controllers.on_start(pod, self._simulation.now_ms)

    def _upsert(self, item: AnyObject) -> None:
        if self._scenario.overrides(item.collection, item.key):
            return
        if isinstance(item, Pod):
            self._emit(deletion(item) if self._is_left_out(item) else ObjectUpserted(object=item))
            return
        if isinstance(item, Node) and item.partitioning:
            self._flush()
            node = self._state.nodes.get(item.name)
            present = node.object if node else None
            if (item := _with_present_geometry(item, present)) == present:
                return
        self._finalizers.upsert(item)
        self._emit(ObjectUpserted(object=item))

    def _is_left_out(self, pod: Pod) -> bool:
        return is_reservation_pod(pod) or self._is_on_removed_node(pod)

    def _is_on_removed_node(self, pod: Pod) -> bool:
        return pod.node is not None and self._scenario.removes("Node", pod.node)


def _without_reservation_pods(pod: Pod) -> Pod:
    """A rerun has no reservation pods, so it takes the cards that a fraction names as reserved."""
    portions = tuple(each.model_copy(update={"reservation": None}) for each in pod.portions or ())
    return pod.model_copy(update={"portions": portions, "unverified": None})


def _with_present_geometry(recorded: Node, present: Node | None) -> Node:
    if not (present and present.partitioning and recorded.partitioning):
        return recorded
    if (present.dialect, len(present.cards)) != (recorded.dialect, len(recorded.cards)):
        return recorded
    cards = tuple(
        card.model_copy(update={"slices": partitioned.slices})
        for card, partitioned in zip(recorded.cards, present.cards, strict=True)
    )
    slices = {
        piece.resource for card in (*recorded.cards, *present.cards) for piece in card.slices or ()
    }
    allocatable = {name: n for name, n in recorded.allocatable.items() if name not in slices}
    allocatable |= {name: n for name, n in present.allocatable.items() if name in slices}
    partitioning = recorded.partitioning.model_copy(update={"settled": True})
    return recorded.model_copy(
        update={"cards": cards, "allocatable": allocatable, "partitioning": partitioning}
    )
