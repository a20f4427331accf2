"""A short history, whose moments the tests can name."""

from typing import NamedTuple

from headrace.simulation.cluster import Simulation
from headrace.simulation.demo import gang, node, pods, queue, replacement, whole
from headrace_schemas import Card, Policy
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
