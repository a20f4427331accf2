"""Why a job that the cycle has left waiting has no place."""

from headrace.core.actions.cycle import Cycle
from headrace.core.actions.effort import SEAT_EFFORT
from headrace.core.actions.gangs import FreeRoom, GangPlacer
from headrace.core.actions.starvation import Fence
from headrace.core.jobs.batches import Batch
from headrace.core.jobs.job import Job
from headrace.core.jobs.spec import Part
from headrace.core.placement.search import ANYWHERE, Area, Search, blocker, has_room_anywhere
from headrace.core.pods import PodState
from headrace.core.queues.capacity import excess, excess_verdict
from headrace_schemas.decisions import Verdict

_FAILS_OWNER = (
    "It is non-preemptible because an eviction would fail its owner. If that can bear one, "
    'annotate the pod with cluster-autoscaler.kubernetes.io/safe-to-evict: "true"'
)


def own_verdict(cycle: Cycle, job: Job, pod: PodState) -> Verdict | None:
    """A reason that lies in this one pod, whatever becomes of the rest of its job."""
    if pod.setback and pod.backing_off(cycle.state.now_ms):
        cycle.wake_at(pod.setback.retry_ms)
        detail = f"Binding to {pod.setback.node} failed: {pod.setback.cause}"
        return Verdict(reason="BindFailed", detail=detail)
    if job.strays and job.set_of(pod) is job.strays:
        named = f'"{pod.subgroup}", which is not one' if pod.subgroup else "none"
        detail = (
            f"Job {job.spec.title} needs each pod in a leaf subgroup, and this one names {named}"
        )
        return Verdict(reason="InvalidGroup", detail=detail)
    return blocker(cycle.state, pod)


def job_verdict(cycle: Cycle, fence: Fence | None, job: Job) -> Verdict | None:
    """None if room has opened since its turn, so that the next cycle will place it."""
    spec, leaf = job.spec, cycle.tree.leaf(job.spec.queue)
    if found := spec.problem or cycle.refusals.get(spec.id):
        return found
    if leaf is None:
        return cycle.tree.refusal(spec.queue)
    batch = cycle.batch_of(job)
    if not batch:
        return None if cycle.awaits_owner(job) else _not_ready(job)
    wanted = cycle.prices.least_cost(batch)
    if over := excess(leaf, wanted, spec.preemptible):
        note = _FAILS_OWNER if over.of_quota and batch[0].membership.eviction_fails_owner else None
        return excess_verdict(over, wanted).model_copy(update={"note": note})
    if found := _shortage(cycle, job, batch[0]) or _misfit(cycle, job, batch):
        return found
    if fence and fence.outside(job) is not ANYWHERE:
        detail = f"The room that it would fit is kept for job {fence.job.spec.title}"
        return Verdict(reason="HeldForAnother", detail=f"{detail}, which has waited longer")
    return None


def _shortage(cycle: Cycle, job: Job, pod: PodState) -> Verdict | None:
    """For a lone pod that no node has room for. It holds for all of its shape, in any queue."""
    shape = pod.shape
    if not job.spec.lone or job.spec.layout.confinement or shape.needs.claims:
        return None
    if shape not in cycle.shortages:
        fits = has_room_anywhere(cycle.state, shape, cycle.later)
        cycle.shortages[shape] = None if fits else Search(cycle.state, pod, cycle.later).verdict()
    return cycle.shortages[shape]


def _not_ready(job: Job) -> Verdict:
    short = next((pods for pods in job.sets.values() if not pods.ready), None)
    if short is None:
        detail = f"Job {job.spec.title} waits to retry the failed bind of another of its pods"
        return Verdict(reason="NotReady", detail=detail)
    subject = f'Subgroup "{short.name}" of job' if short.name else "Job"
    present = len(short.placed) + len(short.pending) + short.succeeded
    gated = f", and {short.gated} more gated" if short.gated else ""
    return Verdict(
        reason="NotReady",
        detail=f"{subject} {job.spec.title} has fewer pods than its gang's minimum",
        figures=f"{present} of {short.minimum}{gated}",
    )


class _Witness(FreeRoom):
    """Remembers the attempt that got furthest."""

    def __init__(self, cycle: Cycle, batch: Batch) -> None:
        super().__init__(cycle)
        self._state, self._batch = cycle.state, batch
        self.placed = -1
        self.failure: tuple[PodState, Verdict] | None = None

    def seat(self, pod: PodState, area: Area) -> bool:
        self._cycle.effort += SEAT_EFFORT
        if super().seat(pod, area):
            return True
        area = self._cycle.prices.narrow(area, pod)
        placed = sum(each.node is not None for each in self._batch)
        if placed > self.placed and (found := Search(self._state, pod, self.view, area).verdict()):
            self.placed, self.failure = placed, (pod, found)
        return False


def _misfit(cycle: Cycle, job: Job, batch: Batch) -> Verdict | None:
    savepoint, witness = cycle.trial.savepoint(), _Witness(cycle, batch)
    placer = GangPlacer(cycle, job, witness)
    if placer.place(batch, ANYWHERE):
        cycle.trial.roll_back(savepoint)
        return None
    if witness.failure is None:
        return _no_domain(cycle, job, batch, placer.unplaced_part or job.spec.layout)
    pod, found = witness.failure
    if len(batch) == 1 and (job.spec.lone or found.causes):
        return found
    if found.reason != "PodSchedulingErrors":
        detail = f"Job {job.spec.title} waits for its pod {pod.name}: {found.detail}"
        return Verdict(reason="NotReady", detail=detail)
    return Verdict(
        reason="PodSchedulingErrors",
        detail=f"Job {job.spec.title} must start its pods together",
        figures=f"room for {witness.placed} of {len(batch)}, and none for {pod.name}",
        causes=found.causes,
    )


def _no_domain(cycle: Cycle, job: Job, batch: Batch, part: Part) -> Verdict:
    assert part.confinement is not None
    names = {leaf.name for leaf in part.leaves()}
    pods = [pod for pod in batch if job.set_of(pod).name in names]
    level = part.confinement.levels[part.confinement.required_depth - 1]
    subject = f'subgroup "{part.name}" of job' if part.name else "job"
    joined = "that it is already in " if job.is_placed else ""
    alone = Search(cycle.state, pods[0], cycle.later).verdict()
    return Verdict(
        reason="PodSchedulingErrors",
        detail=f"No topology domain of {level} {joined}has room for {subject} {job.spec.title}",
        figures=f"{len(pods)} pods must share one",
        causes=alone.causes if alone else (),
    )
