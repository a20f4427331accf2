"""The hash chain, worked out again from the stored bytes.

Each decision seals the records up to its basis with `log_hash`, and the decision before it with
`prev_hash`. Past a break, hashing goes on from the hash that the decision recorded, so that one
altered record is one finding and a later one is still found.
"""

from collections import deque
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

from headrace.history.audit.findings import Finding, Report
from headrace.history.audit.fold_view import Chain
from headrace_schemas.records import Decision

# A decision whose basis or parent is further back than this seals nothing. The next one does.
MAX_LOOK_BACK = 100_000
# How far before a decision its basis is looked for, once offsets may have shifted.
MAX_RECORDS_IN_FLIGHT = 32


class Head(NamedTuple):
    """The hash of every record up to an offset."""

    offset: int
    hash: str

    def __str__(self) -> str:
        return f"{self.offset}:{self.hash}"


class _Branch:
    """Running hashes, by the offsets that the writer saw. Stored offsets are `shift` higher."""

    def __init__(self, basis: int, digest: bytes, shift: int) -> None:
        self.hashes = deque([digest], MAX_LOOK_BACK)
        self.last, self.shift = basis, shift

    def extend(self, value: bytes) -> None:
        self.hashes.append(sha256(self.hashes[-1] + value).digest())
        self.last += 1

    def predates(self, basis: int) -> bool:
        """Whether it began before that record, and so has something to say of it."""
        return self.last - basis < len(self.hashes) - 1

    def confirms(self, decision: Decision) -> bool:
        basis = decision.basis_offset
        known = basis <= self.last and self.predates(basis)
        return known and self.hashes[basis - self.last - 1].hex() == decision.log_hash


@dataclass(slots=True)
class _Break:
    first: int
    last: int
    noticed_at: int
    seq: int
    altered_decision: int | None = None


class HashChain:
    def __init__(self, report: Report, opening: Chain) -> None:
        self._report = report
        self._stored = self._trusted = _Branch(opening.offset, opening.log_hash, 0)
        # A scheduler that restarts on a damaged log hashes what is stored, so that stays in.
        self._branches = [self._stored]
        self._recent: deque[bytes] = deque(maxlen=MAX_RECORDS_IN_FLIGHT)
        self._offsets_by_seq: dict[int, dict[str, int]] = {
            opening.seq: {opening.head_hash: opening.offset}
        }
        self._forgotten_seq = opening.seq - 1
        self._break: _Break | None = None
        self.was_broken = False
        self.sealed = opening.offset
        """The last record that a hash covers."""

    @property
    def head(self) -> Head:
        return Head(self._stored.last, self._stored.hashes[-1].hex())

    def extend(self, value: bytes) -> None:
        self._recent.append(value)
        for branch in self._branches:
            branch.extend(value)

    def check(self, offset: int, decision: Decision, value: bytes) -> None:
        """Before `extend`. A fenced or resent decision was as right about its basis as any."""
        parents = self._offsets_by_seq.get(decision.seq - 1, {})
        linked = decision.prev_hash in parents or 0 < decision.seq <= self._forgotten_seq + 1
        if branch := next((each for each in self._branches if each.confirms(decision)), None):
            self._go_on_with(branch, decision)
            if not linked:
                message = "Its prev_hash and seq follow no earlier decision"
                self._add(offset, message, offset, offset)
        elif self._can_judge(decision):
            self._note_break(offset, decision, parents, linked)
            self._start_again(offset, decision)
        self._remember(offset, decision, value)

    def finish(self) -> None:
        self._close_break(None)

    def _can_judge(self, decision: Decision) -> bool:
        """Not if it is a late copy from before the hashes that are at hand."""
        follows_break = self._break is not None and decision.seq > self._break.seq
        basis = decision.basis_offset
        return follows_break or basis < 0 or self._branches[-1].predates(basis)

    def _go_on_with(self, branch: _Branch, decision: Decision) -> None:
        if (covered := decision.basis_offset + branch.shift) > self.sealed:
            self._close_break(branch.shift - self._trusted.shift)
            self.sealed, self._trusted = covered, branch
            self._branches = list(dict.fromkeys((self._stored, branch)))

    def _note_break(
        self, offset: int, decision: Decision, parents: dict[str, int], linked: bool
    ) -> None:
        self.was_broken = True
        first = self.sealed + 1
        first += parents.get(decision.prev_hash) == first
        last = min(decision.basis_offset + self._trusted.shift, offset)
        if first > last:
            first = last = offset
        found = self._break = self._break or _Break(first, last, offset, decision.seq)
        found.last = max(found.last, last)
        if not linked and found.altered_decision is None and decision.seq > 1:
            found.altered_decision = min(parents.values(), default=None)
        self.sealed = max(self.sealed, min(last, offset - 1))

    def _start_again(self, offset: int, decision: Decision) -> None:
        """Try each recent record as its basis. The next decision shows which one was."""
        try:
            digest = bytes.fromhex(decision.log_hash)
        except ValueError:
            return
        basis, recent = decision.basis_offset, list(self._recent)
        self._branches = list(dict.fromkeys((self._stored, self._trusted)))
        for landed in range(len(recent)):
            self._branches.append(branch := _Branch(basis, digest, offset - 1 - landed - basis))
            for value in recent[len(recent) - landed :]:
                branch.extend(value)

    def _close_break(self, added: int | None) -> None:
        found, self._break = self._break, None
        if found is None:
            return
        first, last, offset = found.first, found.last, found.first
        place = f"at offset {first}" if first == last else f"between offsets {first} and {last}"
        if added:
            what = f"{abs(added)} record(s) were {'inserted' if added > 0 else 'dropped'} {place}"
        elif found.altered_decision is not None:
            offset = found.altered_decision
            what = "This decision was altered"
        else:
            how = "altered or moved" if added == 0 else "altered, moved, dropped or inserted"
            what = f"A record was {how} {place}"
        message = f"{what}: the hashes in the decision at offset {found.noticed_at} do not match"
        self._add(offset, message, first, last, added)

    def _add(self, offset: int, message: str, first: int, last: int, added: int | None = 0) -> None:
        figures = {"first": first, "last": last, "records_added": added}
        self._report.add(Finding(offset, "BrokenChain", "log", message, figures))

    def _remember(self, offset: int, decision: Decision, value: bytes) -> None:
        rivals = self._offsets_by_seq.setdefault(decision.seq, {})
        rivals.setdefault(sha256(value).hexdigest(), offset)
        if len(self._offsets_by_seq) > MAX_LOOK_BACK:
            # In bulk, since finding a dict's first key gets slow as keys are taken from its front.
            for seq in sorted(self._offsets_by_seq)[1 : MAX_LOOK_BACK // 2]:
                del self._offsets_by_seq[seq]
                self._forgotten_seq = seq
