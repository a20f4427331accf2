"""What a decision records of its state and of its charges."""

import pytest

from headrace.errors import HeadraceError
from headrace.history.audit.listings import Period, Selection, gpu_hours, list_decisions
from headrace.history.replay import replay
from headrace.log.cursor import Cursor, no_progress, state_at
from headrace.log.opening import open_log
from headrace_schemas import Wishes
from tests.core.fold.stories import append, cluster, node, pod, tick
from tests.history.audit.planting import (
    HOUR_MS,
    bind,
    charged,
    decision,
    gang,
    plant,
    queue,
    queued,
    the_violation,
    violations,
)
from tests.history.stored import store


@pytest.fixture
def sim():
    return cluster(node("n", gpus=2), queue("x"), queue("y"), queued("a", "x"))


def gang_in(name):
    group, member = gang(1)
    return [group.model_copy(update={"wishes": Wishes(queue=name)}), member]


async def billed(sim, path):
    await store(path, sim.log)
    async with open_log(path) as log:
        hours = await gpu_hours(log, Period(), Selection(), no_progress)
        rows = list_decisions(log, Period(), Selection(), no_progress)
        by_queue = {row.queue: row.gpu_hours for row in hours.queues if row.gpu_hours}
        return by_queue, [row.queue async for row in rows]


async def test_a_bill_is_as_recorded_whatever_this_release_makes_of_the_pod(sim, tmp_path):
    plant(sim, bind("a", 0, charge=0), charges=charged("as-grouped-then", 500))
    tick(sim, 2 * HOUR_MS)

    assert await billed(sim, tmp_path / "log.db") == ({"as-grouped-then": 1}, ["as-grouped-then"])


async def test_a_pod_that_changes_queues_is_billed_to_the_new_one_from_then(sim, tmp_path):
    plant(sim, bind("a", 0, charge=0), charges=charged("as-grouped-then", 1000))
    tick(sim, HOUR_MS)
    sim.create([queued("a", "y", node="n")])
    tick(sim, 2 * HOUR_MS)

    assert (await billed(sim, tmp_path / "log.db"))[0] == {"as-grouped-then": 1, "y": 2}


async def test_so_is_one_that_changed_queues_while_its_bind_was_on_its_way(tmp_path):
    sim = cluster(node("n", gpus=2), queue("x"), queue("y"), *gang_in("x"))
    late = decision(sim, bind("g0", 0, charge=0), charges=charged("x", 1000))
    sim.create(gang_in("y")[:1])
    assert append(sim, late).commands
    tick(sim, HOUR_MS)

    assert (await billed(sim, tmp_path / "log.db"))[0] == {"y": 1}


def test_a_charge_that_is_not_what_the_pod_takes_is_a_violation(sim):
    offset = plant(sim, bind("a", 0, charge=0), charges=charged("x", 250))

    found = the_violation(sim)

    assert (found.offset, found.kind) == (offset, "WrongCharge")
    assert found.figures == {"recorded": 250, "due": 1000}


@pytest.fixture
def diverged(sim):
    """The offsets of two decisions from another state, with sound hashes."""
    sim.create([pod("b")])
    steps = bind("a", 0), bind("b", 1)
    return [plant(sim, step, state_digest="0" * 64) for step in steps]


def test_the_audit_names_the_first_decision_from_another_state(sim, diverged):
    assert violations(sim) == [(diverged[0], "WrongDigest", "log")]


async def test_only_replay_reads_on_past_such_a_decision(sim, diverged, tmp_path):
    await store(tmp_path / "log.db", sim.log)

    async with open_log(tmp_path / "log.db") as log:
        cursor = Cursor(log)
        for _ in range(2):
            with pytest.raises(HeadraceError, match=f"offset {diverged[0]} was made from another"):
                await cursor.advance(len(sim.log))
        earlier, replayed = await state_at(log, diverged[0] - 1), await replay(log, no_progress)

    assert earlier.chain.offset == diverged[0] - 1
    assert (replayed.diverged, replayed.first_divergence.offset) == (2, diverged[0])
