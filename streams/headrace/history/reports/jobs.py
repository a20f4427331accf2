"""A row for each job: those that wait in serving order, those that run, and those that ended."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from headrace.clock import timestamp
from headrace.core.engine.cycle_state import cost
from headrace.core.engine.decide import open_cycle
from headrace.core.engine.demand import queue_tree
from headrace.core.engine.queue_order import ServingOrder
from headrace.core.ledger.pods import pod_order
from headrace.core.ledger.resources import plus
from headrace.core.projections.job_index import HOUR_MS
from headrace.core.projections.jobs import Job
from headrace.core.state import ClusterState
from headrace.history.reports.pool_runs import PoolRuns, is_of_workload
from headrace.history.reports.usage import Filter, hours
from headrace.log.runs import PodRun
from headrace_schemas.devices import WHOLE_CARD_MILLI

Row = dict[str, Any]

COLUMNS = (
    *("name", "pool", "namespace", "queue", "owner", "status", "outcome", "position", "priority"),
    *("pods", "gpus", "submitted", "started", "ended", "expected_start", "wait_s", "gpu_hours"),
    *("evictions", "reason", "message"),
)
# A job ended as the first of these that any of its last pods did.
_OUTCOMES = {
    "Failed": "failed",
    "Evicted": "evicted",
    "Succeeded": "succeeded",
    "Deleted": "deleted",
}
_WITHIN_HOUR = [f":{minute:02}:{second:02}Z" for minute in range(60) for second in range(60)]


class JobListing(NamedTuple):
    """A long history's rows take more time and memory than its runs, so they are made on demand."""

    first_rows: list[Row]
    ended: Sequence[tuple[ClusterState, list[PodRun]]] = ()
    """Each job's runs. The last to end comes last."""

    def rows(self, left_out: int = 0) -> Iterator[Row]:
        """Without so many of the first to end."""
        ended = (_row(state, runs[-1].job, runs) for state, runs in self.ended[left_out:])
        return chain(self.first_rows, ended)


def list_jobs(
    pools: Sequence[PoolRuns], chosen: Filter, *, with_ended: bool, since_ms: int | None = None
) -> JobListing:
    """`since_ms` leaves out the jobs that had ended by then."""
    waiting, running, ended = list[Row](), list[Row](), list[tuple[ClusterState, list[PodRun]]]()
    for pool in pools:
        jobs = _by_job(run for run, _ in chosen.select(pool))
        live = {}
        for runs in jobs.values():
            if runs[-1].ending is None:
                live[runs[-1].pod] = runs
            elif with_ended and (since_ms is None or runs[-1].end_ms >= since_ms):
                ended.append((pool.state, runs))
        rows = {
            pool.state.pods[key].job: _row(pool.state, runs[-1].job, runs)
            for key, runs in live.items()
        }
        running += (row for row in rows.values() if row["status"] == "running")
        waiting += _in_serving_order(pool.state, rows)
    running.sort(key=itemgetter("started", "name"))
    ended.sort(key=lambda each: each[1][-1].end_ms)
    return JobListing([*waiting, *running], ended)


def workload_rows(pools: Sequence[PoolRuns], name: str, chosen: Filter) -> list[Row]:
    """One for each pool that it has had pods in, which sums up all of them."""
    rows = []
    for pool in pools:
        if not (runs := [run for run, _ in chosen.select(pool) if is_of_workload(run, name)]):
            continue
        own = pool._replace(runs=[(run, {}) for run in runs])
        parts = list(list_jobs([own], chosen, with_ended=True).rows())
        row = _row(pool.state, name, runs) | {"jobs": parts}
        if len(parts) > 1:
            row |= {key: sum(part[key] for part in parts) for key in ("pods", "gpus")}
        if parts[0]["status"] == "waiting":
            row |= {
                key: parts[0][key] for key in ("position", "expected_start", "reason", "message")
            }
        rows.append(row)
    return rows


def _by_job(runs: Iterable[PodRun]) -> dict[tuple[str, int], list[PodRun]]:
    """Each job's in the order in which they ended, and those under way last."""
    jobs: dict[tuple[str, int], list[PodRun]] = {}
    for run in runs:
        if (key := (run.job, run.job_created_ms)) in jobs:
            jobs[key].append(run)
        else:
            jobs[key] = [run]
    return jobs


