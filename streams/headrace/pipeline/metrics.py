"""The Prometheus metrics, and the server of /metrics, /healthz and /readyz."""

import collections
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager

import structlog
from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    REGISTRY,
    Counter,
    Histogram,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from headrace.core.state import ClusterState
from headrace.core.table_rows import queue_rows
from headrace.listening import listening
from headrace.pipeline.health import HEALTH, Cause, ProcessHealth, log_ends
from headrace.pipeline.settings import Role
from headrace_schemas.rows import QueueRow

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

CYCLE_SECONDS = Histogram(
    "headrace_cycle_seconds", "Time spent in one call of decide.", ["pool"], buckets=_SECONDS
)
BIND_SECONDS = Histogram(
    "headrace_bind_seconds",
    "From the binder's reading a bind to its success.",
    ["pool"],
    buckets=_SECONDS,
)
OUTCOMES = Counter("headrace_outcomes", "Commands that have ended.", ["pool", "outcome"])
EVICTIONS = Counter("headrace_evictions", "Evictions that were ordered.", ["pool", "action"])
WAIT_SECONDS = Histogram(
    "headrace_pod_wait_seconds",
    "From a pod's creation to the decision that binds it.",
    ["pool", "queue"],
    buckets=(1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86_400, 3 * 86_400),
)
EVICTED_GPU_SECONDS = Counter(
    "headrace_evicted_gpu_seconds",
    "GPU-time that pods had used when they were evicted.",
    ["pool", "queue"],
)

logger = structlog.get_logger()

_SHARES = {
    "deserved": "The queue's quota",
    "fair_share": "The queue's fair share",
    "allocated": "What the queue's pods have",
    "request": "What the queue's pods have or ask for, without those that could never run",
}


def start_at_zero(pool: str) -> None:
    """Prometheus sees no increase in a counter's first sample."""
    for failure in ("BindFailed", "EvictionFailed", "PartitionFailed"):
        OUTCOMES.labels(pool, failure)
    for action in ("consolidate", "reclaim", "preempt", "evict_stale", "evict_for_reservation"):
        EVICTIONS.labels(pool, action)


@asynccontextmanager
async def serving(host: str, port: int) -> AsyncIterator[None]:
    """It shares the roles' event loop, so a hung one fails the probes."""
    app = web.Application()
    app.add_routes(
        [web.get("/metrics", _metrics), web.get("/healthz", _alive), web.get("/readyz", _ready)]
    )
    async with listening(app, host, port, "--metrics-address") as url:
        logger.info("serving metrics", url=f"{url}metrics")
        yield


async def _metrics(_: web.Request) -> web.Response:
    gauges = Gauges(HEALTH, await log_ends(HEALTH.log) if HEALTH.log else {})
    return web.Response(
        body=generate_latest(REGISTRY) + generate_latest(gauges),
        headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4},
    )


