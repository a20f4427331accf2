"""The entry point."""

import os
import signal
import sys
import traceback

INTERRUPTED = 128 + signal.SIGINT


def main() -> None:
    if sys.argv[1:2] != ["run"]:
        sys.exit(_exit_status())
    # Until the roles take the signal over, there is nothing to stop.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    status = 1
    try:
        status = _exit_status()
    except Exception:
        traceback.print_exc()
    sys.stdout.flush()
    # Python would wait for Faust's threads, and they for a dead broker.
    os._exit(status)


def _exit_status() -> int:
    try:
        # Loading takes long enough for a Ctrl-C to land in it.
        from headrace.cli.app import exit_status_of_command

        return exit_status_of_command()
    except KeyboardInterrupt:
        return INTERRUPTED
