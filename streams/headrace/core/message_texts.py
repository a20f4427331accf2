"""Pending reasons and evictions in words. The log keeps codes and figures, so these may change."""

from collections.abc import Iterable, Mapping

from headrace_schemas.decisions import Action, Cause, Constraint, Evict, Verdict, VictimRule
from headrace_schemas.devices import WHOLE_CARD_MILLI, Geometry, MigInstance
from headrace_schemas.reservations import Reservation

_PHRASES: dict[Constraint, str] = {
    "Unreadable": "could not be read",
    "NodePool": "in another node pool",
    "Cordoned": "cordoned (unschedulable)",
    "NotReady": "not ready",
    "Taint": "with the untolerated taint {}",
    "NodeSelector": "not matching the node selector on {}",
    "NodeAffinity": "not matching the required node affinity",
    "Topology": "outside the job's domain of {}",
    "GpuProblem": "whose GPUs could not be read",
    "GpuUnreserved": "where a shared card has lost its reservation pod",
    "GpuDialect": "{}",
    "GpuPrice": "whose GPUs would take its queue past its limit or quota",
    "Gpus": "with insufficient GPUs",
    "GpuFault": "with too few healthy cards",
    "GpuFilter": "with too few cards of a model, UUID or mode that it accepts",
    "GpuSlots": "with insufficient free slots on their cards",
    "GpuMemory": "with insufficient GPU memory",
    "GpuCores": "with insufficient GPU cores",
    "GpuExclusive": "with no idle card, which it needs to itself",
    "GpuNuma": "without enough cards on one NUMA node",
    "GpuAgentChoice": "whose agent would give it a card that is promised to another pod",
    "MigGeometry": "where no MIG geometry adds {} beside the slices that are in use or promised",
    "MpsMemory": "with insufficient GPU memory beside the {} MiB reserved for the MPS server",
    "Partitioning": "whose GPUs cannot be partitioned anew for now",
    "ReservationSlot": "with too few pod slots for it and the reservation pods of shared cards",
    "Devices": "with too few free devices for {}",
    "Resource": "with insufficient {}",
    "HostPort": "with host port {} in use",
    "VolumeAffinity": "outside the node affinity of the volume of claim {}",
    "VolumeSupply": "with no volume to bind or provision for claim {}",
    "StorageCapacity": "with insufficient storage capacity for claim {}",
    "DiskConflict": "where another pod uses the disk {}",
    "AttachLimit": "with insufficient volume attachments of {}",
    "TopologySpread": "breaking the topology spread constraint over {}",
    "PodAffinity": "not matching the pod affinity over {}",
    "PodAntiAffinity": "breaking the pod anti-affinity over {}",
    "OthersAntiAffinity": "barred by other pods' anti-affinity over {}",
    "Other": "{}",
}
_WITHOUT_SUBJECT = {
    "Taint": "with other untolerated taints",
    # A large job's nodes are kept from others as a job is kept within its domain.
    "Topology": "set aside for a job that is ahead of it",
}
_WITH_SUBJECT = {
    "GpuFault": "with too few healthy cards, as some are {}",
    "GpuMemory": "with no room for a MIG {} of enough GPU memory",
}
# By what the pod asks for.
_DIALECT_PHRASES = {
    "hami": "without HAMi",
    "tke": "without TKE's gpu-manager",
    "fraction": "without plain whole cards to take a fraction of",
    "whole": "that offer no nvidia.com/gpu",
    "mixed": "whose agent's cards cannot be had together with other GPUs",
    "several": "that give a container at most one MPS replica",
    "memory": "whose cards' memory is not known (label nvidia.com/gpu.memory)",
}
_EVICTIONS: dict[Action, str] = {
    "consolidate": "Evicted to make room for job {job}, and to restart from nothing",
    "reclaim": 'Reclaimed for job {job}, since queue "{queue}" is below its share',
    "preempt": "Preempted by job {job}, of priority {priority}",
    "evict_stale": "Evicted because job {job} has stayed below its minimum of pods",
}
# A level 1 log folds to the same commands in every release.
_EVICTIONS_AT_LEVEL_1: dict[Action, str] = {
    **_EVICTIONS,
    "consolidate": "Moved to make room for job {job}",
}
_BY_VICTIM_RULE: dict[VictimRule, str] = {
    "consolidate": _EVICTIONS["consolidate"],
    "preempt": _EVICTIONS["preempt"],
    "backfill": "Evicted for job {job}, since it ran on nodes that were set aside for that job",
    "time_limit": "Evicted for job {job}, which it delayed by overrunning its time limit",
    "negative_priority": "Preempted by job {job}, since its own priority is negative",
    "stale_gang": "Evicted for job {job}, since its own gang has stayed below its minimum of pods",
}
# How the cause begins of a bind that was withdrawn for another pod's sake.
GANG_CANNOT_START = "its gang cannot start without"
_BINARY_UNITS = ("", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei")


def same_cause(old: Verdict, new: Verdict) -> bool:
    """Whether two pending reasons differ in their figures at most."""
    before, after = ([(c.constraint, c.subject) for c in each.causes] for each in (old, new))
    return (old.reason, old.detail, old.queue, before) == (new.reason, new.detail, new.queue, after)


def wording(verdict: Verdict) -> str:
    lead = ": ".join(filter(None, (verdict.detail, verdict.figures)))
    nodes = None
    if verdict.causes:
        total = sum(cause.nodes for cause in verdict.causes)
        counts = (f"{cause.nodes} {cause_wording(cause)}" for cause in verdict.causes)
        nodes = f"0/{total} nodes fit: " + "; ".join(counts)
    parts = (lead, nodes, verdict.note) if lead or nodes else ("The cluster has no nodes",)
    text = ". ".join(filter(None, parts))
    if verdict.queue and verdict.reason in ("PodSchedulingErrors", "HeldForAnother"):
        text += f'. Pods ahead of it will use up the limit or quota of queue "{verdict.queue}"'
    return text


def eviction_wording(action: Action, step: Evict, gainer: Mapping[str, object], level: int) -> str:
    """`gainer` has the `job`, `queue` and `priority` that it is for, if that job is still there."""
    if step.reservation:
        return f"Evicted because Reservation {step.reservation} has started"
    text, move_to = "Evicted", step.move_to
    by_action = _EVICTIONS if level >= 2 else _EVICTIONS_AT_LEVEL_1
    if gainer and (form := _BY_VICTIM_RULE[step.rule] if step.rule else by_action.get(action)):
        text = form.format_map(gainer)
    return f"{text}. Its replacement is nominated to {move_to.node}" if move_to else text


def reservation_title(reservation: Reservation) -> str:
    return f"Reservation {reservation.name}{'' if reservation.queues else ' (maintenance)'}"


def yield_wording(names: Iterable[str], reservations: Mapping[str, Reservation]) -> str | None:
    """What a pod that yields to these is told beforehand. None if all have been deleted."""
    found = (each for each in map(reservations.get, names) if each and not each.problem)
    if (first := min(found, key=lambda each: each.start_ms, default=None)) is None:
        return None
    return (
        f"It was placed as a last resort, and will be evicted at {time_text(first.start_ms)}, "
        f"when {reservation_title(first)} starts"
    )


def time_text(time_ms: int) -> str:
    """RFC 3339, to the second."""
    # The core has no datetime, and a command's help must not wait for numpy to load.
    import numpy as np

    return f"{np.datetime64(time_ms // 1000, 's')}Z"


def spell_slices(geometry: Geometry) -> str:
    counts = sorted((profile_name(resource), count) for resource, count in geometry.items())
    return ", ".join(f"{count} x {profile}" for profile, count in counts) or "unpartitioned"


def spell_instances(instances: Iterable[MigInstance]) -> str:
    return ", ".join(f"{each.profile} at {each.start}" for each in instances)


def profile_name(resource: str) -> str:
    """`1g.5gb` for `nvidia.com/mig-1g.5gb`, and `10gb` for `nvidia.com/gpu-10gb`.

    Other vendors' resources keep their names.
    """
    return resource.removeprefix("nvidia.com/").removeprefix("mig-").removeprefix("gpu-")


def queue_amount(resource: str, amount: int) -> str:
    return gpus(amount) if resource == "gpu" else quantity(resource, amount)


def quantity(resource: str, amount: int) -> str:
    """Spell an amount exactly, the way that a manifest would."""
    if resource == "cpu":
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    unit = 0
    if resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-"):
        while amount and amount % 1024 == 0 and unit < len(_BINARY_UNITS) - 1:
            amount, unit = amount // 1024, unit + 1
    return f"{amount}{_BINARY_UNITS[unit]}"


def gpus(milli: int) -> str:
    whole, part = divmod(milli, WHOLE_CARD_MILLI)
    return f"{whole}.{part:03}".rstrip("0").rstrip(".")


def cause_wording(cause: Cause) -> str:
    if not cause.subject and cause.constraint in _WITHOUT_SUBJECT:
        return _WITHOUT_SUBJECT[cause.constraint]
    subject = cause.subject
    if cause.constraint == "GpuDialect":
        subject = _DIALECT_PHRASES.get(subject, f"without {subject}")
    form = _WITH_SUBJECT.get(cause.constraint) if subject else None
    phrase = (form or _PHRASES[cause.constraint]).format(subject)
    if cause.needed is None or cause.most_free is None:
        return phrase
    needed, free = (_figure(cause, amount) for amount in (cause.needed, cause.most_free))
    return f"{phrase} ({needed} needed, at most {free} free)"


def _figure(cause: Cause, amount: int) -> str:
    if cause.constraint in ("GpuMemory", "MpsMemory"):
        return f"{amount} MiB"
    if cause.constraint == "StorageCapacity":
        return quantity("ephemeral-storage", amount)
    return gpus(amount) if cause.constraint == "Gpus" else quantity(cause.subject, amount)
