"""Explanations from a log that was trimmed, or that starts afresh."""

from datetime import UTC, datetime

import pytest

from headrace.history.explain.explanation import explain
from headrace.history.explain.log_search import UnknownNameError
from headrace.log.interface import TrimmedError
from headrace.log.opening import open_log
from headrace.simulation.demo import node
from tests.history.explain.shortened import afresh, trim_to
from tests.history.stored import no_progress, space_snapshots
from tests.web.story import SCENE_MS, START_MS, story, submit


@pytest.mark.parametrize("keep_ms", [SCENE_MS, 2 * SCENE_MS])
async def test_what_is_kept_is_explained_as_the_whole_log_would(
    ask, tmp_path, monkeypatch, keep_ms
):
    sim = story().sim
    space_snapshots(monkeypatch, 1)
    async with open_log(tmp_path / "trimmed.db", write=True) as log:
        await log.history.append(sim.log)
        first = await trim_to(log, tmp_path, keep_ms)
        names = ["vision/sweep-0", "vision/sweep-7", "vision/sweep-8"]
        moments = [(name, at) for name in names for at in (first, len(sim.log) - 1)]

        for name, at in [*moments, ("research/tune", None)]:
            whole, kept = await ask(sim, name, at), await explain(log, name, at, no_progress)

            assert (kept.pods, kept.waiting) == (whole.pods, whole.waiting)
            for found, expected in (
                (kept.placement, whole.placement),
                (kept.eviction, whole.eviction),
            ):
                is_kept = expected and expected.basis_offset >= first
                assert found == expected or not is_kept
        old = await explain(log, "vision/sweep-0", None, no_progress)
        assert old.timeline[0].message == "Already there when the kept history starts, on n1"
        for moment in (first - 1, datetime.fromtimestamp(START_MS / 1000, UTC)):
            with pytest.raises(TrimmedError):
                await explain(log, "vision/sweep-0", moment, no_progress)


async def test_a_fresh_start_that_is_appended_again_starts_again(ask):
    sim, *_ = story()
    afresh(sim)
    submit(sim, "vision/late")
    afresh(sim)

    with pytest.raises(UnknownNameError):
        await ask(sim, "vision/late-0")


async def test_a_fresh_start_forgets_the_pods_before_it(ask):
    sim, _, _, before = story()
    afresh(sim)
    sim.create([node("new", 96, ())])
    submit(sim, "vision/late")

    assert (await ask(sim, "vision/late-0")).placement.seat.node == "new"
    assert (await ask(sim, "vision/sweep-0", before)).placement.seat.node == "n1"
    with pytest.raises(UnknownNameError):
        await ask(sim, "vision/sweep-0")
