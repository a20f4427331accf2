"""Limits and quotas: whether a queue may have more, wherever it would go."""

from typing import NamedTuple

from headrace.core.amounts import NOTHING, RESOURCES, UNLIMITED, Amounts
from headrace.core.queues.shares import QueueShares, allowances
from headrace.core.verdicts import queue_amount
from headrace_schemas.decisions import Verdict

_NO_LIMITS = (UNLIMITED,) * len(RESOURCES)


class Excess(NamedTuple):
    queue: QueueShares
    resource: int
    of_quota: bool


def within_share(job: Amounts, allocated: Amounts, share: Amounts) -> bool:
    """Work with GPUs is judged by GPUs alone, and other work by CPU and memory."""
    if job[0]:
        return allocated[0] <= share[0]
    return allocated[1] <= share[1] and allocated[2] <= share[2]


def over_limit(leaf: QueueShares, wanted: Amounts, extra: Amounts = NOTHING) -> Excess | None:
    """Only the resources that are `wanted` count. `extra` is what is not allocated yet."""
    for queue in leaf.path:
        if queue.limit == _NO_LIMITS:
            continue
        for resource, amount in enumerate(wanted):
            if amount and queue.allocated[resource] + extra[resource] > queue.limit[resource]:
                return Excess(queue, resource, of_quota=False)
    return None


def over_quota(leaf: QueueShares, wanted: Amounts, extra: Amounts = NOTHING) -> Excess | None:
    """Work that cannot be evicted has to stay within what is guaranteed: of GPUs, if it has any."""
    for queue in leaf.path:
        for resource, amount in enumerate(wanted[:1] if wanted[0] else wanted):
            used = queue.non_preemptible[resource] + extra[resource]
            if amount and used > queue.deserved[resource]:
                return Excess(queue, resource, of_quota=True)
    return None


def gpu_headroom(leaf: QueueShares, preemptible: bool) -> int:
    """Negative if the queue has too much already."""
    rooms = [queue.limit[0] - queue.allocated[0] for queue in leaf.path]
    if not preemptible:
        rooms += (queue.deserved[0] - queue.non_preemptible[0] for queue in leaf.path)
    return min(rooms)


def excess(
    leaf: QueueShares, wanted: Amounts, preemptible: bool, extra: Amounts | None = None
) -> Excess | None:
    """`extra` is the part of `wanted` that is not allocated yet, and by default all of it."""
    extra = wanted if extra is None else extra
    found = over_limit(leaf, wanted, extra)
    return found or (None if preemptible else over_quota(leaf, wanted, extra))


def excess_verdict(found: Excess, wanted: Amounts) -> Verdict:
    queue, index = found.queue, found.resource
    resource = RESOURCES[index]
    used, bound = (
        (queue.non_preemptible, queue.deserved)
        if found.of_quota
        else (queue.allocated, queue.limit)
    )
    needed, used_text, bound_text = (
        queue_amount(resource, a[index]) for a in (wanted, used, bound)
    )
    if found.of_quota:
        return Verdict(
            reason="NonPreemptibleOverQuota",
            queue=queue.name,
            detail=f'Non-preemptible work would pass the {resource} quota of queue "{queue.name}"',
            figures=f"{needed} needed, {used_text} non-preemptible in use, quota {bound_text}",
        )
    detail = f'It would pass the {resource} limit of queue "{queue.name}"'
    if allowances(queue.queue)[index].limit is None:
        detail += f", which has no resources.{resource} with a quota or a limit, and so allows 0"
    figures = f"{needed} needed, {used_text} allocated, limit {bound_text}"
    return Verdict(reason="OverLimit", detail=detail, figures=figures, queue=queue.name)
