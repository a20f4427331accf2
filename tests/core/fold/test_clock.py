"""When the clock is set, every time in the state goes with it."""

import json

import pytest

from headrace.core.ledger.fold import fold
from headrace.core.snapshot import Line, encode, restore
from headrace.core.state import ClusterState
from headrace_schemas import EventBatch
from tests.core.fold.stories import START_MS
from tests.core.snapshot.rarities import RARITIES

STEP_MS = 1000 * 86_400_000
# By model: the fields that move with the clock, and then durations and objects' timestamps.
TIMES = {
    "BindPod": ("expires_ms", ""),
    "Bookmark": ("began_ms", ""),
    "EvictPod": ("expires_ms", ""),
    "SavedLoop": ("last_ms", "delay_ms"),
    "JobSpec": (
        "",
        "created_ms evicted_ms preemption_delay_ms stale_grace_ms stale_since_ms started_ms",
    ),
    "PartitionNode": ("expires_ms", ""),
    "PartitioningState": ("report_due_ms", ""),
    "Pause": ("until_ms", ""),
    "Report": ("time_ms", ""),
    "SavedEvictionLoops": ("next_sweep_ms", ""),
    "SavedHistory": ("sampled_ms", "bucket_ms"),
    "SavedJob": ("seen_ms stale_since_ms started_ms waiting_since_ms", ""),
    "SavedPod": ("deletion_ms expires_ms", "annotated_limit_ms created_ms limit_ms started_ms"),
    "SavedState": ("now_ms wake_ms", "stepped_ms"),
    "Backoff": ("retry_ms", ""),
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
        is_pod = "scheduler_name" in value
        for key, each in value.items():
            if key not in ("objects", "spec", "created_ms") and not (
                is_pod and key == "started_ms"
            ):
                yield from log_times(each, key)
    elif isinstance(value, list):
        for each in value:
            yield from log_times(each, name)
    elif name.endswith("_ms") and value >= START_MS:
        yield name, value


@pytest.mark.parametrize("by_ms", [STEP_MS, -1000])
@pytest.mark.parametrize("history", RARITIES, ids=lambda history: history.__name__)
def test_a_step_moves_them_all_alike(history, by_ms):
    def times_after(lines, by_ms):
        state = restore(lines)
        epoch, time_ms = state.chain.informer.epoch, state.now_ms + by_ms
        batch = EventBatch(epoch=epoch, seq=0, time_ms=time_ms, stepped_ms=by_ms, events=())
        fold(state, state.chain.offset + 1, batch.encode())
        return [*log_times([json.loads(line) for line in encode(state)])]

    state = ClusterState()
    for offset, message in enumerate(history()):
        fold(state, offset, message.value)
        if state.now_ms:
            lines = list(encode(state))
            expected = [(name, ms + by_ms) for name, ms in times_after(lines, 0)]
            assert times_after(lines, by_ms) == [each for each in expected if each[1] >= START_MS]
