"""The metrics that the roles count as they work. A process has one set."""

from collections.abc import Iterable

from prometheus_client import Counter, Histogram

from headrace_schemas.commands import Command, EvictPod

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
