"""ClusterState: the ledger, with the projections that follow its changes."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace

from headrace.core.ledger.clock_steps import Move, move_fields
from headrace.core.ledger.ledger import DEFAULT_POOL, Ledger
from headrace.core.ledger.pods import PodState, Report
from headrace.core.ledger.resources import tally
from headrace.core.message_texts import GANG_CANNOT_START, eviction_wording, same_cause, wording
from headrace.core.projections import forecast_errors
from headrace.core.projections.budgets import Spending
from headrace.core.projections.eviction_loops import EvictionLoops, lineage_of
from headrace.core.projections.fair_share_tree import UsageHistory
from headrace.core.projections.grouping import KAI_GROUPS, LEFT_BY_KAI, Grouping, Source
from headrace.core.projections.job_index import HOUR_MS, JobIndex
from headrace.core.projections.jobs import Job, JobSpec, job_of
from headrace.core.projections.node_columns import Columns
from headrace.core.projections.reserved_nodes import Choices, ReservedNodes
from headrace.core.projections.run_times import RunTimes
from headrace.core.projections.value.learner import DIGEST_PARTS, Learner, ValueModel, is_sampled
from headrace_schemas.commands import CommandId, ReportPending
from headrace_schemas.decisions import Bind, Evict, Group, Hold
from headrace_schemas.forecasts import Forecast
from headrace_schemas.groups import Workload
from headrace_schemas.objects import AnyObject
from headrace_schemas.queues import Queue
from headrace_schemas.records import Decision

# After a pod has gone. An attachment that lasts longer is no longer expected to go.
DETACH_WAIT_MS = 2 * 60_000
# These also change because of our own evictions.
_FOLLOW_PODS = (
    "ResourceClaim",
    "SelectorResults",
    "DisruptionBudget",
    "VolumeAttachment",
    "CSIStorageCapacity",
)


class ClusterState(Ledger):
    def __init__(self, pool: str = DEFAULT_POOL) -> None:
        super().__init__(pool)
        self.run_times = RunTimes()
        self.job_index = JobIndex(self.run_times)
        self.history = UsageHistory()
        self.spending = Spending()
        self.eviction_loops = EvictionLoops()
        self.learner: Learner | None = None
        self.forecast_samples: forecast_errors.ByPeriod = {}
        self.chosen_nodes: Choices = {}
        """Replaced, and never changed, since `reservations` is cached by it."""
        self.unreported: dict[str, PodState] = {}
        """Our pending pods that have been given no reason since they last had a place."""
        self.foreign_nominees: dict[str, dict[str, PodState]] = {}
        """By node, the pending pods that other schedulers have nominated to it."""
        self._dependents: dict[Source, dict[str, PodState]] = {}
        self.sources: dict[str, list[Source]] = {}
        """By pod, the objects that decided its job."""
        self.detaching: dict[str, int] = {}
        """The VolumeAttachments whose pod has gone, each with the `steady_ms` when it is due."""
        self.columns = Columns(self.allocations, self.policy)
        """A cache for `decide`. No result depends on what it holds."""

    @property
    def charges_are_unknown(self) -> bool:
        """Whether a kind that is unavailable leaves it open what the queues use or deserve."""
        if "Queue" in self.unavailable:
            return True
        return bool(self.unavailable and self.catalog.queues) and any(
            source[0] in self.unavailable
            and self.catalog.find(*source) is None
            and any(pod.node for pod in pods.values())
            for source, pods in self._dependents.items()
        )

    @property
    def reservations(self) -> ReservedNodes:
        return ReservedNodes.of(self.catalog, self.columns, self.chosen_nodes, self.now_ms)

    @property
    def value_model(self) -> ValueModel | None:
        """If nodes are ranked by it."""
        learner, is_asked = self.learner, self.policy.placement == "value"
        return learner.model if learner and (is_asked or learner.mix.is_telling) else None

    def reports(self) -> Iterator[ReportPending]:
        """The last word to each pod that has no place yet."""
        return (pod.report.command for pod in self.pods.values() if pod.report)

    def on_pod_added(self, pod: PodState) -> None:
        # A replacement brings no news of its job, even if that job's pods disagree about it.
        spec, pod.job = pod.job.spec if pod.job else None, None
        self.regroup(pod, spec)
        if pod.nominated_node:
            self.track_nominee(pod)
        if not pod.replaces:
            self._regroup_dependents(("Pod", pod.key))
            loops = self.eviction_loops
            loops.changes += not (loops.by_lineage and loops.knows(pod))

    def on_pod_admitted(self, pod: PodState) -> None:
        if self.learner:
            self._learn(self.learner, pod, arrived=True)

    def on_claims_ready(self, pod: PodState) -> None:
        if not pod.shape.card_count:
            self.on_pod_admitted(pod)

    def on_pod_changing(self, pod: PodState) -> None:
        if pod.job:
            pod.job.count(pod, -1)
        if pod.nominated_node:
            self.track_nominee(pod, is_gone=True)

    def on_pod_changed(self, pod: PodState) -> None:
        if job := pod.job:
            job.count(pod, +1)
            self._update(job)
        self.track_report(pod)
        if pod.nominated_node:
            self.track_nominee(pod)

    def on_pod_touched(self, pod: PodState) -> None:
        if job := pod.job:
            job.updated_at = self.chain.offset
            if job.stale_since_ms is not None:
                self._update(job)
                # A gang that has recovered may be moved again.
                self.revision += job.stale_since_ms is None

    def on_pod_updated(self, pod: PodState, *, relabelled: bool) -> None:
        if relabelled or (pod.job and pod.job.progress):
            self.regroup(pod)
        if relabelled and self.chain.format >= 2:
            self._regroup_dependents(("Pod", pod.key))

    def on_pod_ending(self, pod: PodState) -> None:
        if pod.shape.needs.claims and not pod.nominated:
            claims = {f"{pod.namespace}/{use.name}" for use in pod.shape.needs.claims}
            for each in self.catalog.attachments.get(pod.node or "", {}).values():
                volume = self.catalog.volumes.get(each.volume or "")
                if volume and volume.claim in claims:
                    self.detaching[each.name] = self.steady_ms + DETACH_WAIT_MS
        if pod.job and pod.node is not None and not (pod.nominated or pod.evicted):
            self._note_run_time(pod.job, pod)
        if self.learner and pod.node is not None and not pod.nominated and is_sampled(pod):
            self.learner.mix.departures += 1
            self._hash_learner(self.learner, refitted=False)

    def on_pod_removed(self, pod: PodState) -> None:
        if pod.nominated_node:
            self.track_nominee(pod, is_gone=True)
        self.unreported.pop(pod.key, None)
        if job := self._leave_job(pod):
            job.note_deletion(pod)
            self._update(job)
            self._respecify(job)
        if not (pod.replaces or pod.evicted):
            self.eviction_loops.note_change()

    def on_pod_deleted(self, key: str) -> None:
        self._regroup_dependents(("Pod", key))

    def on_pod_recharged(self, pod: PodState) -> None:
        if self.changed_pods is not None:
            self.changed_pods[pod] = None
        if job := pod.job:
            job.count(pod, +1)
            self.job_index.update(job, job.updated_at, self.now_ms)
            self.meter(job)

    def on_command_succeeded(self) -> None:
        # A job whose bind is open is evicted neither as stale nor for a Reservation.
        # And a budget counts only bound pods.
        catalog = self.catalog
        self.revision += bool(self.job_index.stale or catalog.reservations or catalog.budgets)

    def on_bind_failed(self, pod: PodState, cause: str) -> None:
        if (job := pod.job) and self.chain.format >= 2:
            is_retry = any(each.backoff for each in job.pods.values())
            failed = [name for name in job.failed_nodes or () if is_retry and name in self.nodes]
            if pod.node and not cause.startswith(GANG_CANNOT_START):
                failed = [*(name for name in failed if name != pod.node), pod.node]
            job.failed_nodes = tuple(failed)

    def on_object_changed(self, before: AnyObject | None, after: AnyObject | None) -> None:
        item = after or before
        assert item is not None
        kind, is_budget = item.collection, item.kind == "DisruptionBudget"
        # Each new informer lists everything again. Level 1 regrouped for that, as its digest shows.
        if self.chain.format >= 2 and kind != "Node" and not is_budget and before == after:
            return
        if isinstance(before, Workload) and not (after and after.uid == before.uid):
            self._count_successes(before, is_gone=True)
        if isinstance(after, Workload) and after.succeeded:
            self._count_successes(after)
            # A Job of many pods says this many times, and its pods stay in their jobs.
            if before == after.model_copy(update={"succeeded": getattr(before, "succeeded", None)}):
                return
        self.revision += 1
        if kind not in _FOLLOW_PODS:
            self.eviction_loops.note_change()
        if kind == "VolumeAttachment":
            self.detaching.pop(item.key, None)
        for each in filter(None, (before, after)):
            self.columns.note_object(each)
        queues = len(self.catalog.queues)
        is_moved = kind == "Queue" and self._follow_parent(item.key, before, after)
        if (
            kind in ("PriorityClass", "Topology", "QueuePolicy", "NextJob")
            or (kind == "Queue" and (not queues or (queues == 1 and before is None)))
            or (is_moved and self.catalog.queue_policies)
        ):
            self.on_grouping_changed()
        else:
            self._regroup_dependents((kind, item.key))
            if kind == KAI_GROUPS:
                self._regroup_dependents((LEFT_BY_KAI, item.key))

    def _follow_parent(self, name: str, before: AnyObject | None, after: AnyObject | None) -> bool:
        """Return whether the queue has another. What it has used stays with the former one."""
        old, new = (
            e if isinstance(e, Queue) else Queue(name=name, uid="") for e in (before, after)
        )
        if old.parent != new.parent:
            self.settle_budgets(ChainMap({name: old}, self.catalog.queues))
        return old.parent != new.parent

    def on_grouping_changed(self) -> None:
        # GPU time is counted from when the log reaches level 2.
        self.settle_budgets()
        for _, pod in sorted((self.pods | self.replacements).items()):
            if pod.ours or pod.job:
                self.regroup(pod)

    def on_policy_changed(self) -> None:
        self.columns = Columns(self.allocations, self.policy)
        self.eviction_loops.note_change()
        if self.policy.placement not in ("value", "auto"):
            self.learner = None
            for part in DIGEST_PARTS:
                self.digest.drop(part)
        elif self.learner is None:
            self.learner = Learner.starting_from(self.pods.values(), self.allocations, self.columns)
            self._hash_learner(self.learner, refitted=True)

    def on_list_finished(self) -> None:
        if self.learner:
            self._refit(self.learner)

    def on_time_passed(self) -> None:
        demand, capacity = self.job_index.demand, self.allocations.shareable
        self.revision += self.history.advance(self.now_ms, self.policy, demand, capacity)
        if self.now_ms >= self.spending.due_ms:
            self.settle_budgets()
        if not 0 <= self.now_ms - self.job_index.hour_ms < HOUR_MS:
            self.revision += self.job_index.rank_anew(self.now_ms)
        if self.now_ms >= self.eviction_loops.next_sweep_ms:
            self.revision += self.eviction_loops.forget_old(self.now_ms)
            # The longer jobs have run the longer they have left, so another may come to backfill.
            self.revision += bool(self.run_times.by_kind and self.job_index.job_classes)
        for name in [name for name, due_ms in self.detaching.items() if due_ms <= self.steady_ms]:
            del self.detaching[name]
            self.columns.note_object(self.catalog.collections["VolumeAttachment"][name])
            self.revision += 1

    def on_forecasts(self, by_job: dict[str, Forecast]) -> None:
        for name, forecast in by_job.items():
            if job := self.job_index.jobs.get(name):
                forecast_errors.note_forecast(job, forecast)
                job.updated_at = self.chain.offset

    def on_clock_set(self, move: Move, by_ms: int, *, corrected: bool) -> None:
        for job in self.job_index.jobs.values():
            # Objects keep the timestamps of the old clock, so the job's start must become our own.
            if job.placed_count and not corrected:
                job.started_ms = job.running_since_ms
            move_fields(job, move, "seen_ms", "started_ms", "waiting_since_ms", "stale_since_ms")
            job.updated_at, job.forecast, job.past_forecasts = self.chain.offset, None, None
        for pod in (self.pods | self.replacements).values():
            pod.report = pod.report and replace(pod.report, time_ms=move(pod.report.time_ms))
        move_fields(self.eviction_loops, move, "next_sweep_ms")
        for record in self.eviction_loops.by_lineage.values():
            move_fields(record, move, "last_ms")
        self.settle_budgets()
        self.spending.set_clock(by_ms)
        move_fields(self.history, move, "sampled_ms")
        if corrected:
            self.history.forget_after(self.now_ms + by_ms)
        else:
            self.history.shift(by_ms)

    def on_step(self, group: Group, step: Bind | Hold | Evict, pod: PodState) -> None:
        if step.step == "evict":
            self.eviction_loops.note_loss(pod, self.now_ms)
            if step.rule == "time_limit" and pod.annotated_limit_ms:
                self.run_times.note_overrun(lineage_of(pod), pod.annotated_limit_ms)
            return
        job = job_of(pod)
        job.backfill_for = step.backfill_for or job.backfill_for
        if step.step == "hold":
            pod.is_preemptor = group.action != "allocate" and job.spec.id == group.job
            if pod.is_preemptor:
                self.eviction_loops.note_win(pod)
            return
        pod.yields_to = step.yields_to
        if job.started_ms is None and job.placed_count == job.nominated_count:
            job.started_ms = self.now_ms
        if job.forecast:
            forecast_errors.note_start(self.forecast_samples, job, self.now_ms)
        if self.learner:
            self._learn(self.learner, pod, arrived=False)

    def on_replaced(self, replacement: PodState, pod: PodState) -> None:
        pod.is_preemptor = True
        if replacement.job and pod.job:
            pod.job.backfill_for = replacement.job.backfill_for

    def on_decision(self, decision: Decision, ids: Iterator[CommandId]) -> Iterator[ReportPending]:
        if decision.reserved_nodes:
            known = {each.uid for each in self.catalog.reservations.values()}
            chosen = {**self.chosen_nodes, **{e.uid: e.nodes for e in decision.reserved_nodes}}
            self.chosen_nodes = {uid: nodes for uid, nodes in chosen.items() if uid in known}
        for deferral in decision.deferrals:
            verdict, message = deferral.verdict, wording(deferral.verdict)
            stage = "waiting" if verdict.reason == "WaitingForRoom" else "pending"
            for pod in filter(None, map(self.pods.get, deferral.pods)):
                if pod.stage != stage or pod.described_at > decision.basis_offset:
                    continue
                command = ReportPending(
                    id=next(ids),
                    pod=pod.key,
                    uid=pod.uid,
                    reason=verdict.reason,
                    message=message,
                    marks_unschedulable=job_of(pod).spec.marks_unschedulable,
                    nominated_node=pod.node if self.chain.format >= 2 else None,
                    blocking_queue=verdict.queue if self.chain.format >= 2 else None,
                )
                last = pod.report
                refreshes = last.refreshes + 1 if last and same_cause(last.verdict, verdict) else 0
                pod.report = Report(verdict, command, self.now_ms, refreshes)
                self.touch(pod)
                self.track_report(pod)
                yield command

    def eviction_message(self, group: Group, step: Evict) -> str:
        job = self.job_index.jobs.get(group.job)
        spec = job.spec if job else None
        gainer = {"job": spec.title, "queue": spec.queue, "priority": spec.priority} if spec else {}
        return eviction_wording(group.action, step, gainer, self.chain.format)

    def replaces_at_level_1(self, pod: PodState, replacement: PodState, related: bool) -> bool:
        return (related or pod.job is replacement.job) and pod.subgroup == replacement.subgroup

    def track_report(self, pod: PodState) -> None:
        """Call after its stage or its report may have changed."""
        stage = pod.stage
        if stage != "pending" and stage != "waiting":
            pod.report = None
        if stage == "pending" and not (
            pod.report and pod.report.verdict.reason != "WaitingForRoom"
        ):
            self.unreported[pod.key] = pod
        else:
            self.unreported.pop(pod.key, None)

    def track_nominee(self, pod: PodState, *, is_gone: bool = False) -> None:
        name = pod.nominated_node or ""
        nominees = self.foreign_nominees.setdefault(name, {})
        if pod.stage == "foreign" and not is_gone:
            nominees[pod.key] = pod
        else:
            nominees.pop(pod.key, None)
        if not nominees:
            del self.foreign_nominees[name]
        if node := self.nodes.get(name):
            self.allocations.changed_nodes.note(node.row)

    def grouping_of(self, pod: PodState) -> Grouping:
        grouping = Grouping(self.catalog, pod, self.chain.format, self.unavailable)
        spec = grouping.spec
        # From level 2 a job's id is its name, unless it is a lone pod and a gang has that name.
        if spec.lone and self.chain.format >= 2:
            namesake = self.job_index.jobs.get(name := spec.title)
            if namesake is None or namesake.spec.lone:
                spec.id = name
        return grouping

    def regroup(self, pod: PodState, spec: JobSpec | None = None) -> None:
        """Put the pod in the job that it belongs to now."""
        grouping = self.grouping_of(pod) if pod.ours else None
        if grouping and (own := pod.job) and own.spec.id != grouping.spec.id:
            is_alone = own.spec.lone and grouping.spec.lone
            if is_alone and grouping.spec.id not in self.job_index.jobs:
                self._rename(own, grouping.spec.id)
        left = self._leave_job(pod)
        if left and not (grouping and left.spec.id == grouping.spec.id):
            self._update(left)
        if grouping:
            renamed = [] if grouping.spec.lone else self._free_name(grouping.spec.id)
            gang = None if pod.is_live else self.job_index.jobs.get(grouping.spec.id)
            spec = gang.spec if gang and gang.live else spec
            job = pod.job = self.job_index.open(spec or grouping.spec, self.now_ms)
            pod.subgroup = grouping.subgroup
            grouping.assign_limits(self.run_times.overruns)
            job.add(pod)
            grouping.report_successes(job)
            self._update(job)
            self.note_sources(pod, grouping.sources)
            for each in renamed:
                self.regroup(each)
        self.stamp(pod)
        self.track_report(pod)
        if left and not (left is pod.job and pod.is_live):
            self._respecify(left)

    def _free_name(self, name: str) -> list[PodState]:
        """For a gang. The lone pod's job that has it goes on as `namespace/name/pod`."""
        job = self.job_index.jobs.get(name)
        if pods := list(job.pods.values()) if job and job.spec.lone else []:
            self._rename(job_of(pods[0]), f"{name}/pod")
        return pods

    def _rename(self, job: Job, job_id: str) -> None:
        """Of a lone pod, which keeps all that is known of its past."""
        pods = list(job.pods.values())
        past = {name: getattr(job, name) for name in Job.__slots__ if name.endswith("_ms")}
        for pod in pods:
            job.remove(pod)
        self._update(job)
        job.respecify(replace(job.spec, id=job_id))
        self.job_index.jobs[job_id] = job
        for pod in pods:
            job.add(pod)
        for name, value in past.items():
            setattr(job, name, value)
        self._update(job)

    def _respecify(self, job: Job) -> None:
        """Where a gang's pods disagree the last one decides, of those that have not ended."""
        if pod := next(reversed(job.live.values()), None):
            spec = self.grouping_of(pod).spec
            # With another id, it has yet to be regrouped for the change that led here.
            if spec.id == job.spec.id and spec != job.spec:
                self.regroup(pod)

    def note_sources(self, pod: PodState, sources: list[Source]) -> None:
        if sources:
            self.sources[pod.key] = sources
            for source in sources:
                self._dependents.setdefault(source, {})[pod.key] = pod

    def _regroup_dependents(self, source: Source) -> None:
        if source in self._dependents:
            for _, pod in sorted(self._dependents[source].items()):
                self.regroup(pod)

    def _leave_job(self, pod: PodState) -> Job | None:
        """Return the job that it has left, which the job index has yet to hear of."""
        if pod.key in self.sources:
            for source in set(self.sources.pop(pod.key)):
                del self._dependents[source][pod.key]
                if not self._dependents[source]:
                    del self._dependents[source]
        job, pod.job = pod.job, None
        if job:
            job.remove(pod)
        return job

    def _update(self, job: Job) -> None:
        self.job_index.update(job, self.chain.offset, self.now_ms)
        if job.bound_milli or job.metered[1]:
            self.meter(job)

    def meter(self, job: Job) -> None:
        """From now on, count its GPU time at what it has now."""
        before, spending = job.metered, self.spending
        now = (job.spec.queue, job.bound_milli) if job.bound_milli else ("", 0)
        if now != before and self.chain.format >= 2:
            job.metered, passed_ms = now, self.now_ms - spending.settled_ms
            for queue, milli in ((before[0], -before[1]), now):
                if milli:
                    tally(spending.milli, queue, milli)
                    tally(spending.offsets, queue, -milli * passed_ms)

    def settle_budgets(self, queues: Mapping[str, Queue] | None = None) -> None:
        """By this tree of queues, if it has only just changed."""
        if self.chain.format >= 2:
            self.spending.settle(self.now_ms, self.catalog.queues if queues is None else queues)
            self.revision += self.spending.judge(self.catalog.queue_policies.values())

    def _count_successes(self, owner: Workload, *, is_gone: bool = False) -> None:
        """In the gangs of its own pods or, once those are gone, of the rest of its JobSet."""
        sources = [(owner.collection, owner.key)]
        if owner.part and owner.owner:
            sources.append((owner.owner.collection, f"{owner.namespace}/{owner.owner.name}"))
        for source in sources:
            gangs: dict[Job, PodState] = {}
            for pod in self._dependents.get(source, {}).values():
                if (job := pod.job) and job.progress and gangs.setdefault(job, pod).key > pod.key:
                    gangs[job] = pod
            for job, pod in sorted(gangs.items(), key=lambda gang: gang[1].key):
                if is_gone:
                    job.forget_successes(owner.uid)
                else:
                    self.grouping_of(pod).report_successes(job, owner)
                self._update(job)
                self.revision += 1
            if gangs:
                return

    def _note_run_time(self, job: Job, pod: PodState) -> None:
        """A job has ended when the last of its pods gives up its node."""
        since_ms = pod.started_ms if (ours := job.running_since_ms) is None else ours
        on_nodes = job.placed_count + sum(pods.leaving for pods in job.all_sets())
        if on_nodes == 1 and since_ms is not None and self.chain.format >= 2:
            self.run_times.note_end(job, max(0, self.now_ms - since_ms))
            if len(self.run_times.ended) >= self.run_times.ends_to_learn:
                self.revision += self.job_index.rank_anew(self.now_ms)

    def _learn(self, learner: Learner, pod: PodState, *, arrived: bool) -> None:
        """Fits fall due by counts of pods, so the batching of events makes no difference."""
        if is_sampled(pod):
            learner.note(pod, arrived)
            self._hash_learner(learner, refitted=False)
        self._refit(learner)

    def _refit(self, learner: Learner) -> None:
        if learner.refit_if_due(self.allocations, self.columns):
            self.revision += 1
            self._hash_learner(learner, refitted=True)

    def _hash_learner(self, learner: Learner, *, refitted: bool) -> None:
        if self.chain.format < 2:
            learner.hash_at_level_1(self.digest, refitted)
