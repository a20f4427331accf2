"""`python -m testbed.skew SECONDS ARGUMENTS...` is `headrace` with a wall clock that is wrong."""

import os
import runpy
import sys
import time
from collections.abc import Callable


def set_clock_ahead(seconds: int, patch: Callable[..., None] = setattr) -> None:
    true_ns = time.time_ns
    patch(time, "time_ns", lambda: true_ns() + seconds * 10**9)
    patch(time, "time", lambda: time.time_ns() / 10**9)


if __name__ == "__main__":
    set_clock_ahead(int(sys.argv.pop(1)))
    # Its compiled parts would stamp records with the true time.
    os.environ["AIOKAFKA_NO_EXTENSIONS"] = "1"
    runpy.run_module("headrace", run_name="__main__")
