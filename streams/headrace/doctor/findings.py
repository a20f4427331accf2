"""The result of one check."""

from dataclasses import dataclass
from typing import Literal

from headrace.errors import HeadraceError

Status = Literal["ok", "warning", "fault", "skipped"]
"""With a warning Headrace runs, but without something. With a fault it would fail or lose data."""


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    status: Status
    message: str
    remedy: str | None = None


def failed(check: str, error: HeadraceError) -> Finding:
    return Finding(check, "fault", error.cause, error.remedy)
