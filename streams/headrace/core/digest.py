"""A fingerprint of the state that costs only what changes."""

from collections.abc import Iterator
from hashlib import blake2b
from typing import Protocol

DIGEST_BYTES = 16


class Part(Protocol):
    def fingerprint(self) -> str: ...


class Digest:
    """The XOR of one hash for each named part, so their order does not matter."""

    def __init__(self) -> None:
        self._parts: dict[str, int] = {}
        self._total = 0
        self.changed: dict[str, Part] = {}
        """Hashed only when the digest is read, since most change again, or go, before that."""

    def put(self, name: str, content: str) -> None:
        self.put_hash(name, _hash(f"{name}\n{content}"))

    def put_hash(self, name: str, part: int) -> None:
        self._total ^= self._parts.get(name, 0) ^ part
        self._parts[name] = part

    def drop(self, name: str) -> None:
        self.changed.pop(name, None)
        self._total ^= self._parts.pop(name, 0)

    def hashes(self) -> Iterator[tuple[str, int]]:
        self._catch_up()
        return ((name, self._parts[name]) for name in sorted(self._parts))

    def hex(self) -> str:
        self._catch_up()
        return self._total.to_bytes(DIGEST_BYTES).hex()

    def _catch_up(self) -> None:
        for name, part in self.changed.items():
            self.put(name, part.fingerprint())
        self.changed.clear()


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=DIGEST_BYTES).digest())
