"""What every decision must keep true, by sums of the tests' own.

Others may have broken a rule already, so each is judged only where the decision adds to it.
"""

from collections import Counter
from typing import NamedTuple

import headrace_schemas as schemas
from headrace.core.engine.demand import queue_tree
from tests.core.worlds.features import PLAIN, F
from tests.core.worlds.objects import GROUPS, edited
from tests.core.worlds.overbooking import assert_fits, assert_partition_is_legal
from tests.core.worlds.policies import assert_keeps_to_policies, by_model, may_lose_gpus
from tests.core.worlds.reservations import assert_respects_reservations, assert_was_told


class Placed(NamedTuple):
    """A pod that has a node, or the replacement of one that is being moved."""

    key: str
    node: str
    cards: tuple
    portions: tuple
    needs: schemas.Needs
    charge_milli: int
    job: str | None
    subgroup: str
    nominated: bool
    leaving: bool

    @property
    def runs(self):
        return not (self.nominated or self.leaving)


def placements(world):
    """Where the core has put each pod, with what the informer says that the pod needs."""
    state = world.state
    return {
        key: Placed(
            key,
            pod.node,
            pod.cards,
            pod.allocation.portions or (),
            _needs_of(world, key, pod),
            pod.charge.gpu,
            pod.job and pod.job.spec.id,
            pod.subgroup,
            pod.nominated,
            pod.leaving,
        )
        for key, pod in (state.pods | state.replacements).items()
        if pod.node
    }


def _needs_of(world, key, pod):
    """Without the GPUs that it has by a claim, which the world itself checks as it is written."""
    needs = world.objects["Pod", key].needs if key in world.state.pods else pod.shape.needs
    return edited(needs, gpus=None) if pod.allocation.claims and not pod.cards else needs


def assert_binds_fit(world, commands):
    """This holds whatever has landed between the basis and the decision."""
    binds = [command for command in commands if command.type == "BindPod"]
    placed = placements(world) if binds else {}
    for bind in binds:
        assert bind.uid == world.objects["Pod", bind.pod].uid, f"{bind.pod} has been replaced"
        assert (placed[bind.pod].node, placed[bind.pod].cards) == (bind.node, bind.cards)
        _assert_has_room(world, placed[bind.pod], placed)


def _assert_has_room(world, pod, placed):
    node = world.objects["Node", pod.node]
    here = [each for each in placed.values() if each.node == pod.node]
    assert_fits(node, pod, [each for each in here if not each.leaving])
    if not pod.nominated:
        assert_fits(node, pod, [each for each in here if not each.nominated])


