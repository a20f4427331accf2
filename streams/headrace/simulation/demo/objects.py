"""Nodes, queues and pods for the demo."""

from headrace.kube.dialects.nos.names import PARTITIONING_LABEL, STATUS_PREFIX
from headrace.kube.dialects.nvidia.names import COUNT_LABEL, MIG_PREFIX, PRODUCT_LABEL
from headrace.kube.objects.nodes import read_node
from headrace.kube.objects.pod_groups import KAI
from headrace.simulation.objects import gpu_queue
from headrace_schemas.devices import WHOLE_CARD_MILLI, Card, ContainerGpus, GpuRequest, Slice
from headrace_schemas.groups import Membership, PodGroup, Reference, Wishes
from headrace_schemas.objects import AnyObject, Needs, Node, Pod
from headrace_schemas.queues import Queue
from headrace_schemas.rules import NodeRules, Requirement, Taint, Toleration

HOSTNAME = "kubernetes.io/hostname"
SERVING_ONLY = Taint(key="pool", value="serving", effect="NoSchedule")

_GIB = 2**30


def queue(name: str, gpus: int, parent: str | None = None) -> Queue:
    return gpu_queue(name, gpus * WHOLE_CARD_MILLI, parent)


def node(name: str, cores: int, cards: tuple[Card, ...], *taints: Taint) -> Node:
    model = cards[0].model if cards else None
    return Node(
        name=name,
        uid=f"uid-{name}",
        labels={HOSTNAME: name} | ({PRODUCT_LABEL: model} if model else {}),
        allocatable={"cpu": cores * 1000, "memory": cores * 8 * _GIB, "pods": 110},
        cards=cards,
        taints=taints,
    )


def hami_node(name: str, cores: int, card: Card, count: int, *taints: Taint) -> Node:
    shared = {"cores": 100, "slots": 10, "numa": 0, "mode": "hami-core"}
    cards = tuple(card.model_copy(update={"id": f"GPU-{name}-{i}", **shared}) for i in range(count))
    return node(name, cores, cards, *taints).model_copy(update={"dialect": "hami"})


def mig_node(name: str, count: int) -> AnyObject:
    """A100s that nos cuts on demand, each still in one piece."""
    labels = {
        HOSTNAME: name,
        PARTITIONING_LABEL: "mig",
        PRODUCT_LABEL: "NVIDIA-A100-SXM4-80GB",
        COUNT_LABEL: str(count),
    }
    uncut = {f"{STATUS_PREFIX}{index}-7g.80gb-free": "1" for index in range(count)}
    room = {"cpu": "64", "memory": "512Gi", "pods": "110", f"{MIG_PREFIX}7g.80gb": str(count)}
    metadata = {"name": name, "uid": f"uid-{name}", "labels": labels, "annotations": uncut}
    status = {"allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
    return read_node({"metadata": metadata, "status": status}).object


def is_in(key: str, value: str) -> Requirement:
    return Requirement(key=key, operator="In", values=(value,))


def on(model: str, *tolerated: Taint) -> NodeRules:
    tolerations = tuple(Toleration(key=taint.key) for taint in tolerated)
    return NodeRules(selector=(is_in(PRODUCT_LABEL, model),), tolerations=tolerations)


def whole(gpus: int, where: NodeRules | None = None) -> Needs:
    asked = GpuRequest(count=gpus) if gpus else None
    return Needs(requests=_cores(8 * max(gpus, 1)), gpus=asked, node_rules=where)


def fraction(milli: int, where: NodeRules) -> Needs:
    return Needs(requests=_cores(2), gpus=GpuRequest(count=1, milli=milli), node_rules=where)


def hami_share(memory_mib: int, cores: int, where: NodeRules) -> Needs:
    share = ContainerGpus(count=1, memory_mib=memory_mib, cores=cores)
    asked = GpuRequest(count=1, dialect="hami", containers=(share,))
    return Needs(requests=_cores(2), gpus=asked, node_rules=where)


def mig_slice(profile: str) -> Needs:
    asked = Slice(resource=MIG_PREFIX + profile, count=1)
    return Needs(requests=_cores(2) | {asked.resource: 1}, slices=(asked,))


def gang(job: str, size: int, created_ms: int) -> PodGroup:
    namespace, _, name = job.partition("/")
    return PodGroup(
        namespace=namespace,
        name=name,
        uid=f"uid-{name}",
        source=KAI,
        created_ms=created_ms,
        min_member=size,
    )


def pods(
    job: str, replicas: int, needs: Needs, created_ms: int, *, as_gang: bool = False
) -> list[Pod]:
    """Each team has a namespace and a queue of the same name."""
    namespace, _, app = job.partition("/")
    group = Reference(collection=KAI, name=app) if as_gang else None
    return [
        Pod(
            namespace=namespace,
            name=f"{app}-{index}",
            uid=f"uid-{app}-{index}",
            created_ms=created_ms,
            labels={"app": app},
            scheduler_name="headrace",
            membership=Membership(group=group, wishes=Wishes(queue=namespace)),
            needs=needs,
        )
        for index in range(replicas)
    ]


def replacement(pod: Pod, created_ms: int) -> Pod:
    return pod.model_copy(update={"uid": f"{pod.uid}-again", "created_ms": created_ms})


def _cores(cores: int) -> dict[str, int]:
    return {"cpu": cores * 1000, "memory": cores * 4 * _GIB}
