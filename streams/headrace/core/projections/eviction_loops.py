"""The guard against eviction loops.

With several resources and priorities, the rules of reclaim and preemption can lead in a circle.
So a job that keeps evicting others after being evicted itself has to stop, until something else
has changed. A steady workload therefore settles after a bounded number of evictions.
"""

from dataclasses import dataclass

from headrace.core.ledger.pods import PodState

MAX_LOOPS = 2
# A busy cluster always changes, so that alone must not be enough to start again.
BACKOFF_MS = 10 * 60_000
SWEEP_MS = 30_000


@dataclass(slots=True)
class LoopRecord:
    last_ms: int
    changes: int
    loops: int = 0
    was_evicted: bool = True
    """It has been evicted since it last evicted anybody."""
    delay_ms: int | None = None
    """Its preemption delay, which counts from `last_ms`."""


class EvictionLoops:
    def __init__(self) -> None:
        self.by_lineage: dict[str, LoopRecord] = {}
        self.changes = self.next_sweep_ms = 0

    def note_change(self) -> None:
        """Something happened that no eviction of ours caused."""
        self.changes += 1

    def knows(self, pod: PodState) -> bool:
        """Whether it may have come because of an eviction of ours."""
        return lineage_of(pod) in self.by_lineage

    def note_loss(self, victim: PodState, now_ms: int) -> None:
        record = self.by_lineage.setdefault(lineage_of(victim), LoopRecord(now_ms, self.changes))
        record.was_evicted, record.last_ms, record.changes = True, now_ms, self.changes
        record.delay_ms = victim.job.spec.preemption_delay_ms if victim.job else None

    def note_win(self, pod: PodState) -> None:
        if record := self.by_lineage.get(lineage_of(pod)):
            record.loops, record.was_evicted = record.loops + record.was_evicted, False

    def forget_old(self, now_ms: int) -> bool:
        """Call it at `next_sweep_ms`. Return whether any job may evict again."""
        self.next_sweep_ms = now_ms + SWEEP_MS
        old = [
            lineage
            for lineage, record in self.by_lineage.items()
            if record.changes != self.changes
            and now_ms >= record.last_ms + max(BACKOFF_MS, record.delay_ms or 0)
        ]
        return any([_is_spent(self.by_lineage.pop(lineage)) for lineage in old])  # noqa: C419

    def bars(self, pod: PodState) -> bool:
        record = self.by_lineage.get(lineage_of(pod))
        return record is not None and _is_spent(record)


def _is_spent(record: LoopRecord) -> bool:
    return record.was_evicted and record.loops >= MAX_LOOPS


def lineage_of(pod: PodState) -> str:
    """The same for a pod and its replacement."""
    spec, owner = pod.job.spec if pod.job else None, pod.membership.owner
    if spec and not spec.lone:
        return spec.id
    return owner.uid if owner else spec.id if spec else f"{pod.key}/pod"
