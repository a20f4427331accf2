"""Changes to try for a pending pod: to its requests, its nodes, its queue or its priority."""

from collections.abc import Callable, Iterator
from functools import partial
from heapq import nsmallest
from typing import Literal, NamedTuple

import numpy as np

from headrace.core.engine.cycle_state import Cycle
from headrace.core.engine.placement.node_resources import slots
from headrace.core.engine.placement.search import NodeSearch, blocker
from headrace.core.ledger.nodes import View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import RESOURCES, Resources, plus, total
from headrace.core.message_texts import gpus, quantity, queue_amount
from headrace.core.projections.grouping import SYSTEM_CLASS_PREFIX
from headrace.core.projections.jobs import job_of
from headrace.core.projections.queue_info import QueueShares, allowances, gpu_headroom
from headrace.history.explain.model import Change
from headrace.history.explain.timeline import some_of
from headrace.simulation.objects import described
from headrace_schemas.decisions import Cause, Constraint, Verdict
from headrace_schemas.devices import WHOLE_CARD_MILLI, ContainerGpus
from headrace_schemas.groups import PodGroup, Wishes
from headrace_schemas.objects import AnyObject, Needs, Node
from headrace_schemas.queues import Allowance, PriorityClass, Queue
from headrace_schemas.rules import NodeRules, Toleration

MAX_PRIORITY_CLASSES = 2

_NO_RESOURCES = ("PodSchedulingErrors", "HeldForAnother")

HOSTNAME = "kubernetes.io/hostname"

# For each constraint, its name for people, and the field of `Needs` with the value that lifts it.
_DROPPABLE: dict[Constraint, tuple[str, str, dict[str, object]]] = {
    "NodeAffinity": ("required node affinity", "node_rules", {"affinity": None}),
    "PodAffinity": ("required pod affinity", "pod_rules", {"affinity": ()}),
    "PodAntiAffinity": ("required pod anti-affinity", "pod_rules", {"anti_affinity": ()}),
    "TopologySpread": ("topology spread constraints", "pod_rules", {"spread": ()}),
    "GpuFilter": ("filters and orders of cards", "gpus", {"rules": None}),
    "GpuNuma": ("filters and orders of cards", "gpus", {"rules": None}),
}


class Edit(NamedTuple):
    change: Change
    objects: tuple[AnyObject, ...]

    @classmethod
    def of(cls, kind: str, message: str, *objects: AnyObject) -> "Edit":
        return cls(Change(kind=kind, message=message), objects)


Degrees = list[Edit]
"""Of one change, the mildest first. Only the first that works is offered."""


class PendingJob:
    def __init__(self, cycle: Cycle, pod: PodState, verdict: Verdict) -> None:
        self.cycle, self.state, self.pod, self.reason = cycle, cycle.state, pod, verdict.reason
        job = self.job = job_of(pod)
        self.leaf = cycle.tree.leaf(job.spec.queue)
        self.pods = [p for p in job.pods.values() if p.stage == "pending" and not p.replaces]
        batch = cycle.batch_of(job)
        self.batch = batch if pod in batch else [*batch, pod]
        self.wanted = cycle.charges.least_cost(self.batch)
        self.group: PodGroup | None = self.state.catalog.collections.get(
            job.spec.group or "", {}
        ).get(job.spec.title)
        self.causes: tuple[Cause, ...] = verdict.causes
        # Nodes set aside for another job hide what bars the pod from the others.
        if self.reason == "HeldForAnother" and not blocker(self.state, pod):
            self.causes = NodeSearch(self.state, pod, cycle.later).causes()

    def with_needs(self, kind: str, message: str, change: Callable[[Needs], Needs]) -> Degrees:
        """Of all the job's pending pods. Empty if that would change none of them."""
        pods = [
            described(pod).model_copy(update={"needs": needs})
            for pod in self.pods
            if (needs := change(pod.shape.needs)) != pod.shape.needs
        ]
        each = f", in {len(pods)} pods of the job" if len(pods) > 1 else ""
        return [Edit.of(kind, message + each, *pods)] if pods else []

    def with_priority(self, priority_class: PriorityClass) -> Edit:
        name, value = priority_class.name, priority_class.value
        message = f'Use priority class "{name}" ({value})'
        if self.state.catalog.queues:
            return self.with_settings("priority", message, priority_class=name)
        pods = (described(pod).model_copy(update={"priority": value}) for pod in self.pods)
        return Edit.of("priority", message, *pods)

    def with_settings(self, kind: str, message: str, **settings: object) -> Edit:
        if self.group:
            changed = self.group.wishes.model_copy(update=settings)
            return Edit.of(kind, message, self.group.model_copy(update={"wishes": changed}))
        pods = []
        for pod in self.pods:
            changed = (pod.membership.wishes or Wishes()).model_copy(update=settings)
            membership = pod.membership.model_copy(update={"wishes": changed})
            pods.append(described(pod).model_copy(update={"membership": membership}))
        return Edit.of(kind, message, *pods)