async def _alive(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _ready(request: web.Request) -> web.Response:
    cause = await HEALTH.why_not_ready(in_rollout="rollout" in request.query)
    return web.Response(status=503 if cause else 200, text=f"{cause or 'ok'}\n")


class Gauges:
    """The metrics that are read off the state at each scrape, and so cost nothing in between."""

    def __init__(self, health: ProcessHealth, ends: Mapping[str, int]) -> None:
        self._health, self._ends = health, ends

    def collect(self) -> Iterator[Metric]:
        yield from self._of_the_log()
        yield from self._of_the_roles()
        # Only the allocator that has a pool speaks for it, so that sums over replicas are right.
        states = {
            pool: follower.state
            for (role, pool), follower in self._health.followers.items()
            if role is Role.ALLOCATOR and self._health.active[role, pool]
        }
        yield from _of_the_cluster(states)
        yield from _of_the_queues(states)

    def _of_the_log(self) -> Iterable[Metric]:
        reachable = _gauge("log_reachable", "1 if the log answers.")
        used = _gauge("log_used_bytes", "What the log takes of its disk.")
        free = _gauge("log_free_bytes", "What is left of that disk.")
        reachable.add_metric((), bool(self._ends))
        if disk := self._health.disk:
            used.add_metric((), disk.used_bytes)
            free.add_metric((), disk.free_bytes)
        return reachable, used, free

    def _of_the_roles(self) -> Iterable[Metric]:
        health, ends = self._health, self._ends
        about = "1 if this process is active in the role, and 0 if it stands by."
        active = _gauge("active", about, "role", "pool")
        about = "1 if this process sees that the pool's scheduling has stopped for this cause."
        stalled = _gauge("stalled", about, "pool", "cause")
        lag = _gauge("lag_records", "Records that the role has yet to fold.", "role", "pool")
        unreadable = CounterMetricFamily(
            "headrace_unreadable_records", "Records that were passed over.", labels=("role", "pool")
        )
        for pool in health.log.pools if health.log else ():
            for role in sorted(health.roles):
                active.add_metric((role, pool), bool(health.active[role, pool]))
            for cause in Cause:
                stalled.add_metric((pool, cause), cause in health.stalls.get(pool, ()))
        for (role, pool), follower in health.followers.items():
            unreadable.add_metric((role, pool), follower.cursor.unreadable)
            # A processor that stands by folds nothing.
            if pool in ends and (role is Role.ALLOCATOR or health.active[role, pool]):
                lag.add_metric((role, pool), max(0, ends[pool] - 1 - follower.applied))
        return active, stalled, lag, unreadable


def _of_the_cluster(states: Mapping[str, ClusterState]) -> Iterable[Metric]:
    about = "1 if every watch is whole. Nothing is decided otherwise."
    current = _gauge("view_current", about, "pool")
    about = "1 for a kind that cannot be listed or watched. The pods that depend on it wait."
    unavailable = _gauge("kind_unavailable", about, "pool", "kind")
    log_time = _gauge("log_time_seconds", "The informer's clock in its last record.", "pool")
    about = "Binds, evictions and partitions that have no outcome yet."
    commands = _gauge("open_commands", about, "pool")
    pending = _gauge("pending_pods", "Pods that are not bound or being bound.", "pool", "reason")
    for pool, state in states.items():
        current.add_metric((pool,), state.current)
        for kind in state.unavailable:
            unavailable.add_metric((pool, kind), 1)
        log_time.add_metric((pool,), state.now_ms / 1000)
        commands.add_metric((pool,), len(state.open_commands()))
        for reason, count in sorted(_pending(state).items()):
            pending.add_metric((pool, reason), count)
    return current, unavailable, log_time, commands, pending


def _of_the_queues(states: Mapping[str, ClusterState]) -> Iterator[Metric]:
    queues = [(pool, row) for pool, state in states.items() for row in _own_queues(state)]
    for name, about in _SHARES.items():
        about = f"{about}, in GPUs, cores and bytes."
        gauge = _gauge(f"queue_{name}", about, "pool", "queue", "resource")
        for pool, row in queues:
            share = getattr(row, name)
            amounts = {"gpu": share.gpu, "cpu": share.cpu / 1000, "memory": share.memory}
            for resource, amount in amounts.items():
                # Below zero is unlimited.
                if amount >= 0:
                    gauge.add_metric((pool, row.name, resource), amount)
        yield gauge
    budgets = [(pool, row.name, row.budget) for pool, row in queues if row.budget]
    for name, field, about in (
        ("queue_budget_gpu_hours", "gpu_hours", "A queue's budget for one period."),
        ("queue_spent_gpu_hours", "spent", "What it has spent in the present period."),
    ):
        gauge = _gauge(name, about, "pool", "queue")
        for pool, queue, budget in budgets:
            gauge.add_metric((pool, queue), getattr(budget, field))
        yield gauge


def _own_queues(state: ClusterState) -> Iterator[QueueRow]:
    """Every pool is told of every queue."""
    foreign = {name for name, queue in state.catalog.queues.items() if queue.pool}
    return (row for name, row in queue_rows(state).items() if name not in foreign)


def _pending(state: ClusterState) -> collections.Counter[str]:
    return collections.Counter(
        pod.report.command.reason if pod.report else "Undecided"
        for pod in state.pods.values()
        if pod.stage in ("pending", "waiting")
    )


def _gauge(name: str, about: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"headrace_{name}", about, labels=labels)
