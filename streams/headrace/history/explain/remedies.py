"""Trying changes on the state. One is a remedy only if the real allocator then places the pod."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from headrace.core.fold import objects
from headrace.core.ledger.pods import PodState
from headrace.core.messages import same_cause
from headrace.core.state import ClusterState
from headrace.history.explain import scene
from headrace.history.explain.edits import Case, Edit, Ladder
from headrace.history.explain.model import Change, Remedy
from headrace.history.explain.pod_edits import pod_edits
from headrace.history.explain.queue_edits import queue_edits
from headrace.history.explain.reruns import Success, rerun, rerun_alone
from headrace.simulation.objects import described, objects_of_kind
from headrace_schemas.decisions import Verdict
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
                    undo.callback(objects.upsert, state, before)
                else:
                    undo.callback(objects.delete, state, item.collection, item.key, item.uid)
                objects.upsert(state, item)
            yield


def _present(state: ClusterState, item: AnyObject) -> AnyObject | None:
    if item.collection == "Pod":
        return described(state.pods[item.key])
    return objects_of_kind(state, item.collection).get(item.key)