def queue_edits(pending: PendingJob) -> Iterator[Degrees]:
    if pending.reason == "QueueDoesNotExist":
        yield [_new_queue(pending)]
    if pending.leaf is None:
        return
    too_costly = any(cause.constraint == "GpuPrice" for cause in pending.causes)
    if pending.reason == "OverLimit" or too_costly:
        yield _raised(pending, pending.leaf, "limit")
    if pending.reason in ("NonPreemptibleOverQuota", *_NO_RESOURCES):
        yield _raised(pending, pending.leaf, "quota")
    if pending.reason == "NonPreemptibleOverQuota":
        yield [pending.with_settings("preemptible", "Make the job preemptible", preemptible=True)]
    if pending.reason in ("OverLimit", *_NO_RESOURCES):
        yield _higher_priorities(pending)


def _new_queue(pending: PendingJob) -> Edit:
    name, gpu_milli = pending.job.spec.queue, pending.wanted[0]
    plenty = Allowance(quota=-1, limit=-1, weight_milli=1000)
    gpu = plenty.model_copy(update={"quota": gpu_milli})
    queue = Queue(name=name, uid=name, gpu=gpu, cpu=plenty, memory=plenty)
    message = f'Create queue "{name}" with a gpu quota of {gpus(gpu_milli)} and no limits'
    return Edit.of("create_queue", message, queue)


def _raised(pending: PendingJob, leaf: QueueShares, field: Literal["limit", "quota"]) -> Degrees:
    """By what the job needs, and then by enough for the jobs ahead of it too."""
    job = pending.job
    classes = pending.state.job_index.job_classes.values()
    in_queue = (each for jobs in classes if jobs[0].spec.queue == leaf.name for each in jobs)
    ahead = (each for each in in_queue if each.order() <= job.order())
    everybody = total(plus(each.request, each.allocated, -1) for each in ahead)
    edits = (_raise(pending, leaf, field, wanted) for wanted in (pending.wanted, everybody))
    return [edit for edit in edits if edit.objects]


def _raise(pending: PendingJob, leaf: QueueShares, field: str, wanted: Resources) -> Edit:
    queues, phrases = [], []
    for shares in leaf.path:
        firm = field == "quota" and pending.reason == "NonPreemptibleOverQuota"
        needed = plus(shares.non_preemptible if firm else shares.allocated, wanted)
        bounds = shares.limit if field == "limit" else shares.deserved
        raised = {}
        for index, allowance in enumerate(allowances(shares.queue)):
            # Work with GPUs is judged by the GPU quota alone.
            counts = field == "limit" or index == 0 or not pending.wanted[0]
            if counts and pending.wanted.basic[index] and needed.basic[index] > bounds.basic[index]:
                resource = RESOURCES[index]
                raised[resource] = allowance.model_copy(update={field: needed.basic[index]})
                old, new = (queue_amount(resource, each.basic[index]) for each in (bounds, needed))
                phrases.append(
                    f'the {resource} {field} of queue "{shares.name}" from {old} to {new}'
                )
        if raised:
            queues.append(shares.queue.model_copy(update=raised))
    return Edit.of(f"raise_{field}", f"Raise {', and '.join(phrases)}", *queues)


