"""Wall-clock time, in the log's unit. The core never reads it."""

import time
from datetime import UTC, datetime

# Of the year 9999. A record could hold any number.
_LAST_SECOND = 253_402_300_799


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def timestamp(time_ms: int) -> str:
    """RFC 3339 to the second, as Kubernetes writes it."""
    return datetime.fromtimestamp(min(time_ms // 1000, _LAST_SECOND), UTC).strftime(
        "%Y-%m-%dT%H:%M:%SZ"
    )


def zoned_time(text: str) -> datetime | None:
    """None unless it is a time with a zone. Without one it could be the cluster's or the user's."""
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        return None
    return moment if moment.tzinfo else None


def to_ms(moment: datetime) -> int:
    return round(moment.timestamp() * 1000)
