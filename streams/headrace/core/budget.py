"""How much one decision may hold. What is left over goes in the next."""

# Kafka refuses records over 1 MB.
MAX_DECISION_BYTES = 512 * 1024
# A backlog's first binds start while the rest is still being decided.
MAX_DECISION_BINDS = 500
_HEADER_BYTES = 1024


class Budget:
    def __init__(self) -> None:
        self._bytes = MAX_DECISION_BYTES - _HEADER_BYTES
        self._binds = MAX_DECISION_BINDS
        self.exhausted = False

    def spend(self, size_bytes: int, binds: int = 0) -> bool:
        """Take this much if it is there. After one refusal, everything is refused."""
        self._bytes -= size_bytes
        self._binds -= binds
        self.exhausted = self._bytes < 0 or self._binds < 0
        return not self.exhausted
