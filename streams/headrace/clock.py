"""Wall-clock time, in the log's unit. The core never reads it."""

import time
from datetime import UTC, datetime


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def timestamp(time_ms: int) -> str:
    """RFC 3339 to the second, as Kubernetes writes it."""
    return datetime.fromtimestamp(time_ms // 1000, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def to_ms(moment: datetime) -> int:
    return round(moment.timestamp() * 1000)
