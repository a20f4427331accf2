"""Throwaway Apache Kafka brokers (KRaft) on loopback."""

import base64
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from testbed import programs
from testbed.ports import HOST, free_ports, is_listening
from testbed.processes import Process, running


class Quorum:
    """What the brokers of one cluster agree on beforehand. Each is a controller too."""

    def __init__(self, size: int) -> None:
        self.id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        self.ports = dict(enumerate(free_ports(size), 1))


class Broker:
    """Keeps its ports and data across `kill` and `start`, so that tests can crash it."""

    process: Process

    def __init__(
        self,
        folder: Path,
        cleanup: ExitStack,
        quorum: Quorum,
        node_id: int = 1,
        *,
        host: str = HOST,
        protocols: Sequence[str] = (),
        settings: Mapping[str, object] = {},
        format_options: Sequence[str] = (),
    ) -> None:
        """Beside its plain listener, it has one for each of `protocols`."""
        names = ("PLAINTEXT", *protocols)
        self._host, self._ports = host, free_ports(len(names))
        self.addresses = {name: f"{host}:{self._ports[i]}" for i, name in enumerate(names)}
        self.address, self.node_id = self.addresses["PLAINTEXT"], node_id
        self._cleanup = cleanup
        self._log = folder / f"kafka-{node_id}.log"
        self._config = folder / f"server-{node_id}.properties"
        listeners = ",".join(f"{name}://{address}" for name, address in self.addresses.items())
        voters = (f"{voter}@{HOST}:{port}" for voter, port in quorum.ports.items())
        settings = {
            "process.roles": "broker,controller",
            "node.id": node_id,
            "controller.quorum.voters": ",".join(voters),
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{listeners},CONTROLLER://{HOST}:{quorum.ports[node_id]}",
            "advertised.listeners": listeners,
            "log.dirs": folder / f"data-{node_id}",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": len(quorum.ports),
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            # On a busy machine the default of 2 s has the controllers elect without end.
            "controller.quorum.fetch.timeout.ms": 6000,
            "controller.quorum.request.timeout.ms": 6000,
            **settings,
        }
        self._config.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        self._format_storage(f"--cluster-id={quorum.id}", *format_options)

    def start(self) -> None:
        self.process = self._run_java("kafka.Kafka", str(self._config))
        self.process.wait_until(
            lambda: all(is_listening(port, self._host) for port in self._ports), timeout=120
        )

    def kill(self) -> None:
        self.process.kill()

    def _format_storage(self, *options: str) -> None:
        tool = self._run_java(
            "kafka.tools.StorageTool", "format", f"--config={self._config}", *options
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
def kafka_cluster(size: int, **options) -> Iterator[list[Broker]]:
    with tempfile.TemporaryDirectory(prefix="kafka-") as folder, ExitStack() as cleanup:
        quorum = Quorum(size)
        brokers = [Broker(Path(folder), cleanup, quorum, id_, **options) for id_ in quorum.ports]
        # None listens until most of them are up.
        with ThreadPoolExecutor(size) as threads:
            list(threads.map(Broker.start, brokers))
        yield brokers


@contextmanager
def kafka_broker(**options) -> Iterator[Broker]:
    with kafka_cluster(1, **options) as (broker,):
        yield broker
