"""Opening the log that `--log` names."""

import re
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import HeadraceError
from headrace.log.interface import Log, TrimmableLog
from headrace.log.pools import check_pool_names

DEFAULT_PREFIX = "headrace"
MAX_PORT = 65535

_SERVER = r"(?:[\w.-]+|\[[0-9a-fA-F:]+\]):[0-9]{1,5}"
_KAFKA_URL = re.compile(rf"kafka://({_SERVER}(?:,{_SERVER})*)(?:/([\w.-]{{0,200}}))?", re.ASCII)


@dataclass(frozen=True, slots=True)
class KafkaAddress:
    servers: tuple[str, ...]
    prefix: str

    def topic(self, name: str) -> str:
        return f"{self.prefix}.{name}"


Address = KafkaAddress | Path


def parse_address(text: str) -> Address:
    if text and "://" not in text and not text.startswith("kafka:"):
        return _file(text)
    if match := _KAFKA_URL.fullmatch(text):
        servers = tuple(match[1].split(","))
        if all(0 < int(server.rpartition(":")[2]) <= MAX_PORT for server in servers):
            return KafkaAddress(servers, match[2] or DEFAULT_PREFIX)
    # What precedes an @ could be a password.
    shown = re.sub(r"//.*@", "//...@", text)
    raise HeadraceError(
        f"{shown!r} is not a log's address", "Give a file path or kafka://HOST:PORT[/PREFIX]."
    )


def _file(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise HeadraceError(
            f"{text!r} starts with a home folder that does not exist", "Give the file's full path."
        ) from None


def open_log(
    address: Address, *, write: bool = False, pools: Sequence[str] | None = None
) -> AbstractAsyncContextManager[Log]:
    """A writer creates what is missing and waits out outages. A reader does neither.

    A writer's `pools` must start with those that the log has, and the rest are added.
    """
    pools = tuple(pools or ())
    check_pool_names(pools)
    # Imported here so that a command on a file does not pay for Kafka's client.
    if isinstance(address, KafkaAddress):
        from headrace.log.kafka import open_kafka

        return open_kafka(address, write=write, pools=pools)
    from headrace.log.sqlite import SqliteLog, open_sqlite

    if pools and pools != SqliteLog.pools:
        raise HeadraceError(
            f"an SQLite log has the one pool {SqliteLog.name}", "Use a kafka:// log for others."
        )
    return open_sqlite(address, write=write)


def open_for_trimming(address: Address) -> AbstractAsyncContextManager[TrimmableLog]:
    """As a reader that may also delete."""
    if isinstance(address, KafkaAddress):
        from headrace.log.kafka import open_kafka

        return open_kafka(address, write=False, pools=())
    from headrace.log.sqlite import open_sqlite

    return open_sqlite(address, write=False, trim=True)
