"""Which forecasts a round logs, and that a round which fails harms nothing."""

from pathlib import Path

from structlog.testing import capture_logs

from headrace.core.fork import fork
from headrace.core.ledger.fold import Folded
from headrace.pipeline.binder.forecast_round import Request, make_round
from headrace.pipeline.binder.forecaster import _in_another_process
from headrace.pipeline.follower import has_outcomes
from headrace_schemas import decode_record
from headrace_schemas.groups import Membership, Wishes
from tests.history.small_objects import node, pod
from tests.history.what_if.asking import History

HOUR_MS = 3_600_000


def limited(name, hours, **fields):
    return pod(name, membership=Membership(wishes=Wishes(time_limit_ms=hours * HOUR_MS)), **fields)


def queue_of(count):
    history = History(node("n1"), limited("running", 10))
    history.at(0, *(limited(f"p{n:02}", 1, created_ms=n) for n in range(count)))
    return history


def round_on(history, most=500, tells_every_pod=False):
    """Return the names of the pods that are to be told."""
    request = Request(Path(), None, "default", history.now_ms, most, tells_every_pod)
    result = make_round(fork(history.state), request)
    if result.record:
        assert not history.append(result.record).rejection
    assert (result.record is None) == (result.forecasts == 0)
    return [key.removeprefix("ns/") for key in result.messages]


def test_a_forecast_that_still_holds_is_not_logged_again():
    history = queue_of(3)
    assert round_on(history) == ["p00", "p01", "p02"]

    history.at(0.1)

    assert round_on(history) == []
    assert round_on(history, tells_every_pod=True) == ["p00", "p01", "p02"]


def test_only_the_jobs_that_a_change_matters_to_hear_of_it():
    history = queue_of(30)
    round_on(history)

    history.at(0, gone=[pod("p00")])

    # The rest move up by less than a tenth, in position and in time.
    assert sorted(round_on(history)) == [f"p{n:02}" for n in range(1, 10)]


def test_past_its_allowance_a_round_takes_the_front_of_the_queue_and_the_next_goes_on():
    history = queue_of(5)

    assert [round_on(history, most=2) for _ in range(4)] == [
        ["p00", "p01"],
        ["p02", "p03"],
        ["p04"],
        [],
    ]


def test_a_forecast_that_comes_after_the_start_is_dropped():
    history = queue_of(1)
    late = make_round(fork(history.state), Request(Path(), None, "default", 0, 9, False)).record
    history.at(1, gone=[pod("running")])

    history.append(late)

    assert history.state.pods["ns/p00"].job.forecast is None
    assert history.state.forecast_samples == {}
    assert not has_outcomes(Folded(decode_record(late.value)))


async def test_a_round_that_fails_is_only_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.binder.forecaster.LOWEST_PRIORITY", 0)

    with capture_logs() as lines:
        result = await _in_another_process(Request(tmp_path / "no.db", None, "default", 0, 9, True))

    assert result is None
    assert [(line["log_level"], "no.db" in line["cause"]) for line in lines] == [("warning", True)]
