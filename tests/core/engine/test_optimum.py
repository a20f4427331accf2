"""The engine against an exact solver. `benchmarks/optimum.py` runs thousands of such worlds."""

from functools import cache

import pytest

from testbed.optimum.engine import schedule
from testbed.optimum.generator import draw_world
from testbed.optimum.solver import solve
from testbed.optimum.world import (
    GPU,
    Job,
    Node,
    Outcome,
    Place,
    Pod,
    Queue,
    World,
    violations,
)

SEEDS = range(48)


@cache
def answers(seed):
    world = draw_world(seed)
    return world, solve(world), schedule(world)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_job_is_placed_legally_if_the_solver_can_place_it_and_only_then(seed):
    world, best, ours = answers(seed)

    assert violations(world, ours) == violations(world, best.in_order) == []
    assert ours.places_all(world.first) == best.in_order.places_all(world.first)
    assert bool(ours.evicted) == bool(best.in_order.evicted)
    assert world.gpu_of(ours.evicted) >= world.gpu_of(best.any_order.evicted)


def test_the_gpus_evicted_are_nearly_always_the_least():
    feasible = [each for each in map(answers, SEEDS) if each[1].in_order.places]
    gpus = [(w.gpu_of(ours.evicted), w.gpu_of(best.in_order.evicted)) for w, best, ours in feasible]

    assert sum(least > 0 for _, least in gpus) >= len(SEEDS) // 3, "too few worlds need evictions"
    assert sum(ours == least for ours, least in gpus) >= 0.95 * len(gpus)
    assert sum(ours for ours, _ in gpus) <= 1.05 * sum(least for _, least in gpus)


def test_the_judges_agree_with_a_world_that_is_worked_out_by_hand():
    def job(name, queue, priority, count, minimum, gpus=1):
        pods = tuple(Pod(f"{name}{index}", name, gpus * GPU, 1, 1) for index in range(count))
        return Job(name, queue, priority, pods, minimum)

    # Each of a gang of three, an elastic pair and a non-preemptible pod has one GPU.
    running = job("g", "red", 10, 3, 3), job("e", "red", 25, 2, 1), job("n", "red", 100, 1, 1)
    places = {pod.name: Place("n1") for each in running for pod in each.pods}
    nodes, queues = (
        (Node("n1", 6 * GPU, 8, 8, "a", "a1", "x"),),
        (Queue("own", GPU), Queue("red", 5 * GPU)),
    )
    world = World(nodes, queues, running, places, job("f", "own", 50, 1, 1))

    def faults(*evicted):
        return violations(world, Outcome({"f0": Place("n1")}, frozenset(evicted)))

    assert [world.gpu_of(each.evicted) for each in solve(world)] == [3 * GPU, GPU]
    assert faults("e1") == faults("g0", "g1", "g2") == []
    assert faults() == ["n1 is overbooked"]
    assert faults("n0") == ["n is protected"]
    assert faults("g0") == ["g is left below its minimum"]
    assert faults("e0", "e1") == ["red did not have too much until its last loss"]