def _row(state: ClusterState, name: str, runs: list[PodRun]) -> Row:
    last = runs[-1]
    if len(runs) == 1:
        # Nearly all of a long history's.
        submitted_ms, latest, evictions = last.created_ms, runs, int(last.ending == "Evicted")
        started_ms = last.bound_ms if last.node and last.ending != "Unbound" else None
        gpu_milli, milli_ms = last.gpu_milli, last.gpu_milli * last.duration_ms
        is_running, outcome = last.node is not None, _OUTCOMES.get(last.ending or "", "cancelled")
    else:
        submitted_ms, latest = min(run.created_ms for run in runs), _latest(state, runs)
        ran = [run for run in runs if run.node and run.ending != "Unbound"]
        started_ms = min((run.bound_ms for run in ran), default=None)
        evictions = sum(run.ending == "Evicted" for run in runs)
        gpu_milli = sum(run.gpu_milli for run in latest)
        milli_ms = sum(run.gpu_milli * run.duration_ms for run in runs)
        is_running, endings = any(run.node for run in latest), {run.ending for run in latest}
        outcome = next((_OUTCOMES[each] for each in _OUTCOMES if each in endings), "cancelled")
    has_ended = last.ending is not None
    wait_ms = (last.end_ms if started_ms is None else started_ms) - submitted_ms
    if started_ms is not None and not (has_ended or is_running):
        wait_ms = last.end_ms - min(run.created_ms for run in latest)
    return {
        "name": name,
        "pool": state.pool,
        "namespace": name.partition("/")[0],
        "queue": last.queue,
        "owner": last.owners[-1] if last.owners else None,
        "status": "ended" if has_ended else "running" if is_running else "waiting",
        "outcome": outcome if has_ended else None,
        "position": None,
        "priority": last.priority,
        "pods": len(latest),
        "gpus": gpu_milli / WHOLE_CARD_MILLI,
        "submitted": _time(submitted_ms),
        "started": None if started_ms is None else _time(started_ms),
        "ended": _time(last.end_ms) if has_ended else None,
        "expected_start": None,
        "wait_s": max(0, wait_ms) / 1000,
        "gpu_hours": hours(milli_ms),
        "evictions": evictions,
        "reason": None,
        "message": None,
    }


def _latest(state: ClusterState, runs: list[PodRun]) -> list[PodRun]:
    """Of its pods, without those that are being replaced. Or of those that it last ran with."""
    if runs[-1].ending is None:
        present = [run for run in runs if run.ending is None]
        return [run for run in present if not state.pods[run.pod].leaving] or present
    final = [run for run in runs if run.ending not in ("Changed", "Unbound")]
    if not (ran := [run for run in final if run.node]):
        return final
    last_bound_ms = max(map(attrgetter("bound_ms"), ran))
    return [run for run in ran if run.end_ms > last_bound_ms or run.bound_ms == last_bound_ms]


def _in_serving_order(state: ClusterState, rows: dict[Job | None, Row]) -> Iterator[Row]:
    """Those that are nominated come first, and those that cannot be tried as they stand last."""
    waiting = {job: row for job, row in rows.items() if job and row["status"] == "waiting"}
    turns = _turns(state) if waiting else {}
    others = (job for jobs in state.job_index.job_classes.values() for job in jobs)
    line = [*turns, *sorted((job for job in others if job not in turns), key=Job.order)]
    lengths, positions = Counter[str](), dict[Job, int]()
    for job in line:
        lengths[job.spec.queue] += 1
        positions[job] = lengths[job.spec.queue]
    nominated = sorted((job for job in waiting if job not in positions), key=Job.order)
    for job in (*nominated, *(job for job in line if job in waiting)):
        row = waiting[job] | {"position": positions.get(job)}
        if job.forecast and job.forecast.expected_ms is not None:
            row["expected_start"] = _time(job.forecast.expected_ms)
        told = min((pod for pod in job.pods.values() if pod.report), key=pod_order, default=None)
        if told and told.report:
            row |= {"reason": told.report.command.reason, "message": told.report.command.message}
        yield row


def _turns(state: ClusterState) -> dict[Job, None]:
    """The order in which they would be served if each got what it asks for."""
    turns: dict[Job, None] = {}
    with open_cycle(state, queue_tree(state)) as cycle:
        for attempt in ServingOrder(cycle):
            if attempt.job not in turns:
                turns[attempt.job] = None
                for queue in attempt.leaf.path:
                    queue.allocated = plus(queue.allocated, cost(attempt.batch))
    return turns


def _time(time_ms: int) -> str:
    """As `timestamp`, which would take longer than all the rest of a row."""
    return _hour(time_ms // HOUR_MS) + _WITHIN_HOUR[time_ms % HOUR_MS // 1000]


@lru_cache(4096)
def _hour(hour: int) -> str:
    return timestamp(hour * HOUR_MS).partition(":")[0]
