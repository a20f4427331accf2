"""The state as table rows, for the processors and for the commands that show it."""

from headrace.core.engine.demand import queue_tree
from headrace.core.ledger.device_model import MILLI, Counters, Load, slices_charge
from headrace.core.ledger.nodes import NodeState
from headrace.core.ledger.pods import PodState, pod_order
from headrace.core.ledger.resources import Resources
from headrace.core.policy_rows import with_policies
from headrace.core.projections.device_use import card_rows, claims_of, cordon_problem, other_devices
from headrace.core.projections.fair_share_tree import IMPLICIT, USAGE_SCALE, QueueTree
from headrace.core.projections.jobs import Job
from headrace.core.projections.queue_info import RATIO_SCALE, QueueShares
from headrace.core.state import ClusterState
from headrace_schemas.devices import WHOLE_CARD_MILLI, MigInstance
from headrace_schemas.objects import Node
from headrace_schemas.rows import CardRow, JobRow, NodeRow, PodRow, QueueRow, Ratios, Share


def node_rows(state: ClusterState) -> dict[str, NodeRow]:
    nodes = sorted(state.nodes.items())
    return {name: node_row(node, node.object) for name, node in nodes if node.object}


def node_row(node: NodeState, described: Node) -> NodeRow:
    keys = sorted(key for key, pod in node.pods.items() if not pod.nominated)
    running = node.running()
    users: dict[int, list[str]] = {}
    for key in keys:
        for index in node.pods[key].cards:
            users.setdefault(index, []).append(key)
    cards = (
        _card_row(node, running, index, users.get(index, [])) for index in range(node.card_count)
    )
    return NodeRow(
        offset=node.updated_at,
        name=described.name,
        ready=described.ready,
        cordoned=described.cordoned,
        problem=described.problem,
        dialect=described.dialect,
        gpu_problem=described.gpu_problem or _partitioning_problem(node),
        cordon_problem=described.cordon_problem or cordon_problem(node),
        models=tuple(filter(None, node.models)) or None,
        labels=described.labels,
        taints=described.taints,
        allocatable=described.allocatable,
        used=dict(sorted((name, n) for name, n in running.items() if isinstance(name, str))),
        cards=(*cards, *card_rows(node)),
        devices=other_devices(node),
        beyond_cards_milli=beyond_cards_milli(node) or None,
        pods=tuple(keys),
        held_for=tuple(sorted(p.replaces or p.key for p in node.pods.values() if p.nominated)),
    )


def beyond_cards_milli(node: NodeState) -> int:
    """What its pods have of cards that it does not list."""
    milli = 0
    for pod in node.pods.values():
        allocation = pod.allocation
        if not (pod.nominated or pod.shape.is_placeholder):
            lost = sum(index >= node.card_count for index in allocation.cards)
            milli += lost and lost * (
                allocation.milli or allocation.charge // len(allocation.cards)
            )
            shares = allocation.portions or ()
            milli += allocation.charge * sum(s.card is None for s in shares) // max(len(shares), 1)
    return milli


def _card_row(node: NodeState, running: Counters, index: int, users: list[str]) -> CardRow:
    card, load = node.cards[index], Load.on(index, running)
    milli = running.get((index, MILLI), 0)
    used_mib = load.memory_mib + (card.memory_mib or 0) * milli // WHOLE_CARD_MILLI
    wanted = node.partitioning and node.partitioning.wanted
    in_use = tuple(each.model_copy(update={"count": each.used}) for each in card.slices or ())
    return CardRow(
        index=index,
        id=card.id,
        model=card.model,
        memory_mib=card.memory_mib,
        cores=card.cores,
        slots=card.slots,
        numa=card.numa,
        fault=card.fault,
        milli=card.milli,
        used_milli=milli
        + load.milli_of(card)
        + sum(slices_charge(node.rates, (each,)) or 0 for each in in_use),
        used_memory_mib=used_mib if card.memory_mib and card.slices is None else None,
        used_cores=load.cores if node.shares_by_container else None,
        used_slots=load.slots if node.shares_by_container else None,
        slices=card.slices,
        instances=_instances(node, index, users) if card.profiles else None,
        wanted=wanted.cards[index] if wanted and index < len(wanted.cards) else None,
        pods=tuple(users),
    )


