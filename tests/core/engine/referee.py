"""Follows each decision step by step with books of its own, and fails on any broken promise."""

from collections import Counter

from headrace.core.engine.decide import decide
from headrace_schemas import decode_record
from headrace_schemas.events import NEVER
from tests.core.engine.random_worlds import CORES_PER_NODE, job_name


class Referee:
    def __init__(self, case):
        self.case, self.world = case, case.world
        self.seen = Counter()

    def cycle(self):
        """Run one cycle under review. False if it decided nothing."""
        state = self.world.state
        bodies = [*state.pods.values(), *state.replacements.values()]
        self.present = {pod.key: pod.node for pod in bodies if pod.node and not pod.nominated}
        self.future = {pod.key: pod.node for pod in bodies if pod.node and not pod.leaving}
        assert decide(state) == decide(state), "deciding changed the state"
        if self.world.sim.cycle() is None:
            return False
        groups = decode_record(self.world.sim.log[-1].value).groups
        before = dict(self.future)
        self._check_evictions_have_their_holds(groups)
        for group in groups:
            self._follow(group)
        self._check_victims(groups, before)
        self._check_gangs([step for group in groups for step in group.steps])
        return True

    def _follow(self, group):
        self.seen[group.action] += 1
        for step in group.steps:
            if step.step in ("release", "evict"):
                del self.future[step.pod]
            else:
                self.future[step.pod] = step.node
            if step.step == "bind":
                self.present[step.pod] = step.node
            if step.step == "evict":
                assert self._facts(step.pod).priority < 100 or group.action == "evict_stale"
                if step.move_to:
                    self.future[f"{step.pod}#{step.uid}"] = step.move_to.node
                    self.seen["move"] += 1
        assert self._fits(self.present), "a node is overcommitted"
        assert self._fits(self.future), "a node is overpromised"
        assert self._within_limits(self.future), "a limit or a quota is passed"

    def _check_evictions_have_their_holds(self, groups):
        """In what the fold accepts as one, so that no race can part them."""
        runs = []
        for group in groups:
            runs += [] if group.joins_previous else [[]]
            runs[-1].append(group)
        for run in runs:
            steps = [step for group in run for step in group.steps]
            for group in run:
                if group.action != "evict_stale" and any(s.step == "evict" for s in group.steps):
                    assert self._batch(group, steps), "an eviction could land without its hold"

    def _check_gangs(self, steps):
        for step in steps:
            job, minimum = job_name(step.pod), self._facts(step.pod).minimum
            future = [pod for pod in self.future if job_name(pod) == job]
            assert not future or len(future) >= minimum or step.step == "release", "a broken gang"
            if step.step == "bind":
                assert sum(pod in self.present for pod in future) >= minimum, "a partial gang"

    def _check_victims(self, groups, before):
        evicting = [g for g in groups if g.action in ("consolidate", "reclaim", "preempt")]
        steps = [step for group in evicting for step in group.steps]
        losses = [step for step in steps if step.step in ("evict", "release")]
        for group in evicting:
            assert self._batch(group, steps), "somebody was evicted for nobody"
            evictions = [step for step in group.steps if step.step == "evict"]
            assert group.action != "consolidate" or all(step.move_to for step in evictions)
        # Room that is kept for a starving job is not free to others, which these books don't know.
        if self.world.state.policy.starvation_ms != NEVER:
            return
        # A lone beneficiary may go anywhere. Several are judged where they were put.
        batch = self._batch(evicting[0], steps) if len(evicting) == 1 else []
        for unit in _units(losses, self.future):
            if len(evicting) == 1 or all(step.step == "evict" for step in unit):
                gone = {*batch, *(f"{s.pod}#{s.uid}" for s in unit), *(s.pod for s in unit)}
                others = {pod: node for pod, node in self.future.items() if pod not in gone}
                back = {step.pod: before[step.pod] for step in unit}
                assert not self._can_place(batch, others | back), f"{list(back)} went needlessly"
                self.seen["victim"] += 1

    def _batch(self, group, steps):
        return [s.pod for s in steps if s.step == "hold" and job_name(s.pod) == job_name(group.job)]

    def _can_place(self, batch, places):
        if not (self._fits(places) and self._within_limits(places)):
            return False
        return not batch or any(
            self._can_place(batch[1:], places | {batch[0]: node}) for node in self.case.nodes
        )

    def _fits(self, places):
        gpus, cores = Counter(), Counter()
        for pod, node in places.items():
            gpus[node] += self._facts(pod).gpus
            cores[node] += self._facts(pod).cores
        return all(gpus[n] <= self.case.nodes[n] and cores[n] <= CORES_PER_NODE for n in gpus)

    def _within_limits(self, places):
        used, firm = Counter(), Counter()
        for facts in map(self._facts, places):
            for queue in self.case.path(facts.queue):
                used[queue] += facts.gpus
                firm[queue] += facts.gpus * (facts.priority >= 100)
        return all(
            (facts.limit < 0 or used[name] <= facts.limit) and firm[name] <= facts.quota
            for name, facts in self.case.queues.items()
        )

    def _facts(self, pod):
        return self.case.jobs[job_name(pod)]


def _units(losses, after):
    """One pod at a time from a job that carries on, and otherwise the whole job."""
    for job in {job_name(step.pod) for step in losses}:
        steps = [step for step in losses if job_name(step.pod) == job]
        if any(job_name(pod) == job for pod in after):
            yield from ([step] for step in steps)
        else:
            yield steps
