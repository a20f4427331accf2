"""A morning in a small made-up cluster."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from headrace.simulation.cluster import Simulation
from headrace_schemas.commands import BindPod
from headrace_schemas.objects import Card, GpuRequest, Needs, Node, Pod
from headrace_schemas.rules import (
    NodeRules,
    PodRules,
    PodTerm,
    Requirement,
    Taint,
    Toleration,
)

SCENE_MS = 10 * 60_000
SCENES = 5

_GIB = 2**30
_HOSTNAME = "kubernetes.io/hostname"
_PRODUCT = "nvidia.com/gpu.product"
_A100 = Card(model="A100", memory_mib=81920)
_T4 = Card(model="T4", memory_mib=15360)


@dataclass(frozen=True, slots=True)
class Scene:
    time_ms: int
    story: str
    binds: list[BindPod]
    pending: int


def play_demo(simulation: Simulation) -> Iterator[Scene]:
    def scene(story: str, pods: Sequence[Pod] = ()) -> Scene:
        simulation.create(pod.model_copy(update={"created_ms": simulation.now_ms}) for pod in pods)
        binds = simulation.schedule()
        pending = sum(pod.stage == "pending" for pod in simulation.state.pods.values())
        played = Scene(simulation.now_ms, story, binds, pending)
        simulation.now_ms += SCENE_MS
        return played

    serving = Taint(key="pool", value="serving", effect="NoSchedule")
    simulation.create(
        [
            *(_node(f"a100-{i}", 96, (_A100,) * 8) for i in (1, 2, 3)),
            *(_node(f"t4-{i}", 32, (_T4,) * 2, serving) for i in (1, 2)),
            _node("cpu-1", 64, ()),
        ]
    )
    a100s = NodeRules(selector=(_is(_PRODUCT, "A100"),))
    t4s = NodeRules(selector=(_is(_PRODUCT, "T4"),), tolerations=(Toleration(key="pool"),))
    apart = PodTerm(selector=(_is("app", "chat"),), namespaces=("serving",), topology_key=_HOSTNAME)
    pretrain = _pods("research/pretrain", 2, 8, a100s)

    yield scene("Research starts two 8-GPU trainers, and a data loader", [
        *pretrain, *_pods("research/loader", 1, 0),
    ])  # fmt: skip
    yield scene(
        "Serving wants three replicas on T4s, no two on one node",
        _pods("serving/chat", 3, 1, t4s, PodRules(anti_affinity=(apart,))),
    )
    yield scene("Vision starts a sweep of six 2-GPU trials", _pods("vision/sweep", 6, 2, a100s))
    yield scene(
        "An urgent 8-GPU job arrives, and goes to the head of the line",
        _pods("research/finetune", 1, 8, a100s, priority=100),
    )
    simulation.delete(pretrain[:1])
    yield scene("A trainer finishes, and the urgent job takes its node")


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
    priority: int = 0,
) -> list[Pod]:
    namespace, _, app = job.partition("/")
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
            priority=priority,
            needs=needs,
        )
        for index in range(replicas)
    ]


def _is(key: str, value: str) -> Requirement:
    return Requirement(key=key, operator="In", values=(value,))
