"""A throwaway Apache Kafka broker (KRaft, one node) on loopback."""

import base64
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from testbed import programs
from testbed.ports import HOST, free_ports, is_listening
from testbed.processes import Process, running


class Broker:
    """Keeps its ports and data across `kill` and `start`, so that tests can crash it."""

    process: Process

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self._port, controller_port = free_ports(2)
        self.address = f"{HOST}:{self._port}"
        self._cleanup = cleanup
        self._log = folder / "kafka.log"
        self._config = folder / "server.properties"
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{HOST}:{controller_port}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{HOST}:{controller_port}",
            "advertised.listeners": f"PLAINTEXT://{self.address}",
            "log.dirs": folder / "data",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
        }
        self._config.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        self._format_storage()

    def start(self) -> None:
        self.process = self._run_java("kafka.Kafka", str(self._config))
        self.process.wait_until(lambda: is_listening(self._port))

    def kill(self) -> None:
        self.process.kill()

    def _format_storage(self) -> None:
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        tool = self._run_java(
            "kafka.tools.StorageTool",
            "format",
            f"--cluster-id={cluster_id}",
            f"--config={self._config}",
        )
        if tool.wait() != 0:
            raise RuntimeError(f"Kafka's storage was not formatted; {tool.log_tail()}")

    def _run_java(self, main_class: str, *arguments: str) -> Process:
        command = [
            str(programs.java()),
            "-Xmx512m",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",  # The optimising compiler would take a core for minutes.
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            f"--class-path={programs.kafka_jars() / '*'}",
            main_class,
            *arguments,
        ]
        return self._cleanup.enter_context(running(command, self._log))


@contextmanager
def kafka_broker() -> Iterator[Broker]:
    with tempfile.TemporaryDirectory(prefix="kafka-") as folder, ExitStack() as cleanup:
        broker = Broker(Path(folder), cleanup)
        broker.start()
        yield broker
