"""A short history, whose moments the tests can name."""

from typing import NamedTuple

from headrace.simulation.cluster import Simulation
from headrace.simulation.demo import (
    gang,
    mig_node,
    mig_slice,
    node,
    pods,
    policy,
    queue,
    replacement,
    whole,
)
from headrace_schemas import Card, Policy
from headrace_schemas.events import StartsForecast
from headrace_schemas.forecasts import Forecast, JobForecast
from headrace_schemas.reservations import NextJob, Reservation
from headrace_schemas.rules import Taint

# 2026-01-05T00:00:00Z
START_MS = 1_767_571_200_000
SCENE_MS = 600_000
MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b>'


class Story(NamedTuple):
    sim: Simulation
    borrowed: int
    """00:10. Vision has all 16 GPUs of n1 and n2, for 8 of its 9 sweeps."""
    reclaimed: int
    """00:20. Two sweeps are leaving, and Research's gang is nominated to their nodes."""
    settled: int
    """00:30. The gang runs, and three sweeps are pending."""


def story():
    sim = Simulation(Policy(), START_MS, keep_log=True)

    def scene(created, deleted=()):
        sim.now_ms += SCENE_MS
        sim.delete(deleted)
        sim.create(created)
        sim.schedule()
        return sim.state.chain.offset

    cards = (Card(model="A100"),) * 8
    odd = node("odd", 96, (Card(model=MARKUP),), Taint(key=MARKUP, effect="NoSchedule"))
    sim.create([node("n1", 96, cards), node("n2", 96, cards), odd])
    sim.create(
        [queue("science", 17), queue("research", 9, "science"), queue("vision", 8, "science")]
    )
    sweeps = pods("vision/sweep", 9, whole(2), START_MS)
    borrowed = scene(sweeps)
    workers = pods("research/tune", 2, whole(2), sim.now_ms, as_gang=True)
    reclaimed = scene([gang("research/tune", 2, sim.now_ms), *workers])
    evicted = [pod for pod in sweeps if sim.state.pods[pod.key].evicted]
    again = [replacement(pod, sim.now_ms + SCENE_MS) for pod in evicted]
    return Story(sim, borrowed, reclaimed, scene(again, evicted))


class Troubles(NamedTuple):
    sim: Simulation
    evicted: int
    """The decision that evicts all 12 of vision/train from the node big, for research/first."""
    held: int
    """The victim on card 0 has left, and the others have not."""
    evicted_again: int
    """The same for research/second, which runs from then on."""


LONG_NAMES = [
    f"gke-production-cluster-{zone}-accelerated-pool-{pool}-nodes-standard-0001"
    for zone in ("east", "west")
    for pool in (1, 2)
]


def troubles():
    """In the end big is cordoned, down is not ready, spare is reserved and research/late waits."""
    sim = Simulation(Policy(), START_MS, keep_log=True)

    def scene(created=(), deleted=()):
        sim.now_ms += SCENE_MS
        sim.delete(deleted)
        sim.create(created)
        offset = sim.state.chain.offset + 1
        sim.schedule()
        return offset

    def claim(job, gpus=12):
        return pods(job, 1, whole(gpus), sim.now_ms)

    big = node("big", 200, (Card(model="A100"),) * 12)
    sim.create([big, queue("research", 24), queue("vision", 0), queue("audio", 1)])
    scene(trains := pods("vision/train", 12, whole(1), START_MS))
    evicted = scene(first := claim("research/first"))
    scene(deleted=[pod for pod in trains if sim.state.pods[pod.key].cards == (0,)])
    held = sim.state.chain.offset
    scene(deleted=trains)
    scene(trains := [replacement(pod, sim.now_ms) for pod in trains], first)
    evicted_again = scene(claim("research/second"))
    scene(gone := claim("vision/gone", 13), trains)
    scene([mig_node("mig", 2), *pods("audio/small", 1, mig_slice("1g.10gb"), sim.now_ms)], gone)
    two, now_ms = (Card(model="T4"),) * 2, sim.now_ms
    window = {"start_ms": now_ms, "end_ms": now_ms + 6 * SCENE_MS, "nodes": ("spare",)}
    scene(
        [
            big.model_copy(update={"cordoned": True}),
            node("down", 8, two).model_copy(update={"ready": False}),
            node("spare", 8, two),
            *(node(name, 1, ()) for name in LONG_NAMES),
            Reservation(name="firmware", uid="r", **window),
            policy("research", monthly_gpu_hours=500, A100=24),
            policy("vision").model_copy(update={"paused": True}),
            *claim("research/late", 8),
            NextJob(name="hurry", uid="n", job="research/late-0", created_ms=now_ms + SCENE_MS),
        ]
    )
    times = {"earliest_ms": 2, "expected_ms": 3, "latest_ms": 5}
    times = {name: sim.now_ms + scenes * SCENE_MS for name, scenes in times.items()}
    forecast = Forecast(made_ms=sim.now_ms, position=1, **times)
    sim.publish([StartsForecast(jobs=(JobForecast(job="research/late-0", forecast=forecast),))])
    return Troubles(sim, evicted, held, evicted_again)


def submit(sim, job):
    """A minute later, one more pod, which needs no GPU and so is bound."""
    sim.now_ms += 60_000
    sim.create(pods(job, 1, whole(0), sim.now_ms))
    sim.schedule()
    return sim.log


def crowd(nodes):
    """So many idle nodes."""
    sim = Simulation(Policy(), START_MS, keep_log=True)
    sim.create(node(f"n{number:04}", 8, (Card(),) * 8) for number in range(nodes))
    return sim.log
