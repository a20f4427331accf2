"""Changes to try for a pending pod's queue, its priority and its place in line."""

from collections.abc import Iterator
from difflib import get_close_matches
from heapq import nsmallest
from typing import Literal

from headrace.core.ledger.resources import RESOURCES, Resources, plus, total
from headrace.core.message_texts import gpus, queue_amount
from headrace.core.projections.grouping import SYSTEM_CLASS_PREFIX
from headrace.core.projections.queue_info import QueueShares, allowances
from headrace.core.table_rows import job_key
from headrace.history.explain.edits import Degrees, Edit, PendingJob
from headrace.history.explain.instructions import QUEUES, create, in_turn, patch
from headrace.history.explain.policy_remedies import policy_edits
from headrace.kube.objects.queues import BYTES_PER_MEGABYTE
from headrace.simulation.objects import described, gpu_queue
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.queues import PriorityClass, Queue
from headrace_schemas.reservations import NextJob

MAX_PRIORITY_CLASSES = 2
MAX_OTHER_QUEUES = 3

_NO_RESOURCES = ("PodSchedulingErrors", "HeldForAnother")


def queue_edits(pending: PendingJob) -> Iterator[Degrees]:
    if pending.reason in ("QueueDoesNotExist", "InvalidQueue"):
        yield from for_unusable_queue(pending)
    yield from policy_edits(pending)
    if pending.leaf is None:
        return
    too_costly = any(cause.constraint == "GpuPrice" for cause in pending.causes)
    if pending.reason == "OverLimit" or too_costly:
        yield _raised(pending, pending.leaf, "limit")
    if pending.reason in ("NonPreemptibleOverQuota", *_NO_RESOURCES):
        yield _raised(pending, pending.leaf, "quota")
    if pending.reason in ("NonPreemptibleOverQuota", "BudgetSpent"):
        purpose = "which lets it borrow and be evicted"
        yield pending.with_setting("preemptible", purpose, "preemptible", True, "preemptible")
    if pending.reason in ("OverLimit", *_NO_RESOURCES):
        running = pending.state.job_index.preemptible.get(pending.leaf.name, {}).values()
        priorities = (job.spec.priority for job in running if job is not pending.job)
        yield higher_priorities(pending, min(priorities, default=None))


def for_unusable_queue(pending: PendingJob) -> Iterator[Degrees]:
    declared, name = pending.state.catalog.queues, pending.job.spec.queue
    tree = pending.cycle.tree
    leaves = [each for each in sorted(declared) if tree.leaf(each)]
    if name not in declared:
        yield _moved(pending, get_close_matches(name, leaves, MAX_OTHER_QUEUES, 0.8))
        yield [_new_queue("queue", name, pending.wanted.gpu)]
        return
    if name in tree.queues:
        below = [q for q in leaves if tree.queues[name] in tree.queues[q].path]
        yield _moved(pending, below[:MAX_OTHER_QUEUES])
    top, seen = declared[name], set[str]()
    while top.parent in declared and top.name not in seen:
        seen.add(top.name)
        top = declared[top.parent]
    if top.parent and top.parent not in declared:
        quotas = [each.gpu.quota for each in declared.values() if each.parent == top.parent]
        yield [_new_queue("the parent queue", top.parent, -1 if -1 in quotas else sum(quotas))]
    if top.parent:
        message = f'Remove the parent "{top.parent}" from queue "{top.name}"'
        command = patch(QUEUES, [top.name], {"spec": {"parentQueue": None}})
        orphan = top.model_copy(update={"parent": None})
        yield [Edit.of("drop_parent", message, orphan, command=command)]


def _moved(pending: PendingJob, names: list[str]) -> Degrees:
    purpose = "which is a queue that runs jobs"
    edits = (pending.with_setting("change_queue", purpose, "queue", name, name) for name in names)
    return [edit for each in edits for edit in each]


def _new_queue(what: str, name: str, quota_milli: int) -> Edit:
    plenty = {"quota": -1, "limit": -1, "overQuotaWeight": 1}
    gpu = plenty | {"quota": _as_written("gpu", quota_milli)}
    spec = {"resources": {"gpu": gpu, "cpu": plenty, "memory": plenty}}
    quota = "an unlimited gpu quota" if quota_milli < 0 else f"a gpu quota of {gpus(quota_milli)}"
    return Edit.of(
        "create_queue",
        f'Create {what} "{name}" with {quota} and no limits',
        gpu_queue(name, quota_milli),
        command=create("scheduling.run.ai/v2", "Queue", name, spec),
    )


