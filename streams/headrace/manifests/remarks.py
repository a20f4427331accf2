"""What there is to tell the user about the input, short of refusing it."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Remarks:
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
