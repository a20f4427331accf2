import json
from pathlib import Path

import pytest

from headrace.core.engine import decide as deciding
from headrace.core.engine.decide import allocate
from headrace.core.engine.preemption.stages import (
    CONSOLIDATE,
    PREEMPT,
    RECLAIM,
    UNPROTECTED,
    Preemption,
)
from headrace.core.engine.work_limits import Round
from tests.core.engine.scenarios import expected, outcome, stages, world_of

CASES = json.loads((Path(__file__).parents[2] / "cases/action-cases.json").read_text())["cases"]

# Where we differ on purpose.
DIFFERENCES = {
    # The fraction starts on the idle card, instead of waiting for room on the shared one.
    "ac-010": {"j3": {"running": 1}},
    # The small job reclaims, though an oversized one is ahead of it.
    "ac-037": {"j2": {"evicted": 1}, "j5": {"running": 1}},
    # No job waits for the broken gang's room.
    "ac-048": {"j1": {"running": 1}},
    "ac-049": {"j1": {"running": 3}},
}


def evicting(stage):
    return lambda cycle: Preemption(cycle).run_stage(
        stage, list(cycle.job_classes.values()), Round(cycle)
    )


ACTIONS = {
    "allocate": allocate,
    "consolidation": evicting(CONSOLIDATE),
    "reclaim": evicting(RECLAIM),
    "preempt": evicting(PREEMPT),
    "stale_gang_eviction": evicting(UNPROTECTED),
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_an_action_ends_as_in_kai_scheduler(case, monkeypatch):
    world = world_of(case)
    before = stages(world)

    if case["run"] == "settle":
        world.settle()
    else:
        monkeypatch.setattr(deciding, "_place_jobs", ACTIONS[case["run"]])
        monkeypatch.setattr(deciding, "_review", lambda cycle, pause, _: ((), pause))
        world.cycle()

    wanted = expected(case) | DIFFERENCES.get(case["id"], {})
    assert outcome(world, case, before) == wanted, case["description"]
