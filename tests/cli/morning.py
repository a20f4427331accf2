"""A log that is short enough for tests to name its offsets."""

from headrace.clock import now_ms
from headrace.simulation.cluster import Simulation
from headrace.simulation.demo import (
    HOSTNAME,
    SERVING_ONLY,
    gang,
    is_in,
    node,
    on,
    pods,
    queue,
    replacement,
    whole,
)
from headrace_schemas import Card, Policy
from headrace_schemas.rules import PodRules, PodTerm

SCENE_MS = 10 * 60_000


def morning_log():
    """Vision borrows Research's quota, a gang reclaims it, and the victims come back pending."""
    sim = Simulation(Policy(), (now_ms() // SCENE_MS - 6) * SCENE_MS, keep_log=True)

    def scene(created=()):
        sim.create(created)
        sim.schedule()
        sim.now_ms += SCENE_MS
        return created

    a100, t4 = Card(model="A100", memory_mib=81920), Card(model="T4", memory_mib=15360)
    sim.create(
        [
            *(node(f"a100-{i}", 96, (a100,) * 8) for i in (1, 2, 3)),
            *(node(f"t4-{i}", 32, (t4,) * 2, SERVING_ONLY) for i in (1, 2)),
            node("cpu-1", 64, ()),
            queue("science", 24),
            queue("research", 16, parent="science"),
            queue("vision", 8, parent="science"),
            queue("serving", 4),
        ]
    )
    apart = PodTerm(
        selector=(is_in("app", "chat"),), namespaces=("serving",), topology_key=HOSTNAME
    )
    chat = whole(1, on("T4", SERVING_ONLY)).model_copy(
        update={"pod_rules": PodRules(anti_affinity=(apart,))}
    )
    pretrain = pods("research/pretrain", 1, whole(8, on("A100")), sim.now_ms)

    scene([*pretrain, *pods("research/loader", 1, whole(0), sim.now_ms)])
    scene(pods("serving/chat", 3, chat, sim.now_ms))
    sweep = scene(pods("vision/sweep", 10, whole(2, on("A100")), sim.now_ms))
    sim.create([gang("research/finetune", 2, sim.now_ms)])
    scene(pods("research/finetune", 2, whole(4, on("A100")), sim.now_ms, as_gang=True))
    evicted = [pod for pod in sweep if sim.state.pods[pod.key].evicted]
    sim.delete(evicted)
    scene([replacement(pod, sim.now_ms) for pod in evicted])
    sim.delete(pretrain)
    scene()
    return sim.log
