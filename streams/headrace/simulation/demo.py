"""A morning in a small made-up cluster."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from headrace.simulation.cluster import Simulation
from headrace_schemas.commands import BindPod
from headrace_schemas.devices import WHOLE_CARD_MILLI, Card, GpuRequest
from headrace_schemas.groups import Membership, PodGroup, Reference, Wishes
from headrace_schemas.objects import Needs, Node, Pod
from headrace_schemas.queues import Allowance, Queue
from headrace_schemas.rules import (
    NodeRules,
    PodRules,
    PodTerm,
    Requirement,
    Taint,
    Toleration,
)

SCENE_MS = 10 * 60_000
SCENES = 6
RECLAIM_SCENE = 3

_GIB = 2**30
_HOSTNAME = "kubernetes.io/hostname"
_PRODUCT = "nvidia.com/gpu.product"
_POD_GROUPS = "PodGroup.scheduling.run.ai"
_A100 = Card(model="A100", memory_mib=81920)
_T4 = Card(model="T4", memory_mib=15360)


@dataclass(frozen=True, slots=True)
class Scene:
    time_ms: int
    story: str
    binds: list[BindPod]
    evicted: int
    waiting: int
    pending: int
    offset: int
    """Of its last record."""


def play_demo(simulation: Simulation) -> Iterator[Scene]:
    def scene(story: str, pods: Sequence[Pod] = ()) -> Scene:
        simulation.create(pod.model_copy(update={"created_ms": simulation.now_ms}) for pod in pods)
        binds = simulation.schedule()
        state = simulation.state
        stages = Counter(pod.stage for pod in state.pods.values())
        counts = stages["terminating"], stages["waiting"], stages["pending"]
        played = Scene(simulation.now_ms, story, binds, *counts, state.chain.offset)
        simulation.now_ms += SCENE_MS
        return played

    serving = Taint(key="pool", value="serving", effect="NoSchedule")
    simulation.create(
        [
            *(_node(f"a100-{i}", 96, (_A100,) * 8) for i in (1, 2, 3)),
            *(_node(f"t4-{i}", 32, (_T4,) * 2, serving) for i in (1, 2)),
            _node("cpu-1", 64, ()),
            _queue("science", 24),
            _queue("research", 16, parent="science"),
            _queue("vision", 8, parent="science"),
            _queue("serving", 4),
        ]
    )
    a100s = NodeRules(selector=(_is(_PRODUCT, "A100"),))
    t4s = NodeRules(selector=(_is(_PRODUCT, "T4"),), tolerations=(Toleration(key="pool"),))
    apart = PodTerm(selector=(_is("app", "chat"),), namespaces=("serving",), topology_key=_HOSTNAME)
    pretrain = _pods("research/pretrain", 1, 8, a100s)
    sweep = _pods("vision/sweep", 10, 2, a100s)

    yield scene(
        "Research starts an 8-GPU trainer and a data loader",
        [*pretrain, *_pods("research/loader", 1, 0)],
    )
    yield scene(
        "Serving wants three replicas on T4s, no two on one node",
        _pods("serving/chat", 3, 1, t4s, PodRules(anti_affinity=(apart,))),
    )
    yield scene("Vision starts ten 2-GPU trials, and borrows Research's idle quota", sweep)
    simulation.create([_gang("research/finetune", 2, simulation.now_ms)])
    yield scene(
        "Research reclaims its quota for a gang of two 4-GPU workers",
        _pods("research/finetune", 2, 4, a100s, as_gang=True),
    )
    evicted = [pod for pod in sweep if simulation.state.pods[pod.key].evicted]
    simulation.delete(evicted)
    yield scene(
        "The evicted trials exit and come back pending, and the gang starts",
        [pod.model_copy(update={"uid": f"{pod.uid}-again"}) for pod in evicted],
    )
    simulation.delete(pretrain)
    yield scene("The trainer finishes, and Vision borrows its node")


def _queue(name: str, gpus: int, parent: str | None = None) -> Queue:
    gpu = Allowance(quota=gpus * WHOLE_CARD_MILLI, limit=-1, weight_milli=1000)
    rest = Allowance(quota=-1, limit=-1, weight_milli=1000)
    return Queue(name=name, uid=f"uid-{name}", parent=parent, gpu=gpu, cpu=rest, memory=rest)


def _gang(job: str, size: int, created_ms: int) -> PodGroup:
    namespace, _, name = job.partition("/")
    return PodGroup(
        namespace=namespace,
        name=name,
        uid=f"uid-{name}",
        source=_POD_GROUPS,
        created_ms=created_ms,
        min_member=size,
    )


def _node(name: str, cores: int, cards: tuple[Card, ...], *taints: Taint) -> Node:
    model = cards[0].model if cards else None
    return Node(
        name=name,
        uid=f"uid-{name}",
        labels={_HOSTNAME: name} | ({_PRODUCT: model} if model else {}),
        allocatable={"cpu": cores * 1000, "memory": cores * 8 * _GIB, "pods": 110},
        cards=cards,
        taints=taints,
    )


def _pods(
    job: str,
    replicas: int,
    gpus: int,
    node_rules: NodeRules | None = None,
    pod_rules: PodRules | None = None,
    as_gang: bool = False,
) -> list[Pod]:
    """Each team has a namespace and a queue of the same name."""
    namespace, _, app = job.partition("/")
    group = Reference(collection=_POD_GROUPS, name=app) if as_gang else None
    cores = 8 * max(gpus, 1)
    needs = Needs(
        requests={"cpu": cores * 1000, "memory": cores * 4 * _GIB},
        gpus=GpuRequest(count=gpus) if gpus else None,
        node_rules=node_rules,
        pod_rules=pod_rules,
    )
    return [
        Pod(
            namespace=namespace,
            name=f"{app}-{index}",
            uid=f"uid-{app}-{index}",
            labels={"app": app},
            scheduler_name="headrace",
            membership=Membership(group=group, wishes=Wishes(queue=namespace)),
            needs=needs,
        )
        for index in range(replicas)
    ]


def _is(key: str, value: str) -> Requirement:
    return Requirement(key=key, operator="In", values=(value,))
