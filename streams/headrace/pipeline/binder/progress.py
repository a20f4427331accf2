"""How far the binder may say that it has read."""


class Progress:
    """A crash repeats every command from the oldest one that is not finished."""

    def __init__(self, start: int) -> None:
        self._next = start
        self._open: dict[int, None] = {}
        """Oldest first."""

    def __len__(self) -> int:
        return len(self._open)

    @property
    def position(self) -> int:
        return next(iter(self._open), self._next)

    def begin(self, offset: int) -> None:
        self._open[offset] = None
        self._next = offset + 1

    def finish(self, offset: int) -> None:
        del self._open[offset]
