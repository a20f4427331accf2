"""Why a pod is pending, its position in its queue, and which changes would get it placed.

A change is a remedy only if the real allocator, run on the changed state, then places the pod.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from headrace.core.engine.cycle_state import Cycle
from headrace.core.engine.decide import decide
from headrace.core.engine.empty_cluster import EmptyCluster
from headrace.core.engine.placement.search import ANYWHERE, NodeSearch, blocker
from headrace.core.engine.queue_order import ServingOrder
from headrace.core.fork import fork
from headrace.core.ledger.fold import delete, fold, settle, upsert
from headrace.core.ledger.pods import PodState
from headrace.core.message_texts import same_cause, wording
from headrace.core.projections.jobs import Job, job_of
from headrace.core.state import ClusterState
from headrace.history.explain.decisions import common_fields, count_nodes, trial_cycle
from headrace.history.explain.edits import Degrees, Edit, PendingJob
from headrace.history.explain.instructions import Holders
from headrace.history.explain.model import Change, QueuePosition, Remedy, Waiting
from headrace.history.explain.queue_remedies import (
    for_unusable_queue,
    higher_priorities,
    next_in_line,
    queue_edits,
)
from headrace.history.explain.remedies import missing_pods, pod_edits
from headrace.history.explain.timeline import MAX_NAMED, some_of
from headrace.log.cursor import OnProgress, break_cycles
from headrace.simulation.forecasts import forecast
from headrace.simulation.objects import described, objects_of_kind
from headrace_schemas.decisions import Bind, Evict, Hold, Verdict
from headrace_schemas.objects import AnyObject

# A cycle that releases nominations ends there, and only the next one places anything.
MAX_CATCH_UP_DECISIONS = 3

MAX_TRIALS = 24
# A trial that gets as far as a whole cycle costs in step with the cluster's pods. These many are
# shared among them, but allow at least `MIN_WHOLE_CYCLES`.
PODS_IN_WHOLE_CYCLES = 30_000
MIN_WHOLE_CYCLES = 2
MAX_REMEDIES = 4
MAX_CHANGES_TOGETHER = 3

PartialFix = tuple[tuple[Edit, ...], Verdict]
"""Changes that took the pod as far as another reason."""


def explain_waiting(state: ClusterState, pod: PodState, on_progress: OnProgress) -> Waiting:
    """It spoils the state, which goes on past the log."""
    reported, twin = pod.report.verdict if pod.report else None, fork(state)
    expected = forecast(twin, only=job_of(twin.pods[pod.key])).pods[pod.key]
    break_cycles(twin)
    with trial_cycle(state) as cycle:
        found = Waiting(
            **common_fields(cycle, pod),
            forecast=expected,
            reason=reported.reason if reported else None,
            message=wording(reported)
            if reported
            else "The allocator has not given it a reason yet",
        )
        if pod.nominated:
            return _nominated(state, pod, found)
        search = NodeSearch(state, pod, cycle.later, cycle.charges.narrow(ANYWHERE, pod))
        nodes = None if blocker(state, pod) else count_nodes(search)
        found = found.model_copy(
            update={"nodes": nodes, "line": _queue_position(cycle, job_of(pod))}
        )
    if not state.current:
        stalled = "Nothing is decided while a list is under way or a watch is lost"
        return found.model_copy(update={"message": f"{found.message}. {stalled}"})
    result = _next_outcome(state, pod)
    if isinstance(result, Remedy):
        message = f"Nothing is in its way: the allocator's next decision gives it {result.node}"
        return found.model_copy(update={"reason": None, "message": message})
    if result is None:
        return found
    update = {"reason": result.reason, "message": wording(result)}
    return found.model_copy(update=_RemedySearch(state, pod, on_progress).search(result) | update)


def _next_outcome(state: ClusterState, pod: PodState) -> Remedy | Verdict | None:
    if isinstance(alone := _rerun(state, pod, alone=True), Verdict):
        return alone
    for _ in range(MAX_CATCH_UP_DECISIONS):
        if (result := _rerun(state, pod)) or not (decision := decide(state, whole_cycle=True)):
            return result
        fold(state, state.chain.offset + 1, decision.encode())
    return None


def _nominated(state: ClusterState, pod: PodState, found: Waiting) -> Waiting:
    node = state.nodes[pod.node or ""]
    message = found.message if pod.report else f"Nominated to {node.name}"
    if leaving := sorted(key for key, each in node.pods.items() if each.leaving):
        message += f". Still leaving: {some_of(leaving)}"
    return found.model_copy(update={"reason": "WaitingForRoom", "message": message})


def _queue_position(cycle: Cycle, job: Job) -> QueuePosition | None:
    """Among the jobs that are ready to be placed. None if this one is not."""
    queues: dict[str, None] = {}
    ours: list[Job] = []
    order = ServingOrder(cycle)
    for attempt in order:
        queues[attempt.leaf.name] = None
        if attempt.leaf.name == job.spec.queue:
            ours.append(attempt.job)
        else:
            order.skip_class()
    if job not in ours:
        return None
    position, names = ours.index(job), list(queues)
    return QueuePosition(
        position=position + 1,
        length=len(ours),
        ahead=tuple(each.spec.title for each in ours[: min(position, MAX_NAMED)]),
        queues_ahead=tuple(names[: names.index(job.spec.queue)]),
    )


def _rerun(state: ClusterState, pod: PodState, alone: bool = False) -> Remedy | Verdict | None:
    """If it is placed, a remedy of no changes.

    `alone` is as if no other job were served, which behind a backlog is far less work.
    """
    # So that the decision gives a reason, with the latest figures.
    pod.report, job = None, job_of(pod)
    if (decision := decide(state, whole_cycle=True, only=job if alone else None)) is None:
        return None
    for step in (step for group in decision.groups for step in group.steps):
        if isinstance(step, Bind | Hold) and step.pod == pod.key:
            ours = (group for group in decision.groups if group.job == job.spec.id)
            victims = (s.pod for group in ours for s in group.steps if isinstance(s, Evict))
            return Remedy(changes=(), node=step.node, evicts=tuple(sorted(victims)))
    return next((each.verdict for each in decision.deferrals if pod.key in each.pods), None)


class _RemedySearch:
    def __init__(self, state: ClusterState, pod: PodState, on_progress: OnProgress) -> None:
        self._state, self._pod, self._on_progress = state, pod, on_progress
        self._remedies: list[Remedy] = []
        self._tried: list[Change] = []
        self._trials: set[frozenset[Change]] = set()
        self._cycles_left = max(MIN_WHOLE_CYCLES, PODS_IN_WHOLE_CYCLES // len(state.pods))
        self._cut_short = False

    def search(self, verdict: Verdict) -> dict[str, object]:
        """The fields of `Waiting`. Changes are combined only if none works by itself."""
        fixes: list[PartialFix] = [((), verdict)]
        for _ in range(MAX_CHANGES_TOGETHER):
            if not self._remedies:
                fixes = [further for fix in fixes for further in self._follow(*fix)]
        # More nodes are an answer for whoever runs the cluster, and seldom for the job's owner.
        is_solved = any(r.changes[-1].kind != "add_nodes" for r in self._remedies)
        next_steps = () if is_solved else tuple(self._next_steps(verdict))
        return {
            "remedies": tuple(self._remedies),
            "tried": tuple(self._tried),
            "search_cut_short": self._cut_short,
            "next_steps": next_steps,
        }

    def _next_steps(self, verdict: Verdict) -> Iterator[Change]:
        """Changes that would not place it now, but without which it goes on waiting as it does."""
        with trial_cycle(self._state) as cycle:
            pending = PendingJob(cycle, self._pod, verdict)
            if verdict.reason == "NotReady":
                yield from (edit.change for edit in missing_pods(pending))
            elif verdict.reason in ("QueueDoesNotExist", "InvalidQueue"):
                yield from (each[0].change for each in for_unusable_queue(pending) if each)
            ahead = [] if blocker(self._state, self._pod) else pending.ahead[:-1]
            if not ahead or EmptyCluster(self._state).infeasible_pods(pending.job):
                return
            edits = [*higher_priorities(pending, ahead[0].spec.priority)[:1], next_in_line(pending)]
        for edit in edits:
            with self._changed([edit]), trial_cycle(self._state) as cycle:
                line = _queue_position(cycle, job_of(self._pod))
            if line and line.position <= len(ahead):
                message = f"{edit.change.message}: it is then number {line.position} in its queue"
                yield edit.change.model_copy(update={"message": message})

    def _follow(self, made: tuple[Edit, ...], verdict: Verdict) -> list[PartialFix]:
        with self._changed(made):
            with trial_cycle(self._state) as cycle:
                pending = PendingJob(cycle, self._pod, verdict)
                candidates = [*queue_edits(pending), *pod_edits(pending)]
            return [fix for each in candidates if (fix := self._try_degrees(made, each, verdict))]

    def _try_degrees(
        self, made: tuple[Edit, ...], degrees: Degrees, verdict: Verdict
    ) -> PartialFix | None:
        fix, failed = None, []
        for edit in degrees:
            changes = tuple(each.change for each in (*made, edit))
            if frozenset(changes) in self._trials or not self._may_go_on():
                continue
            self._trials.add(frozenset(changes))
            with self._changed([edit]):
                result = self._run() or verdict
            self._on_progress(len(self._trials), MAX_TRIALS)
            if isinstance(result, Remedy) and self._evicts_a_sibling(result):
                continue
            if isinstance(result, Remedy):
                self._remedies.append(result.model_copy(update={"changes": changes}))
                return None
            failed = [edit.change]
            if fix is None and not same_cause(result, verdict):
                fix = (*made, edit), result
        self._tried += [] if made else failed
        return fix

    def _evicts_a_sibling(self, remedy: Remedy) -> bool:
        """The workload would gain nothing."""
        state, family = self._state, Holders(self._state, self._pod).family
        return any(Holders(state, state.pods[key]).family == family for key in remedy.evicts)

    def _may_go_on(self) -> bool:
        self._cut_short = (
            len(self._trials) >= MAX_TRIALS
            or len(self._remedies) >= MAX_REMEDIES
            or not self._cycles_left
        )
        return not self._cut_short

    def _run(self) -> Remedy | Verdict | None:
        if isinstance(alone := _rerun(self._state, self._pod, alone=True), Verdict):
            return alone
        self._cycles_left -= 1
        return _rerun(self._state, self._pod)

    @contextmanager
    def _changed(self, edits: Sequence[Edit]) -> Iterator[None]:
        """Through the fold, and back again, which is far cheaper than a copy of the state."""
        state = self._state
        with ExitStack() as undo:
            undo.callback(settle, state)
            for item in (item for edit in edits for item in edit.objects):
                if before := _present(state, item):
                    undo.callback(upsert, state, before)
                else:
                    undo.callback(delete, state, item.collection, item.key, item.uid)
                upsert(state, item)
            settle(state)
            yield


def _present(state: ClusterState, item: AnyObject) -> AnyObject | None:
    if item.collection == "Pod":
        return described(state.pods[item.key]) if item.key in state.pods else None
    return objects_of_kind(state, item.collection).get(item.key)
