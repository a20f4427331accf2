"""Which nodes changed lately, so that a cache can recompute those alone."""


class Journal:
    def __init__(self) -> None:
        self.mark = 0
        """Grows with every change. A reader keeps the one that it has caught up with."""
        self._all_changed_at = 0
        self._changed_at: dict[int, int] = {}
        """By row, the latest last."""

    def note(self, row: int) -> None:
        self.mark += 1
        self._changed_at.pop(row, None)
        self._changed_at[row] = self.mark

    def note_all(self) -> None:
        self.mark = self._all_changed_at = self.mark + 1

    def since(self, mark: int) -> list[int] | None:
        """The rows changed after `mark`, or None if all have."""
        if mark < self._all_changed_at:
            return None
        rows = []
        for row, changed_at in reversed(self._changed_at.items()):
            if changed_at <= mark:
                break
            rows.append(row)
        return rows
