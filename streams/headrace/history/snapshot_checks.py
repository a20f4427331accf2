"""Holding the stored snapshots against a state that was folded without them."""

from collections import defaultdict
from dataclasses import dataclass, field
from hashlib import sha256

from headrace.core.snapshot import SNAPSHOT_FORMAT, encode
from headrace.core.state import ClusterState
from headrace.log.interface import Log
from headrace.log.snapshots import Label, restored


@dataclass(slots=True)
class SnapshotFindings:
    good: int = 0
    unusable: int = 0
    """Damaged or another log's. Readers pass over them."""
    other_release: int = 0
    """In a newer format. Readers pass over them."""
    wrong: list[int] = field(default_factory=list)
    """The offsets of those that readers would trust, although they hold another state."""


class SnapshotChecks:
    def __init__(self, log: Log, labels: list[Label]) -> None:
        self._log = log
        self.findings = SnapshotFindings()
        self._labels_at: defaultdict[int, list[Label]] = defaultdict(list)
        for label in labels:
            self._labels_at[label.offset].append(label)

    async def check(self, state: ClusterState) -> None:
        findings = self.findings
        for label in self._labels_at.pop(state.chain.offset, ()):
            if label.format > SNAPSHOT_FORMAT:
                findings.other_release += 1
            # As a reader would. Its label proves nothing, and releases write a state differently.
            elif (found := await restored(self._log, label)) is None:
                findings.unusable += 1
            elif _hash_of(found.state) == _hash_of(state):
                findings.good += 1
            else:
                findings.wrong.append(label.offset)


def _hash_of(state: ClusterState) -> str:
    return sha256(b"".join(encode(state))).hexdigest()
