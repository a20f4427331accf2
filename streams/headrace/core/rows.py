"""The state as table rows, for the processors and for the commands that show it."""

from collections.abc import Iterable

from headrace.core.nodes import NodeState
from headrace.core.pods import PodState
from headrace.core.state import DEFAULT_QUEUE, ClusterState
from headrace_schemas.objects import WHOLE_CARD_MILLI, Node
from headrace_schemas.rows import CardRow, JobRow, NodeRow, PodRow, QueueRow, Share

_Amounts = tuple[int, int, int]


def node_rows(state: ClusterState) -> dict[str, NodeRow]:
    hosts = sorted(state.ledger.nodes.items())
    return {name: node_row(host, host.node) for name, host in hosts if host.node}


def node_row(host: NodeState, node: Node) -> NodeRow:
    keys = sorted(host.pods)
    users: dict[int, list[str]] = {}
    for key in keys:
        for index in host.pods[key].cards:
            users.setdefault(index, []).append(key)
    cards = (
        CardRow(
            index=index,
            id=card.id,
            model=card.model,
            memory_mib=card.memory_mib,
            used_milli=host.card_used_milli.get(index, 0),
            pods=tuple(users.get(index, ())),
        )
        for index, card in enumerate(node.cards)
    )
    return NodeRow(
        offset=host.updated_at,
        name=node.name,
        ready=node.ready,
        cordoned=node.cordoned,
        problem=node.problem,
        labels=node.labels,
        taints=node.taints,
        allocatable=node.allocatable,
        used=dict(sorted(host.used.items())),
        cards=tuple(cards),
        pods=tuple(keys),
    )


def pod_row(pod: PodState) -> PodRow:
    return PodRow(
        name=pod.name,
        uid=pod.uid,
        stage=pod.stage,
        node=pod.node,
        cards=pod.cards,
        gpu_milli=pod.shape.gpu_milli,
        requests=pod.shape.needs.requests,
        reason=pod.report.command.reason if pod.report else None,
        message=pod.report.command.message if pod.report else None,
    )


def job_row(pod: PodState) -> JobRow:
    return JobRow(
        offset=pod.updated_at,
        namespace=pod.namespace,
        name=pod.name,
        queue=DEFAULT_QUEUE,
        priority=pod.priority,
        pods=(pod_row(pod),),
    )


def queue_rows(state: ClusterState) -> dict[str, QueueRow]:
    """The one queue's fair share is all that it asks for, up to what other schedulers leave."""
    ours = [pod for pod in state.pods.values() if pod.ours]
    placed = [pod for pod in ours if pod.stage in ("reserved", "bound")]
    asking = [pod for pod in ours if pod.stage == "pending" and not pod.shape.needs.gates]
    request = _held(placed + asking)
    gpu_milli, cpu, memory = map(min, request, _available(state))
    row = QueueRow(
        offset=state.chain.offset,
        name=DEFAULT_QUEUE,
        fair_share=_share((gpu_milli, cpu, memory)),
        allocated=_share(_held(placed)),
        request=_share(request),
    )
    return {row.name: row}


def _available(state: ClusterState) -> _Amounts:
    hosts = [(host, host.node) for host in state.ledger.nodes.values() if host.node]
    ready = [(host, node) for host, node in hosts if node.ready]
    gpu_milli, cpu, memory = _held(
        pod for host, _ in ready for pod in host.pods.values() if not pod.ours
    )
    return (
        max(0, sum(len(node.cards) for _, node in ready) * WHOLE_CARD_MILLI - gpu_milli),
        max(0, sum(node.allocatable.get("cpu", 0) for _, node in ready) - cpu),
        max(0, sum(node.allocatable.get("memory", 0) for _, node in ready) - memory),
    )


def _held(pods: Iterable[PodState]) -> _Amounts:
    gpu_milli = cpu = memory = 0
    for pod in pods:
        requests = pod.shape.needs.requests
        gpu_milli += pod.shape.gpu_milli
        cpu += requests.get("cpu", 0)
        memory += requests.get("memory", 0)
    return gpu_milli, cpu, memory


def _share(amounts: _Amounts) -> Share:
    gpu_milli, cpu, memory = amounts
    return Share(gpu=gpu_milli / WHOLE_CARD_MILLI, cpu=cpu, memory=memory)
