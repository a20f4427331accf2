"""Running the real engine forward: pods end when they are expected to, and no new job arrives."""

from collections.abc import Iterable, Iterator, Mapping
from heapq import heappop, heappush

from headrace.core.engine.decide import decide
from headrace.core.ledger.pods import PodState
from headrace.core.projections.run_times import limit_end_ms
from headrace.core.state import ClusterState
from headrace.simulation.claims import template_specs, with_new_claims
from headrace.simulation.cluster import Simulation
from headrace.simulation.objects import described, unplaced
from headrace_schemas.commands import BindPod, Command, EvictPod
from headrace_schemas.events import Event, ObjectDeleted, ObjectUpserted, Ticked
from headrace_schemas.records import Decision

HORIZON_MS = 30 * 24 * 3_600_000
# A pod is still expected to go for this long after its limit or its termination grace has run out.
OVERDUE_MS = 2 * 60_000

# In the engine's own steps, so that the same state always gives the same forecast. The others are
# for the work that it does not count.
MAX_STEPS = 2_500_000
CYCLE_STEPS = 100
CLASS_STEPS = 5
COMMAND_STEPS = 150
NODES_PER_STEP = 10


class ForwardRun(Simulation):
    """It uses the state up, and leaves it as it stands when the run ends."""

    def __init__(
        self, state: ClusterState, remaining_ms: Mapping[str, int], *, resubmits: bool
    ) -> None:
        """A job that is not in `remaining_ms` runs to its pods' limits, or else for ever.

        With `resubmits`, even an evicted pod that has no controller comes back.
        """
        super().__init__(state.policy)
        self.resume(state)
        # A log that has ended, or has lost a watch, is taken as it stands.
        state.watches = {kind: kind not in state.unavailable for kind in ("Node", *state.watches)}
        self.starts_ms: dict[str, int] = {}
        self.is_cut_short = False
        """Time or steps ran out. Otherwise the pods that did not start would wait for ever."""
        self._resubmits, self._steps = resubmits, 0
        self._awaited: set[str] = set()
        self._evicted: list[str] = []
        self._ends: list[tuple[int, str, str]] = []
        """The time, key and UID of each pod's end."""
        self._retries_ms = {pod.backoff.retry_ms for pod in state.pods.values() if pod.backoff}
        self._run_times_ms = dict(remaining_ms)
        self._job_ends_ms: dict[str, int] = {}
        for name, left_ms in remaining_ms.items():
            if (since_ms := state.job_index.jobs[name].running_since_ms) is not None:
                self._run_times_ms[name] += max(0, self.now_ms - since_ms)
                self._job_ends_ms[name] = self.now_ms + left_ms
        for pod in state.pods.values():
            if pod.evicted and not pod.terminating:
                self._evicted.append(pod.key)
            elif pod.node is not None and not pod.nominated:
                self._plan_end(pod)

    def until_started(self, pods: Iterable[str]) -> None:
        self._awaited, horizon_ms = set(pods), self.now_ms + HORIZON_MS
        while self._awaited and not self.is_cut_short:
            self.publish([*self._replace_evicted(), *self._end_pods()] or [Ticked()])
            self.schedule()
            if not self._evicted:
                if (next_ms := min(self._next_times_ms(), default=None)) is None:
                    return
                if next_ms > horizon_ms:
                    # A pod with no end would spend one budget after another for ever.
                    self.is_cut_short = bool(self._ends) or next_ms == self.state.wake_ms
                    return
                self.now_ms = next_ms

    def next_decision(self, whole: bool) -> Decision | None:
        state = self.state
        self.is_cut_short |= self._steps > MAX_STEPS
        if self.is_cut_short or not self._awaited:
            return None
        classes = len(state.job_index.job_classes)
        self._spend(CYCLE_STEPS + CLASS_STEPS * classes + len(state.nodes) // NODES_PER_STEP)
        return decide(state, whole_cycle=whole, reasons=False, on_effort=self._spend)

    def _spend(self, steps: int) -> None:
        self._steps += steps

    def cycle(self, *, whole: bool = False) -> tuple[Command, ...] | None:
        state, commands = self.state, super().cycle(whole=whole)
        self._spend(COMMAND_STEPS * len(commands or ()))
        for command in commands or ():
            if isinstance(command, EvictPod):
                self._evicted.append(command.pod)
            elif isinstance(command, BindPod):
                self._plan_end(state.pods[command.pod])
                self._awaited.discard(command.pod)
                self.starts_ms.setdefault(command.pod, self.now_ms)
        return commands

    def _next_times_ms(self) -> Iterator[int]:
        """A live informer also ticks each minute, which is how a budget is seen to change."""
        state, catalog = self.state, self.state.catalog
        if self._ends:
            yield self._ends[0][0]
        yield from (ms for ms in (state.wake_ms, *self._retries_ms) if ms and ms > self.now_ms)
        policies = catalog.queue_policies.values()
        yield from state.spending.next_changes_ms(policies, catalog.queues)

    def _plan_end(self, pod: PodState) -> None:
        now_ms, name = self.now_ms, pod.job.spec.id if pod.job else ""
        end_ms = limit_end_ms(pod, now_ms) if pod.job else _foreign_end_ms(pod)
        if pod.terminating:
            end_ms = pod.deletion_ms or now_ms
        elif name in self._run_times_ms:
            # A pod that joins a running job ends with it.
            if self._job_ends_ms.get(name, now_ms) <= now_ms and pod.command:
                self._job_ends_ms[name] = now_ms + self._run_times_ms[name]
            end_ms = self._job_ends_ms.setdefault(name, now_ms + self._run_times_ms[name])
        # One that is long overdue may stay for any time.
        if end_ms is not None and end_ms >= now_ms - OVERDUE_MS:
            heappush(self._ends, (max(end_ms, now_ms), pod.key, pod.uid))

    def _end_pods(self) -> list[Event]:
        succeeded, gone = list[Event](), list[Event]()
        while self._ends and self._ends[0][0] <= self.now_ms:
            _, key, uid = heappop(self._ends)
            pod = self.state.pods.get(key)
            if pod is None or pod.uid != uid or (pod.evicted and not pod.terminating):
                continue
            gone.append(ObjectDeleted(kind="Pod", key=key, uid=uid))
            if not pod.terminating:
                ended = described(pod).model_copy(update={"phase": "Succeeded", "node": pod.node})
                succeeded.append(ObjectUpserted(object=ended))
        return succeeded + gone

    def _replace_evicted(self) -> list[Event]:
        """They leave at once, and start again from nothing."""
        gone, again = list[Event](), list[Event]()
        for pod in (self.state.pods[key] for key in sorted(self._evicted)):
            gone.append(ObjectDeleted(kind="Pod", key=pod.key, uid=pod.uid))
            if pod.job and (pod.membership.owner or self._resubmits):
                if not pod.job.is_placed:
                    self._job_ends_ms.pop(pod.job.spec.id, None)
                created_ms = self.now_ms if pod.membership.owner else pod.created_ms
                new = unplaced(described(pod), uid=f"{pod.uid}+", created_ms=created_ms)
                new, claims = with_new_claims(new, template_specs(self.state, new))
                again += (ObjectUpserted(object=each) for each in (*claims, new))
        self._evicted = []
        return gone + again


def _foreign_end_ms(pod: PodState) -> int | None:
    """Another scheduler's pod is in no job, so only what it says itself is known."""
    said = pod.membership.wishes
    limit_ms = said and min(filter(None, (said.deadline_ms, said.time_limit_ms)), default=None)
    return pod.started_ms + limit_ms if limit_ms and pod.started_ms else None
