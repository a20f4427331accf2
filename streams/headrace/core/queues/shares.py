"""One queue's figures during a cycle."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from headrace.core.amounts import NOTHING, UNLIMITED, Amounts, amounts_of
from headrace_schemas.queues import Allowance, Queue

# Ratios are compared as integers with this many parts to the whole.
RATIO_SCALE = 1 << 64
# Use of a resource with no entitlement counts a thousandfold, per GPU, millicore or byte.
_UNENTITLED_GPU = RATIO_SCALE
_UNENTITLED = 1000 * RATIO_SCALE


@dataclass(slots=True, eq=False)
class QueueShares:
    queue: Queue
    name: str
    priority: int
    seniority: tuple[int, str]
    deserved: Amounts
    limit: Amounts
    weight_milli: Amounts
    parent: "QueueShares | None" = None
    children: list["QueueShares"] = field(default_factory=list)
    path: tuple["QueueShares", ...] = ()
    """Itself, then its ancestors."""
    is_closed: bool = False
    """It only accounts for pods that are left in a queue that can no longer run jobs."""
    allocated: Amounts = NOTHING
    kept: Amounts = NOTHING
    """What was allocated when the cycle began, less what it has evicted."""
    non_preemptible: Amounts = NOTHING
    request: Amounts = NOTHING
    usage: Amounts = NOTHING
    fair_share: Amounts = NOTHING
    allocatable: Amounts = NOTHING
    _yardstick: Amounts = NOTHING
    _last_measured: tuple[Amounts, int] = (NOTHING, 0)

    @classmethod
    def of(cls, queue: Queue) -> "QueueShares":
        each = allowances(queue)
        return cls(
            queue,
            queue.name,
            queue.priority,
            seniority=(queue.created_ms, queue.name),
            deserved=amounts_of(_bound(allowance.quota) for allowance in each),
            limit=amounts_of(_bound(allowance.limit or 0) for allowance in each),
            weight_milli=amounts_of(allowance.weight_milli for allowance in each),
        )

    @property
    def requestable(self) -> Amounts:
        return amounts_of(map(min, self.request, self.limit))

    @property
    def preempt_min_runtime_ms(self) -> int:
        return _inherited(each.queue.preempt_min_runtime_ms for each in self.path)

    @property
    def reclaim_min_runtime_ms(self) -> int:
        return _inherited(each.queue.reclaim_min_runtime_ms for each in self.path)

    @property
    def longest_min_runtime_ms(self) -> int:
        """Of any that could protect its jobs, whoever wants their room."""
        reclaim_ms = max(each.reclaim_min_runtime_ms for each in self.path)
        return max(self.preempt_min_runtime_ms, reclaim_ms)

    def grant(self, fair_share: Amounts, cluster: Amounts) -> None:
        self.fair_share, self._last_measured = fair_share, (NOTHING, 0)
        self.allocatable = amounts_of(map(min, map(max, self.deserved, fair_share), self.limit))
        self._yardstick = amounts_of(
            whole if own == UNLIMITED else own
            for own, whole in zip(self.allocatable, cluster, strict=True)
        )

    def dominant_share(self, allocated: Amounts) -> int:
        """In parts of `RATIO_SCALE`."""
        if allocated == self._last_measured[0]:
            return self._last_measured[1]
        (gpu, cpu, memory), (gpu_part, cpu_part, memory_part) = allocated, self._yardstick
        share = max(
            gpu * RATIO_SCALE // gpu_part if gpu_part else gpu * _UNENTITLED_GPU,
            cpu * RATIO_SCALE // cpu_part if cpu_part else cpu * _UNENTITLED,
            memory * RATIO_SCALE // memory_part if memory_part else memory * _UNENTITLED,
        )
        self._last_measured = allocated, share
        return share


def allowances(queue: Queue) -> tuple[Allowance, Allowance, Allowance]:
    return queue.gpu, queue.cpu, queue.memory


def _inherited(values_ms: Iterable[int | None]) -> int:
    return next((value for value in values_ms if value is not None), 0)


def _bound(amount: int) -> int:
    return UNLIMITED if amount < 0 else amount
