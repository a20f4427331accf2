"""What a queue has spent."""

from datetime import UTC, datetime

import pytest

from headrace.clock import to_ms
from headrace.core.projections.budgets import period_around
from headrace.core.table_rows import queue_rows
from headrace_schemas import EventBatch, Ticked
from testbed import manifests, sharing
from tests.core.engine.world import START_MS, World, pending, running
from tests.core.fold.stories import append

HOUR_S = 3600
TO_MIDNIGHT_S = 6400


def ms(*date):
    return to_ms(datetime(*date, tzinfo=UTC))


def world_with(gpus):
    world = World(manifests.node("n1"), sharing.queue("org", quota=8), sharing.queue("q", "org", 8))
    world.job("work", "q", running("n1", gpus))
    return world


def budget(world, queue="q", hours=100, per="month"):
    world.add(sharing.queue_policy(queue, budget={"gpuHours": hours, "per": per}))
    return queue_rows(world.state)[queue].budget


def set_clock(world, by_s, passed_s=0, seq=0):
    sim = world.sim
    sim.now_ms += 1000 * (by_s + passed_s)
    epoch, events = sim.state.chain.informer.epoch, (Ticked(),)
    times = {"time_ms": sim.now_ms, "stepped_ms": 1000 * by_s}
    append(sim, EventBatch(version=2, epoch=epoch, seq=seq, events=events, **times))
    sim.resume(sim.state)


@pytest.mark.parametrize(
    ("per", "start", "end"),
    [
        ("day", (2028, 2, 29), (2028, 3, 1)),
        ("week", (2028, 2, 28), (2028, 3, 6)),
        ("month", (2028, 2, 1), (2028, 3, 1)),
        ("quarter", (2028, 1, 1), (2028, 4, 1)),
        ("year", (2028, 1, 1), (2029, 1, 1)),
    ],
)
def test_periods_are_the_calendars(per, start, end):
    for moment in (ms(2028, 2, 29, 12), ms(*start), ms(*end) - 1):
        assert period_around(per, moment) == (ms(*start), ms(*end))


def test_a_budget_made_in_the_middle_of_a_period_counts_all_of_it():
    world = world_with(2)
    world.tick(TO_MIDNIGHT_S + HOUR_S / 2)

    assert budget(world, per="day").spent == 1
    assert budget(world, "org").spent == pytest.approx(1 + 2 * TO_MIDNIGHT_S / HOUR_S)


def test_it_is_low_from_80_percent():
    world = world_with(1)
    world.tick(HOUR_S * 0.8 - 1)
    before = budget(world, hours=1)
    world.tick(1)
    after = budget(world, hours=1)

    assert (before.standing, after.standing, after.left) == ("ok", "low", 0.2)
    assert after.renews_ms == ms(2023, 12, 1)


def test_a_pod_counts_until_it_is_gone_and_not_while_it_is_only_nominated():
    world = World(manifests.node("n1", 1), sharing.queue("q", quota=1), sharing.queue("o"))
    world.job("victim", "o", running("n1"))
    world.job("claim", "q", pending())
    world.sim.schedule()
    world.tick(36)
    world.settle()
    world.tick(72)

    assert (budget(world, "o").spent, budget(world, "q").spent) == (0.01, 0.02)


def test_a_parent_keeps_what_was_spent_below_it():
    world = world_with(1)
    world.tick(36)
    world.add(sharing.queue("other"), sharing.queue("q", "other", 8))
    world.tick(18)

    spent = [budget(world, name).spent for name in ("org", "other", "q")]
    assert spent == [0.01, 0.005, 0.015]


def test_setting_the_clock_spends_nothing_and_forgets_nothing():
    world = world_with(1)
    budget(world)
    world.tick(36)

    set_clock(world, 40 * 24 * HOUR_S)
    assert budget(world).spent == 0
    set_clock(world, -40 * 24 * HOUR_S, passed_s=36)

    assert budget(world).spent == 0.02


def test_a_leap_that_the_clock_takes_back_is_refunded():
    world = world_with(1)
    budget(world, hours=1)
    world.tick(40 * 24 * HOUR_S)
    assert budget(world, hours=1).standing == "spent"

    set_clock(world, -40 * 24 * HOUR_S, passed_s=36)

    assert (world.sim.now_ms - START_MS, budget(world, hours=1).spent) == (36_000, 0.01)
