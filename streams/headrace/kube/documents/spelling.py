"""Guessing which name was meant."""

from collections.abc import Iterable
from difflib import get_close_matches

# No field's name is this long, and comparing takes time by the square of the length.
_MAX_COMPARED_CHARS = 100


def closest(written: str, names: Iterable[str], likeness: float) -> str | None:
    """Case, dashes and underscores do not count. `likeness` is the least, from 0 to 1."""
    plain = {_plain(name): name for name in names}
    close = get_close_matches(_plain(written), plain, 1, likeness)
    return plain[close[0]] if close else None


def _plain(name: str) -> str:
    return name[:_MAX_COMPARED_CHARS].lower().replace("-", "").replace("_", "")
