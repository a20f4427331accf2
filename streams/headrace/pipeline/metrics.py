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

from headrace.core.rows import queue_rows
from headrace.core.state import ClusterState
from headrace.listening import listening
from headrace.pipeline.health import VITALS, Cause, Vitals
from headrace.pipeline.settings import Role
from headrace_schemas.commands import Command, EvictPod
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

logger = structlog.get_logger()

_SHARES = {
    "deserved": "The queue's quota",
    "fair_share": "The queue's fair share",
    "allocated": "What the queue's pods have",
    "request": "What the queue's pods have or ask for",
}

Sample = tuple[tuple[str, ...], float]


def start_at_zero(pool: str) -> None:
    """Prometheus sees no increase in a counter's first sample."""
    for failure in ("BindFailed", "EvictionFailed", "PartitionFailed"):
        OUTCOMES.labels(pool, failure)
    for action in ("consolidate", "reclaim", "preempt", "evict_stale"):
        EVICTIONS.labels(pool, action)


def count_evictions(pool: str, commands: Iterable[Command]) -> None:
    for command in commands:
        if isinstance(command, EvictPod):
            EVICTIONS.labels(pool, command.action).inc()


@asynccontextmanager
async def serving(host: str, port: int) -> AsyncIterator[None]:
    app = web.Application()
    app.add_routes(
        [web.get("/metrics", _metrics), web.get("/healthz", _alive), web.get("/readyz", _ready)]
    )
    async with listening(app, host, port, "--metrics-address") as url:
        logger.info("serving metrics", url=f"{url}metrics")
        yield


async def _metrics(_: web.Request) -> web.Response:
    gauges = Gauges(VITALS, await VITALS.log_ends())
    return web.Response(
        body=generate_latest(REGISTRY) + generate_latest(gauges),
        headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4},
    )


async def _alive(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _ready(request: web.Request) -> web.Response:
    cause = await VITALS.why_not_ready(in_rollout="rollout" in request.query)
    return web.Response(status=503 if cause else 200, text=f"{cause or 'ok'}\n")


class Gauges:
    """One scrape's view, for a registry to collect."""

    def __init__(self, vitals: Vitals, log_ends: Mapping[str, int]) -> None:
        self._vitals, self._ends = vitals, log_ends

    def collect(self) -> Iterator[Metric]:
        yield from self._of_the_process()
        # Only the allocator that has a pool speaks for it, so that sums over replicas are right.
        yield from _of_the_cluster(
            {
                pool: follower.state
                for (role, pool), follower in self._vitals.followers.items()
                if role is Role.ALLOCATOR and self._vitals.duties[role, pool]
            }
        )

    def _of_the_process(self) -> Iterator[Metric]:
        vitals, ends = self._vitals, self._ends
        pools = vitals.log.pools if vitals.log else ()
        posts = [(role, pool) for role in sorted(vitals.roles) for pool in pools]
        yield _gauge("log_reachable", "1 if the log answers.", (), [((), bool(ends))])
        yield _gauge(
            "active",
            "1 if this process has the role's turn, and 0 if it stands by.",
            ("role", "pool"),
            ((post, bool(vitals.duties[post])) for post in posts),
        )
        yield _gauge(
            "lag_records",
            "Records that the role has yet to fold.",
            ("role", "pool"),
            (
                ((role, pool), max(0, ends[pool] - 1 - follower.applied))
                for (role, pool), follower in vitals.followers.items()
                # A processor that stands by folds nothing.
                if pool in ends and (role is Role.ALLOCATOR or vitals.duties[role, pool])
            ),
        )
        yield _gauge(
            "stalled",
            "1 if this process sees that the pool's scheduling has stopped for this cause.",
            ("pool", "cause"),
            (
                ((pool, cause), cause in vitals.stalls.get(pool, ()))
                for pool in pools
                for cause in Cause
            ),
        )
        disks = [vitals.disk] if vitals.disk else []
        yield _gauge(
            "log_used_bytes",
            "What the log takes of its disk.",
            (),
            [((), d.used_bytes) for d in disks],
        )
        yield _gauge(
            "log_free_bytes", "What is left of that disk.", (), [((), d.free_bytes) for d in disks]
        )
        unreadable = CounterMetricFamily(
            "headrace_unreadable_records", "Records that were passed over.", labels=("role", "pool")
        )
        for post, follower in vitals.followers.items():
            unreadable.add_metric(post, follower.unreadable)
        yield unreadable


def _of_the_cluster(states: Mapping[str, ClusterState]) -> Iterator[Metric]:
    yield _gauge(
        "view_current",
        "1 if every watch is whole. Nothing is decided otherwise.",
        ("pool",),
        (((pool,), state.current) for pool, state in states.items()),
    )
    yield _gauge(
        "kind_unavailable",
        "1 for a kind that cannot be listed or watched. The pods that depend on it wait.",
        ("pool", "kind"),
        (((pool, kind), 1) for pool, state in states.items() for kind in state.unavailable),
    )
    yield _gauge(
        "log_time_seconds",
        "The informer's clock in its last record.",
        ("pool",),
        (((pool,), state.now_ms / 1000) for pool, state in states.items()),
    )
    yield _gauge(
        "open_commands",
        "Binds, evictions and partitions that have no outcome yet.",
        ("pool",),
        (((pool,), len(state.open_commands())) for pool, state in states.items()),
    )
    yield _gauge(
        "pending_pods",
        "Pods that are not bound or being bound.",
        ("pool", "reason"),
        (
            ((pool, reason), count)
            for pool, state in states.items()
            for reason, count in sorted(_pending(state).items())
        ),
    )
    queues = [(pool, row) for pool, state in states.items() for row in _own_queues(state)]
    for name, about in _SHARES.items():
        yield _gauge(
            f"queue_{name}",
            f"{about}, in GPUs, cores and bytes.",
            ("pool", "queue", "resource"),
            (sample for pool, row in queues for sample in _shares(pool, row, name)),
        )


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


def _shares(pool: str, row: QueueRow, name: str) -> Iterator[Sample]:
    share = getattr(row, name)
    for resource, amount in (
        ("gpu", share.gpu),
        ("cpu", share.cpu / 1000),
        ("memory", share.memory),
    ):
        # Below zero is unlimited.
        if amount >= 0:
            yield (pool, row.name, resource), amount


def _gauge(name: str, about: str, labels: tuple[str, ...], samples: Iterable[Sample]) -> Metric:
    family = GaugeMetricFamily(f"headrace_{name}", about, labels=labels)
    for values, amount in samples:
        family.add_metric(values, amount)
    return family
