"""What `--log` names: an SQLite file, or Kafka servers and a topic prefix."""

import re
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import HeadraceError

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
