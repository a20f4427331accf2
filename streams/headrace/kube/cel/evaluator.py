"""Asking the child process, which starts when the first selector is met."""

import atexit
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from subprocess import DEVNULL, PIPE, Popen

import orjson

from headrace.errors import HeadraceError

# The API server's limit.
MAX_EXPRESSION_BYTES = 10 * 1024
# An ordinary selector takes a hundredth of this for a device.
CPU_S_PER_DEVICE = 0.002
CPU_S_PER_CALL = 0.25


@dataclass(frozen=True, slots=True)
class CelDevice:
    """What a selector sees. A name with no domain is in the driver's."""

    driver: str
    attributes: Mapping[str, bool | int | str]
    versions: Mapping[str, str]
    capacity: Mapping[str, str]
    allow_multiple_allocations: bool = False


class TooCostlyError(Exception):
    """The selector is over a limit, and should not be tried on other devices."""


class _Worker:
    def __init__(self) -> None:
        self._process: Popen[bytes] | None = None
        self._lock = threading.Lock()

    def ask(self, question: bytes) -> list[bool | str]:
        with self._lock:
            answer, status = self._try(question)
            # Something else may have ended it, such as a signal to the whole process group.
            if not answer and status != -signal.SIGPROF:
                answer, status = self._try(question)
        if not answer:
            resource = "CPU time" if status == -signal.SIGPROF else "memory"
            raise TooCostlyError(f"it takes too much {resource}")
        answers: list[bool | str] = orjson.loads(answer)
        return answers

    def stop(self) -> int | None:
        process, self._process = self._process, None
        if process:
            process.communicate()
        return process.returncode if process else None

    def _try(self, question: bytes) -> tuple[bytes, int | None]:
        process = self._process = self._process or _start()
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(question + b"\n")
            process.stdin.flush()
        answer = process.stdout.readline()
        return (answer, None) if answer.endswith(b"\n") else (b"", self.stop())


def _start() -> Popen[bytes]:
    command = [sys.executable, "-P", "-m", "headrace.kube.cel.worker"]
    with suppress(OSError):
        process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
        if process.stdout and process.stdout.readline():
            return process
        process.communicate()
    raise HeadraceError(
        "the process that evaluates CEL selectors does not start",
        f"Run `{' '.join(command)}` to see why.",
    )


_WORKER = _Worker()
atexit.register(_WORKER.stop)


def evaluate(expression: str, devices: Sequence[CelDevice]) -> list[bool | str]:
    """For each device, whether it matches or else the error. It blocks.

    Raises `TooCostlyError`, or `HeadraceError` if no selector can be evaluated.
    """
    if len(expression.encode()) > MAX_EXPRESSION_BYTES:
        raise TooCostlyError(f"it is longer than {MAX_EXPRESSION_BYTES // 1024} KiB")
    limit_s = CPU_S_PER_CALL + CPU_S_PER_DEVICE * len(devices)
    return _WORKER.ask(orjson.dumps([expression, devices, limit_s]))
