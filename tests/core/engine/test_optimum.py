"""The engine against an exact solver. `benchmarks/optimum.py` runs thousands of such worlds."""

import pytest

from testbed.optimum.engine import schedule
from testbed.optimum.generator import draw_world
from testbed.optimum.solver import solve
from testbed.optimum.world import violations

SEEDS = range(40)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_engine_does_only_what_the_solver_could(seed):
    world = draw_world(seed)

    best, ours = solve(world), schedule(world)

    assert violations(world, ours) == violations(world, best.in_order) == []
    if ours.places_all(world.first):
        assert best.any_order.places
        assert world.gpu_of(ours.evicted) >= world.gpu_of(best.any_order.evicted)
