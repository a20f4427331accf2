"""Child processes that write to a log file and never outlive their `with` block."""

import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from testbed.waiting import eventually

T = TypeVar("T")

LOG_TAIL_CHARACTERS = 3000


class Process(subprocess.Popen[bytes]):
    """A child whose output is appended to `log`. `env` adds to the environment."""

    def __init__(
        self, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.log = log
        with log.open("ab") as output:
            # It stays in our process group, so whatever interrupts the run reaches it too.
            super().__init__(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **(env or {})},
            )

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def check_alive(self) -> None:
        if self.poll() is not None:
            raise RuntimeError(f"exited with status {self.returncode}; {self.log_tail()}")

    def wait_until(self, check: Callable[[], T | None], timeout: float = 60) -> T:
        """Like `eventually`, but fails at once if the process exits, and shows its log."""

        def check_while_alive() -> T | None:
            self.check_alive()
            return check()

        try:
            return eventually(check_while_alive, timeout)
        except AssertionError as failure:
            failure.add_note(self.log_tail())
            raise

    def stop(self, timeout: float = 30) -> int:
        """Send SIGTERM and return the exit status."""
        self.terminate()
        return self.wait(timeout)

    def kill(self) -> None:
        """Send SIGKILL and wait, so that its ports and locks are free on return."""
        super().kill()
        self.wait()

    def log_tail(self) -> str:
        return f"{self.log.name} ends:\n{self.output()[-LOG_TAIL_CHARACTERS:]}"


@contextmanager
def running(
    command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None
) -> Iterator[Process]:
    process = Process(command, log, env)
    try:
        yield process
    finally:
        process.kill()
