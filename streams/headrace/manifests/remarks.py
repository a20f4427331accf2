"""What there is to tell the user about the input, short of refusing it."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Remarks:
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _alike: dict[Hashable, tuple[int, str, int]] = field(default_factory=dict)

    def note_once(self, subject: Hashable, note: str) -> None:
        """For what may hold of every object in a dump. Later notes on a subject are counted."""
        index, first, others = self._alike.get(subject, (len(self.notes), note, 0))
        self._alike[subject] = index, first, others + 1
        if others:
            self.notes[index] = f"{first} (and in {others:,} more)"
        else:
            self.notes.append(note)