class DecisionCheck:
    """Made at the decision's basis, where it checks the victims. `finish` follows the fold."""

    def __init__(self, world, decision):
        self._world, self._state, self._groups = world, world.state, decision.groups
        self._steps = [step for group in self._groups for step in group.steps]
        self._evicted = {step.pod for step in self._steps if step.step == "evict"}
        self._queues = {queue.name: queue for queue in world.all_of("Queue")}
        self._before = placements(world)
        self.needed_victims = 0
        self._check_beneficiaries()
        self._check_budgets()
        for group in self._groups:
            for step in (each for each in group.steps if each.step == "evict"):
                self._check_victim(group, step)

    def finish(self):
        """Only for a decision that was folded at its own basis."""
        self._after = placements(self._world)
        placed = {key: self._recharged(pod) for key, pod in self._before.items()}
        for group in self._groups:
            for pod in self._follow(group, placed):
                _assert_has_room(self._world, pod, placed)
                self._check_limits(pod, placed)
        assert placed == self._after, "the fold did other than the steps say"
        for step in self._steps:
            if step.step == "partition":
                here = [each for each in placed.values() if each.node == step.node]
                assert_partition_is_legal(self._world.objects["Node", step.node], step, here)
            elif step.step != "release":
                self._check_job(self._state.pods[step.pod])
                # Of its gang, only the pods that were told beforehand go for a Reservation.
                if not getattr(step, "reservation", None):
                    self._check_gang(step, self._state.pods[step.pod].job)
                if step.step != "evict" or step.move_to:
                    assert_respects_reservations(self._world, step)
            if step.step == "bind":
                pod = self._state.pods[step.pod]
                self._check_topology(pod, pod.job.spec.layout)
                self._check_anti_affinity(step.pod)
                self._check_claims(step)
        # The nodes that are kept for a starving job are not free to others, for one.
        if self._world.features in PLAIN.always:
            self._check_victims_were_needed()

    def _recharged(self, placed):
        """The charge for a shared claim may have passed to another of its pods."""
        pod = self._state.pods.get(placed.key)
        is_shared = pod and pod.allocation.claims
        return placed._replace(charge_milli=pod.charge.gpu) if is_shared else placed

    def _follow(self, group, placed):
        """Apply its steps, and return the pods that it places."""
        added = []
        for step in group.steps:
            if step.step == "release":
                del placed[step.pod]
            elif step.step == "evict":
                placed[step.pod] = placed[step.pod]._replace(leaving=True)
                if step.move_to:
                    added.append((f"{step.pod}#{step.uid}", step.move_to))
            elif step.step != "partition":
                added.append((step.pod, step))
        for key, where in added:
            placed[key] = self._after[key]
            assert (placed[key].node, placed[key].cards) == (where.node, where.cards)
            assert placed[key].nominated != isinstance(where, schemas.Bind)
        return [placed[key] for key, _ in added]

    # Victims.

    def _check_beneficiaries(self):
        """In the groups that the fold accepts as one, so that no race can part them."""
        runs = []
        for group in self._groups:
            runs += [] if group.joins_previous else [[]]
            runs[-1].append(group)
        for run in runs:
            for group in run:
                if any(step.step == "evict" and not step.reservation for step in group.steps):
                    assert self._nominees(group.job, run), "somebody is evicted for nobody"

    def _nominees(self, job, groups):
        held = (step.pod for group in groups for step in group.steps if step.step == "hold")
        return [key for key in held if self._state.pods[key].job.spec.id == job]

    def _check_budgets(self):
        for budget in self._world.all_of("DisruptionBudget") if self._evicted else ():
            covered = {
                pod.key
                for pod in self._world.all_of("Pod")
                if pod.namespace == budget.namespace and _matches(budget.selector, pod.labels)
            }
            if lost := covered & self._evicted:
                healthy = sum(self._state.pods[key].stage == "bound" for key in covered)
                most = healthy - 1 if budget.min_available else 1
                assert len(lost) <= (most if budget.allowed is None else budget.allowed), "a budget"

    def _check_victim(self, group, step):
        state, victim = self._state, self._state.pods[step.pod]
        assert state.policy.evictions
        assert group.action != "consolidate" or step.move_to, f"{step.pod} is not moved"
        if step.reservation:
            assert_was_told(self._world, step)
            return
        if not victim.ours:
            assert (victim.priority < 0, step.move_to) == (True, None)
            return
        ours = min(state.pods[key].priority for key in self._nominees(group.job, self._groups))
        if step.rule == "time_limit":
            since_ms = victim.started_ms or victim.job.running_since_ms
            assert since_ms + victim.annotated_limit_ms < state.now_ms, "within its time limit"
        if step.rule == "stale_gang":
            deadlines = [pod.deletion_ms for pod in victim.job.pods.values() if pod.deletion_ms]
            since_ms = victim.job.stale_since_ms or min(deadlines)
            assert 0 <= state.policy.stale_gang_grace_ms <= state.now_ms - since_ms, "in its grace"
            assert self._queues or victim.priority <= ours
        elif not self._queues and step.rule == "time_limit":
            assert victim.priority <= ours
        elif not self._queues:
            assert (victim.priority < ours, step.move_to) == (True, None)
        else:
            assert victim.job.spec.preemptible, f"{step.pod} is not preemptible"
            self._check_min_runtime(group, victim)
            queue = state.job_index.jobs[group.job].spec.queue
            if victim.charge.gpu and victim.job.spec.queue != queue and not step.move_to:
                path = queue_tree(state).charged_for(victim.job).path
                assert may_lose_gpus(self._world, victim, path), "GPUs within quota are taken"

    def _check_min_runtime(self, group, victim):
        job, queue = victim.job, self._queues.get(victim.job.spec.queue)
        runtime_ms = queue and group.action != "reclaim" and queue.preempt_min_runtime_ms
        young = runtime_ms and job.started_ms and self._state.now_ms < job.started_ms + runtime_ms
        if young:
            pods = job.set_of(victim)
            left = {name: len(s.placed.keys() - self._evicted) for name, s in job.sets.items()}
            is_spare = job.min_children and _is_whole(job, job.spec.layout, left)
            assert is_spare or len(pods.placed.keys() - self._evicted) >= pods.minimum, (
                f"{victim.key} is too young"
            )

    def _check_victims_were_needed(self):
        """With any one victim back in its place, no placement would do for the waiting job."""
        evicting = [g for g in self._groups if g.action in ("consolidate", "reclaim", "preempt")]
        losses = [s for group in evicting for s in group.steps if s.step in ("evict", "release")]
        staying = {key: pod for key, pod in self._after.items() if not pod.leaving}
        assert all(self._nominees(group.job, evicting) for group in evicting)
        # A single beneficiary may go anywhere. Several are judged where they were put.
        free = self._nominees(evicting[0].job, evicting) if len(evicting) == 1 else []
        for unit in self._victim_units(losses, staying):
            if len(evicting) == 1 or all(step.step == "evict" for step in unit):
                gone = {*free, *(f"{s.pod}#{s.uid}" for s in unit), *(s.pod for s in unit)}
                others = [pod for key, pod in staying.items() if key not in gone]
                back = [self._before[step.pod] for step in unit]
                needless = self._can_place([staying[key] for key in free], others + back)
                if any(getattr(step, "rule", None) == "preempt" for step in unit):
                    needless &= not self._is_above_a_share(back, staying)
                assert not needless, f"{[pod.key for pod in back]} went needlessly"
                self.needed_victims += 1

    def _is_above_a_share(self, back, staying):
        """A job's own queue loses pods too if, with them, the job could not reclaim as much."""
        pods, tree = [*staying.values(), *back], queue_tree(self._state)
        path = self._path(self._spec(back[0]).queue)
        used = {
            name: sum(p.charge_milli for p in pods if name in self._path(self._spec(p).queue))
            for name in path
        }
        is_fair = used[path[0]] <= tree.leaf(path[0]).fair_share.gpu
        return not is_fair or any(used[name] > self._queues[name].gpu.quota for name in path)

    def _victim_units(self, losses, staying):
        """One pod at a time from a job that carries on, and otherwise the whole job."""
        for job in sorted({self._before[step.pod].job for step in losses}):
            steps = [step for step in losses if self._before[step.pod].job == job]
            if any(pod.job == job for pod in staying.values()):
                yield from ([step] for step in steps)
            else:
                yield steps

    def _can_place(self, waiting, placed):
        nodes, gpus, cpu = self._world.all_of("Node"), Counter(), Counter()
        for pod in placed:
            gpus[pod.node] += len(pod.cards)
            cpu[pod.node] += pod.needs.requests["cpu"]
        if any(gpus[n.name] > len(n.cards) or cpu[n.name] > n.allocatable["cpu"] for n in nodes):
            return False
        if not waiting:
            return not any(self._excesses(self._queues, placed))
        first, *rest = waiting
        return any(self._can_place(rest, [*placed, first._replace(node=n.name)]) for n in nodes)

    # Jobs and queues.

    def _check_job(self, pod):
        """The other checks take the core's word for a job's settings, so that word is checked."""
        objects, reference = self._world.objects, pod.membership.group
        group = reference and objects.get((GROUPS, f"{pod.namespace}/{reference.name}"))
        if group and self._queues and pod.job:
            spec, given = pod.job.spec, objects.get(("PriorityClass", group.wishes.priority_class))
            assert (spec.id, spec.queue.removesuffix(" (barred)")) == (
                group.key,
                group.wishes.queue,
            )
            assert not given or spec.priority == given.value
            assert spec.preemptible == (spec.priority < 100)
            assert spec.problem or spec.layout.minimum == group.min_member

    def _check_limits(self, pod, placed):
        gpus, was = pod.needs.gpus, self._before.get(pod.key)
        if not (self._world.make.devices or F.CLAIMS in self._world.features):
            assert pod.charge_milli == (gpus.count * gpus.milli if gpus else 0)
        is_new = pod.key in self._state.pods and not (was and pod.nominated)
        if is_new and self._world.all_of("QueuePolicy"):
            self._check_policies(pod, placed)
        if is_new and pod.charge_milli:
            spec = self._spec(pod)
            staying = [each for each in placed.values() if each.job and not each.leaving]
            passed = set(self._excesses(self._path(spec.queue), staying))
            assert "limit" not in passed, f"{pod.key} passes a limit"
            assert spec.preemptible or "quota" not in passed, f"{pod.key} passes a quota"

    def _check_policies(self, pod, placed):
        staying = [(p, self._spec(p)) for p in placed.values() if p.job and not p.leaving]

        def below(name):
            return [(each, spec) for each, spec in staying if name in self._path(spec.queue)]

        assert_keeps_to_policies(self._world, pod, self._path(self._spec(pod).queue), below)

    def _excesses(self, queues, placed):
        used, non_preemptible = Counter(), Counter()
        for pod in placed:
            spec = self._spec(pod)
            for name in self._path(spec.queue):
                used[name] += pod.charge_milli
                non_preemptible[name] += 0 if spec.preemptible else pod.charge_milli
        for name in queues:
            if 0 <= self._queues[name].gpu.limit < used[name]:
                yield "limit"
            if non_preemptible[name] > self._queues[name].gpu.quota + by_model(self._world, name):
                yield "quota"

    def _spec(self, pod):
        return self._state.job_index.jobs[pod.job].spec

    def _path(self, name):
        path = []
        while name in self._queues and name not in path:
            path.append(name)
            name = self._queues[name].parent
        return path

    def _check_gang(self, step, job):
        def members(placed, counts):
            return Counter(
                p.subgroup for p in placed.values() if p.job == job.spec.id and counts(p)
            )

        def is_whole(found):
            if job.only_set:
                found = Counter({job.only_set.name: found.total()})
            return _is_whole(job, job.spec.layout, found)

        if job is None:
            return
        before, after = (
            members(p, lambda pod: not pod.leaving) for p in (self._before, self._after)
        )
        own = self._state.pods[step.pod].subgroup
        parts = (part for child in job.spec.layout.children for part in child.parts())
        subgroups = [part for part in parts if any(leaf.name == own for leaf in part.leaves())]
        if step.step == "evict":
            assert is_whole(after) or not after or not is_whole(before), (
                f"{step.pod} breaks its gang"
            )
            for part in subgroups:
                left = sum(after[leaf.name] for leaf in part.leaves())
                kept = _is_whole(job, part, after) or not _is_whole(job, part, before)
                assert kept or not left, f"{step.pod} breaks its subgroup"
            return
        assert not job.spec.problem
        assert job.set_of(self._state.pods[step.pod]) is not job.strays, (
            f"{step.pod} is in no subgroup"
        )
        started = members(self._after, lambda pod: pod.runs) if step.step == "bind" else after
        assert is_whole(started), f"{step.pod} starts a partial gang"
        assert all(_is_whole(job, part, started) for part in subgroups), "a partial subgroup"

    # Placement rules.

    def _check_topology(self, pod, part):
        sets = [pod.job.sets[leaf.name] for leaf in part.leaves()]
        if pod.job.set_of(pod) not in sets:
            return
        if (rule := part.confinement) and rule.required_depth:
            members = [key for pods in sets for key in pods.placed if self._after[key].runs]
            levels = rule.levels[: rule.required_depth]
            old = {
                self._domain(k, *levels)
                for k in members
                if k in self._before and self._before[k].runs
            }
            new = {self._domain(key, *levels) for key in members} - old
            assert self._domain(pod.key, *rule.levels), f"{pod.key} is outside the topology"
            assert len(new) <= (0 if old - {None} else 1), f"{pod.key} leaves its domain"
        for child in part.children:
            self._check_topology(pod, child)

    def _check_anti_affinity(self, key):
        for other in (k for k, pod in self._after.items() if pod.runs and k != key):
            for one, two in ((key, other), (other, key)):
                rules = self._after[one].needs.pod_rules
                for term in rules.anti_affinity if rules else ():
                    here, there = (self._domain(each, term.topology_key) for each in (one, two))
                    assert not (here and here == there and self._selects(term, two)), (
                        "anti-affinity"
                    )

    def _selects(self, term, key):
        pod = self._world.objects["Pod", key]
        namespace = self._world.objects.get(("Namespace", pod.namespace))
        by_label = (
            namespace
            and term.namespace_selector
            and _matches(term.namespace_selector, namespace.labels)
        )
        return (pod.namespace in term.namespaces or by_label) and _matches(
            term.selector, pod.labels
        )

    def _check_claims(self, bind):
        pod = self._world.objects["Pod", bind.pod]
        for use in pod.needs.claims or ():
            claim = self._world.objects["VolumeClaim", f"{pod.namespace}/{use.name}"]
            assert [each.claim for each in bind.volumes] == [claim.name]
            users = [
                key
                for key, each in self._after.items()
                if key.startswith(f"{pod.namespace}/")
                and use in (each.needs.claims or ())
                and not each.nominated
            ]
            assert "ReadWriteOncePod" not in claim.access_modes or users == [pod.key]

    def _domain(self, key, *labels):
        node = self._world.objects.get(("Node", self._after[key].node))
        if node and all(label in node.labels for label in labels):
            return tuple(node.labels[label] for label in labels)
        return None


def _matches(selector, labels):
    return all(labels.get(each.key) in each.values for each in selector)


def _is_whole(job, part, counts):
    if not part.children:
        pods = job.sets[part.name]
        return counts[part.name] + pods.succeeded >= pods.minimum
    whole = sum(_is_whole(job, child, counts) for child in part.children)
    return whole >= (part.min_children or len(part.children))
