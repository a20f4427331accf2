"""Keeping the accounts one record at a time, and checking each step of a decision."""

from collections.abc import Iterable

from headrace.history.audit.accounts import (
    Books,
    JobAccount,
    Moment,
    NodeAccount,
    OpenCommand,
    PodAccount,
)
from headrace.history.audit.findings import Finding, Report
from headrace.history.audit.fold_view import Folded, FoldView
from headrace.history.audit.invariants import (
    Loops,
    faults_of_refused,
    overcommits,
    partial_gang,
    partition_faults,
    untimely_slices,
)
from headrace.history.audit.observed_events import ObservedEvents
from headrace_schemas.commands import BindPod, Command, EvictPod, PartitionNode
from headrace_schemas.decisions import Bind, Evict, Group, Hold, Partition, Release
from headrace_schemas.events import ObjectUpserted, SyncFinished
from headrace_schemas.objects import Pod
from headrace_schemas.records import Claimed, Decision, EventBatch

_RACED = "events overtook the decision"


class Bookkeeper:
    def __init__(self, books: Books, fold_view: FoldView, report: Report) -> None:
        """The books open with whatever the witness has heard already, and take that on trust."""
        self._books, self._fold_view = books, fold_view
        self._sightings = ObservedEvents(books, fold_view, report)
        self._steps = Steps(books, fold_view, report)
        books.now = Moment(fold_view.next_offset - 1, fold_view.steady_ms)
        self._copy_from(fold_view)

    def enter(self, offset: int, folded: Folded) -> None:
        books, record = self._books, folded.record
        if folded.rejection:
            return
        # The books measure only durations, and a clock that is set must not change those.
        books.now = Moment(offset, self._fold_view.steady_ms)
        if isinstance(record, EventBatch):
            if record.seq is not None and "Pod" in self._sightings.listed:
                self._enter_what_was_undone(record)
            self._sightings.enter(record)
        elif isinstance(record, Decision):
            self._steps.enter(record, folded)
        elif isinstance(record, Claimed) and record.role == "informer":
            self._sightings.listed.clear()

    def _enter_what_was_undone(self, batch: EventBatch) -> None:
        """By a restore of etcd. The list must show it, and the fold must find the list younger."""
        books, fold_view = self._books, self._fold_view
        for event in batch.events:
            match event:
                case ObjectUpserted(object=Pod(node=None) as seen):
                    pod = books.find(seen.key, seen.uid)
                    is_bound = pod and pod.seat and not (pod.nominated or pod.bind)
                    if pod and is_bound and not fold_view.booking(pod.key):
                        pod.unconfirmed_ms = pod.denied = None
                        books.seat(pod, None)
                case SyncFinished(kind="Pod"):
                    for pod in books.tenants.values():
                        if pod.evicted and not (pod.eviction or pod.terminating):
                            booking = fold_view.booking(pod.key)
                            books.mark_evicted(pod, bool(booking and booking.evicted))

    def _copy_from(self, fold_view: FoldView) -> None:
        books = self._books
        for item in fold_view.objects():
            self._sightings.upsert(item)
        books.policy, books.policy_ms = fold_view.policy, fold_view.steady_ms
        for pod, key, node in fold_view.moves():
            left = books.host(node) if node else NodeAccount("")
            books.moves[key] = PodAccount(key, pod.uid, pod.needs, moves_from=left)
        books.regroup(fold_view.regrouped())
        for booking in fold_view.bookings():
            if tenant := books.find(booking.pod, booking.uid):
                gpus, seat = tenant.needs.gpus, booking.seat
                tenant.unbacked = bool(gpus and not (gpus.dialect or seat.cards or seat.portions))
                books.seat(tenant, booking.seat, nominated=booking.nominated)
                books.mark_evicted(tenant, booking.evicted)
        self._steps.open(fold_view.open_commands())
        self._sightings.listed.update(fold_view.lists_under_way())


