"""History is weighted by time, so the area under it is what the audit bills."""

from itertools import pairwise

import pytest

from headrace.history.audit.listings import Period, Selection, gpu_hours
from headrace.log.interface import Message
from headrace.simulation.cluster import Simulation
from headrace.simulation.demo import node, pods, queue, whole
from headrace_schemas import Card, EventBatch, Policy
from headrace_schemas.events import Ticked
from testbed.waiting import eventually
from tests.history.explain.shortened import trim_to
from tests.history.reports.test_usage import PROFILES
from tests.history.reports.test_usage import history as random_history
from tests.history.stored import no_progress, space_snapshots
from tests.web.story import SCENE_MS, START_MS, story, submit, troubles

HOUR_MS = 3_600_000
NIGHTS = 26


@pytest.fixture
def _few_samples(monkeypatch):
    monkeypatch.setattr("headrace.web.timeline.MAX_SAMPLES", 4)
    monkeypatch.setattr("headrace.web.timeline.MAX_SPANS", 4)


def area(history, values):
    lengths = (until - since for since, until in pairwise(history["time_ms"]))
    return sum((value or 0) * ms for value, ms in zip(values, lengths, strict=False)) / HOUR_MS


def agrees_with_the_audit(shown):
    """Returns the hours."""
    rows = shown.run(gpu_hours(shown.log, Period(), Selection(), no_progress)).queues
    billed = {row.queue: row.gpu_hours for row in rows if row.gpu_hours}
    history = shown.indexed().get("history")
    totals = {each["name"]: each["hours"] for each in history["totals"] if each["hours"]}
    assert totals == pytest.approx(billed, abs=2e-6)
    assert area(history, history["allocated"]) == pytest.approx(sum(billed.values()), abs=1e-4)
    for each in history["queues"]:
        expected = pytest.approx(billed.get(each["name"], 0), abs=2e-6)
        assert area(history, each["allocated"]) == expected
    assert all(map(float.__le__, history["allocated"], history["capacity"]))
    return billed


def nightly_batches():
    """A batch takes few records and all the GPUs. Eleven small queues make most of the records."""
    sim = Simulation(Policy(), START_MS, keep_log=True)
    small = [f"q{number}" for number in range(11)]
    sim.create([node("n", 999, (Card(),) * 64), queue("all", 64)])
    sim.create(queue(name, 1, "all") for name in ("batch", *small))
    for night in range(NIGHTS):
        sim.now_ms = START_MS + night * 24 * HOUR_MS
        jobs = [("batch", 50 if night == 7 else 8, 8, 6 * HOUR_MS)]
        for name, count, gpus, run_ms in jobs + [(each, 1, 1, 60_000) for each in small]:
            sim.create(batch := pods(f"{name}/night{night}", count, whole(gpus), sim.now_ms))
            sim.schedule()
            sim.now_ms += run_ms
            sim.delete(batch)
    return sim.log


def test_nightly_batches_are_neither_missed_nor_smeared_over_the_day(serve):
    shown = serve(nightly_batches())

    billed = agrees_with_the_audit(shown)

    history = shown.get("history", queue="all")
    assert billed["batch"] == NIGHTS * 6 * 64
    assert (len(history["queues"]), len(history["totals"])) == (10, 12)
    assert history["totals"][0]["name"] == "batch"
    assert "batch" in [each["name"] for each in history["queues"]]
    assert len(history["offset"]) < history["offset"][-1] / 2
    assert max(history["pending"]) == 50
    assert area(history, history["queue"]["allocated"]) == pytest.approx(sum(billed.values()))
    assert area(history, [value == 64 for value in history["allocated"]]) == NIGHTS * 6
    assert area(history, history["request"]) == pytest.approx((NIGHTS * 8 + 42) * 8 * 6, rel=0.01)


@pytest.mark.usefixtures("_few_samples")
@pytest.mark.parametrize("profile", PROFILES)
def test_random_histories_agree_with_the_audit_as_they_grow(serve, profile):
    log, shown = random_history(profile).log, serve()

    for end in (len(log) // 2, len(log)):
        shown.record(log[:end])
        billed = agrees_with_the_audit(shown)

    assert billed


@pytest.mark.usefixtures("_few_samples")
def test_victims_count_until_they_have_left_and_peaks_outlast_their_samples(serve):
    told = troubles()
    shown = serve(told.sim.log)

    assert agrees_with_the_audit(shown)["vision"] == pytest.approx((12 * 4 + 11) / 6, abs=1e-6)
    history = shown.get("history")
    assert max(history["pending"]) == 12
    assert sum(each["pods"] for each in history["evictions"]) == 24


@pytest.mark.parametrize(
    "moves",
    [
        [(24, 24), (25, None)],
        [(-24, -24), (-23, None)],
        [(24, None), (1, None), (2, None)],
    ],
    ids=["set forward", "set back", "a leap that never passed"],
)
def test_a_clock_that_is_set_adds_no_hours(serve, moves):
    sim = story().sim
    for seq, (hours, stepped) in enumerate(moves):
        times = {
            "time_ms": sim.now_ms + hours * HOUR_MS,
            "stepped_ms": stepped and stepped * HOUR_MS,
        }
        epoch = sim.state.chain.informer.epoch
        sim.append(Message.of(EventBatch(epoch=epoch, seq=seq, events=(Ticked(),), **times)))
    shown = serve(sim.log)

    assert 16 < sum(agrees_with_the_audit(shown).values()) < 3 * 16

    times = shown.get("history")["time_ms"]
    assert (times, times[-1]) == (sorted(times), sim.state.now_ms)


@pytest.mark.usefixtures("_few_samples")
def test_after_a_trim_the_hours_are_those_of_what_is_left(serve, told, tmp_path, monkeypatch):
    shown = serve(told.sim.log).indexed()
    space_snapshots(monkeypatch, 1)

    first = shown.run(trim_to(shown.log, tmp_path, SCENE_MS))

    eventually(lambda: shown.indexed().get("history")["offset"][0] == first)
    assert agrees_with_the_audit(shown) == {"vision": pytest.approx(16 / 6, abs=1e-6)}


def test_a_short_history_has_every_state(shown, told):
    history = shown.get("history", queue="vision")

    for at, offset in enumerate(history["offset"]):
        state = shown.get("state", at=offset)
        vision = next((row for row in state["queues"] if row["name"] == "vision"), None)
        assert history["pending"][at] == state["pods"].get("pending", 0)
        assert history["capacity"][at] == state["capacity"]["gpu"]
        for figure in ("request", "fair_share", "deserved"):
            assert history["queue"][figure][at] == (vision and vision[figure]["gpu"])
    assert history["offset"] == list(range(history["offset"][0], told.settled + 1))
    assert shown.get("history", queue="vision", resource="cpu")["queue"]["deserved"][-1] is None


@pytest.mark.usefixtures("_few_samples")
def test_history_keeps_its_bound_as_the_log_grows(serve):
    sim = story().sim
    shown = serve(sim.log).indexed()
    for number in range(20):
        shown.record(submit(sim, f"vision/job{number}"))

    offsets = shown.indexed().get("history")["offset"]

    assert len(offsets) <= 4 + 2 * 5
    assert offsets[-1] == len(sim.log) - 1
