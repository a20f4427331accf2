"""An allocator at work in a storm, with each of its decisions checked."""

from collections import Counter

from headrace.core.engine.decide import decide, wake_is_due
from headrace_schemas import ReportPending
from tests.core.fold import stories
from tests.core.storms.books import assert_indexes_match_rebuilt_ones, snapshot
from tests.core.storms.promises import Promises
from tests.core.storms.storm import Storm

ROUNDS = 40
MAX_DECISIONS_IN_A_ROW = 20


class Allocator:
    """Looks only when the live one would, and checks that it missed nothing by that."""

    def __init__(self, storm):
        self.storm, self.state = storm, storm.state
        self.decisions = {}
        self.seen = Counter()
        self._revision, self._last_look_ms = -1, 0

    def step(self, events_in_flight=0):
        """Return whether it decided anything."""
        state = self.state
        woken = state.revision != self._revision or wake_is_due(state, self._last_look_ms)
        if woken:
            self._revision, self._last_look_ms = state.revision, state.now_ms
        before, decision = snapshot(state), decide(state)
        assert snapshot(state) == before, "deciding changed the state"
        if decision is None:
            return False
        assert woken or not decision.groups, "nothing would have woken the allocator"
        self.decisions[state.chain.offset] = decision
        promises = Promises(state, decision)
        for _ in range(events_in_flight):
            self.storm.disturb()
        folded = stories.append(self.storm.sim, decision)
        if not events_in_flight:
            assert (folded.rejection, folded.refused_groups) == (None, ()), "refused at its basis"
            promises.check()
        self.storm.commands += [c for c in folded.commands if not isinstance(c, ReportPending)]
        self.seen.update(group.action for group in decision.groups)
        self.seen.update(each.verdict.reason for each in decision.deferrals)
        self.seen["refused"] += len(folded.refused_groups)
        return True

    def finish(self):
        assert not all(self.step() for _ in range(MAX_DECISIONS_IN_A_ROW)), "it never stops"
        for pod in self.state.pods.values():
            if pod.stage in ("pending", "waiting") and not pod.job.spec.unseen_owner:
                assert pod.report, f"{pod.key} has no reason"
                nominated = pod.report.verdict.reason == "WaitingForRoom"
                assert nominated == pod.nominated, f"{pod.key} has a false reason"


def weather(seed, kind=Storm):
    allocator = Allocator(storm := kind(seed))
    for _ in range(ROUNDS):
        storm.disturb()
        if storm.make.sometimes(0.3):
            allocator.finish()
        else:
            allocator.step(events_in_flight=storm.make.pick(0, 1, 3))
    assert_indexes_match_rebuilt_ones(storm.state)
    return allocator
