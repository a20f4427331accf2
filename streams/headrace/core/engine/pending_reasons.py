"""Why each pod that the cycle has left pending has no node, and which reasons are news."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import chain

import numpy as np

from headrace.core.engine.cycle_state import Batch, Cycle, next_batch
from headrace.core.engine.gang_placement import FreeResources, GangPlacer
from headrace.core.engine.placement.attachments import awaits_detachment
from headrace.core.engine.placement.reservations import standing
from headrace.core.engine.placement.search import ANYWHERE, Area, NodeSearch, blocker, fits_any_node
from headrace.core.engine.preemption.refusals import Refusals
from headrace.core.engine.queue_order import Attempt
from headrace.core.engine.scale_up import ScaleUpBounds
from headrace.core.engine.work_limits import PLACEMENT_EFFORT, POD_EFFORT, REASON_EFFORT
from headrace.core.ledger.devices.partitioning import needs_repartition
from headrace.core.ledger.pods import PodState, pod_order
from headrace.core.message_texts import gpus, same_cause, wording
from headrace.core.projections.budgets import day_of, period_around
from headrace.core.projections.grouping import KAI_GROUPS, PREEMPTIBILITY_LABEL
from headrace.core.projections.job_index import EquivalenceClass
from headrace.core.projections.jobs import (
    BELOW_MINIMUM,
    NON_PREEMPTIBLE_PRIORITY,
    Job,
    Part,
    PodSet,
    job_of,
)
from headrace.core.projections.node_masks import Check
from headrace.core.projections.queue_info import QueueShares, excess, excess_verdict
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Deferral, Verdict

# A new cause is reported at once. Figures move with every pod in a busy cluster, so a change in
# them alone waits a second, then twice as long each time, up to about four minutes.
FIRST_REFRESH_MS = 1_000
MAX_REFRESH_DOUBLINGS = 8
# A reason is repeated in a command and a row for each of its pods.
MAX_TEXT_CHARS = 2_000
# Commas and quotes around a key, or the field names around a reason.
_FRAMING_BYTES = 32

_STILL_SEARCHING = "Victims are still being sought for the pending jobs, one after another"
_NOT_IN_TIME = "It is not known to end before that job can start"
_NO_LIMIT = f"{_NOT_IN_TIME}, and has no time limit"
_FAILS_OWNER = (
    "It is non-preemptible because an eviction would fail its owner. If that can bear one, "
    'annotate the pod with cluster-autoscaler.kubernetes.io/safe-to-evict: "true"'
)
_TO_BORROW = "To let it go beyond the quota, at the risk of eviction"


def pending_reasons(cycle: Cycle, job_classes: Iterable[EquivalenceClass]) -> tuple[Deferral, ...]:
    news: dict[Verdict, list[str]] = {}
    # A class's pods share their reason, and mostly their last report's too.
    last, due_ms, pods = None, None, list[str]()
    bounds = ScaleUpBounds(cycle)
    for pod, unqualified in chain(_pending(cycle, job_classes), _nominated(cycle)):
        found = bounds.qualify(pod, unqualified)
        report = pod.report
        case = id(found), report and (id(report.verdict), report.time_ms, report.refreshes)
        if last is None or case != last[0]:
            last, reason = (case, found), _within_limits(found)
            due_ms = _due_ms(cycle.state, pod, reason)
            pods = news.get(reason, []) if due_ms is not None else pods
        if due_ms is None or not cycle.is_due(due_ms):
            continue
        size_bytes = len(pod.key.encode()) + _FRAMING_BYTES
        if not cycle.draft.spend(size_bytes + (0 if pods else len(reason.encode()))):
            break
        if not pods:
            news[reason] = pods
        pods.append(pod.key)
    return tuple(Deferral(verdict=reason, pods=tuple(pods)) for reason, pods in news.items())


def _within_limits(reason: Verdict) -> Verdict:
    """One that no decision could hold would keep the pods behind it from their reasons too."""
    texts = {"detail": reason.detail, "figures": reason.figures, "note": reason.note}
    long = {name: text for name, text in texts.items() if text and len(text) > MAX_TEXT_CHARS}
    cut = {name: f"{text[:MAX_TEXT_CHARS]}..." for name, text in long.items()}
    return reason.model_copy(update=cut) if cut else reason


def _pending(
    cycle: Cycle, job_classes: Iterable[EquivalenceClass]
) -> Iterator[tuple[PodState, Verdict]]:
    refusals = Refusals(cycle)
    for job_class in job_classes:
        known: dict[Hashable, Verdict | None] = {}
        note = _STILL_SEARCHING if job_class[0] in cycle.still_searching else None
        for job in job_class:
            # In a large class nearly every job is one pod, with the same reason as the first.
            if (shared := known.get(None)) and (plain := _plain_pod(job)):
                cycle.effort += POD_EFFORT
                yield plain, shared
                continue
            # A search that failed for one job of a class would have failed for those behind it.
            note, batch = cycle.notes.get(job.spec.id, note), cycle.batch_of(job)
            for pod in _unplaced(job):
                cycle.effort += POD_EFFORT
                if own := _pod_reason(cycle, job, pod):
                    yield pod, own
                    continue
                # Pods that start one by one each have a reason of their own.
                is_apart = len(batch) == 1 and pod.shape is not batch[0].shape
                key = pod.shape if is_apart else _reason_key(cycle, job, pod, known)
                if key not in known:
                    cycle.effort += REASON_EFFORT
                    tried = [pod] if is_apart else batch
                    if found := _job_reason(cycle, job, tried):
                        found = _with_note(cycle, refusals, job, tried, found, note)
                    elif is_apart:
                        found = _behind_sibling(cycle, job, batch[0])
                    known[key] = found
                if reason := known[key]:
                    yield pod, reason


def _with_note(
    cycle: Cycle, refusals: Refusals, job: Job, batch: Batch, found: Verdict, met: str | None
) -> Verdict:
    """Say why nobody is evicted for it. `met` is what a search for victims ran into."""
    state, leaf, note = cycle.state, cycle.tree.leaf(job.spec.queue), met
    fits_no_node = found.reason == "PodSchedulingErrors"
    if leaf and batch and state.nodes and (fits_no_node or found.reason == "OverLimit"):
        if fits_no_node:
            note = refusals.infeasible(job, batch) or note
        if not note and state.policy.evictions and state.charges_are_unknown:
            note = f"Nobody is evicted while {', '.join(sorted(state.unavailable))} cannot be read"
        if not note and fits_no_node:
            note = _stuck_note(cycle, batch[0])
        note = note or refusals.of(Attempt(job, batch, leaf))
    is_next = job.spec.next_job and job.fill is BELOW_MINIMUM
    notes = (
        found.note,
        note,
        f"NextJob {job.spec.next_job} has put it next in line" if is_next else None,
    )
    return found.model_copy(update={"note": ". ".join(filter(None, notes)) or None})


def _behind_sibling(cycle: Cycle, job: Job, first: PodState) -> Verdict | None:
    """For a pod that would fit, while the one that has to start before it does not."""
    if (found := _job_reason(cycle, job, [first])) is None:
        return None
    detail = f"It would fit, but job {job.spec.title} must start its pod {first.name} first"
    return Verdict(reason="NotReady", detail=detail, figures=wording(found))


def _plain_pod(job: Job) -> PodState | None:
    """Its only pod, if that waits and has no reason of its own that another of its shape lacks."""
    pods = job.only_set
    if pods and len(job.pods) == len(pods.pending) == 1 and pods.pending[0].backoff is None:
        return pods.pending[0]
    return None


def _unplaced(job: Job) -> list[PodState]:
    pods = [pod for pod in job.pods.values() if pod.stage == "pending" and not pod.replaces]
    return pods if len(pods) < 2 else sorted(pods, key=pod_order)


def _reason_key(
    cycle: Cycle, job: Job, pod: PodState, known: dict[Hashable, Verdict | None]
) -> Hashable:
    """Equal for the pods of one class that must have the same reason."""
    if not job.spec.lone or None in known:
        return None
    if pod.shape.needs.claims or job.spec.layout.confinement:
        return pod.key
    reserved = standing(cycle.state, pod) if cycle.state.catalog.reservations else None
    if fits_any_node(cycle.state, pod.shape, cycle.later):
        return (reserved, not pod.limit_ms, pod.namespace, pod.priority, *pod.labels.items())
    return reserved


def _nominated(cycle: Cycle) -> Iterator[tuple[PodState, Verdict]]:
    for pod in cycle.nominated_pods():
        if not pod.replaces:
            node = cycle.trial.placement_of(pod).node
            partitioning = node.partitioning if pod.shape.slices else None
            until = "the pods in its way have left"
            if not node.leaving and job_of(pod).nominated_count > 1:
                until = "the rest of its gang can start"
            if not node.leaving and awaits_detachment(cycle.state, pod, node):
                until = "the volumes in its way have been detached"
            if partitioning and (partitioning.wanted or needs_repartition(node)):
                until = "its GPUs have been partitioned anew"
            detail = f"Nominated to {pod.node}, until {until}"
            if not (pod.report and pod.report.verdict.detail == detail):
                yield pod, Verdict(reason="WaitingForRoom", detail=detail)


def _due_ms(state: ClusterState, pod: PodState, reason: Verdict) -> int | None:
    """When to report this reason. None if it has been."""
    report = pod.report
    if report and report.verdict == reason:
        return None
    if report is None or not same_cause(report.verdict, reason):
        return state.now_ms
    return report.time_ms + (FIRST_REFRESH_MS << min(report.refreshes, MAX_REFRESH_DOUBLINGS))


def _pod_reason(cycle: Cycle, job: Job, pod: PodState) -> Verdict | None:
    """A reason that lies in this one pod, whatever becomes of the rest of its job."""
    if pod.backoff and not cycle.is_due(pod.backoff.retry_ms):
        detail = f"Binding to {pod.backoff.node} failed: {pod.backoff.cause}"
        return Verdict(reason="BindFailed", detail=detail)
    if job.strays and job.set_of(pod) is job.strays:
        named = f'"{pod.subgroup}", which is not one' if pod.subgroup else "none"
        detail = (
            f"Job {job.spec.title} needs each pod in a leaf subgroup, and this one names {named}"
        )
        return Verdict(reason="InvalidGroup", detail=detail)
    if (own := blocker(cycle.state, pod)) or not job.min_children:
        return own
    # The job may well run without this pod's subgroup.
    short = job.short_part(job.set_of(pod), PodSet.is_ready)
    return _too_few(job, short) if short else None


def _job_reason(cycle: Cycle, job: Job, batch: Batch) -> Verdict | None:
    """None if it has come to fit since it was tried, so that the next cycle will place it."""
    spec, leaf = job.spec, cycle.tree.leaf(job.spec.queue)
    if spec.problem:
        return spec.problem
    if why := cycle.draft.too_large.get(job):
        return Verdict(reason="Unsupported", detail=why)
    if leaf is None:
        return cycle.tree.refusal(spec.queue)
    if not batch:
        barred = _budget_spent(cycle, job, leaf) or _over_by_sharing(cycle, job)
        return None if cycle.awaits_owner(job) else barred or _not_ready(job)
    wanted = cycle.charges.least_cost(batch)
    if over := excess(leaf, wanted, spec.preemptible):
        note = _why_not_preemptible(job, batch[0]) if over.of_quota else None
        return excess_verdict(over, wanted).model_copy(update={"note": note})
    if barred := cycle.charges.refusal_by_model(batch, leaf, wanted):
        return barred
    if found := _shortage(cycle, job, batch[0]) or _misfit(cycle, job, batch):
        models = cycle.charges.models
        if models and any(cause.constraint == "GpuPrice" for cause in found.causes):
            return found.model_copy(update={"note": models.obstacles(batch, leaf, wanted)})
        return found
    if (
        cycle.backfill
        and cycle.area_for(job) is not ANYWHERE
        and (first := cycle.backfill.kept_for)
    ):
        detail = f"The nodes that it would fit are set aside for job {first.spec.title}"
        why = "is next in line" if first.spec.next_job else "is ahead of it"
        note = _NOT_IN_TIME if job.limit_ms else _NO_LIMIT
        return Verdict(reason="HeldForAnother", detail=f"{detail}, which {why}", note=note)
    return None


def _over_by_sharing(cycle: Cycle, job: Job) -> Verdict | None:
    if (found := cycle.excess_by_sharing(job, next_batch(cycle.state, job))) is None:
        return None
    note = "Another pod pays for its shared claim, but it would keep those GPUs in use"
    return excess_verdict(*found).model_copy(update={"note": note})


def _budget_spent(cycle: Cycle, job: Job, leaf: QueueShares) -> Verdict | None:
    """It gives no figure of what has been spent, which would change with every second."""
    if not (leaf.is_spent and cycle.lacks_budget(job, batch := next_batch(cycle.state, job))):
        return None
    over = (queue.policy for queue in leaf.path if queue.name in cycle.tree.exhausted)
    budgets = [(policy.name, policy.budget) for policy in over if policy and policy.budget]
    renews_ms, name, budget = max(
        (period_around(budget.per, cycle.state.now_ms)[1], name, budget) for name, budget in budgets
    )
    return Verdict(
        reason="BudgetSpent",
        queue=name,
        detail=f'Queue "{name}" has spent its budget, and guarantees no GPUs to new work',
        figures=f"{gpus(budget.gpu_hours_milli)} GPU-hours a {budget.per}, "
        f"renewed on {day_of(renews_ms)} (UTC)",
        note=_why_not_preemptible(job, batch[0]),
    )


def _why_not_preemptible(job: Job, pod: PodState) -> str:
    if pod.membership.eviction_fails_owner:
        return _FAILS_OWNER
    priority, cause = job.spec.priority, "it is marked so"
    if priority >= NON_PREEMPTIBLE_PRIORITY:
        cause = f"its priority, {priority}, is {NON_PREEMPTIBLE_PRIORITY} or more"
    if job.spec.group == KAI_GROUPS:
        setting = "set spec.preemptibility: preemptible in its PodGroup"
    else:
        where = "its PodGroup" if job.spec.group else "its top owner, or the pod if it has none,"
        setting = f"label {where} with {PREEMPTIBILITY_LABEL}: preemptible"
    return f"It is non-preemptible because {cause}. {_TO_BORROW}, {setting}"


def _shortage(cycle: Cycle, job: Job, pod: PodState) -> Verdict | None:
    """For a lone pod that fits no node. It holds for all of its shape, in any queue."""
    shape = pod.shape
    if not job.spec.lone or job.spec.layout.confinement or shape.needs.claims:
        return None
    if cycle.state.catalog.reservations:
        return None
    if shape not in cycle.shortages:
        fits = fits_any_node(cycle.state, shape, cycle.later)
        cycle.shortages[shape] = (
            None if fits else NodeSearch(cycle.state, pod, cycle.later).verdict()
        )
    return cycle.shortages[shape]


def _not_ready(job: Job) -> Verdict:
    if job.is_ready:
        detail = f"Job {job.spec.title} waits to retry the failed bind of another of its pods"
        return Verdict(reason="NotReady", detail=detail)
    return _too_few(job, job.spec.layout)


def _too_few(job: Job, part: Part) -> Verdict:
    if part.children and job.needs_of(part) < len(part.children):
        subject = f'Subgroup "{part.name}" of job' if part.name else "Job"
        ready = sum(job.meets(PodSet.is_ready, child) for child in part.children)
        return Verdict(
            reason="NotReady",
            detail=f"{subject} {job.spec.title} has fewer complete subgroups than its minSubGroup",
            figures=f"{ready} of {job.needs_of(part)}",
        )
    if part.children:
        return _too_few(job, next(c for c in part.children if not job.meets(PodSet.is_ready, c)))
    short = job.sets[part.name]
    subject = f'Subgroup "{short.name}" of job' if short.name else "Job"
    present = len(short.placed) + len(short.pending) + short.succeeded
    gated = f", and {short.gated} more gated" if short.gated else ""
    return Verdict(
        reason="NotReady",
        detail=f"{subject} {job.spec.title} has fewer pods than its gang's minimum",
        figures=f"{present} of {short.minimum}{gated}",
    )


class _FurthestAttempt(FreeResources):
    """Remembers the attempt that got furthest."""

    def __init__(self, cycle: Cycle, batch: Batch) -> None:
        super().__init__(cycle)
        self._batch = batch
        self.placed = -1
        self.failure: tuple[PodState, Verdict] | None = None

    def place_pod(self, pod: PodState, area: Area) -> bool:
        self._cycle.effort += PLACEMENT_EFFORT
        if super().place_pod(pod, area):
            return True
        area = self._cycle.charges.narrow(area, pod)
        placed = sum(each.node is not None for each in self._batch)
        state = self._cycle.state
        if placed > self.placed and (found := NodeSearch(state, pod, self.view, area).verdict()):
            self.placed, self.failure = placed, (pod, found)
        return False


def _misfit(cycle: Cycle, job: Job, batch: Batch) -> Verdict | None:
    savepoint, furthest = cycle.trial.savepoint(), _FurthestAttempt(cycle, batch)
    placer = GangPlacer(cycle, job, furthest)
    # Where it may go anywhere, this cycle's search has failed already.
    place = placer.place_in_order if cycle.area_for(job) is ANYWHERE else placer.place
    if place(batch, ANYWHERE):
        cycle.trial.roll_back(savepoint)
        return None
    if furthest.failure is None:
        return _no_domain(cycle, job, batch, placer.unplaced_part or job.spec.layout)
    pod, found = furthest.failure
    if len(batch) == 1 and (job.spec.lone or found.causes):
        return found
    if found.reason != "PodSchedulingErrors":
        detail = f"Job {job.spec.title} waits for its pod {pod.name}: {found.detail}"
        return Verdict(reason="NotReady", detail=detail)
    return Verdict(
        reason="PodSchedulingErrors",
        detail=f"Job {job.spec.title} must start its pods together",
        figures=f"room for {furthest.placed} of {len(batch)}, and none for {pod.name}",
        causes=found.causes,
    )


def _no_domain(cycle: Cycle, job: Job, batch: Batch, part: Part) -> Verdict:
    assert part.confinement is not None
    names = {leaf.name for leaf in part.leaves()}
    pods = [pod for pod in batch if job.set_of(pod).name in names]
    levels, depth = part.confinement.levels, part.confinement.required_depth
    labels = cycle.state.columns.facts.labels
    subject = f'subgroup "{part.name}" of job' if part.name else "job"
    subject += f" {job.spec.title}"
    # A node that lacks the label of any level is outside the topology.
    labelled = [
        Check("Other", f"without the topology label {key}", labels.domains(key).labelled)
        for key in levels
    ]
    for key, check in zip(levels, labelled, strict=True):
        if labels.present.any() and not check.passes.any():
            detail = f"No node has the label {key}, which the topology of {subject} needs"
            return Verdict(reason="PodSchedulingErrors", detail=detail)
    joined = "that it is already in " if job.is_placed else ""
    examples = {pod.shape: pod for pod in pods}.values()
    searches = [NodeSearch(cycle.state, pod, cycle.later) for pod in examples]
    hardest = min(searches, key=lambda search: len(search.feasible_rows()))
    rest = f"in a domain {'that it is not in, or one ' if joined else ''}without room for all"
    return Verdict(
        reason="PodSchedulingErrors",
        detail=f"No topology domain of {levels[depth - 1]} {joined}has room for {subject}",
        figures=f"{len(pods)} pods must share one" if len(pods) > 1 else None,
        causes=hardest.causes(labelled, [Check("Other", rest, np.zeros_like(labels.present))]),
    )


def _stuck_note(cycle: Cycle, waiting: PodState) -> str | None:
    """Names the first that has what the pod needs, on a node that the pod could use."""
    for pod in cycle.stuck:
        node = cycle.trial.placement_of(pod).node
        admitted = cycle.state.columns.admission(waiting.shape).passes
        if admitted[node.row] and pod.shape.wants_gpus >= waiting.shape.wants_gpus:
            return (
                f"Pod {pod.key} on {node.name} is still terminating long after its deadline, "
                "so its resources are not counted on"
            )
    return None