def _higher_priorities(pending: PendingJob) -> Degrees:
    """Those that would outrank something that runs in its queue."""
    spec = pending.job.spec
    running = pending.state.job_index.preemptible.get(spec.queue, {}).values()
    lowest = min((job.spec.priority for job in running if job is not pending.job), default=None)
    if lowest is None:
        return []
    higher = (
        each
        for each in pending.state.catalog.priority_classes.values()
        # Kubernetes keeps these for its own pods.
        if each.value > max(lowest, spec.priority) and not each.name.startswith(SYSTEM_CLASS_PREFIX)
    )
    nearest = nsmallest(MAX_PRIORITY_CLASSES, higher, key=lambda each: (each.value, each.name))
    return [pending.with_priority(each) for each in nearest]


def pod_edits(pending: PendingJob) -> Iterator[Degrees]:
    if pending.reason == "Gated":
        yield pending.with_needs("drop_gates", "Remove the scheduling gates", _setting(gates=None))
    if pending.leaf and pending.reason in ("OverLimit", "NonPreemptibleOverQuota"):
        each = gpu_headroom(pending.leaf, pending.job.spec.preemptible) // len(pending.batch)
        yield _smaller(pending, Cause(constraint="Gpus", nodes=0, most_free=each))
    for cause in pending.causes:
        yield _smaller(pending, cause) if cause.most_free is not None else _relaxed(pending, cause)
    if pending.reason in ("NotReady", "PodSchedulingErrors"):
        yield _lower_minimum(pending)
    if pending.reason == "PodSchedulingErrors":
        if pending.job.spec.layout.confinement:
            yield [
                pending.with_settings("drop_constraint", "Drop the topology rule", topology=None)
            ]
        yield _more_nodes(pending)


def _setting(**fields: object) -> partial[Needs]:
    return partial(Needs.model_copy, update=fields)


def _relaxed(pending: PendingJob, cause: Cause) -> Degrees:
    subject = cause.subject
    if cause.constraint == "Taint" and subject:
        change = partial(_tolerating, subject)
        return pending.with_needs("tolerate", f"Tolerate the taint {subject}", change)
    if cause.constraint == "NodeSelector":
        change = partial(_without_selector, subject.partition("=")[0])
        return pending.with_needs("drop_selector", f"Drop the node selector {subject}", change)
    if cause.constraint == "HostPort":
        return pending.with_needs(
            "drop_constraint", "Drop the host ports", _setting(host_ports=None)
        )
    if cause.constraint == "Cordoned":
        nodes = sorted(pending.state.nodes.items())
        cordoned = [node.object for _, node in nodes if node.object and node.object.cordoned]
        message = f"Uncordon {some_of(node.name for node in cordoned)}"
        return [Edit.of("uncordon", message, *map(_uncordoned, cordoned))]
    if cause.constraint in _DROPPABLE:
        name, field, update = _DROPPABLE[cause.constraint]
        return pending.with_needs(
            "drop_constraint", f"Drop the {name}", partial(_amended, field, update)
        )
    return []


def _amended(field: str, update: dict[str, object], needs: Needs) -> Needs:
    part = getattr(needs, field)
    return needs.model_copy(update={field: part and part.model_copy(update=update)})


def _tolerating(taint: str, needs: Needs) -> Needs:
    pair, _, effect = taint.rpartition(":")
    key, _, value = pair.partition("=")
    toleration = Toleration.model_validate({"key": key, "value": value or None, "effect": effect})
    rules = needs.node_rules or NodeRules()
    rules = rules.model_copy(update={"tolerations": (*rules.tolerations, toleration)})
    return needs.model_copy(update={"node_rules": rules})


def _without_selector(key: str, needs: Needs) -> Needs:
    selector = needs.node_rules.selector if needs.node_rules else ()
    return _amended("node_rules", {"selector": tuple(r for r in selector if r.key != key)}, needs)


