"""Waves of jobs in a random world, each played to its end before a referee."""

import pytest

from headrace_schemas.events import NEVER
from tests.core.engine.random_worlds import RandomWorld
from tests.core.engine.referee import Referee

WAVES = 8
MAX_ROUNDS = 60


def come_to_rest(referee):
    """Victims exit in any order, at any speed, and their controllers replace them."""
    world, chance = referee.world, referee.case.chance
    for _ in range(MAX_ROUNDS):
        for _ in range(MAX_ROUNDS):
            if not referee.cycle():
                break
        else:
            pytest.fail("it never stops deciding")
        world.sim.schedule()
        state, pause = world.state, world.state.pause
        if leaving := world.names("terminating"):
            for name in chance.sample(leaving, chance.randint(1, len(leaving))):
                world.exit(name)
        elif pause and state.changed_at > pause.reviewed_offset and state.now_ms < pause.until_ms:
            # An older job's reclaim may be waiting for the next review.
            world.tick((pause.until_ms - state.now_ms) / 1000)
        else:
            return
    pytest.fail(f"it never stops evicting: {world.evictions}")


def play(seed):
    case = RandomWorld(seed, starvation_ms=NEVER if seed % 3 else 60_000)
    referee = Referee(case)
    for _ in range(WAVES):
        for _ in range(case.chance.randint(1, 3)):
            case.submit()
        if case.chance.random() < 0.4:
            case.finish_a_job()
        case.world.tick(case.chance.choice([1, 40]))
        come_to_rest(referee)
    return referee
