"""Other vendors' GPUs are scheduled, reclaimed and billed as NVIDIA's are."""

import json

import pytest

from headrace.cli.views.cluster import _node_cells
from headrace.core.table_rows import node_rows
from headrace.history.audit.listings import Period, Selection, gpu_hours
from headrace.log.opening import open_log
from testbed.manifests import node
from testbed.sharing import queue
from tests.core.engine import test_kai_cases as kai
from tests.core.engine.test_stories import STORIES, with_results
from tests.core.engine.world import World, as_if_large, pending
from tests.history.audit.planting import auditor_of
from tests.history.stored import no_progress, store

WHOLE_CARD_CASES = [
    case
    for case in kai.CASES
    if all(batch["gpus"] % 1 == 0 for job in case["jobs"] for batch in job["pods"])
]


@pytest.fixture(autouse=True)
def _every_gpu_is_amds(monkeypatch):
    read = World._read

    def read_as_amds(world, manifest):
        text = json.dumps(manifest).replace('"nvidia.com/gpu"', '"amd.com/gpu"')
        return read(world, json.loads(text))

    monkeypatch.setattr(World, "_read", read_as_amds)


@pytest.mark.parametrize("case", WHOLE_CARD_CASES, ids=lambda case: case["id"])
def test_an_action_ends_as_with_nvidias(case, monkeypatch):
    kai.test_an_action_ends_as_in_kai_scheduler(case, monkeypatch)


def test_a_domain_is_chosen_by_the_gpus_that_its_victims_free():
    story = (STORIES / "topology/victims-come-from-one-domain.txt").read_text()

    assert with_results(story) == story


@pytest.mark.parametrize("large", [False, True])
async def test_they_are_reclaimed_and_their_hours_are_counted(large, monkeypatch, tmp_path):
    if large:
        as_if_large(monkeypatch)
    world = World(node("n1", 4), queue("a", quota=2), queue("b", quota=2))
    world.job("early", "a", pending(4))
    world.settle()
    world.tick(3600)

    world.job("late", "b", pending(1, gpus=2))
    world.settle()
    world.tick(3600)

    assert (world.evictions.total(), world.nodes_of("late")) == (2, ["n1"])
    assert "4/4" in _node_cells(node_rows(world.state)["n1"])
    assert auditor_of(world.sim.log).finish().report.violations.in_order() == []
    await store(tmp_path / "log.db", world.sim.log)
    async with open_log(tmp_path / "log.db") as log:
        hours = await gpu_hours(log, Period(), Selection(), no_progress)
    assert {each.queue: each.gpu_hours for each in hours.queues} == {"a": 6, "b": 2}
