"""Forecasts against what then happens. HEADRACE_TEST_WORLDS=20 tries more seeds."""

import os
import random
from functools import partial, reduce

import pytest

from headrace.core.engine.decide import decide
from headrace.core.fork import fork
from headrace.core.projections.forecast_errors import MAX_PERIODS, Sample, with_sample
from headrace.core.snapshot import encode
from headrace.core.state import ClusterState
from headrace.simulation import future
from headrace.simulation.calibration import Calibration
from headrace.simulation.cluster import Simulation
from headrace.simulation.forecasts import forecast, forecast_record
from headrace.simulation.jobs import TraceJob, queued
from headrace_schemas import BindPod, Forecast, Policy
from tests.history.small_objects import node, pod
from tests.history.what_if.asking import History

MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
SEEDS = range(2 * int(os.environ.get("HEADRACE_TEST_WORLDS", "1")))
NODES = [node(f"n{number}", 8) for number in range(4)]
LAST_ARRIVAL_S = 7200


def jobs_with_exact_limits(seed, count=32):
    chance = random.Random(seed)
    return [
        TraceJob(
            name=f"j{number}",
            submitted_s=LAST_ARRIVAL_S if number % 2 else chance.randrange(1, LAST_ARRIVAL_S),
            duration_s=(duration_s := chance.randrange(300, 4 * 3600)),
            pod_gpus=chance.choice([(1,), (2,), (4,), (8,), (8, 8), (8, 4), (8, 8, 8)]),
            limit_s=duration_s,
            queue=chance.choice(["vision", "speech", "text"]),
            priority=chance.choice([0, 0, 10, 50]),
        )
        for number in range(count)
    ]


class Played:
    """A trace's run, with the state after each instant from the last arrival on."""

    def __init__(self, jobs):
        self.simulation = Simulation(Policy())
        self.simulation.on_append = self._note
        self.binds, self.states = [], []
        self.run, _ = queued(self.simulation, NODES, jobs, self._keep)

    def _note(self, _, folded):
        now_ms, offset = self.simulation.now_ms, self.simulation.state.chain.offset
        self.binds += [(offset, c.pod, now_ms) for c in folded.commands if isinstance(c, BindPod)]

    def _keep(self, *_):
        if self.simulation.now_ms >= LAST_ARRIVAL_S * 1000:
            self.states.append(fork(self.simulation.state))

    def starts_after(self, state):
        later = (each for each in reversed(self.binds) if each[0] > state.chain.offset)
        return {pod: time_ms for _, pod, time_ms in later}


@pytest.mark.parametrize("seed", SEEDS)
def test_with_exact_limits_and_no_later_arrivals_every_forecast_is_right(seed):
    played = Played(jobs_with_exact_limits(seed))

    for state in played.states[:15:5]:
        starts = played.starts_after(state)
        waiting = {key for key, pod in state.pods.items() if pod.stage == "pending"}

        made = forecast(state).pods

        assert made.keys() >= waiting
        assert len(waiting) > 5
        wrong = [key for key in made if abs(made[key].expected_ms - starts[key]) > MINUTE_MS]
        assert wrong == []
    assert played.run.figures["evictions"]


@pytest.fixture(scope="module")
def busy():
    return Played(jobs_with_exact_limits(0, 24)).states[0]


def test_one_jobs_forecast_is_the_same_alone(busy):
    every, twin = forecast(fork(busy)).jobs, fork(busy)
    name = sorted(every, key=lambda name: every[name].expected_ms)[len(every) // 2]

    assert forecast(twin, only=twin.job_index.jobs[name]).jobs == {name: every[name]}


def test_a_forecast_leaves_the_forked_state_alone_and_a_logged_one_changes_no_decision(busy):
    before, simulation = list(encode(busy)), Simulation(busy.policy)
    made = forecast(fork(busy)).jobs
    simulation.resume(fork(busy))
    # The trace's run gave no pending reasons.
    simulation.schedule()
    revision = simulation.state.revision

    folded = simulation.append(forecast_record(made, busy.now_ms))

    assert list(encode(busy)) == before
    assert not folded.rejection
    assert {name: simulation.state.job_index.jobs[name].forecast for name in made} == made
    assert (simulation.state.revision, decide(simulation.state)) == (revision, None)


@pytest.mark.parametrize(("limit", "value"), [("MAX_STEPS", 8000), ("HORIZON_MS", 4 * 3_600_000)])
def test_what_lies_past_the_limits_of_a_run_is_said_to(busy, monkeypatch, limit, value):
    whole = forecast(fork(busy)).jobs
    monkeypatch.setattr(future, limit, value)

    cut = forecast(fork(busy)).jobs

    assert {each.no_basis for each in cut.values()} == {None, "TooFarAhead"}
    assert all(each == whole[name] for name, each in cut.items() if not each.no_basis)


def calibrated(ratios, expected_ms=10 * HOUR_MS, periods=range(-MAX_PERIODS, 0)):
    """In each period, forecasts were off by these ratios."""
    state, samples = ClusterState(), (Sample(expected_ms, round(expected_ms * r)) for r in ratios)
    state.forecast_samples = dict.fromkeys(periods, reduce(with_sample, samples, ()))
    return state


def range_in_hours(state, guessed=0, within=0.25):
    range_ms = Calibration(state, guessed).range_ms(10 * HOUR_MS)
    return pytest.approx([ms / HOUR_MS for ms in range_ms], abs=within)


def test_the_range_is_learned_from_past_errors():
    assert range_in_hours(calibrated([1])) == [10, 10]
    assert range_in_hours(calibrated([3])) == [10, 30]
    assert range_in_hours(calibrated(n / 16 for n in range(32)), within=0.75) == [2, 18]


def test_with_no_history_the_range_is_wider_where_no_limits_are_declared():
    assert range_in_hours(ClusterState()) == [5.4, 24.4]
    assert range_in_hours(ClusterState(), guessed=1) == [2.4, 23.1]


def test_one_burst_of_forecasts_that_were_right_together_hardly_narrows_the_range():
    assert (
        range_in_hours(calibrated([1] * 2000, periods=[0]))
        == range_in_hours(ClusterState()).expected
    )


@pytest.mark.parametrize("order", [list, reversed, partial(random.Random(0).sample, k=3000)])
def test_a_period_keeps_the_spread_of_its_errors_in_a_few_samples(order):
    state = calibrated(order([n / 1500 for n in range(3000)]))

    samples = state.forecast_samples[-1]
    assert (len(samples), sum(each.forecasts for each in samples)) == (32, 3000)
    assert range_in_hours(state, within=1) == [2, 18]


def test_errors_of_like_waits_count_most():
    state = calibrated([1])
    state.forecast_samples |= calibrated([20], MINUTE_MS, range(40)).forecast_samples

    assert range_in_hours(state, within=2) == [10, 10]
    assert Calibration(state, 0).range_ms(MINUTE_MS)[1] == 20 * MINUTE_MS


def test_jobs_that_still_wait_long_after_their_forecasts_widen_the_range():
    history = History(node("n1"), *(pod(f"p{n}") for n in range(21)))
    history.state.forecast_samples = calibrated([1]).forecast_samples
    assert range_in_hours(history.state) == [10, 10]
    for number, job in enumerate(list(history.state.job_index.jobs)):
        history.at(6 * number)
        told = Forecast(made_ms=history.now_ms, expected_ms=history.now_ms + 10 * HOUR_MS)
        history.append(forecast_record({job: told}, 0))

    assert Calibration(history.state, 0).range_ms(10 * HOUR_MS)[1] > 20 * HOUR_MS