def _uncordoned(node: Node) -> Node:
    taints = tuple(each for each in node.taints if each.key != "node.kubernetes.io/unschedulable")
    return node.model_copy(update={"cordoned": False, "taints": taints})


def _smaller(pending: PendingJob, cause: Cause) -> Degrees:
    """Down to the most that any of the nodes has."""
    most, asked = cause.most_free or 0, pending.pod.shape.needs.gpus
    if cause.constraint == "Resource":
        amount, change = f"{quantity(cause.subject, most)} {cause.subject}", partial(_less, cause)
    elif cause.constraint == "GpuMemory":
        amount, change = f"{most} MiB of each GPU", partial(_less_gpu, "memory_mib", most)
    elif cause.constraint == "GpuCores":
        amount, change = f"{most}% of each GPU's cores", partial(_less_gpu, "cores", most)
    elif cause.constraint == "Gpus" and asked and asked.milli < WHOLE_CARD_MILLI:
        most //= asked.count
        amount, change = f"{gpus(most)} of each GPU", partial(_less_gpu, "milli", most)
    elif cause.constraint == "Gpus":
        most //= WHOLE_CARD_MILLI
        amount, change = f"{most} GPU{'s' * (most > 1)}", partial(_less_gpu, "count", most)
    else:
        return []
    return pending.with_needs("smaller_request", f"Ask for {amount}", change) if most > 0 else []


def _less(cause: Cause, needs: Needs) -> Needs:
    resource, most = cause.subject, cause.most_free or 0
    if needs.requests.get(resource, 0) <= most:
        return needs
    slices = needs.slices and tuple(
        each.model_copy(update={"count": most}) if each.resource == resource else each
        for each in needs.slices
    )
    return needs.model_copy(
        update={"requests": needs.requests | {resource: most}, "slices": slices}
    )


def _less_gpu(field: str, most: int, needs: Needs) -> Needs:
    if (asked := needs.gpus) is None:
        return needs
    update: dict[str, object] = {field: most} if (getattr(asked, field, 0) or 0) > most else {}
    if asked.containers and field in ContainerGpus.model_fields:
        # A container with no `memory_mib` asks for a percentage.
        update["containers"] = tuple(
            each
            if (own := getattr(each, field)) is not None and own <= most
            else each.model_copy(update={field: most})
            for each in asked.containers
        )
    return _amended("gpus", update, needs)


def _lower_minimum(pending: PendingJob) -> Degrees:
    group, shape = pending.group, pending.pod.shape
    if group is None or group.subgroups:
        return []
    fitting = int(slots(pending.state.columns, shape, pending.cycle.later).sum())
    minimum = len(list(pending.job.placed())) + min(fitting, len(pending.pods))
    if not 0 < minimum < group.min_member:
        return []
    message = f"Lower the gang's minimum from {group.min_member} to {minimum}"
    return [Edit.of("lower_minimum", message, group.model_copy(update={"min_member": minimum}))]


def _more_nodes(pending: PendingJob) -> Degrees:
    """Like the node that would hold the most such pods: one, or enough for the whole gang."""
    state = pending.state
    each = slots(state.columns, pending.pod.shape, View.EMPTY)
    row = np.lexsort((state.columns.facts.name_rank, -each))[0]
    node = state.allocations.rows[row].object
    if node is None or not each[row]:
        return []
    names = [f"{node.name}-new-{n + 1}" for n in range(-(-len(pending.batch) // int(each[row])))]
    copies = [
        node.model_copy(update={"name": name, "labels": node.labels | {HOSTNAME: name}})
        for name in names
    ]
    csi_node = state.catalog.csi_nodes.get(node.name)
    limits = [csi_node.model_copy(update={"name": name}) for name in names] if csi_node else []
    return [
        Edit.of(
            "add_nodes",
            f"Add {count} node{'s' * (count > 1)} like {node.name}",
            *copies[:count],
            *limits[:count],
        )
        for count in sorted({1, len(copies)})
    ]
