"""`python -m testbed.skew SECONDS ARGUMENTS...` is `headrace` with a wall clock that is wrong."""

import os
import runpy
import sys
import time

if __name__ == "__main__":
    ahead_s, true_ns = int(sys.argv.pop(1)), time.time_ns
    time.time_ns = lambda: true_ns() + ahead_s * 10**9
    time.time = lambda: time.time_ns() / 10**9
    # Its compiled parts would stamp records with the true time.
    os.environ["AIOKAFKA_NO_EXTENSIONS"] = "1"
    runpy.run_module("headrace", run_name="__main__")
