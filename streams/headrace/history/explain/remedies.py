"""Changes to try for a pending pod: to its requests, its constraints, its gang or the nodes."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from headrace.core.engine.placement.node_resources import slots
from headrace.core.engine.placement.reservations import open_nodes
from headrace.core.ledger.nodes import View
from headrace.core.message_texts import gpus, quantity
from headrace.core.projections.queue_info import gpu_headroom
from headrace.history.explain.edits import Degrees, Edit, PendingJob, with_wishes
from headrace.history.explain.instructions import (
    GROUPS_WITH_MIN_MEMBER,
    collection_of,
    patch,
    title,
    uncordon,
)
from headrace.history.explain.timeline import some_of
from headrace.kube.objects.time_limits import TIME_LIMIT_ANNOTATION
from headrace.simulation.claims import template_specs, with_new_claims
from headrace.simulation.objects import described, unplaced
from headrace_schemas.decisions import Cause, Constraint
from headrace_schemas.devices import WHOLE_CARD_MILLI, ContainerGpus
from headrace_schemas.objects import AnyObject, Needs, Node
from headrace_schemas.rules import NodeRules, Toleration

MAX_NEW_NODES = 64
MAX_NEW_PODS = 1024
# A time limit that is offered still ends in time this much later.
TIME_TO_ACT_MS = 10 * 60_000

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


def pod_edits(pending: PendingJob) -> Iterator[Degrees]:
    if pending.reason == "Gated":
        message, in_place = "Remove the scheduling gates", {"spec": {"schedulingGates": None}}
        yield pending.with_needs("drop_gates", message, _setting(gates=None), in_place)
    if pending.leaf and pending.reason in ("OverLimit", "NonPreemptibleOverQuota"):
        each = gpu_headroom(pending.leaf, pending.job.spec.preemptible) // len(pending.batch)
        yield _smaller(pending, Cause(constraint="Gpus", nodes=0, most_free=each))
    for cause in pending.causes:
        yield _smaller(pending, cause) if cause.most_free is not None else _relaxed(pending, cause)
    if pending.reason == "NotReady":
        yield missing_pods(pending)
    if pending.reason in ("NotReady", "PodSchedulingErrors"):
        yield _lower_minimum(pending)
    if pending.reason == "PodSchedulingErrors":
        yield _without_topology(pending)
        if pending.state.catalog.reservations:
            yield from _before_reservation(pending)
        yield _more_nodes(pending)


def _setting(**fields: object) -> partial[Needs]:
    return partial(Needs.model_copy, update=fields)


def _relaxed(pending: PendingJob, cause: Cause) -> Degrees:
    subject = cause.subject
    if cause.constraint == "Taint" and subject:
        pair, _, effect = subject.rpartition(":")
        key, _, value = pair.partition("=")
        toleration = {"key": key, "effect": effect} | ({"value": value} if value else {})
        change = partial(_tolerating, Toleration.model_validate(toleration))
        # Admission gives every pod two tolerations, so the list is there.
        in_place: list[object] = [{"op": "add", "path": "/spec/tolerations/-", "value": toleration}]
        return pending.with_needs("tolerate", f"Tolerate the taint {subject}", change, in_place)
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
        command = uncordon([node.name for node in cordoned])
        return [Edit.of("uncordon", message, *map(_uncordoned, cordoned), command=command)]
    if cause.constraint in _DROPPABLE:
        name, field, update = _DROPPABLE[cause.constraint]
        return pending.with_needs(
            "drop_constraint", f"Drop the {name}", partial(_amended, field, update)
        )
    return []


def _amended(field: str, update: dict[str, object], needs: Needs) -> Needs:
    part = getattr(needs, field)
    return needs.model_copy(update={field: part and part.model_copy(update=update)})


def _tolerating(toleration: Toleration, needs: Needs) -> Needs:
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


def _before_reservation(pending: PendingJob) -> Iterator[Degrees]:
    """The two ways onto nodes that it fits, and that will be reserved for others."""
    state, pod = pending.state, pending.pod
    fitting = slots(state.columns, pod.shape, pending.cycle.later) > 0
    closed = fitting & ~open_nodes(state, [pod])
    from_ms = state.reservations.closures(pending.job.spec.queue).from_ms
    if (left_ms := int(from_ms.max(where=closed, initial=0)) - state.now_ms) <= 0:
        return
    minutes = (left_ms - TIME_TO_ACT_MS) // 60_000
    if minutes > 0 and (holder := pending.holders.for_setting("time_limit_ms")):
        annotation = {"metadata": {"annotations": {TIME_LIMIT_ANNOTATION: f"{minutes}m"}}}
        command = patch(collection_of(holder), [holder.name], annotation, holder.namespace)
        message = f"If it needs no more, declare a time limit of {minutes}m on {title(holder)}"
        limited = with_wishes(holder, time_limit_ms=minutes * 60_000)
        yield [Edit.of("time_limit", message, limited, command=command)]
    purpose = "so that it may run until the Reservation starts"
    yield pending.with_setting("preemptible", purpose, "preemptible", True, "preemptible")


def _without_topology(pending: PendingJob) -> Degrees:
    holders = pending.holders.saying("topology")
    if not (holders and pending.job.spec.layout.confinement):
        return []
    how = f"Remove it from {' and from '.join(map(title, holders))}"
    if pending.pod in holders:
        how = pending.holders.for_pod_spec().how
        holders = [*holders[:-1], *pending.pods]
    edited = (with_wishes(each, topology=None) for each in holders)
    return [Edit.of("drop_constraint", "Drop the topology rule", *edited, how=how)]


def missing_pods(pending: PendingJob) -> Degrees:
    """Those that its gang lacks, each like the last of its subgroup, or else like this one."""
    job, count, pods = pending.job, 0, list[AnyObject]()
    claims: list[AnyObject] = []
    for each in job.needed_sets():
        present = len(each.pending) + len(each.placed) + each.succeeded + each.gated
        count += (lacking := max(0, each.minimum - present))
        like = each.pending[-1] if each.pending else pending.pod
        subgroup = each.name or like.membership.subgroup
        membership = like.membership.model_copy(update={"subgroup": subgroup, "leader": False})
        for _ in range(min(lacking, MAX_NEW_PODS - len(pods))):
            name = f"{like.name}-new-{len(pods) + 1}"
            pod = unplaced(described(like), name=name, uid=name, membership=membership)
            pod, own = with_new_claims(pod, template_specs(pending.state, pod))
            pods.append(pod)
            claims += own
    if not count:
        return []
    message = f"Create the {count} pod{'s' * (count > 1)} that its gang lacks"
    workload, how = pending.holders.workload, None
    if workload:
        how = (
            f"{title(workload)} has to make {'them' if count > 1 else 'it'}: check how many it "
            "runs at once, and look in its Events for a ResourceQuota or a webhook that refuses"
        )
    return [Edit.of("add_pods", message, *claims, *pods, how=how)]


def _lower_minimum(pending: PendingJob) -> Degrees:
    group, shape = pending.holders.group, pending.pod.shape
    if group is None or group.subgroups or group.source not in GROUPS_WITH_MIN_MEMBER:
        return []
    fitting = int(slots(pending.state.columns, shape, pending.cycle.later).sum())
    minimum = len(list(pending.job.placed())) + min(fitting, len(pending.pods))
    if not 0 < minimum < group.min_member:
        return []
    message = f"Lower the gang's minimum from {group.min_member} to {minimum}"
    command = patch(group.source, [group.name], {"spec": {"minMember": minimum}}, group.namespace)
    lowered = group.model_copy(update={"min_member": minimum})
    return [Edit.of("lower_minimum", message, lowered, command=command)]


def _more_nodes(pending: PendingJob) -> Degrees:
    """Like the node that holds the most such pods: one, enough for the gang, or for all ahead."""
    state = pending.state
    each = slots(state.columns, pending.pod.shape, View.EMPTY)
    row = np.lexsort((state.columns.facts.name_rank, -each))[0]
    node = state.allocations.rows[row].object
    if node is None or not each[row]:
        return []
    counts = {1, -(-len(pending.batch) // int(each[row]))}
    if gpu_milli := state.allocations.rows[row].capacity.gpu:
        asked = sum(job.request.gpu - job.allocated.gpu for job in pending.ahead)
        if max(counts) < (for_all := -(-asked // gpu_milli)) <= MAX_NEW_NODES:
            counts.add(for_all)
    names = [f"{node.name}-new-{n + 1}" for n in range(max(counts))]
    copies = [
        node.model_copy(update={"name": name, "labels": node.labels | {HOSTNAME: name}})
        for name in names
    ]
    csi_node = state.catalog.csi_nodes.get(node.name)
    limits = [csi_node.model_copy(update={"name": name}) for name in names] if csi_node else []
    own = [s for s in state.catalog.collections["ResourceSlice"].values() if s.node == node.name]
    slices = [
        each.model_copy(
            update={"name": f"{each.name}/{name}", "node": name, "pool": f"{each.pool}/{name}"}
        )
        for name in names
        for each in own
    ]
    return [
        Edit.of(
            "add_nodes",
            f"Add {count} node{'s' * (count > 1)} like {node.name}",
            *copies[:count],
            *limits[:count],
            *slices[: count * len(own)],
        )
        for count in sorted(counts)
    ]
