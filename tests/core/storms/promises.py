"""What a decision that is folded at its own basis must leave true.

Others may have broken a rule already, so each is judged only where the decision adds to it.
"""

from collections import Counter

from headrace.core.ledger.selectors import matches
from tests.core.storms.books import bodies
from tests.core.storms.device_promises import check_cards, check_partition, check_slices
from tests.core.storms.makers import PARENT


class Promises:
    """Made before the decision is folded, and checked after."""

    def __init__(self, state, decision):
        self._state = state
        self._steps = [(group, step) for group in decision.groups for step in group.steps]
        self._running = {pod.key for pod in bodies(state) if _runs(pod)}
        self._placed = {pod.key for pod in bodies(state) if pod.node and not pod.leaving}
        self._check_victims()

    def check(self):
        state = self._state
        for _, step in self._steps:
            if step.step == "evict" and step.move_to:
                self._check_room(state.replacements[f"{step.pod}#{step.uid}"])
            elif step.step == "partition":
                check_partition(state.nodes[step.node], step)
            elif step.step in ("bind", "hold"):
                pod = state.pods[step.pod]
                self._check_room(pod)
                if step.step == "bind" or pod.key not in self._placed:
                    self._check_limits(pod)
                if step.step == "bind":
                    self._check_gang(pod)
                    self._check_topology(pod, pod.job.spec.layout)
                    self._check_neighbours(pod)
                    self._check_claims(pod)

    def _check_victims(self):
        state, victims = self._state, []
        for group, step in self._steps:
            if step.step == "evict":
                victims.append(pod := state.pods[step.pod])
                if group.action != "evict_stale":
                    assert pod.job.spec.preemptible, f"{pod.key} is not preemptible"
                    self._check_runtime(group, pod)
                assert state.policy.evictions
        for budget in state.catalog.budgets.values():
            covered = [pod for pod in state.pods.values() if matches(budget.selector, pod.labels)]
            if lost := [pod for pod in covered if pod in victims]:
                healthy = sum(pod.stage == "bound" for pod in covered)
                most = healthy - 1 if budget.min_available else 1
                assert len(lost) <= (most if budget.allowed is None else budget.allowed)

    def _check_runtime(self, group, victim):
        state, job = self._state, victim.job
        queue = state.catalog.queues.get(job.spec.queue)
        runtime_ms = queue and group.action != "reclaim" and queue.preempt_min_runtime_ms
        young = runtime_ms and job.started_ms and state.now_ms < job.started_ms + runtime_ms
        if young and job.backfill_for != group.job:
            gone = {step.pod for _, step in self._steps if step.step == "evict"}
            pods = job.set_of(victim)
            assert len(pods.placed.keys() - gone) >= pods.minimum, f"{victim.key} is too young"

    def _check_room(self, pod):
        node = self._state.nodes[pod.node]
        assert not node.object.cordoned
        later = [each for each in node.pods.values() if not each.leaving]
        now = [each for each in node.pods.values() if not each.nominated]
        for pods in [later] if pod.nominated else [later, now]:
            used = sum((Counter(dict(each.shape.requests)) for each in pods), Counter())
            assert all(used[name] <= node.object.allocatable[name] for name in ("cpu", "pods"))
            check_cards(node.object, pod, pods)
            if not (pod.nominated and node.object.partitioning):
                check_slices(node.object, pod, pods)
            if pod.shape.needs.host_ports:
                assert sum(bool(each.shape.needs.host_ports) for each in pods) == 1

    def _check_limits(self, pod):
        queues, spec = self._state.catalog.queues, pod.job.spec
        if not (queues and pod.amounts[0]):
            return
        placed = [p for p in bodies(self._state) if p.job and p.node and not p.leaving]
        for name in {spec.queue, PARENT} & set(_path(queues, spec.queue)):
            below = [p for p in placed if name in _path(queues, p.job.spec.queue)]
            used = sum(p.amounts[0] for p in below)
            firm = sum(p.amounts[0] for p in below if not p.job.spec.preemptible)
            gpu = queues[name].gpu
            assert gpu.limit < 0 or used <= gpu.limit, f"{pod.key} passes a limit"
            assert spec.preemptible or firm <= gpu.quota, f"{pod.key} passes a quota"

    def _check_gang(self, pod):
        job = pod.job
        assert not job.spec.problem
        assert job.set_of(pod) is not job.strays, f"{pod.key} is in no subgroup"
        for pods in job.sets.values():
            running = sum(map(_runs, pods.placed.values()))
            assert running + pods.succeeded >= pods.minimum, f"{pod.key} starts a partial gang"

    def _check_topology(self, pod, part):
        sets = [pod.job.sets[leaf.name] for leaf in part.leaves()]
        if pod.job.set_of(pod) not in sets:
            return
        if (rule := part.confinement) and rule.required_depth:
            members = [each for pods in sets for each in pods.placed.values() if _runs(each)]
            levels = rule.levels[: rule.required_depth]
            old = {self._domain(each, *levels) for each in members if each.key in self._running}
            new = {self._domain(each, *levels) for each in members} - old
            assert self._domain(pod, *rule.levels), f"{pod.key} is outside the topology"
            assert len(new) <= (0 if old - {None} else 1), f"{pod.key} leaves its domain"
        for child in part.children:
            self._check_topology(pod, child)

    def _check_neighbours(self, pod):
        others = [each for each in self._state.pods.values() if _runs(each) and each is not pod]
        for other in others:
            for one, two in ((pod, other), (other, pod)):
                rules = one.shape.needs.pod_rules
                for term in rules.anti_affinity if rules else ():
                    here, there = (self._domain(each, term.topology_key) for each in (one, two))
                    near = here and here == there
                    assert not (near and matches(term.selector, two.labels)), "anti-affinity"

    def _check_claims(self, pod):
        for use in pod.shape.needs.claims or ():
            claim = self._state.catalog.claims[f"{pod.namespace}/{use.name}"]
            assert [each.claim for each in pod.volumes] == [claim.name]
            users = [
                p
                for p in self._state.allocations.claim_users[claim.key].values()
                if not p.nominated
            ]
            assert "ReadWriteOncePod" not in claim.access_modes or users == [pod]

    def _domain(self, pod, *keys):
        node = self._state.nodes[pod.node].object
        if node and all(key in node.labels for key in keys):
            return tuple(node.labels[key] for key in keys)
        return None


def _runs(pod):
    return pod.stage in ("reserved", "bound")


def _path(queues, name):
    path = []
    while name in queues and name not in path:
        path.append(name)
        name = queues[name].parent
    return path
