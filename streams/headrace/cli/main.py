"""The entry point."""

import signal
import sys

INTERRUPTED = 128 + signal.SIGINT


def main() -> None:
    try:
        # Loading takes long enough for a Ctrl-C to land in it.
        from headrace.cli.app import exit_status_of_command

        sys.exit(exit_status_of_command())
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
