"""Changes to a job's standing: its queue, that queue's limits and quotas, and its priority."""

from collections.abc import Iterator
from typing import Literal

from headrace.core.ledger.amounts import RESOURCES, Amounts, plus, total
from headrace.core.messages import gpus, queue_amount
from headrace.core.projections.grouping import SYSTEM_CLASS_PREFIX
from headrace.core.projections.queue_shares import QueueShares, allowances
from headrace.history.explain.edits import Case, Edit, Ladder
from headrace_schemas.queues import Allowance, Queue

MAX_PRIORITY_CLASSES = 2

_NO_ROOM = ("PodSchedulingErrors", "HeldForAnother")


def queue_edits(case: Case) -> Iterator[Ladder]:
    if case.reason == "QueueDoesNotExist":
        yield [_new_queue(case)]
    if case.leaf is None:
        return
    priced_out = any(cause.constraint == "GpuPrice" for cause in case.causes)
    if case.reason == "OverLimit" or priced_out:
        yield _raised(case, case.leaf, "limit")
    if case.reason in ("NonPreemptibleOverQuota", *_NO_ROOM):
        yield _raised(case, case.leaf, "quota")
    if case.reason == "NonPreemptibleOverQuota":
        yield [case.with_wishes("preemptible", "Make the job preemptible", preemptible=True)]
    if case.reason in ("OverLimit", *_NO_ROOM):
        yield _higher_priorities(case)


def _new_queue(case: Case) -> Edit:
    name, gpu_milli = case.job.spec.queue, case.wanted[0]
    plenty = Allowance(quota=-1, limit=-1, weight_milli=1000)
    gpu = plenty.model_copy(update={"quota": gpu_milli})
    queue = Queue(name=name, uid=name, gpu=gpu, cpu=plenty, memory=plenty)
    message = f'Create queue "{name}" with a gpu quota of {gpus(gpu_milli)} and no limits'
    return Edit.of("create_queue", message, queue)


def _raised(case: Case, leaf: QueueShares, field: Literal["limit", "quota"]) -> Ladder:
    """By what the job needs, and then by enough for the jobs ahead of it too."""
    job = case.job
    lines = (
        line
        for line in case.state.job_index.job_classes.values()
        if line[0].spec.queue == leaf.name
    )
    in_turn = (each for line in lines for each in line if each.order() <= job.order())
    everybody = total(plus(each.request, each.allocated, -1) for each in in_turn)
    edits = (_raise(case, leaf, field, wanted) for wanted in (case.wanted, everybody))
    return [edit for edit in edits if edit.objects]


def _raise(case: Case, leaf: QueueShares, field: str, wanted: Amounts) -> Edit:
    queues, phrases = [], []
    for shares in leaf.path:
        firm = field == "quota" and case.reason == "NonPreemptibleOverQuota"
        needed = plus(shares.non_preemptible if firm else shares.allocated, wanted)
        bounds = shares.limit if field == "limit" else shares.deserved
        raised = {}
        for index, allowance in enumerate(allowances(shares.queue)):
            # Work with GPUs is judged by the GPU quota alone.
            counts = field == "limit" or index == 0 or not case.wanted[0]
            if counts and case.wanted[index] and needed[index] > bounds[index]:
                resource = RESOURCES[index]
                raised[resource] = allowance.model_copy(update={field: needed[index]})
                old, new = (queue_amount(resource, each[index]) for each in (bounds, needed))
                phrases.append(
                    f'the {resource} {field} of queue "{shares.name}" from {old} to {new}'
                )
        if raised:
            queues.append(shares.queue.model_copy(update=raised))
    return Edit.of(f"raise_{field}", f"Raise {', and '.join(phrases)}", *queues)


def _higher_priorities(case: Case) -> Ladder:
    """Those that would outrank something that runs in its queue."""
    spec = case.job.spec
    running = case.state.job_index.preemptible.get(spec.queue, {}).values()
    lowest = min((job.spec.priority for job in running if job is not case.job), default=None)
    if lowest is None:
        return []
    classes = sorted(
        (each.value, name)
        for name, each in case.state.catalog.priority_classes.items()
        # Kubernetes keeps these for its own pods.
        if each.value > max(lowest, spec.priority) and not name.startswith(SYSTEM_CLASS_PREFIX)
    )
    known = case.state.catalog.priority_classes
    return [case.with_priority(known[name]) for _, name in classes[:MAX_PRIORITY_CLASSES]]
