"""Which nodes changed lately, so that a cache can recompute those alone."""

MAX_ENTRIES = 1 << 15


class Journal:
    def __init__(self) -> None:
        self.mark = 0
        """Grows with every change. A reader keeps the one that it has caught up with."""
        self._rows: list[int] = []

    def note(self, row: int) -> None:
        self.mark += 1
        self._rows.append(row)
        if len(self._rows) > MAX_ENTRIES:
            del self._rows[: MAX_ENTRIES // 2]

    def note_all(self) -> None:
        self.mark += 1
        self._rows.clear()

    def since(self, mark: int) -> list[int] | None:
        """The rows changed after `mark`, or None if that is no longer known."""
        behind = self.mark - mark
        if behind > len(self._rows):
            return None
        return list(set(self._rows[len(self._rows) - behind :]))
