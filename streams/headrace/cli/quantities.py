"""Lengths of time and factors, as people type them. The schemas load late, for quick help."""

import re
from decimal import Decimal, InvalidOperation

from headrace.errors import HeadraceError

MAX_FACTOR = 1_000_000
NEVER_SPELLED = "never"
MILLI = 1000

# Go's durations stop at hours.
_DAYS_IN = {"d": 1, "w": 7}
_LONG_TERM = re.compile(r"(?<![0-9.])([0-9.]++)([dw])")
_SPACE_AFTER_UNIT = re.compile(r"(?<=[a-z])\s+")


def duration_ms(text: str, flag: str, never: int | None = None) -> int | None:
    from headrace.kube.objects.quantities import parse_duration_ms
    from headrace.kube.objects.validation import quote

    def in_milliseconds(term: re.Match[str]) -> str:
        return f"{parse_duration_ms(f'{term[1]}h') * 24 * _DAYS_IN[term[2]]}ms"

    written = _SPACE_AFTER_UNIT.sub("", text.strip())
    if written.lower() == NEVER_SPELLED:
        return never
    try:
        return parse_duration_ms(_LONG_TERM.sub(in_milliseconds, written))
    except ValueError:
        raise HeadraceError(
            f"{flag} {quote(text)} is not a length of time",
            f"Write it as 90s, 5m, 1h30m, 7d or {NEVER_SPELLED}.",
        ) from None


def thousandths(text: str, flag: str) -> int:
    from headrace.kube.objects.validation import quote

    try:
        number = Decimal(text)
        if -MAX_FACTOR <= number <= MAX_FACTOR and number == round(number, 3):
            return int(number * MILLI)
    except InvalidOperation:
        pass
    raise HeadraceError(
        f"{flag} {quote(text)} is not a number up to {MAX_FACTOR} with at most three decimals",
        "Write it as 1 or 1.25.",
    )
