"""Holding the stored snapshots against a state that was folded without them."""

from collections import defaultdict
from dataclasses import dataclass, field
from hashlib import sha256

from headrace.core.snapshot.encode import encode
from headrace.core.snapshot.lines import SNAPSHOT_FORMAT
from headrace.core.state import ClusterState
from headrace.log.interface import Log
from headrace.log.snapshot_labels import Label
from headrace.log.snapshot_reader import stored_lines
from headrace.log.snapshot_writer import this_release


@dataclass(slots=True)
class SnapshotFindings:
    good: int = 0
    unusable: int = 0
    """Damaged or another log's. Readers pass over them."""
    other_release: int = 0
    """In a newer format, or not what this release would write."""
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
            ours = label.log_hash == state.chain.log_hash.hex()
            if ours and label.format > SNAPSHOT_FORMAT:
                findings.other_release += 1
            elif not (ours and await stored_lines(self._log, label)):
                findings.unusable += 1
            elif sha256(b"".join(encode(state))).hexdigest() == label.state_hash:
                findings.good += 1
            elif label.release != this_release():
                findings.other_release += 1
            else:
                findings.wrong.append(label.offset)
