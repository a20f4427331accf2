"""What `--log` and `--pools` name: an SQLite file or Kafka topics, and their node pools."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import HeadraceError

DEFAULT_PREFIX = "headrace"
MAX_PORT = 65535

_SERVER = r"(?:[\w.-]+|\[[0-9a-fA-F:]+\]):[0-9]{1,5}"
_KAFKA_URL = re.compile(rf"kafka://({_SERVER}(?:,{_SERVER})*)(?:/([\w.-]{{0,200}}))?", re.ASCII)

MAX_POOLS = 256

# A pool is chosen by a label, so its name is a label's value.
_NAME = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)


@dataclass(frozen=True, slots=True)
class KafkaAddress:
    servers: tuple[str, ...]
    prefix: str

    def topic(self, name: str) -> str:
        return f"{self.prefix}.{name}"

    def group(self, role: str) -> str:
        return f"{self.prefix}-{role}"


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


def check_pool_names(pools: Sequence[str]) -> None:
    if len(pools) > MAX_POOLS:
        raise HeadraceError(f"{len(pools)} pools are over the limit of {MAX_POOLS}", "Give fewer.")
    for name in pools:
        if not _NAME.fullmatch(name):
            raise HeadraceError(
                f"{name[:80]!r} cannot be a pool's name",
                "Use a label's value: up to 63 letters and digits, with - _ or . between them.",
            )
        if pools.count(name) > 1:
            raise HeadraceError(f"the pool {name} is named twice", "Name each pool once.")


def partition_of(name: str, pools: Sequence[str]) -> int:
    if name not in pools:
        known = "one pool is" if len(pools) == 1 else "pools are"
        raise HeadraceError(f"the log has no pool {name}", f"Its {known} {', '.join(pools)}.")
    return pools.index(name)