def _instances(node: NodeState, index: int, users: list[str]) -> tuple[MigInstance, ...]:
    held = (
        each for key in users for at, each in node.pods[key].allocation.instances if at == index
    )
    return tuple(sorted(held, key=lambda each: each.start))


def _partitioning_problem(node: NodeState) -> str | None:
    partitioning = node.partitioning
    if partitioning and partitioning.backing_off and partitioning.backoff:
        return f"partitioning failed: {partitioning.backoff.cause}"
    if partitioning and not (partitioning.steady or partitioning.wanted):
        return "its agent has not finished its last plan, or the kubelet lacks some of its slices"
    return None


def pod_row(pod: PodState) -> PodRow:
    return PodRow(
        name=pod.name,
        uid=pod.uid,
        stage=pod.stage,
        node=pod.node,
        cards=pod.cards,
        portions=pod.allocation.portions,
        claims=claims_of(pod),
        gpu_milli=pod.charge.gpu,
        requests=pod.shape.needs.requests,
        reason=pod.report.command.reason if pod.report else None,
        message=pod.report.command.message if pod.report else None,
        blocking_queue=pod.report.verdict.queue if pod.report else None,
    )


def job_key(state: ClusterState, job: Job) -> str:
    """Its id, but at level 1 a lone pod's has a suffix even if no gang has the same name."""
    title = job.spec.title
    return job.spec.id if state.chain.format >= 2 or title in state.job_index.jobs else title


def job_row(job: Job) -> JobRow:
    spec = job.spec
    pods = sorted((pod for pod in job.pods.values() if not pod.replaces), key=pod_order)
    return JobRow(
        offset=job.updated_at,
        namespace=spec.namespace,
        name=spec.name,
        group=spec.group,
        queue=spec.queue,
        priority=spec.priority,
        preemptible=spec.preemptible,
        min_member=job.minimum,
        started_ms=job.started_ms,
        stale_since_ms=job.stale_since_ms if job.is_stale else None,
        allocated=share(job.allocated),
        request=share(job.request),
        pods=tuple(map(pod_row, pods)),
        forecast=job.forecast if job.is_waiting else None,
    )


def queue_rows(state: ClusterState, tree: QueueTree | None = None) -> dict[str, QueueRow]:
    tree = tree or queue_tree(state)
    rows = tree_rows(tree, state.chain.offset)
    return with_policies(rows, state, tree) if tree.policies else rows


def tree_rows(tree: QueueTree, offset: int) -> dict[str, QueueRow]:
    """Also of the queues that are gone, for as long as pods run in them."""
    return {
        name: _queue_row(
            tree.queues.get(name) or QueueShares.of(tree.declared[name]), tree.fault(name), offset
        )
        for name in (*tree.declared, *tree.closed)
    }


def _queue_row(shares: QueueShares, problem: str | None, offset: int) -> QueueRow:
    queue, by_model = shares.queue, shares.allocated.gpus_by_model
    return QueueRow(
        offset=offset,
        name=queue.name,
        display_name=queue.display_name,
        parent=queue.parent,
        children=tuple(child.name for child in shares.children if not child.is_closed),
        priority=queue.priority,
        implicit=queue is IMPLICIT,
        problem=problem,
        deserved=share(shares.deserved),
        limit=share(shares.limit),
        over_quota_weight=_ratios(shares.weight_milli, 1000),
        fair_share=share(shares.fair_share),
        allocated=share(shares.allocated),
        allocated_by_model={m: n / WHOLE_CARD_MILLI for m, n in by_model.items()} or None,
        non_preemptible=share(shares.non_preemptible),
        request=share(shares.request),
        requestable=share(shares.requestable),
        allocatable=share(shares.allocatable),
        usage=_ratios(shares.usage, USAGE_SCALE),
        dominant_share=shares.dominant_share(shares.allocated.basic) / RATIO_SCALE,
    )


def share(amounts: Resources) -> Share:
    gpu_milli, cpu, memory = amounts.as_written
    return Share(gpu=gpu_milli / WHOLE_CARD_MILLI if gpu_milli >= 0 else -1, cpu=cpu, memory=memory)


def _ratios(amounts: Resources, scale: int) -> Ratios:
    gpu, cpu, memory = (amount / scale for amount in amounts.basic)
    return Ratios(gpu=gpu, cpu=cpu, memory=memory)
