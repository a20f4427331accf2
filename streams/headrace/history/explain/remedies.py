"""Trying changes on the state. One is a remedy only if the real allocator then places the pod."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from headrace.core.decide import decide
from headrace.core.fold import objects
from headrace.core.pods import PodState
from headrace.core.state import ClusterState
from headrace.core.verdicts import same_cause
from headrace.history.explain import scene
from headrace.history.explain.edits import Case, Edit, Ladder, description_of
from headrace.history.explain.model import Change, Remedy
from headrace.history.explain.pod_edits import pod_edits
from headrace.history.explain.queue_edits import queue_edits
from headrace_schemas.decisions import Bind, Evict, Hold, Verdict
from headrace_schemas.objects import AnyObject

# Each is a whole cycle of the allocator.
MAX_RUNS = 24
MAX_REMEDIES = 4
MAX_CHANGES_TOGETHER = 3

Lead = tuple[tuple[Edit, ...], Verdict]
"""Changes that took the pod as far as another reason."""


class Experiments:
    def __init__(
        self, state: ClusterState, pod: PodState, on_progress: Callable[[int, int], None]
    ) -> None:
        self._state, self._pod, self._on_progress = state, pod, on_progress
        self._remedies: list[Remedy] = []
        self._tried: list[Change] = []
        self._runs: set[frozenset[Change]] = set()

    def search(self, verdict: Verdict) -> tuple[tuple[Remedy, ...], tuple[Change, ...]]:
        """Return the remedies with the fewest changes, and the changes that failed alone."""
        leads: list[Lead] = [((), verdict)]
        for _ in range(MAX_CHANGES_TOGETHER):
            if not self._remedies:
                leads = [further for lead in leads for further in self._follow(*lead)]
        return tuple(self._remedies), tuple(self._tried)

    def _follow(self, made: tuple[Edit, ...], verdict: Verdict) -> list[Lead]:
        if self._is_over:
            return []
        with self._changed(made):
            with scene.trial_cycle(self._state) as cycle:
                case = Case(cycle, self._pod, verdict)
                ladders = [*queue_edits(case), *pod_edits(case)]
            return [lead for each in ladders if (lead := self._climb(made, each, verdict))]

    def _climb(self, made: tuple[Edit, ...], ladder: Ladder, verdict: Verdict) -> Lead | None:
        lead, failed = None, []
        for edit in ladder:
            changes = tuple(each.change for each in (*made, edit))
            if self._is_over or frozenset(changes) in self._runs:
                continue
            self._runs.add(frozenset(changes))
            with self._changed([edit]):
                result = self._run(changes) or verdict
            self._on_progress(len(self._runs), MAX_RUNS)
            if isinstance(result, Remedy):
                self._remedies.append(result)
                return None
            failed = [edit.change]
            if lead is None and not same_cause(result, verdict):
                lead = (*made, edit), result
        self._tried += [] if made else failed
        return lead

    @property
    def _is_over(self) -> bool:
        return len(self._runs) >= MAX_RUNS or len(self._remedies) >= MAX_REMEDIES

    def _run(self, changes: tuple[Change, ...]) -> Remedy | Verdict | None:
        key, job = self._pod.key, self._pod.job
        decision = decide(self._state, whole_cycle=True)
        if decision is None or job is None:
            return None
        steps = [(group.job, step) for group in decision.groups for step in group.steps]
        for _, step in steps:
            if isinstance(step, Bind | Hold) and step.pod == key:
                evicts = (s.pod for of, s in steps if isinstance(s, Evict) and of == job.spec.id)
                return Remedy(changes=changes, node=step.node, evicts=tuple(sorted(evicts)))
        return next((each.verdict for each in decision.deferrals if key in each.pods), None)

    @contextmanager
    def _changed(self, edits: Sequence[Edit]) -> Iterator[None]:
        """Through the fold, and back again, which is far cheaper than a copy of the state."""
        state = self._state
        with ExitStack() as undo:
            for item in (item for edit in edits for item in edit.objects):
                if before := _present(state, item):
                    undo.callback(objects.upsert, state, before)
                else:
                    undo.callback(objects.delete, state, item.collection, item.key, item.uid)
                objects.upsert(state, item)
            yield


def _present(state: ClusterState, item: AnyObject) -> AnyObject | None:
    if item.collection == "Pod":
        return description_of(state.pods[item.key])
    if item.collection == "Node":
        host = state.ledger.nodes.get(item.key)
        return host.node if host else None
    return state.catalog.collections[item.collection].get(item.key)
