"""The figures of one run: waits, evictions, GPU time and allocation."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import sha256

from headrace.core.state import ClusterState
from headrace.history.what_if.lives import Life, News
from headrace.simulation.runs import percent, percentile
from headrace_schemas.devices import WHOLE_CARD_MILLI

_GPU_HOUR = WHOLE_CARD_MILLI * 3_600_000
# For a pod that was gone again before the state could be asked.
_UNKNOWN_QUEUE = "(unknown)"


@dataclass(frozen=True, slots=True)
class Figures:
    pods: int
    """Those that had to be scheduled. A replacement is a pod of its own."""
    never_started: int
    wait_p50_s: float | None
    wait_p95_s: float | None
    evictions: int
    gpu_hours: float


@dataclass(frozen=True, slots=True)
class Outcome:
    total: Figures
    queues: dict[str, Figures]
    allocation_percent: float
    """The mean over time, of all the nodes' GPUs."""
    final_allocation_percent: float
    placements_hash: str
    """Covers the time, pod, node and cards of every start, and the time of every eviction."""


@dataclass(slots=True)
class _Tally:
    waits_ms: "array[int]" = field(default_factory=lambda: array("q"))
    never_started: int = 0
    evictions: int = 0
    gpu_milli_ms: int = 0


class Meter:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
        self._waiting: set[Life] = set()
        self._running: dict[Life, tuple[int, int]] = {}
        """Since when each holds how much."""
        self._placements = sha256()
        self._last_ms, self._node_revision = state.steady_ms, -1
        self._capacity_milli = self._capacity_milli_ms = 0
        self.advance()

    def advance(self) -> None:
        """Call after every record."""
        now_ms, allocations = self._state.steady_ms, self._state.allocations
        self._capacity_milli_ms += self._capacity_milli * (now_ms - self._last_ms)
        self._last_ms = now_ms
        if allocations.node_revision != self._node_revision:
            self._node_revision = allocations.node_revision
            self._capacity_milli = sum(node.worth_milli for node in allocations.nodes.values())

    def count(self, news: News) -> None:
        life, turn = news
        if not life.followed:
            return
        if turn == "arrived" and not life.came_placed:
            self._waiting.add(life)
        elif turn == "started":
            self._running[life] = self._state.steady_ms, life.gpu_milli
            if life in self._waiting:
                self._stop_waiting(life)
                self._note(life, (life.bind.node, life.bind.cards) if life.bind else life.pod.node)
        elif turn == "evicted":
            self._tally(life).evictions += 1
            self._note(life, turn)
        elif turn == "terminating":
            self._stop_waiting(life)
        elif turn in ("Succeeded", "Failed", "gone"):
            self._stop_waiting(life)
            self._release(life)

    def close(self) -> Outcome:
        """Whatever still waits or runs is counted up to now."""
        allocated_milli = sum(milli for _, milli in self._running.values())
        for life in (*self._waiting, *self._running):
            self._stop_waiting(life)
            self._release(life)
        used = sum(tally.gpu_milli_ms for tally in self._tallies.values())
        return Outcome(
            total=_figures(self._tallies.values()),
            queues={name: _figures([tally]) for name, tally in sorted(self._tallies.items())},
            allocation_percent=round(percent(used, self._capacity_milli_ms), 2),
            final_allocation_percent=round(percent(allocated_milli, self._capacity_milli), 2),
            placements_hash=self._placements.hexdigest(),
        )

    def _tally(self, life: Life) -> _Tally:
        return self._tallies[life.queue or _UNKNOWN_QUEUE]

    def _note(self, life: Life, what: object) -> None:
        self._placements.update(f"{self._state.steady_ms} {life.pod.uid} {what}\n".encode())

    def _stop_waiting(self, life: Life) -> None:
        if life in self._waiting:
            self._waiting.remove(life)
            tally = self._tally(life)
            tally.waits_ms.append(self._state.steady_ms - life.arrived_ms)
            tally.never_started += life.started_ms is None

    def _release(self, life: Life) -> None:
        if held := self._running.pop(life, None):
            since_ms, milli = held
            self._tally(life).gpu_milli_ms += milli * (self._state.steady_ms - since_ms)


def _figures(parts: Iterable[_Tally]) -> Figures:
    tallies = list(parts)
    waits_ms = [wait for tally in tallies for wait in tally.waits_ms]
    p50, p95 = (percentile(waits_ms, rank) for rank in (50, 95))
    return Figures(
        pods=len(waits_ms),
        never_started=sum(tally.never_started for tally in tallies),
        wait_p50_s=None if p50 is None else p50 / 1000,
        wait_p95_s=None if p95 is None else p95 / 1000,
        evictions=sum(tally.evictions for tally in tallies),
        gpu_hours=round(sum(tally.gpu_milli_ms for tally in tallies) / _GPU_HOUR, 3),
    )
