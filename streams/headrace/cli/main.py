"""The entry point."""

import atexit
import gc
import os
import signal
import sys
import threading
import time

INTERRUPTED = 128 + signal.SIGINT
THREAD_PATIENCE_S = 2
# At Python's default, looking for garbage takes longer than restoring a large state.
ALLOCATIONS_PER_COLLECTION = 100_000
# These keep nearly all that they make until they end, a few seconds later.
QUICK_QUERIES = ("state", "queues", "explain", "jobs")
ALLOCATIONS_OF_A_QUERY = 3_000_000


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        # Until the roles take the signal over, there is nothing to stop.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _cut_fixed_costs()
    status, earlier = 1, set(threading.enumerate())
    try:
        # Loading takes long enough for a Ctrl-C to land in it.
        from headrace.cli.app import exit_status_of_command

        status = exit_status_of_command()
    except KeyboardInterrupt:
        status = INTERRUPTED
    finally:
        if left := [each for each in threading.enumerate() if not (each.daemon or each in earlier)]:
            threading.Thread(target=_exit_despite, args=(left, status), daemon=True).start()
    sys.exit(status)


def _cut_fixed_costs() -> None:
    collect_seldom()
    if sys.argv[1:2] and sys.argv[1] in QUICK_QUERIES:
        gc.set_threshold(ALLOCATIONS_OF_A_QUERY)
    # Python would otherwise take every module and state apart, which can outlast the command.
    atexit.register(gc.freeze)
    # numpy would start a thread for each core, and they spin. Integers never go to them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def collect_seldom() -> None:
    """Modules and states are long-lived, and what dies young is freed by its reference count."""
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)


def _exit_despite(threads: list[threading.Thread], status: int) -> None:
    """Python waits for its threads as it exits, and Faust's wait for a dead broker for ever."""
    threading.main_thread().join()
    time.sleep(THREAD_PATIENCE_S)
    if any(each.is_alive() for each in threads):
        os._exit(status)
