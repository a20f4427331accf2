"""How many steps of work and how many bytes one decision may take."""

from collections.abc import Sequence

from headrace.core.ledger.pods import PodState
from headrace.core.projections.jobs import Job
from headrace_schemas.decisions import Verdict

POD_EFFORT = 1
JOB_EFFORT = 3
VICTIM_EFFORT = 10
ATTEMPT_EFFORT = 10
PLACEMENT_EFFORT = 25
REASON_EFFORT = 40
REMOVAL_EFFORT = 60
SEARCH_EFFORT = 100
# Of every search, and of the ranking that follows a success, for each queue.
QUEUE_EFFORT = 4
PODS_GLANCED_PER_EFFORT = 5
PODS_RANKED_PER_EFFORT = 100

# Kafka refuses records over 1 MB.
MAX_DECISION_BYTES = 512 * 1024
# A backlog's first binds start while the rest is still being decided. A gang may pass this.
MAX_DECISION_BINDS = 500

_HEADER_BYTES = 1024
# Upper bounds on the JSON around the names.
_GROUP_BYTES = 72
_STEP_BYTES = 64
_RULE_BYTES = 32
_CARD_BYTES = 5
# On top of that, since partitions come last and belong with the holds that call for them.
_PARTITIONS_BYTES = 64 * 1024


class DecisionSize:
    def __init__(self, *, whole_cycle: bool = False) -> None:
        """A whole cycle is never cut short, and so may not fit in a log."""
        self.whole_cycle = whole_cycle
        self._bytes = self._binds = self._partition_bytes = 0
        self.exhausted = False

    def spend(self, size_bytes: int, binds: int = 0) -> bool:
        """Take this much if it is there. After one refusal, everything is refused."""
        self._bytes += size_bytes
        full = self._binds >= MAX_DECISION_BINDS and binds > 0
        self.exhausted |= (full or not self.could_ever_hold(self._bytes)) and not self.whole_cycle
        self._binds += binds
        return not self.exhausted

    def spend_on_partition(self, size_bytes: int) -> bool:
        self._partition_bytes += size_bytes + _GROUP_BYTES
        return self.whole_cycle or self._partition_bytes <= _PARTITIONS_BYTES

    @staticmethod
    def could_ever_hold(size_bytes: int) -> bool:
        return size_bytes <= MAX_DECISION_BYTES - _HEADER_BYTES

    @staticmethod
    def size_of(job: Job, pods: Sequence[PodState]) -> int:
        # A group that holds room may yet be parted into its evictions and its placements.
        groups, size_bytes = 1, 0
        for pod in pods:
            groups, size_bytes = 2 if pod.nominated else groups, size_bytes + _step_bytes(pod)
        return groups * (_GROUP_BYTES + len(job.spec.id.encode())) + size_bytes

    @staticmethod
    def too_large(job: Job) -> Verdict:
        return Verdict(
            reason="Unsupported",
            detail=f"Job {job.spec.title} and its victims have too many pods for one decision, "
            f"which is limited to {MAX_DECISION_BYTES // 1024} KiB",
        )


def _step_bytes(pod: PodState) -> int:
    names, allocation = f"{pod.key}{pod.uid}{pod.node}".encode(), pod.allocation
    size_bytes = _STEP_BYTES + len(names) + _CARD_BYTES * len(allocation.cards)
    size_bytes += _RULE_BYTES * pod.evicted
    if pod.volumes or allocation.portions:
        details = *pod.volumes, *(allocation.portions or ())
        return size_bytes + _STEP_BYTES + sum(len(each.encode()) + 1 for each in details)
    return size_bytes
