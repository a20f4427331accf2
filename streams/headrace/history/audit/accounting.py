"""Keeping the accounts one record at a time, and checking each step of a decision."""

from collections.abc import Iterable

from headrace.history.audit.accounts import (
    Accounts,
    Bill,
    JobAccount,
    NodeAccount,
    OpenCommand,
    PodAccount,
    Point,
    ancestry,
)
from headrace.history.audit.findings import Finding, Report
from headrace.history.audit.fold_view import Folded, FoldView
from headrace.history.audit.invariants import (
    EvictionLoops,
    faults_of_refused,
    forbidden_eviction,
    overcommits,
    partial_gang,
    partition_faults,
    untimely_slices,
    wrong_charge,
)
from headrace.history.audit.observed_events import ObservedEvents
from headrace_schemas.commands import BindPod, Command, EvictPod, PartitionNode
from headrace_schemas.decisions import Bind, Evict, Group, Hold, Partition, Release
from headrace_schemas.objects import Node
from headrace_schemas.records import Claimed, Decision, EventBatch

_RACED = "events overtook the decision"
_FOR_NO_JOB = ("evict_stale", "evict_for_reservation")


class Accountant:
    def __init__(self, accounts: Accounts, view: FoldView, report: Report) -> None:
        """The accounts open with whatever the view holds already, and take that on trust."""
        self._accounts, self._view, self._report = accounts, view, report
        self._events = ObservedEvents(accounts, view, report)
        self._loops = EvictionLoops()
        self._charged: list[PodAccount] = []
        self._released: set[str] = set()
        self._victims: set[str] = set()
        self._earlier: dict[JobAccount, list[tuple[Node, tuple[str, ...]]]] = {}
        """The nodes that the present decision's gangs had before it, each with a `yields_to`."""
        self._started: dict[JobAccount, bool] = {}
        """The gangs that the present decision binds or evicts pods of, and whether it binds any."""
        accounts.now = Point(view.chain.offset, view.steady_ms)
        self._copy_from(view)

    def enter(self, offset: int, folded: Folded) -> None:
        if folded.rejection:
            return
        # The accounts measure only durations, and a clock that is set must not change those.
        self._accounts.now = Point(offset, self._view.steady_ms)
        match record := folded.record:
            case EventBatch():
                policies, times = self._accounts.queues.policies, self._view
                policies.pass_time(offset, times.now_ms, times.steady_ms)
                self._events.enter(record)
            case Decision():
                self._enter_decision(record, folded)
            case Claimed(role="informer"):
                self._events.listed.clear()

    def _copy_from(self, view: FoldView) -> None:
        accounts = self._accounts
        for item in view.objects():
            self._events.upsert(item)
        accounts.policy, accounts.policy_ms = view.policy, view.steady_ms
        accounts.reservations.chosen.update(view.chosen_nodes)
        accounts.reservations.next_jobs.update(view.next_jobs)
        for moved, key, name in view.moves():
            left = accounts.node(name) if name else NodeAccount("")
            accounts.moves[key] = PodAccount(key, moved.uid, moved.needs, moves_from=left)
        accounts.regroup(view.regrouped())
        for assignment in view.assignments():
            if pod := accounts.find(assignment.pod, assignment.uid):
                gpus, placement = pod.needs.gpus, assignment.placement
                has_cards = placement.cards or placement.portions or placement.claims
                pod.unbacked = bool(gpus and not (gpus.dialect or has_cards))
                self._events.claims.give(pod, placement)
                accounts.place(pod, placement, nominated=assignment.nominated)
                accounts.mark_evicted(pod, assignment.evicted)
        self._open(view.open_commands())
        self._events.listed.update(view.lists_under_way())

    def _enter_decision(self, decision: Decision, folded: Folded) -> None:
        """Room is judged where the decision landed. Limits and gangs were judged at its basis."""
        accounts, basis, refused = self._accounts, decision.basis_offset, folded.refused_groups
        limits_raced = bool(refused) or accounts.queues.tightened_at > basis
        subjects = self._subjects_of(decision.groups)
        # The findings in a log of level 1 stay those that its release gave.
        if self._view.level >= 2:
            limits_raced |= any(each.regrouped_at > basis for each in subjects)
        gangs = {each.job for each in subjects if each.job and each.job.spec.minimums}
        for job in gangs:
            job.progress = self._view.progress_of(job.spec.job)
        raced = {job for job in gangs if refused or job.changed.offset > basis}
        whole = {job for job in gangs if not job.shortfall("running")}
        self._charged, self._released, self._started, self._earlier = [], set(), {}, {}
        self._victims = {each.pod for each in folded.commands if isinstance(each, EvictPod)}
        accounts.reservations.chosen.update((e.uid, e.nodes) for e in decision.reserved_nodes or ())
        for position, group in enumerate(decision.groups):
            if position not in refused:
                self._carry_out(decision, group, folded)
            elif position == refused[0] and decision.follows_its_basis(accounts.now.offset):
                self._report.add(*faults_of_refused(accounts, group))
        accounts.regroup(self._view.regrouped())
        self._open(folded.commands)
        self._events.claims.settle()
        self._check_queues(_RACED if limits_raced else None)
        if accounts.queues.policies.declared:
            self._check_policies(decision, limits_raced)
        led = {pod.job for pod in self._charged if pod.leader}
        for job, starts in self._started.items():
            if starts or job in whole:
                found = partial_gang(accounts.now.offset, job, starts, job in led)
                self._report.add(*found, excuse=_RACED if job in raced else None)

    def _open(self, commands: Iterable[Command]) -> None:
        accounts = self._accounts
        for command in commands:
            if isinstance(command, PartitionNode):
                accounts.node(command.node).partition = OpenCommand(command, accounts.now)
            elif pod := accounts.find(command.pod, command.uid):
                if isinstance(command, BindPod):
                    pod.bind = OpenCommand(command, accounts.now)
                elif isinstance(command, EvictPod):
                    pod.eviction = OpenCommand(command, accounts.now)

    def _subjects_of(self, groups: Iterable[Group]) -> list[PodAccount]:
        steps = (step for group in groups for step in group.steps)
        keys = (step.pod for step in steps if isinstance(step, Bind | Hold | Evict))
        return list(filter(None, map(self._accounts.pods.get, keys)))

    def _carry_out(self, decision: Decision, group: Group, folded: Folded) -> None:
        accounts, cause = self._accounts, None
        for step in group.steps:
            if isinstance(step, Partition):
                self._partition(step, decision.basis_offset)
                # At once, since a later step of this very decision may bind a slice there.
                commands = (each for each in folded.commands if isinstance(each, PartitionNode))
                self._open(each for each in commands if each.node == step.node)
            elif (pod := accounts.find(step.pod, step.uid)) and self._counts(step):
                match step:
                    case Bind():
                        self._bind(pod, step, decision)
                    case Hold():
                        self._nominate(pod, step)
                    case Release():
                        self._release(pod)
                    case Evict():
                        self._evict(pod, step, group, cause := cause or self._cause(group))
                if isinstance(step, Bind | Evict):
                    self._check_reservations(decision, group, pod, step)
        names = self._view.names_of(group.job)
        found = accounts.reservations.next_job_faults(accounts.now.offset, group, names)
        self._report.add(*found, excuse=self._changed_since(decision))
        job = accounts.jobs.get(group.job)
        gains = group.action not in _FOR_NO_JOB
        if job and gains and any(isinstance(step, Evict) for step in group.steps):
            workload = next(iter(job.pods.values())).workload
            self._report.add(*self._loops.note_preemption(accounts.now, workload, group.job))

    def _counts(self, step: Bind | Hold | Release | Evict) -> bool:
        """The fold leaves a victim that has ended out of a large group."""
        return not isinstance(step, Evict) or step.pod in self._victims

    def _check_reservations(
        self, decision: Decision, group: Group, pod: PodAccount, step: Bind | Evict
    ) -> None:
        accounts, found = self._accounts, list[Finding]()
        offset, reservations = accounts.now.offset, accounts.reservations
        if isinstance(step, Evict):
            if group.action == "evict_for_reservation":
                found += reservations.eviction_faults(offset, decision.time_ms, step, pod.yields_to)
        else:
            pod.yields_to, node = step.yields_to, accounts.node_objects.get(step.node)
            is_exempt = pod.is_daemon and pod.usage and not pod.usage.charge[0]
            if reservations.declared and pod.job and node and not is_exempt:
                spec, limit_ms = pod.job.spec, self._view.limit_ms_of(pod.key)
                queues = ancestry(accounts.queues.declared, spec.queue)
                if pod.job not in self._earlier:
                    self._earlier[pod.job] = [
                        (accounts.node_objects[each.placement.node], each.yields_to or ())
                        for each in pod.job.pods.values()
                        if each.placement and each.placement.node in accounts.node_objects
                        if not (each.nominated or (each.placed and each.placed.offset == offset))
                    ]
                found += reservations.bind_faults(
                    offset, decision, step, node, spec, queues, limit_ms, self._earlier[pod.job]
                )
        if found:
            is_regrouped = pod.regrouped_at > decision.basis_offset
            self._report.add(
                *found, excuse=_RACED if is_regrouped else self._changed_since(decision)
            )

    def _changed_since(self, decision: Decision) -> str | None:
        return _RACED if self._accounts.objects_changed_at > decision.basis_offset else None

    def _partition(self, step: Partition, basis: int) -> None:
        node = self._accounts.node(step.node)
        for finding in partition_faults(self._accounts, node, step.cards):
            raced = finding.kind == "UsedSliceDropped" and node.foreign_pod_at > basis
            self._report.add(finding, excuse=_RACED if raced else None)

    def _bind(self, pod: PodAccount, step: Bind, decision: Decision) -> None:
        accounts = self._accounts
        self._events.claims.give(pod, step)
        accounts.place(pod, step)
        self._report.add(*self._events.claims.bind_faults(pod, step))
        node = accounts.node(step.node)
        assert pod.usage is not None
        self._report.add(*overcommits(accounts.now.offset, node, pod.usage.amounts, pod.key))
        self._report.add(*untimely_slices(accounts.now.offset, node, pod))
        if charge := decision.charge_of(step):
            gpu_milli = charge.resources.get("gpu", 0)
            # Which pod pays for a shared claim depends on those that came and went meanwhile.
            raced = pod.claims and not decision.follows_its_basis(accounts.now.offset)
            found = wrong_charge(accounts.now.offset, pod, gpu_milli)
            self._report.add(*found, excuse=_RACED if raced else None)
            # An event may have moved it to another queue while the decision was on its way.
            if charge.queue is not None and pod.regrouped_at <= decision.basis_offset:
                gpu_milli = pod.usage.charge[0] if raced else gpu_milli
                accounts.record_bill(pod, Bill(charge.queue, gpu_milli))
        self._loops.note_bind(pod.workload)
        self._charged.append(pod)
        if pod.job and pod.job.spec.minimums:
            self._started[pod.job] = True

    def _nominate(self, pod: PodAccount, step: Hold) -> None:
        self._events.claims.give(pod, step)
        self._accounts.place(pod, step, nominated=True)
        # A nomination that only moves was within the limits when it was first given.
        if pod.key not in self._released:
            self._charged.append(pod)

    def _release(self, pod: PodAccount) -> None:
        if pod.moves_from:
            self._accounts.remove(pod)
        elif pod.nominated:
            self._accounts.place(pod, None)
            self._released.add(pod.key)

    def _evict(self, pod: PodAccount, step: Evict, group: Group, cause: str) -> None:
        accounts = self._accounts
        self._report.add(*forbidden_eviction(accounts.now.offset, pod))
        if step.move_to and pod.placement:
            key, origin = f"{pod.key}#{pod.uid}", accounts.node(pod.placement.node)
            move = accounts.moves[key] = PodAccount(key, pod.uid, pod.needs, moves_from=origin)
            self._events.claims.give(move, step.move_to)
            accounts.place(move, step.move_to, nominated=True)
        accounts.mark_evicted(pod, True)
        # The pods of its gang that were not told beforehand are not evicted for a Reservation.
        if pod.job and pod.job.spec.minimums and not step.reservation:
            self._started.setdefault(pod.job, False)
        is_stale = group.action == "evict_stale" or step.rule == "stale_gang"
        excuse = "its gang keeps losing pods" if is_stale else None
        found = self._loops.note_eviction(accounts.now, pod.workload, pod.key, cause)
        self._report.add(*found, excuse=excuse)

    def _cause(self, group: Group) -> str:
        """The oldest pod that waits in the job. Its nomination may come in a later group."""
        job = self._accounts.jobs.get(group.job)
        if job is None or group.action in _FOR_NO_JOB:
            return group.job
        waiting = (t.uid for t in job.pods.values() if t.stage in ("unplaced", "nominated"))
        return next(waiting, group.job)

    def _check_policies(self, decision: Decision, limits_raced: bool) -> None:
        accounts, basis = self._accounts, decision.basis_offset
        policies, offset, told = accounts.queues.policies, accounts.now.offset, set()
        new_jobs = {
            job
            for job in {pod.job for pod in self._charged if pod.job}
            if all(each.placed == accounts.now for each in job.pods.values() if each.placement)
        }
        for pod in reversed(self._charged):
            if not (pod.job and pod.placement and pod.usage):
                continue
            spec = pod.job.spec
            needs_guarantee = bool(pod.usage.charge[0]) and not spec.preemptible
            is_new = needs_guarantee and pod.key not in self._released and pod.job in new_jobs
            added = tuple(what for what, amount in pod.by_model.items() if amount)
            case = spec.queue, spec.preemptible, pod.key.partition("/")[0], is_new, added
            if case in told:
                continue
            told.add(case)
            raced = _RACED if pod.regrouped_at > basis else self._changed_since(decision)
            found = policies.start_faults(offset, basis, pod.key, spec.named_queue, is_new)
            self._report.add(*found, excuse=raced)
            found = policies.breaches(offset, pod.key, spec, pod.by_model)
            self._report.add(*found, excuse=_RACED if limits_raced else raced)

    def _check_queues(self, excuse: str | None) -> None:
        accounts, asked, told = self._accounts, set(), set()
        for pod in reversed(self._charged):
            if not (pod.job and pod.placement and pod.usage):
                continue
            spec, charge = pod.job.spec, pod.usage.charge
            if (question := (spec.queue, spec.preemptible, *map(bool, charge))) in asked:
                continue
            asked.add(question)
            for finding in accounts.queues.breaches(accounts.now.offset, pod.key, spec, charge):
                news = finding.kind, finding.subject, finding.figures["resource"]
                if news not in told:
                    told.add(news)
                    self._report.add(finding, excuse=excuse)
