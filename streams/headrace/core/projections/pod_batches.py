"""What a job asks for next, and what it gives up next."""

from collections.abc import Hashable, Iterator
from fractions import Fraction
from itertools import islice

from headrace.core.ledger.pods import PodState, pod_order
from headrace.core.ledger.resources import Resources, total
from headrace.core.projections.jobs import Fill, Job, PodSet

Batch = list[PodState]


def next_batch(job: Job, now_ms: int) -> Batch:
    """The pods that bring every set to its minimum, or else one more. Empty if it must wait."""
    if job.spec.problem or not job.unplaced_count:
        return []
    only = job.only_set
    if only and only.minimum == len(only.pending) == 1 and only.pending[0].backoff is None:
        return only.pending[:]
    if not job.is_ready:
        return []
    batch: Batch = []
    for pods in job.sets.values():
        if wanted := min(pods.missing, len(pods.pending)):
            taken = list(islice(_available(pods, now_ms), wanted))
            if len(taken) < wanted:
                return []
            batch += taken
    if batch:
        return batch
    for pods in sorted((s for s in job.sets.values() if s.pending), key=_fullness):
        for pod in _available(pods, now_ms):
            return [pod]
    return []


def victim_units(job: Job) -> list[tuple[Batch, Fill]]:
    """Pods above a minimum one by one, then all the rest; each with the job's fill before it."""
    if job.spec.lone:
        return [(placed, Fill.AT_MINIMUM)] if (placed := list(job.placed())) else []
    extras, core = [], []
    for pods in job.all_sets():
        in_order = sorted(pods.placed.values(), key=pod_order)
        core += in_order[: pods.minimum]
        for size, pod in enumerate(in_order[pods.minimum :], pods.minimum + 1):
            extras.append((Fraction(size, max(pods.minimum, 1)), pods.name, pod.key, pod))
    units = [([pod], Fill.ABOVE_MINIMUM) for *_, pod in sorted(extras, reverse=True)]
    return [*units, (core, min(job.fill, Fill.AT_MINIMUM))] if core else units


def signature(job: Job, batch: Batch, unique: bool) -> Hashable:
    """Equal for batches that the same cluster would treat alike, if their pods were as large."""
    spec = job.spec
    personal = (
        unique
        or job.is_placed
        or any(p.shape.needs.pod_rules or p.shape.needs.claims for p in batch)
    )
    pods = tuple((pod.subgroup, pod.shape.unsized) for pod in batch)
    return spec.queue, spec.priority, spec.preemptible, spec.layout, pods, personal and spec.id


def cost(batch: Batch) -> Resources:
    return batch[0].amounts if len(batch) == 1 else total(pod.amounts for pod in batch)


def bulk(batch: Batch) -> Resources:
    """The least room that these pods take."""
    return total(pod.shape.bulk for pod in batch)


def _available(pods: PodSet, now_ms: int) -> Iterator[PodState]:
    return (pod for pod in pods.pending if not pod.backing_off(now_ms))


def _fullness(pods: PodSet) -> tuple[Fraction, str]:
    return Fraction(len(pods.placed), max(pods.minimum, 1)), pods.name
