"""GPU-hours over a period, by queue, namespace, model or label."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from headrace.errors import HeadraceError
from headrace.history.reports.pool_runs import PoolRuns
from headrace.kube.objects.validation import quote
from headrace.log.runs import MILLI_MS_PER_GPU_HOUR, Labels, PodRun

LABEL = "label:"
MODEL = "model"
MAX_COLUMNS = 8

_Column = Callable[[PodRun, Labels, str], str | None]
_COLUMNS: dict[str, _Column] = {
    "queue": lambda run, labels, pool: run.queue,
    "namespace": lambda run, labels, pool: run.pod.partition("/")[0],
    MODEL: lambda run, labels, pool: None,
    "owner": lambda run, labels, pool: run.owners[-1] if run.owners else None,
    "job": lambda run, labels, pool: run.job,
    "node": lambda run, labels, pool: run.node,
    "pool": lambda run, labels, pool: pool,
}
COLUMNS = (*_COLUMNS, f"{LABEL}KEY")


class Filter(NamedTuple):
    """An empty field lets everything through."""

    queues: frozenset[str] = frozenset()
    """Each stands for those below it too."""
    namespaces: frozenset[str] = frozenset()
    nodes: frozenset[str] = frozenset()
    """Patterns, in which `*` matches anything."""

    def select(self, pool: PoolRuns) -> list[tuple[PodRun, Labels]]:
        runs = pool.runs
        if self.queues:
            names = {run.queue for run, _ in runs}
            below = {name for name in names if not self.queues.isdisjoint(pool.path_of(name))}
            runs = [each for each in runs if each[0].queue in below]
        if self.namespaces:
            runs = [each for each in runs if each[0].pod.partition("/")[0] in self.namespaces]
        if self.nodes:
            names = {run.node for run, _ in runs if run.node}
            found = {name for name in names if any(fnmatchcase(name, p) for p in self.nodes)}
            runs = [each for each in runs if each[0].node in found]
        return runs


def check_columns(by: Sequence[str]) -> None:
    if len(by) > MAX_COLUMNS:
        raise HeadraceError(f"usage goes by at most {MAX_COLUMNS} things", "Name fewer.")
    for name in by:
        if name not in _COLUMNS and not (name.startswith(LABEL) and name != LABEL):
            raise HeadraceError(
                f"usage cannot go by {quote(name)}", f"Give some of {', '.join(COLUMNS)}."
            )


def usage_rows(
    pools: Sequence[PoolRuns],
    by: Sequence[str],
    chosen: Filter,
    since_ms: int | None,
    until_ms: int | None,
) -> list[dict[str, Any]]:
    """Every GPU-hour is in exactly one row."""
    columns = [_COLUMNS.get(name) or _label(name.removeprefix(LABEL)) for name in by]
    at_model = by.index(MODEL) if MODEL in by else None
    used, evicted = Counter[tuple[str | None, ...]](), Counter[tuple[str | None, ...]]()
    paths: dict[str | None, str] = {}
    for pool in pools:
        start_ms = max(filter(None, (since_ms, pool.trimmed_ms)), default=None)
        for run, labels in chosen.select(pool):
            if not (run.gpu_milli and (time_ms := _time_within(run, start_ms, until_ms))):
                continue
            if run.queue not in paths:
                paths[run.queue] = "/".join(pool.path_of(run.queue))
            key = tuple([column(run, labels, pool.state.pool) for column in columns])
            for part, milli in (
                ((key, run.gpu_milli),) if at_model is None else _split(run, key, at_model)
            ):
                used[part] += milli * time_ms
                if run.ending == "Evicted":
                    evicted[part] += milli * time_ms
    rows = []
    for key in sorted(used, key=lambda key: [(each is None, each) for each in key]):
        row: dict[str, Any] = dict(zip(by, key, strict=True))
        if "queue" in row:
            row["queue_path"] = paths[row["queue"]]
        rows.append(row | {"gpu_hours": hours(used[key]), "evicted_gpu_hours": hours(evicted[key])})
    return rows


def hours(milli_ms: int) -> float:
    return round(milli_ms / MILLI_MS_PER_GPU_HOUR, 6)


def _label(key: str) -> _Column:
    return lambda run, labels, pool: labels.get(key)


def _split(
    run: PodRun, key: tuple[str | None, ...], at: int
) -> Iterator[tuple[tuple[str | None, ...], int]]:
    unknown = run.gpu_milli - sum(run.by_model.values())
    for model, milli in (*run.by_model.items(), (None, unknown)):
        if milli:
            yield (*key[:at], model, *key[at + 1 :]), milli


def _time_within(run: PodRun, since_ms: int | None, until_ms: int | None) -> int:
    """In proportion, which matters only if the clock was set during the run."""
    start_ms, end_ms = run.start_ms, max(run.start_ms + 1, run.end_ms)
    first_ms = start_ms if since_ms is None else max(start_ms, since_ms)
    last_ms = end_ms if until_ms is None else min(end_ms, until_ms)
    return run.duration_ms * max(0, last_ms - first_ms) // (end_ms - start_ms)
