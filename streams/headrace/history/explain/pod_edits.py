"""Changes to what a job asks for, and to the nodes that could give it."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from headrace.core.engine.placement.resource_fit import slots
from headrace.core.ledger.nodes import View
from headrace.core.messages import gpus, quantity
from headrace.core.projections.queue_shares import gpu_headroom
from headrace.history.explain.edits import Case, Edit, Ladder
from headrace.history.explain.notes import some_of
from headrace_schemas.decisions import Cause, Constraint
from headrace_schemas.devices import WHOLE_CARD_MILLI, ContainerGpus
from headrace_schemas.objects import Needs, Node
from headrace_schemas.rules import NodeRules, Toleration

HOSTNAME = "kubernetes.io/hostname"

# For each constraint, its name for people, and the field of `Needs` with the value that lifts it.
_LIFTS: dict[Constraint, tuple[str, str, dict[str, object]]] = {
    "NodeAffinity": ("required node affinity", "node_rules", {"affinity": None}),
    "PodAffinity": ("required pod affinity", "pod_rules", {"affinity": ()}),
    "PodAntiAffinity": ("required pod anti-affinity", "pod_rules", {"anti_affinity": ()}),
    "TopologySpread": ("topology spread constraints", "pod_rules", {"spread": ()}),
    "GpuFilter": ("filters and orders of cards", "gpus", {"rules": None}),
    "GpuNuma": ("filters and orders of cards", "gpus", {"rules": None}),
}


def pod_edits(case: Case) -> Iterator[Ladder]:
    if case.reason == "Gated":
        yield case.with_needs("drop_gates", "Remove the scheduling gates", _setting(gates=None))
    if case.leaf and case.reason in ("OverLimit", "NonPreemptibleOverQuota"):
        each = gpu_headroom(case.leaf, case.job.spec.preemptible) // len(case.batch)
        yield _smaller(case, Cause(constraint="Gpus", nodes=0, most_free=each))
    for cause in case.causes:
        yield _smaller(case, cause) if cause.most_free is not None else _lifted(case, cause)
    if case.reason in ("NotReady", "PodSchedulingErrors"):
        yield _lower_minimum(case)
    if case.reason == "PodSchedulingErrors":
        if case.job.spec.layout.confinement:
            yield [case.with_wishes("drop_constraint", "Drop the topology rule", topology=None)]
        yield _more_nodes(case)


def _setting(**fields: object) -> partial[Needs]:
    return partial(Needs.model_copy, update=fields)


def _lifted(case: Case, cause: Cause) -> Ladder:
    subject = cause.subject
    if cause.constraint == "Taint" and subject:
        change = partial(_tolerating, subject)
        return case.with_needs("tolerate", f"Tolerate the taint {subject}", change)
    if cause.constraint == "NodeSelector":
        change = partial(_without_selector, subject.partition("=")[0])
        return case.with_needs("drop_selector", f"Drop the node selector {subject}", change)
    if cause.constraint == "HostPort":
        return case.with_needs("drop_constraint", "Drop the host ports", _setting(host_ports=None))
    if cause.constraint == "Cordoned":
        hosts = sorted(case.state.ledger.nodes.items())
        nodes = [host.node for _, host in hosts if host.node and host.node.cordoned]
        message = f"Uncordon {some_of(node.name for node in nodes)}"
        return [Edit.of("uncordon", message, *map(_uncordoned, nodes))]
    if cause.constraint in _LIFTS:
        name, field, update = _LIFTS[cause.constraint]
        return case.with_needs(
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


def _smaller(case: Case, cause: Cause) -> Ladder:
    """Down to the most that any of the nodes has."""
    most, asked = cause.most_free or 0, case.pod.shape.needs.gpus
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
    return case.with_needs("smaller_request", f"Ask for {amount}", change) if most > 0 else []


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


def _lower_minimum(case: Case) -> Ladder:
    group, shape = case.group, case.pod.shape
    if group is None or group.subgroups:
        return []
    room = int(slots(case.state.columns, shape, case.cycle.later).sum())
    minimum = len(list(case.job.placed())) + min(room, len(case.pending))
    if not 0 < minimum < group.min_member:
        return []
    message = f"Lower the gang's minimum from {group.min_member} to {minimum}"
    return [Edit.of("lower_minimum", message, group.model_copy(update={"min_member": minimum}))]


def _more_nodes(case: Case) -> Ladder:
    """Like the node that would hold the most such pods: one, or enough for the whole gang."""
    state = case.state
    each = slots(state.columns, case.pod.shape, View.EMPTY)
    row = np.lexsort((state.columns.facts.name_rank, -each))[0]
    node = state.ledger.rows[row].node
    if node is None or not each[row]:
        return []
    names = [f"{node.name}-new-{n + 1}" for n in range(-(-len(case.batch) // int(each[row])))]
    copies = [
        node.model_copy(update={"name": name, "labels": node.labels | {HOSTNAME: name}})
        for name in names
    ]
    return [
        Edit.of(
            "add_nodes", f"Add {count} node{'s' * (count > 1)} like {node.name}", *copies[:count]
        )
        for count in sorted({1, len(copies)})
    ]