def _as_written(resource: str, amount: int) -> float:
    """A Queue has GPUs, millicores and megabytes."""
    if amount < 0 or resource == "cpu":
        return amount
    if resource == "memory":
        return -(-amount // BYTES_PER_MEGABYTE)
    whole, part = divmod(amount, WHOLE_CARD_MILLI)
    return amount / WHOLE_CARD_MILLI if part else whole


def _raised(pending: PendingJob, leaf: QueueShares, field: Literal["limit", "quota"]) -> Degrees:
    """By what the job needs, and then by enough for the jobs ahead of it too."""
    everybody = total(plus(each.request, each.allocated, -1) for each in pending.ahead)
    edits = (_raise(pending, leaf, field, wanted) for wanted in (pending.wanted, everybody))
    return [edit for edit in edits if edit.objects]


def _raise(pending: PendingJob, leaf: QueueShares, field: str, wanted: Resources) -> Edit:
    queues, phrases, commands = list[Queue](), list[str](), list[str | None]()
    for shares in leaf.path:
        firm = field == "quota" and pending.reason == "NonPreemptibleOverQuota"
        needed = plus(shares.non_preemptible if firm else shares.allocated, wanted)
        bounds = shares.limit if field == "limit" else shares.quota
        raised, written = {}, {}
        for index, allowance in enumerate(allowances(shares.queue)):
            # Work with GPUs is judged by the GPU quota alone.
            counts = field == "limit" or index == 0 or not pending.wanted[0]
            if counts and pending.wanted.basic[index] and needed.basic[index] > bounds.basic[index]:
                resource, amount = RESOURCES[index], needed.basic[index]
                raised[resource] = allowance.model_copy(update={field: amount})
                written[resource] = {field: _as_written(resource, amount)}
                old, new = (queue_amount(resource, each.basic[index]) for each in (bounds, needed))
                phrases.append(
                    f'the {resource} {field} of queue "{shares.name}" from {old} to {new}'
                )
        if raised:
            queues.append(shares.queue.model_copy(update=raised))
            commands.append(patch(QUEUES, [shares.name], {"spec": {"resources": written}}))
    message = f"Raise {', and '.join(phrases)}"
    return Edit.of(f"raise_{field}", message, *queues, command=in_turn(commands))


def higher_priorities(pending: PendingJob, than: int | None) -> Degrees:
    """The nearest classes that are above both that priority and its own."""
    if than is None:
        return []
    higher = (
        each
        for each in pending.state.catalog.priority_classes.values()
        # Kubernetes keeps these for its own pods.
        if each.value > max(than, pending.job.spec.priority)
        and not each.name.startswith(SYSTEM_CLASS_PREFIX)
    )
    nearest = nsmallest(MAX_PRIORITY_CLASSES, higher, key=lambda each: (each.value, each.name))
    return [edit for each in nearest for edit in _with_priority(pending, each)]


def _with_priority(pending: PendingJob, priority_class: PriorityClass) -> Degrees:
    name, value = priority_class.name, priority_class.value
    if pending.state.catalog.queues:
        return pending.with_setting(
            "priority", f"for priority {value}", "priority_class", name, name
        )
    # Without queues only the pod's own priority counts, which is fixed when it is made.
    pods = (described(pod).model_copy(update={"priority": value}) for pod in pending.pods)
    message = f"Run it with priorityClassName: {name}, for priority {value}"
    return [Edit.of("priority", message, *pods, how=pending.holders.for_pod_spec().how)]


def next_in_line(pending: PendingJob) -> Edit:
    job, name = job_key(pending.state, pending.job), pending.pod.name
    return Edit.of(
        "next_in_line",
        "Ask an administrator to put it next in line, which evicts nobody",
        NextJob(name=name, uid=name, created_ms=pending.state.now_ms, job=job),
        command=create("headrace.io/v1alpha1", "NextJob", name, {"job": job}),
    )
