"""The log's time, as the binder reckons it between records."""

from types import SimpleNamespace

import pytest

from headrace.core.state import ClusterState
from headrace.pipeline.binder.log_view import LogTimeEstimate

START_S, DAY_S = 1_800_000_000, 86_400


@pytest.fixture
def state():
    return ClusterState()


@pytest.fixture
def look(state, monkeypatch):
    """At one moment, with the log showing another. All are in seconds from the start."""
    clock, looks = LogTimeEstimate(), [None]

    def at(now_s, logged_s):
        monotonic = SimpleNamespace(monotonic=lambda: now_s)
        monkeypatch.setattr("headrace.pipeline.binder.log_view.time", monotonic)
        state.now_ms = (START_S + logged_s) * 1000
        looks.append(now_s)
        return clock.read(state, looks[-2]) / 1000 - START_S

    at(0, 0)
    return at


def test_it_runs_on_while_the_log_is_silent_and_when_old_records_are_read_late(look):
    assert [look(50, 0), look(400, 51)] == [50, 400]


def test_a_batch_that_was_held_up_does_not_set_it_back(look):
    moments = [(9, 0), (10, 8), (99, 8), (100, 20), (101, 101), (199, 101), (200, 120)]

    assert [look(*each) for each in moments] == [now_s for now_s, _ in moments]


def test_it_follows_a_step_at_once(look, state):
    state.stepped_ms = -DAY_S * 1000

    assert look(1, 1 - DAY_S) - (1 - DAY_S) <= 1


def test_it_follows_a_step_that_it_reads_after_a_long_pause(look, state):
    state.stepped_ms = -360_000

    assert look(330, 300 - 360) == 330 - 360


def test_it_follows_a_log_that_stays_behind(look):
    times = [look(second, second - 500) for second in range(1000, 1040)]

    assert (times[10], times[-1]) == (1010, pytest.approx(539, abs=1))
