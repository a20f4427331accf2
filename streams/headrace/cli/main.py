"""The entry point."""

import signal
import sys

INTERRUPTED = 128 + signal.SIGINT


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        # Until the roles take the signal over, there is nothing to stop.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        # Loading takes long enough for a Ctrl-C to land in it.
        from headrace.cli.app import exit_status_of_command

        sys.exit(exit_status_of_command())
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
