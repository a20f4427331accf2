"""A fingerprint of the state that costs only what changes."""

from hashlib import blake2b

DIGEST_BYTES = 16


class Digest:
    """The XOR of one hash for each named part, so their order does not matter."""

    def __init__(self) -> None:
        self._parts: dict[str, int] = {}
        self._total = 0

    def put(self, name: str, content: str) -> None:
        part = _hash(f"{name}\n{content}")
        self._total ^= self._parts.get(name, 0) ^ part
        self._parts[name] = part

    def drop(self, name: str) -> None:
        self._total ^= self._parts.pop(name, 0)

    def hex(self) -> str:
        return self._total.to_bytes(DIGEST_BYTES).hex()


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=DIGEST_BYTES).digest())
