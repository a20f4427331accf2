"""Settings for Python's garbage collector."""

import gc

# At Python's default, looking for garbage takes longer than restoring a large state.
ALLOCATIONS_PER_COLLECTION = 100_000


def collect_seldom() -> None:
    """A state is large and long-lived, and what dies young is freed by its reference count."""
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
