"""A point in a log as people write it: an offset, a time, a date, or so long before its end."""

import re
from datetime import UTC, datetime, timedelta

from headrace.clock import zoned_time
from headrace.errors import HeadraceError
from headrace.kube.objects.quantities import parse_duration_ms
from headrace.kube.objects.validation import quote

MAX_OFFSET = 2**63 - 1
MAX_OFFSET_DIGITS = len(str(MAX_OFFSET))

Written = int | datetime | timedelta
"""A length of time counts back from the log's end."""

# Go's durations stop at hours.
_DAYS_IN = {"d": 1, "w": 7}
_LONG_TERM = re.compile(r"(?<![0-9.])([0-9.]++)([dw])")
_SPACE_AFTER_UNIT = re.compile(r"(?<=[a-z])\s+")
# A bare date, and times as the dashboard prints them.
_IN_UTC = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\d(:\d\d)?)?|.*(?=\sUTC)", re.IGNORECASE)


def parse_moment(text: str, name: str) -> Written:
    """`name` is that of the option or the argument."""
    if text.strip().isdecimal() and len(text) <= MAX_OFFSET_DIGITS:
        return int(text)
    try:
        return timedelta(milliseconds=length_ms(text))
    except (ValueError, OverflowError):
        return parse_time(text, name, ", or give an offset, or a length of time such as 7d")


def parse_time(text: str, name: str, alternative: str = "") -> datetime:
    written = text.strip()
    if (found := _IN_UTC.match(written)) and written[found.end() :].strip().upper() in ("", "UTC"):
        day, _, time = found[0].strip().upper().replace("T", " ").partition(" ")
        written = f"{day}T{time or '00:00'}Z"
    if (moment := zoned_time(written)) is None:
        raise HeadraceError(
            f"{name} {quote(text)} is not a time with a zone",
            f"Write it as 2026-01-15, 2026-01-15T10:00:00Z or "
            f"2026-01-15T11:00:00+01:00{alternative}.",
        )
    return moment


def length_ms(text: str) -> int:
    """Raises `ValueError`."""

    def in_milliseconds(term: re.Match[str]) -> str:
        return f"{parse_duration_ms(f'{term[1]}h') * 24 * _DAYS_IN[term[2]]}ms"

    return parse_duration_ms(
        _LONG_TERM.sub(in_milliseconds, _SPACE_AFTER_UNIT.sub("", text.strip()))
    )


def before(end_ms: int, length: timedelta) -> datetime:
    return datetime.fromtimestamp(max(0, end_ms / 1000 - length.total_seconds()), UTC)
