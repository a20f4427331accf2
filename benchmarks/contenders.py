"""The schedulers in the race, and how each is started."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from testbed.control_plane import ControlPlane
from testbed.headrace_run import BYTECODE, PROGRAM, ROLES
from testbed.kube_scheduler import USER, kube_scheduler
from testbed.processes import Process, running

# Both answer to it, so that they can be given the very same pods.
SCHEDULER_NAME = "headrace"


@dataclass(frozen=True)
class Headrace:
    sqlite: bool = False
    process_per_role: bool = False
    warm_broker: bool = False
    """It has served an earlier run, and has this run's topics."""

    name = "headrace"

    @property
    def needs_broker(self) -> bool:
        return not self.sqlite

    @property
    def setup(self) -> str:
        processes = "one process per role" if self.process_per_role else "one process"
        kafka = "a warm Kafka" if self.warm_broker else "a new Kafka"
        return f"{processes}, on {'SQLite' if self.sqlite else kafka}"

    @contextmanager
    def start(self, plane: ControlPlane, log: str | None) -> Iterator[list[Process]]:
        folder = Path(tempfile.mkdtemp(prefix="headrace-", dir=plane.folder))
        log = log or str(folder / "headrace.db")
        # As kube-scheduler's user, so that the API server's flow control treats both alike.
        kubeconfig = plane.kubeconfig_for(USER)
        command = [str(PROGRAM), "run", "--log", log, "--kubeconfig", str(kubeconfig)]
        commands = (
            {role: [*command, "--role", role] for role in ROLES}
            if self.process_per_role
            else {self.name: command}
        )
        with ExitStack() as stack:
            yield [
                stack.enter_context(running(words, folder / f"{name}.log", BYTECODE))
                for name, words in commands.items()
            ]


class KubeScheduler:
    name = "kube-scheduler"
    needs_broker = warm_broker = False
    setup = "default profile, rate limits lifted"

    @contextmanager
    def start(self, plane: ControlPlane, log: str | None) -> Iterator[list[Process]]:
        with kube_scheduler(plane, SCHEDULER_NAME) as process:
            yield [process]


Contender = Headrace | KubeScheduler
