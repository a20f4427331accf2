"""What an audit has found."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

# Counted in full, but a flood of one kind neither fills the memory nor hides the others.
MAX_KEPT_OF_A_KIND = 100

FindingKind = Literal[
    "BrokenChain",
    "MissingRecord",
    "UnreadableRecord",
    "WrongHeader",
    "MissingPart",
    "HeadMismatch",
    "Truncated",
    "FreshStart",
    "Unfenced",
    "WrongEngine",
    "WrongDigest",
    "WrongCharge",
    "RefusedGroup",
    "Overcommit",
    "UnallocatedClaim",
    "SliceDuringPartition",
    "IllegalPartition",
    "UsedSliceDropped",
    "PassedLimit",
    "PassedQuota",
    "ClosedQueue",
    "PartialGang",
    "ForbiddenEviction",
    "ReservedNode",
    "PutNext",
    "NotNext",
    "LeakedReservation",
    "LeakedHold",
    "NoOutcome",
    "LateOutcome",
    "EvictionLoop",
]


@dataclass(frozen=True, slots=True)
class Finding:
    offset: int
    kind: FindingKind
    subject: str
    message: str
    figures: Mapping[str, object]


class Findings:
    def __init__(self) -> None:
        self.counts: Counter[FindingKind] = Counter()
        self._kept: list[Finding] = []

    def add(self, finding: Finding) -> None:
        self.counts[finding.kind] += 1
        if self.counts[finding.kind] <= MAX_KEPT_OF_A_KIND:
            self._kept.append(finding)

    def in_order(self) -> list[Finding]:
        return sorted(self._kept, key=lambda finding: finding.offset)


class Report:
    def __init__(self) -> None:
        self.violations = Findings()
        self.notices = Findings()
        """What is amiss through no fault of the scheduler's."""

    def add(self, *findings: Finding, excuse: str | None = None) -> None:
        for finding in findings:
            if excuse is None:
                self.violations.add(finding)
            else:
                self.notices.add(replace(finding, message=f"{finding.message}; {excuse}"))
