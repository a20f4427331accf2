"""Each queue's past use of the cluster, sampled from the log as it is folded."""

from collections.abc import Mapping
from decimal import Context
from functools import lru_cache

from headrace.core.ledger.resources import NOTHING, Resources, plus, resources_of
from headrace.core.projections.fair_share import USAGE_SCALE
from headrace.core.projections.job_index import Demand
from headrace_schemas.events import Policy

SAMPLE_MS = 60_000
# The window slides a bucket at a time: an hour, for a week.
BUCKETS = 168
# Past this many half-lives a bucket weighs nothing at `_WEIGHT_SCALE`.
_MAX_HALVINGS = 40
_WEIGHT_SCALE = 10**9
# No queue has this name.
_CAPACITY = ""


class UsageHistory:
    def __init__(self) -> None:
        self.buckets: dict[int, dict[str, Resources]] = {}
        self.bucket_ms = 0
        self.sampled_ms: int | None = None
        self.usage: dict[str, Resources] = {}
        """By queue, in millionths of the cluster's capacity over the same time."""

    def advance(
        self, now_ms: int, policy: Policy, demand: Mapping[str, Demand], capacity: Resources
    ) -> bool:
        """Charge the time since the last sample at today's allocation. True if usage changed."""
        before, bucket_ms = self.usage, (policy.usage_window_ms or 0) // BUCKETS
        if bucket_ms != self.bucket_ms:
            self.buckets, self.bucket_ms, self.sampled_ms, self.usage = {}, bucket_ms, None, {}
        if self.sampled_ms is None:
            self.sampled_ms = now_ms
        elif bucket_ms and now_ms - self.sampled_ms >= SAMPLE_MS:
            sample = {name: each.allocated for name, each in demand.items()}
            self._charge(self.sampled_ms, now_ms, sample | {_CAPACITY: capacity})
            self.sampled_ms = now_ms
            self.usage = self._weighed(now_ms // bucket_ms, policy.usage_half_life_ms)
        return self.usage != before

    def shift(self, by_ms: int) -> None:
        self.buckets = {at + by_ms // self.bucket_ms: each for at, each in self.buckets.items()}

    def forget_after(self, now_ms: int) -> None:
        self.buckets = {
            at: each for at, each in self.buckets.items() if at * self.bucket_ms <= now_ms
        }

    def _charge(self, start_ms: int, end_ms: int, sample: Mapping[str, Resources]) -> None:
        size, last = self.bucket_ms, end_ms // self.bucket_ms
        oldest = last - BUCKETS
        self.buckets = {at: bucket for at, bucket in self.buckets.items() if at >= oldest}
        for at in range(max(start_ms // size, oldest), last + 1):
            span_ms = min(end_ms, (at + 1) * size) - max(start_ms, at * size)
            bucket = self.buckets.setdefault(at, {})
            for name, amounts in sample.items():
                bucket[name] = plus(bucket.get(name, NOTHING), resources_of(amounts.basic), span_ms)

    def _weighed(self, newest: int, half_life_ms: int | None) -> dict[str, Resources]:
        totals: dict[str, Resources] = {}
        for at, bucket in self.buckets.items():
            weight = _decay((newest - at) * self.bucket_ms, half_life_ms) if half_life_ms else 1
            for name, amounts in bucket.items():
                totals[name] = plus(totals.get(name, NOTHING), amounts, weight)
        capacity = totals.pop(_CAPACITY)
        return {
            name: resources_of(
                used * USAGE_SCALE // whole if whole else 0
                for used, whole in zip(amounts.basic, capacity.basic, strict=True)
            )
            for name, amounts in totals.items()
        }


@lru_cache(2 * BUCKETS)
def _decay(age_ms: int, half_life_ms: int) -> int:
    if age_ms > _MAX_HALVINGS * half_life_ms:
        return 0
    # Decimal's ln and exp are correctly rounded, so they agree on every CPU. Floats' are not.
    exact = Context(prec=30)
    exponent = exact.multiply(exact.ln(2), exact.divide(-age_ms, half_life_ms))
    return int(exact.multiply(exact.exp(exponent), _WEIGHT_SCALE))
