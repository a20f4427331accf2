"""Reading a shadow log for the places where we would have decided otherwise.

Its events are folded into a mirror, in which the followed pods are ours. The mirror is asked to
decide, but no decision is ever folded, so it only ever describes what really happened.
"""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace

from headrace.core.fold.clock import step_of
from headrace.core.ledger.chain import Batches, Chain
from headrace.core.state import ClusterState
from headrace.history.shadow.findings import DEFAULT_PATIENCE_MS, Difference, Tally
from headrace.history.shadow.marking import is_marked, unmarked
from headrace.history.shadow.placements import judge_placement
from headrace.history.shadow.survey import Survey
from headrace.log.interface import Entry, Message
from headrace.log.records import record_in
from headrace.simulation.cluster import Simulation
from headrace_schemas.events import Event, ObjectUpserted, Policy, PolicyChanged, Ticked
from headrace_schemas.objects import Pod
from headrace_schemas.records import Claimed, EventBatch

# For the stretches of a log in which Headrace itself was the scheduler.
_NOBODY = Policy(scheduler_names=())


class Judge:
    def __init__(self, patience_ms: int = DEFAULT_PATIENCE_MS) -> None:
        self._mirror = Simulation(_NOBODY)
        self._state = self._mirror.state
        self._survey = Survey(patience_ms)
        self._chain = Chain()
        self._now_ms = 0
        """The log's. The mirror's clock is never set, so its own time may differ."""
        self._has_had_sight = False
        self.tally = Tally()
        self.scheduler_names: set[str] = set()

    def resume(self, state: ClusterState) -> None:
        """Go on from a snapshot, which is used up. Call it before anything is read."""
        self._mirror.state = self._state = state
        self._mirror.now_ms = self._now_ms = state.now_ms
        self._has_had_sight = state.current
        self._chain, state.chain.batches = copy(state.chain), Batches()
        self._mirror.publish([self._following(state.policy)])

    def read(self, entry: Entry) -> list[Difference]:
        record, chain = record_in(entry.value), self._chain
        chain.offset = entry.offset
        if isinstance(record, Claimed) and record.role == "informer":
            chain.claim(record)
            self._mirror.append(Message(entry.type, entry.value))
        if not isinstance(record, EventBatch) or record.epoch is None:
            return []
        if chain.admit(record) or chain.batches.lost:
            return []
        set_to_ms = self._now_ms + step_of(record, self._now_ms)
        self._now_ms = max(set_to_ms, record.time_ms)
        found = [*self._pass_time(self._now_ms - set_to_ms), *self._take(record.events)]
        self._has_had_sight |= self._state.current
        for difference in found:
            self.tally.count(difference)
        return [replace(each, offset=entry.offset, time_ms=self._now_ms) for each in found]

    def _pass_time(self, elapsed_ms: int) -> Iterator[Difference]:
        unchanged_since_ms = self._state.now_ms
        self._mirror.now_ms = unchanged_since_ms + elapsed_ms
        if self._survey.is_due(self._mirror.now_ms):
            self._mirror.publish([Ticked()])
            yield from self._survey.look(self._state, unchanged_since_ms)

    def _take(self, events: Iterable[Event]) -> Iterator[Difference]:
        """A pod's creation and its binding often share a batch, so batches are taken apart."""
        run: list[Event] = [Ticked()]
        for event in events:
            match event:
                case PolicyChanged(policy=policy):
                    event = self._following(policy)
                case ObjectUpserted(object=Pod(node=str(node)) as pod):
                    if not self._is_placed(pod):
                        self._mirror.publish(run)
                        run = []
                        yield from self._judge(pod, node)
            run.append(event)
        self._mirror.publish(run)

    def _following(self, recorded: Policy) -> PolicyChanged:
        followed = unmarked(recorded) if is_marked(recorded) else _NOBODY
        self.scheduler_names.update(followed.scheduler_names)
        return PolicyChanged(policy=followed)

    def _is_placed(self, seen: Pod) -> bool:
        pod = self._state.pods.get(seen.key)
        return pod is not None and pod.uid == seen.uid and (pod.node is not None or pod.finished)

    def _judge(self, seen: Pod, node: str) -> Iterator[Difference]:
        state = self._state
        if seen.scheduler_name not in state.policy.scheduler_names or self._is_placed(seen):
            return
        pod = state.pods.get(seen.key)
        if not state.current:
            self.tally.unjudged += self._has_had_sight
        # A watch shows each pod unbound first, unless it was created with its node already named.
        elif pod and pod.uid == seen.uid and pod.stage == "pending":
            self.tally.placed += 1
            if difference := judge_placement(state, pod, node):
                yield difference
            else:
                self.tally.agreed += 1
