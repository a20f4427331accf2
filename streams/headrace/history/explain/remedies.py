"""Trying changes on the state. One is a remedy only if the real allocator then places the pod."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from headrace.core.engine.decide import decide
from headrace.core.ledger.fold import delete, upsert
from headrace.core.ledger.pods import PodState
from headrace.core.messages import same_cause
from headrace.core.projections.jobs import job_of
from headrace.core.state import ClusterState
from headrace.history.explain import scene
from headrace.history.explain.edits import Case, Edit, Ladder, pod_edits, queue_edits
from headrace.history.explain.model import Change, Remedy
from headrace.simulation.objects import described, objects_of_kind
from headrace_schemas.decisions import Bind, Evict, Hold, Verdict
from headrace_schemas.objects import AnyObject

MAX_TRIALS = 24
# A trial that gets as far as a whole cycle costs in step with the cluster's pods. These many are
# shared among them, but allow at least `MIN_WHOLE_CYCLES`.
PODS_IN_WHOLE_CYCLES = 30_000
MIN_WHOLE_CYCLES = 2
MAX_REMEDIES = 4
MAX_CHANGES_TOGETHER = 3

Lead = tuple[tuple[Edit, ...], Verdict]
"""Changes that took the pod as far as another reason."""


class Success(NamedTuple):
    node: str
    evicts: tuple[str, ...]


def rerun(state: ClusterState, pod: PodState) -> Success | Verdict | None:
    """It wipes the pod's last reason, so that the decision gives one with the latest figures."""
    pod.report = None
    decision = decide(state, whole_cycle=True)
    if decision is None:
        return None
    for step in (step for group in decision.groups for step in group.steps):
        if isinstance(step, Bind | Hold) and step.pod == pod.key:
            ours = (group for group in decision.groups if group.job == job_of(pod).spec.id)
            victims = (s.pod for group in ours for s in group.steps if isinstance(s, Evict))
            return Success(step.node, tuple(sorted(victims)))
    return next((each.verdict for each in decision.deferrals if pod.key in each.pods), None)


def rerun_alone(state: ClusterState, pod: PodState) -> Success | Verdict | None:
    """As if no other job were served. Behind a backlog, that is a small part of a cycle's work."""
    job_index, job = state.job_index, job_of(pod)
    lines, job_index.job_classes = job_index.job_classes, {job.spec.id: [job]}
    try:
        return rerun(state, pod)
    finally:
        job_index.job_classes = lines


class Experiments:
    def __init__(
        self, state: ClusterState, pod: PodState, on_progress: Callable[[int, int], None]
    ) -> None:
        self._state, self._pod, self._on_progress = state, pod, on_progress
        self._remedies: list[Remedy] = []
        self._tried: list[Change] = []
        self._trials: set[frozenset[Change]] = set()
        self._cycles_left = max(MIN_WHOLE_CYCLES, PODS_IN_WHOLE_CYCLES // len(state.pods))
        self._cut_short = False

    def search(self, verdict: Verdict) -> dict[str, object]:
        """The fields of `Waiting`. Changes are combined only if none works by itself."""
        leads: list[Lead] = [((), verdict)]
        for _ in range(MAX_CHANGES_TOGETHER):
            if not self._remedies:
                leads = [further for lead in leads for further in self._follow(*lead)]
        return {
            "remedies": tuple(self._remedies),
            "tried": tuple(self._tried),
            "search_cut_short": self._cut_short,
        }

    def _follow(self, made: tuple[Edit, ...], verdict: Verdict) -> list[Lead]:
        with self._changed(made):
            with scene.trial_cycle(self._state) as cycle:
                case = Case(cycle, self._pod, verdict)
                ladders = [*queue_edits(case), *pod_edits(case)]
            return [lead for each in ladders if (lead := self._climb(made, each, verdict))]

    def _climb(self, made: tuple[Edit, ...], ladder: Ladder, verdict: Verdict) -> Lead | None:
        lead, failed = None, []
        for edit in ladder:
            changes = tuple(each.change for each in (*made, edit))
            if frozenset(changes) in self._trials or not self._may_go_on():
                continue
            self._trials.add(frozenset(changes))
            with self._changed([edit]):
                result = self._run() or verdict
            self._on_progress(len(self._trials), MAX_TRIALS)
            if isinstance(result, Success):
                self._remedies.append(Remedy(changes=changes, **result._asdict()))
                return None
            failed = [edit.change]
            if lead is None and not same_cause(result, verdict):
                lead = (*made, edit), result
        self._tried += [] if made else failed
        return lead

    def _may_go_on(self) -> bool:
        self._cut_short = (
            len(self._trials) >= MAX_TRIALS
            or len(self._remedies) >= MAX_REMEDIES
            or not self._cycles_left
        )
        return not self._cut_short

    def _run(self) -> Success | Verdict | None:
        if isinstance(alone := rerun_alone(self._state, self._pod), Verdict):
            return alone
        self._cycles_left -= 1
        return rerun(self._state, self._pod)

    @contextmanager
    def _changed(self, edits: Sequence[Edit]) -> Iterator[None]:
        """Through the fold, and back again, which is far cheaper than a copy of the state."""
        state = self._state
        with ExitStack() as undo:
            for item in (item for edit in edits for item in edit.objects):
                if before := _present(state, item):
                    undo.callback(upsert, state, before)
                else:
                    undo.callback(delete, state, item.collection, item.key, item.uid)
                upsert(state, item)
            yield


def _present(state: ClusterState, item: AnyObject) -> AnyObject | None:
    if item.collection == "Pod":
        return described(state.pods[item.key])
    return objects_of_kind(state, item.collection).get(item.key)
