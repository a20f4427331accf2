"""A fingerprint of the state that costs only what changes."""

from collections.abc import Iterator
from hashlib import blake2b
from typing import Protocol

DIGEST_BYTES = 16

# Quicker to copy than to make.
_UNFED = blake2b(digest_size=DIGEST_BYTES)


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
        hasher = _UNFED.copy()
        hasher.update(f"{name}\n{content}".encode())
        self.put_hash(name, int.from_bytes(hasher.digest()))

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
