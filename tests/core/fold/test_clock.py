"""When the clock is set, every time in the state goes with it."""

import json

import pytest

from headrace.core.ledger.fold import fold
from headrace.core.snapshot import Line, encode, restore
from headrace.core.snapshot_tables import unpack
from headrace.core.state import ClusterState
from headrace_schemas import EventBatch
from tests.core.fold.stories import START_MS, append, cluster, node, pod, tick, tracked
from tests.core.snapshot.rarities import RARITIES

STEP_MS = 1000 * 86_400_000
# By model: the fields that move with the clock, and then durations and objects' timestamps.
TIMES = {
    "BindPod": ("expires_ms", ""),
    "Bookmark": ("began_ms", ""),
    "DeviceClass": ("", "created_ms"),
    "EvictPod": ("expires_ms", ""),
    "SavedLoop": ("last_ms", "delay_ms"),
    "JobSpec": (
        "",
        "created_ms evicted_ms next_since_ms preemption_delay_ms stale_grace_ms stale_since_ms "
        "started_ms",
    ),
    "NextJob": ("", "created_ms"),
    "PartitionNode": ("expires_ms", ""),
    "PartitioningState": ("report_due_ms", ""),
    "Pause": ("until_ms", ""),
    "Report": ("time_ms", ""),
    "Reservation": ("", "created_ms end_ms start_ms"),
    "SavedEvictionLoops": ("next_sweep_ms", ""),
    "SavedHistory": ("sampled_ms", "bucket_ms"),
    "SavedJob": ("seen_ms stale_since_ms started_ms waiting_since_ms", ""),
    "SavedPod": ("deletion_ms expires_ms started_ms", "annotated_limit_ms created_ms limit_ms"),
    "SavedState": ("now_ms wake_ms", "stepped_ms"),
    "Backoff": ("retry_ms", ""),
    "Spending": ("due_ms settled_ms", ""),
    # In `steady_ms`, which a step leaves alone.
    "Lag": ("", "until_ms"),
    # A step drops it, since the reservations and budgets that it rests on keep to the calendar.
    "Forecast": ("", "earliest_ms expected_ms latest_ms made_ms"),
}
TIMES |= {
    "JobTable": TIMES["SavedJob"],
    "PodTable": TIMES["SavedPod"],
    "SpecTable": TIMES["JobSpec"],
}
AS_LOGGED = {"Pod", "PodGroup", "Policy", "Queue", "Wishes", "Workload"}


def test_every_time_in_a_snapshot_is_accounted_for():
    models = Line.model_json_schema()["$defs"]
    found = {
        name: times
        for name, model in models.items()
        if name not in AS_LOGGED
        and (times := {field for field in model.get("properties", ()) if field.endswith("_ms")})
    }

    assert found == {name: set(" ".join(fields).split()) for name, fields in TIMES.items()}


def log_times(value, name=""):
    if isinstance(value, dict):
        for key, each in value.items():
            if key not in ("objects", "specs", "created_ms", "lags", "forecast", "rows"):
                yield from log_times(
                    [*unpack(each, value["rows"])] if "rows" in value else each, key
                )
    elif isinstance(value, list):
        for each in value:
            yield from log_times(each, name)
    elif name.endswith("_ms") and (value or 0) >= START_MS:
        yield name, value


def steady_times(state):
    lags = {key: claim.lag for key, claim in state.allocations.claims.by_key.items()}
    return state.steady_ms, lags, dict(state.detaching)


@pytest.mark.parametrize("by_ms", [STEP_MS, -1000])
@pytest.mark.parametrize("history", RARITIES, ids=lambda history: history.__name__)
def test_a_step_moves_them_all_alike(history, by_ms):
    def times_after(lines, by_ms):
        state = restore(lines)
        # Spending is entered lazily, and a step first brings it up to date.
        state.settle_budgets()
        steady = steady_times(state)
        epoch, time_ms = state.chain.informer.epoch, state.now_ms + by_ms
        batch = EventBatch(epoch=epoch, seq=0, time_ms=time_ms, stepped_ms=by_ms, events=())
        fold(state, state.chain.offset + 1, batch.encode())
        assert steady_times(state) == steady
        jobs = state.job_index.jobs.values()
        assert not (by_ms and any(job.forecast or job.past_forecasts for job in jobs))
        return [*log_times([json.loads(line) for line in encode(state)])]

    state = ClusterState()
    for offset, message in enumerate(history()):
        fold(state, offset, message.value)
        if state.now_ms:
            lines = list(encode(state))
            expected = [(name, ms + by_ms) for name, ms in times_after(lines, 0)]
            assert times_after(lines, by_ms) == [each for each in expected if each[1] >= START_MS]


@pytest.mark.parametrize("by_ms", [STEP_MS, -1000])
def test_a_pod_has_run_as_long_after_a_step_and_after_its_next_event(by_ms):
    running = pod("running", node="n1", started_ms=START_MS - 5_000)
    sim = cluster(node("n1"), running)
    tick(sim, 10_000)
    state, ran_ms = sim.state, sim.now_ms - running.started_ms
    changed = running.model_copy(update={"resource_version": "2", "labels": {"new": "label"}})

    sim.now_ms += by_ms
    times = {"time_ms": sim.now_ms, "stepped_ms": by_ms}
    append(sim, EventBatch(version=2, epoch=state.chain.informer.epoch, seq=0, events=(), **times))
    assert state.now_ms - tracked(sim, "running").started_ms == ran_ms

    sim.resume(state)
    sim.create([changed])
    assert tracked(sim, "running").labels == changed.labels
    assert state.now_ms - tracked(sim, "running").started_ms == ran_ms
