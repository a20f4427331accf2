"""What must hold after every write, by books that share no code with the core."""

from collections import Counter, defaultdict
from typing import NamedTuple

from headrace.core.state import ClusterState
from testbed.faults.evictions import Evictions
from testbed.faults.loop import Process, VirtualLoop
from testbed.faults.room import closure, shortage
from testbed.faults.store import ENDED, Change, Store, is_ours, name_of, node_of, uid_of
from testbed.faults.timeline import Timeline, Version
from testbed.manifests import Json


class Violation(AssertionError):  # noqa: N818 (the audit's word)
    """The scheduler has broken a promise."""


class Warrant(NamedTuple):
    uid: str
    node: str | None
    """None for an eviction."""
    pool: str
    basis: int
    offset: int
    rule: str | None = None


class Referee:
    """A pod may be bound or evicted only on a warrant.

    A decision in force gives one, for that very UID, and the command's logged failure ends it.
    """

    def __init__(self, loop: VirtualLoop, store: Store) -> None:
        self._loop, self._store, self._timeline = loop, store, Timeline(loop, store)
        self._rules = Evictions(self._timeline)
        self._epochs: dict[str, int] = {}
        self._seqs = Counter[str]()
        self._warrants: defaultdict[str, dict[tuple[str, int], Warrant]] = defaultdict(dict)
        """By pod, then pool and decision."""
        self._arrivals: dict[str, Version] = {}
        """By UID, how the pods that no bind of ours put on their node came to be there."""
        self.binds, self.evictions = Counter[str](), Counter[str]()
        self.counts = Counter[str]()
        store.observers.append(self._see_change)

    def see_record(
        self, pool: str, record: Json | None, writer: Process | None, state: ClusterState
    ) -> None:
        """`record` is None if no role wrote it so. `state` has folded it."""
        self._timeline.see_record(pool, record, writer, state)
        match record:
            case {"type": "Claimed", "role": "allocator"}:
                self._epochs[pool] = state.chain.offset
            case {"type": "Decision"}:
                self._see_decision(pool, record, state)
            case {"events": events}:
                for event in events:
                    if event["type"] in ("BindFailed", "EvictionFailed"):
                        self._warrants[event["pod"]].pop((pool, event["command"]["seq"]), None)

    def see_eviction(self, pod: Json) -> None:
        if not (warrant := self._warrant(pod, None)):
            raise Violation(f"{name_of(pod)} ({uid_of(pod)}) was evicted by no decision in force")
        self.evictions[name_of(pod)] += 1
        self.counts[f"evictions: {warrant.rule}"] += 1

    def _see_decision(self, pool: str, decision: Json, state: ClusterState) -> None:
        if decision["epoch"] != self._epochs.get(pool):
            self.counts["fenced decisions"] += 1
            return
        if (seq := decision["seq"]) != self._seqs[pool] + 1:
            return
        self._seqs[pool] += 1
        origin = pool, decision["basis_offset"], state.chain.offset
        for step in (step for group in decision["groups"] for step in group["steps"]):
            if step["step"] == "bind":
                self._warrants[step["pod"]][pool, seq] = Warrant(step["uid"], step["node"], *origin)
        for step, rule, fault in self._rules.judge(pool, decision, state):
            if fault:
                raise Violation(f"decision {seq} evicts {step['pod']} by {rule}, but {fault}")
            self._warrants[step["pod"]][pool, seq] = Warrant(step["uid"], None, *origin, rule)

    def _see_change(self, change: Change) -> None:
        _, resource, old, new, restored = change
        if resource != "pods" or not _takes_room(new) or _seat(old) == _seat(new):
            return
        if old and is_ours(new) and not restored:
            self._arrivals.pop(uid_of(new), None)
            self._see_bind(new)
        else:
            (self._arrivals[uid_of(new)],) = self._timeline.since("pods", name_of(new), self._now)

    def _see_bind(self, pod: Json) -> None:
        name, node = name_of(pod), node_of(pod)
        warrant = self._warrant(pod, node)
        if harm := _harm(pod, self._store.nodes.get(node), list(self._store.pods.values())):
            if not (warrant and self._was_unavoidable(pod, warrant)):
                raise Violation(f"{node} {harm}, with {name}")
            self.counts["binds that lost a race"] += 1
        if not warrant:
            raise Violation(f"{name} ({uid_of(pod)}) was bound to {node} by no decision in force")
        self.binds[name] += 1

    def _was_unavoidable(self, pod: Json, warrant: Warrant) -> bool:
        """Whether the bind does no harm, but for what others did too late for Headrace to know.

        That is after the decision's horizon, and not in the log when the binder last could look.
        """
        timeline, pool = self._timeline, warrant.pool
        horizon = timeline.horizon(pool, warrant.basis)
        looked_at = timeline.moments[pool][warrant.offset].time

        def is_known(version: Version) -> bool:
            return version.since <= horizon or version.shown_at.get(pool, self._now) <= looked_at

        nodes = timeline.since("nodes", node_of(pod), horizon)
        nodes = nodes[max(index for index, each in enumerate(nodes) if is_known(each)) :]
        pods = [
            each
            for each in self._store.pods.values()
            if uid_of(each) not in self._arrivals or is_known(self._arrivals[uid_of(each)])
        ]
        return not all(_harm(pod, each.item, pods) for each in nodes)

    def _warrant(self, pod: Json, node: str | None) -> Warrant | None:
        warrants = reversed(self._warrants[f"default/{name_of(pod)}"].values())
        return next((each for each in warrants if each[:2] == (uid_of(pod), node)), None)

    @property
    def _now(self) -> float:
        return self._loop.time()


def _harm(pod: Json, node: Json | None, pods: list[Json]) -> str | None:
    if node is None:
        return "is gone"
    if short := shortage(pod, node, pods):
        return f"is overbooked by {dict(short)}"
    return closure(node)


def _takes_room(pod: Json | None) -> bool:
    return bool(node_of(pod)) and pod["status"]["phase"] not in ENDED


def _seat(pod: Json | None) -> tuple[str, str] | None:
    return (uid_of(pod), node_of(pod)) if _takes_room(pod) else None
