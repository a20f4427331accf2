"""The outcome that places a world's first job and evicts the fewest GPUs, proved by CP-SAT."""

from collections.abc import Iterable, Iterator
from itertools import pairwise, permutations

from ortools.sat.python import cp_model

from testbed.optimum.world import (
    GPU,
    Job,
    Node,
    Optimum,
    Outcome,
    Place,
    Pod,
    World,
    wants_its_like,
)

# In CP-SAT's own count of work, which is about seconds. Reaching it is an error, not an answer.
MAX_WORK = 30

Clause = list[cp_model.LiteralT]
"""At least one of them is true."""


def solve(world: World) -> Optimum:
    """It places nothing if nothing legal places the job."""
    if world.is_over_quota:
        return Optimum(Outcome(), Outcome())
    if free := _Model(world, may_evict=False).solve():
        return Optimum(free, free)
    model = _Model(world)
    if not (any_order := model.solve()):
        return Optimum(Outcome(), Outcome())
    in_order = next(filter(None, map(model.lowest_priorities_first, model.stages())))
    return Optimum(in_order, any_order)


class _Model:
    def __init__(self, world: World, may_evict: bool = True) -> None:
        self._world, self._model = world, cp_model.CpModel()
        self._choices = {pod: self._choose_place(pod) for pod in world.first.pods}
        self._evicted: dict[Pod, cp_model.LinearExprT] = {}
        self._is_whole: dict[Job, cp_model.LinearExprT] = {}
        self._loses: dict[tuple[str, int], cp_model.IntVar] = {}
        """By queue and priority. If false, no job of that priority or above loses a pod."""
        self._is_guaranteed = self._flag()
        for job in world.running:
            self._add_victim(job, may_evict and world.is_exposed(job))
        self._on = {
            pod: {
                node: sum(v for p, v in own.items() if p.node == node.name) for node in world.nodes
            }
            for pod, own in self._choices.items()
        }
        """For each pod, 1 at the node that it ends on."""
        for pod, evicted in self._evicted.items():
            self._on[pod] = {world.node[world.places[pod.name].node]: 1 - evicted}
        for node in world.nodes:
            self._add_capacity(node)
        self._add_topology()
        self._add_priorities()
        self._order_alike_pods()
        self._add_pod_rules()
        self._add_queues()
        self._model.minimize(sum(pod.gpu * evicted for pod, evicted in self._evicted.items()))

    def stages(self) -> Iterator[list[Clause]]:
        """Reclaim alone, then preemption alone, then both. Quota is the last ground for reclaim."""
        own = self._world.first.queue
        spares_ours = [[~loses] for (queue, _), loses in self._loses.items() if queue == own]
        spares_theirs = [[~loses] for (queue, _), loses in self._loses.items() if queue != own]
        by_share = [~self._is_guaranteed]
        if spares_theirs:
            yield from ([*spares_ours, by_share], spares_ours)
        yield from (spares_theirs, [by_share], [])

    def lowest_priorities_first(self, stage: list[Clause]) -> Outcome | None:
        """The least of the outcomes that no other betters in priority alone.

        One is better if it takes from no other queue, from none at a higher priority, and from
        some queue only at lower ones.
        """
        bettered: list[Clause] = []
        while found := self.solve([*stage, *bettered]):
            top = self._world.top_priorities(found.evicted)
            no_worse = [
                [~v] for (q, priority), v in self._loses.items() if priority > top.get(q, 0)
            ]
            for queue, priority in top.items():
                jobs = (
                    j for j in self._world.running if j.queue == queue and j.priority < priority
                )
                lower = [
                    self._evicted[p] for j in jobs if self._world.is_exposed(j) for p in j.pods
                ]
                better = [*stage, *no_worse, [~self._loses[queue, priority]], lower]
                if lower and self.solve(better, any_will_do=True):
                    bettered.append([~self._loses[each] for each in top.items()])
                    break
            else:
                return found
        return None

    def solve(self, clauses: Iterable[Clause] = (), any_will_do: bool = False) -> Outcome | None:
        model, solver = self._model.clone(), cp_model.CpSolver()
        for clause in clauses:
            model.add_bool_or(clause)
        solver.parameters.num_workers = 1
        solver.parameters.max_deterministic_time = MAX_WORK
        # These two only make it quicker on models of this size.
        solver.parameters.linearization_level = 2
        solver.parameters.cp_model_probing_level = 0
        if any_will_do:
            model.clear_objective()
        status = solver.solve(model)
        if status == cp_model.INFEASIBLE:
            return None
        assert status == cp_model.OPTIMAL, solver.status_name(status)
        places = {
            pod.name: place
            for pod, own in self._choices.items()
            for place, chosen in own.items()
            if solver.value(chosen)
        }
        return Outcome(
            places, frozenset(p.name for p, v in self._evicted.items() if solver.value(v))
        )

    def _flag(self) -> cp_model.IntVar:
        return self._model.new_bool_var("")

    def _choose_place(self, pod: Pod) -> dict[Place, cp_model.IntVar]:
        choices = {
            Place(node.name, card): self._flag()
            for node in self._world.nodes
            if pod.selects(node) and pod.gpu <= node.gpu
            for card in (range(node.gpu // GPU) if pod.is_share else (None,))
        }
        self._model.add_exactly_one(choices.values())
        return choices

    def _add_victim(self, job: Job, is_exposed: bool) -> None:
        is_whole = self._is_whole[job] = self._flag() if is_exposed else 0
        surplus = len(job.pods) - job.minimum if is_exposed else 0
        self._evicted |= {pod: self._flag() if surplus else is_whole for pod in job.pods}
        if surplus:
            gone = sum(self._evicted[pod] for pod in job.pods)
            self._model.add(gone == len(job.pods)).only_enforce_if(is_whole)
            self._model.add(gone <= surplus).only_enforce_if(~is_whole)

    def _add_priorities(self) -> None:
        jobs = [job for job in self._world.running if not isinstance(self._is_whole[job], int)]
        self._loses |= {(job.queue, job.priority): self._flag() for job in jobs}
        for job in jobs:
            for pod in job.pods:
                self._model.add_implication(
                    self._evicted[pod], self._loses[job.queue, job.priority]
                )
        for lower, higher in pairwise(sorted(self._loses)):
            if lower[0] == higher[0]:
                self._model.add_implication(self._loses[higher], self._loses[lower])

    def _order_alike_pods(self) -> None:
        """An app's pending pods can swap places, so one order of them is enough."""
        for one, other in pairwise(sorted(self._choices, key=lambda pod: pod.app)):
            if one.app == other.app:
                first, second = (
                    sum(index * chosen for index, chosen in enumerate(self._choices[pod].values()))
                    for pod in (one, other)
                )
                self._model.add(first <= second)

    def _add_capacity(self, node: Node) -> None:
        add, here = self._model.add, {p: on[node] for p, on in self._on.items() if node in on}
        add(sum(pod.cpu * on for pod, on in here.items()) <= node.cpu)
        add(sum(pod.memory * on for pod, on in here.items()) <= node.memory)
        taken = sum(pod.gpu * on for pod, on in here.items() if not pod.is_share)
        shares = [pod for pod in here if pod.is_share]
        was_shared, last_opened = set(self._world.places.values()), 1
        for card in range(node.gpu // GPU if shares else 0):
            is_shared, place = self._flag(), Place(node.name, card)
            on_card = [(pod.gpu, self._is_at(pod, place)) for pod in shares]
            add(sum(gpu * at for gpu, at in on_card) <= GPU * is_shared)
            # The rest changes no answer, and spares the solver from counting pigeonholes.
            for most in (1, 2, 3):
                parts = sum((most + 1) * gpu // (GPU + 1) * at for gpu, at in on_card)
                add(parts <= most * is_shared)
            if place not in was_shared:
                add(is_shared <= last_opened)
                last_opened = is_shared
            taken += GPU * is_shared
        add(taken <= node.gpu)

    def _is_at(self, pod: Pod, place: Place) -> cp_model.LinearExprT:
        if pod in self._choices:
            return self._choices[pod].get(place, 0)
        return 1 - self._evicted[pod] if self._world.places[pod.name] == place else 0

    def _domains(self, level: str) -> list[str]:
        return sorted({node.domain(level) for node in self._world.nodes})

    def _is_in(self, pod: Pod, level: str, domain: str) -> cp_model.LinearExprT:
        return sum(on for node, on in self._on[pod].items() if node.domain(level) == domain)

    def _add_topology(self) -> None:
        for (one, *others), level in self._world.first.kept_together():
            for domain in self._domains(level):
                for other in others:
                    self._model.add(
                        self._is_in(one, level, domain) == self._is_in(other, level, domain)
                    )

    def _add_pod_rules(self) -> None:
        add, is_in = self._model.add, self._is_in
        for pod, other in permutations(self._on, 2):
            is_new = pod in self._choices or other in self._choices
            if is_new and (term := pod.anti_affinity) and other.app == term.app:
                for domain in self._domains(term.level):
                    add(is_in(pod, term.level, domain) + is_in(other, term.level, domain) <= 1)
        for pod in self._choices:
            if (term := pod.affinity) and not wants_its_like(pod):
                wanted = [other for other in self._on if other.app == term.app]
                for domain in self._domains(term.level):
                    near = sum(is_in(other, term.level, domain) for other in wanted)
                    add(is_in(pod, term.level, domain) <= near)
        for app, pod in {pod.app: pod for pod in self._choices if pod.spread}.items():
            peers = [other for other in self._choices if other.app == app]
            domains = {node.domain(pod.spread) for node in self._world.nodes if pod.selects(node)}
            fewest = self._model.new_int_var(0, len(peers), "")
            for domain in sorted(domains):
                there = sum(is_in(peer, pod.spread, domain) for peer in peers)
                add(there >= fewest)
                add(there <= fewest + 1)

    def _add_queues(self) -> None:
        world, model, own = self._world, self._model, self._world.own_queue

        def left_in(name: str) -> cp_model.LinearExprT:
            pods = (pod for job in world.running if job.queue == name for pod in job.pods)
            return sum(pod.gpu * (1 - self._evicted[pod]) for pod in pods)

        ours, is_guaranteed = left_in(own.name) + world.first.gpu, self._is_guaranteed
        model.add(ours <= own.limit)
        model.add(ours <= own.quota).only_enforce_if(is_guaranteed)
        for queue in (queue for queue in world.queues if queue != own):
            loses, theirs = self._flag(), left_in(queue.name)
            model.add(theirs == world.allocated(queue)).only_enforce_if(~loses)
            model.add(ours <= world.fair_share[own.name]).only_enforce_if(loses)
            allocatable = world.allocatable(queue)
            bound = allocatable - (allocatable - queue.quota) * is_guaranteed
            is_last = {job: self._flag() for job in world.running if job.queue == queue.name}
            model.add_bool_or([~loses, *is_last.values()])
            for job, last in is_last.items():
                one = job.pods[0].gpu
                stroke = one + (job.minimum_gpu - one) * self._is_whole[job]
                model.add(sum(self._evicted[pod] for pod in job.pods) >= 1).only_enforce_if(last)
                model.add(theirs + stroke > bound).only_enforce_if(last)