class Steps:
    def __init__(self, books: Books, fold_view: FoldView, report: Report) -> None:
        self._books, self._fold_view, self._report = books, fold_view, report
        self._loops = Loops()
        self._charged: list[PodAccount] = []
        self._released: set[str] = set()
        self._started: dict[JobAccount, bool] = {}
        """The gangs that this decision binds or evicts pods of, and whether it binds any."""

    def enter(self, decision: Decision, folded: Folded) -> None:
        """Room is judged where the decision landed. Limits and gangs were judged at its basis."""
        books, basis, refused = self._books, decision.basis_offset, folded.refused_groups
        limits_raced = bool(refused) or books.queues.tightened_at > basis
        subjects = self._subjects_of(decision.groups)
        # The findings in a log of level 1 stay those that its release gave.
        if self._fold_view.level >= 2:
            limits_raced |= any(each.regrouped_at > basis for each in subjects)
        gangs = {each.job for each in subjects if each.job and each.job.terms.minimums}
        for job in gangs:
            job.progress = self._fold_view.progress_of(job.terms.job)
        raced = {job for job in gangs if refused or job.changed.offset > basis}
        whole = {job for job in gangs if not job.shortfall("running")}
        self._charged, self._released, self._started = [], set(), {}
        for position, group in enumerate(decision.groups):
            if position not in refused:
                self._carry_out(group, basis, folded)
            elif position == refused[0] and basis == books.now.offset - 1:
                self._add(faults_of_refused(books, group))
        books.regroup(self._fold_view.regrouped())
        self.open(folded.commands)
        self._check_queues(_RACED if limits_raced else None)
        for job, starts in self._started.items():
            if (starts or job in whole) and (found := partial_gang(books.now.offset, job, starts)):
                self._report.add(found, _RACED if job in raced else None)

    def open(self, commands: Iterable[Command]) -> None:
        books = self._books
        for command in commands:
            if isinstance(command, PartitionNode):
                books.host(command.node).partition = OpenCommand(command, books.now)
            elif tenant := books.find(command.pod, command.uid):
                if isinstance(command, BindPod):
                    tenant.bind = OpenCommand(command, books.now)
                elif isinstance(command, EvictPod):
                    tenant.eviction = OpenCommand(command, books.now)

    def _subjects_of(self, groups: Iterable[Group]) -> list[PodAccount]:
        steps = (step for group in groups for step in group.steps)
        keys = (step.pod for step in steps if isinstance(step, Bind | Hold | Evict))
        return list(filter(None, map(self._books.tenants.get, keys)))

    def _carry_out(self, group: Group, basis: int, folded: Folded) -> None:
        books = self._books
        for step in group.steps:
            if isinstance(step, Partition):
                self._partition(step, basis)
                # At once, since a later step of this very decision may bind a slice there.
                commands = (each for each in folded.commands if isinstance(each, PartitionNode))
                self.open(each for each in commands if each.node == step.node)
            elif tenant := books.find(step.pod, step.uid):
                match step:
                    case Bind():
                        self._bind(tenant, step)
                    case Hold():
                        self._hold(tenant, step)
                    case Release():
                        self._release(tenant)
                    case Evict():
                        self._evict(tenant, step, group)
        job = books.jobs.get(group.job)
        if job and group.action != "evict_stale" and any(isinstance(s, Evict) for s in group.steps):
            lineage = next(iter(job.tenants.values())).lineage
            self._add(self._loops.note_win(books.now, lineage, group.job))

    def _partition(self, step: Partition, basis: int) -> None:
        host = self._books.host(step.node)
        for finding in partition_faults(self._books, host, step.cards):
            raced = finding.kind == "UsedSliceDropped" and host.intruded_at > basis
            self._report.add(finding, _RACED if raced else None)

    def _bind(self, tenant: PodAccount, step: Bind) -> None:
        books = self._books
        books.seat(tenant, step)
        host = books.host(step.node)
        assert tenant.footprint is not None
        self._add(overcommits(books.now.offset, host, tenant.footprint.takes, tenant.key))
        self._add(untimely_slices(books.now.offset, host, tenant))
        self._loops.note_bind(tenant.lineage)
        self._charged.append(tenant)
        if tenant.job and tenant.job.terms.minimums:
            self._started[tenant.job] = True

    def _hold(self, tenant: PodAccount, step: Hold) -> None:
        self._books.seat(tenant, step, nominated=True)
        # Room that only moves was within the limits when it was first given.
        if tenant.key not in self._released:
            self._charged.append(tenant)

    def _release(self, tenant: PodAccount) -> None:
        if tenant.moves_from:
            self._books.remove(tenant)
        elif tenant.nominated:
            self._books.seat(tenant, None)
            self._released.add(tenant.key)

    def _evict(self, tenant: PodAccount, step: Evict, group: Group) -> None:
        books = self._books
        if tenant.job is None and tenant.priority >= 0:
            message = "It is another scheduler's pod, and its priority is not negative"
            figures = {"priority": tenant.priority}
            self._add(
                [Finding(books.now.offset, "ForbiddenEviction", tenant.key, message, figures)]
            )
        if step.move_to and tenant.seat:
            key, origin = f"{tenant.key}#{tenant.uid}", books.host(tenant.seat.node)
            move = books.moves[key] = PodAccount(key, tenant.uid, tenant.needs, moves_from=origin)
            books.seat(move, step.move_to, nominated=True)
        books.mark_evicted(tenant, True)
        if tenant.job and tenant.job.terms.minimums:
            self._started.setdefault(tenant.job, False)
        is_stale = group.action == "evict_stale" or step.rule == "stale_gang"
        excuse = "its gang keeps losing pods" if is_stale else None
        cause = self._cause(group)
        for finding in self._loops.note_loss(books.now, tenant.lineage, tenant.key, cause):
            self._report.add(finding, excuse)

    def _cause(self, group: Group) -> str:
        """The oldest pod that waits in the job. Held room may come in a later group."""
        job = self._books.jobs.get(group.job)
        if job is None or group.action == "evict_stale":
            return group.job
        waiting = (t.uid for t in job.tenants.values() if t.standing in ("unplaced", "held"))
        return next(waiting, group.job)

    def _check_queues(self, excuse: str | None) -> None:
        books, asked, told = self._books, set(), set()
        for tenant in reversed(self._charged):
            if not (tenant.job and tenant.seat and tenant.footprint):
                continue
            terms, cost = tenant.job.terms, tenant.footprint.cost
            if (question := (terms.queue, terms.preemptible, *map(bool, cost))) in asked:
                continue
            asked.add(question)
            for finding in books.queues.breaches(books.now.offset, tenant.key, terms, cost):
                news = finding.kind, finding.subject, finding.figures["resource"]
                if news not in told:
                    told.add(news)
                    self._report.add(finding, excuse)

    def _add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._report.add(finding)
