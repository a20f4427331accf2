"""Folders of downloads that are filled once and shared between runs."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path


def cache_root() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HEADRACE_TEST_CACHE") or user_cache / "headrace-tests").resolve()


def cached_folder(name: str, recipe: str, fill: Callable[[Path], None]) -> Path:
    """Return the folder that `fill` made for this recipe, calling it if none ever finished."""
    key = f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    root = cache_root()
    root.mkdir(parents=True, exist_ok=True)
    folder = root / key
    # A marker instead of a rename, because conda packages embed the path they are installed at.
    marker = folder / ".complete"
    with (root / f"{key}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            marker.touch()
    return folder
