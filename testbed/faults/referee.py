"""What must hold after every write, by books that share no code with the core."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from headrace.core.state import ClusterState
from headrace.history.audit.findings import Finding
from testbed.faults.evictions import ClusterCommand, Evictions
from testbed.faults.loop import Process, VirtualLoop
from testbed.faults.room import closure, shortage
from testbed.faults.store import ENDED, Change, Store, is_ours, name_of, node_of, uid_of
from testbed.faults.timeline import NOTICE_S, Timeline, Version, last_look
from testbed.manifests import Json


class Violation(AssertionError):  # noqa: N818 (the audit's word)
    """The scheduler has broken a promise."""


class Warrant(NamedTuple):
    uid: str
    node: str | None
    """None for an eviction."""
    pool: str
    basis: int
    decided_at: float
    fetched_at: dict[Process | None, float]
    """When each process first read its command."""
    order: ClusterCommand | None = None


class Referee:
    """A pod may be bound or evicted only on a warrant.

    A decision in force gives one, for that very UID, and the command's logged failure ends it.
    """

    def __init__(self, loop: VirtualLoop, store: Store) -> None:
        self._loop, self._store, self._timeline = loop, store, Timeline(loop, store)
        self._rules = Evictions(self._timeline)
        self._epochs: dict[str, int] = {}
        self._digests: dict[str, tuple[str, int]] = {}
        self._seqs = Counter[str]()
        self._parts: dict[tuple[object, ...], Json] = {}
        self._warrants: defaultdict[str, dict[tuple[str, int], Warrant]] = defaultdict(dict)
        """By pod, then pool and decision."""
        self._arrivals: dict[str, Version] = {}
        """By UID, how the pods that no bind of ours put on their node came to be there."""
        self._ordered_at: dict[tuple[str, str | None], float] = {}
        """By a warrant's UID and node, when the first was given."""
        self._restored_at = -math.inf
        self.excused: set[str] = set()
        """The pods of calls that did harm through no fault of the scheduler's, or may have."""
        self.binds, self.evictions = Counter[str](), Counter[str]()
        self.counts = Counter[str]()
        store.observers.append(self._see_change)

    def see_record(
        self, pool: str, record: Json | None, writer: Process | None, state: ClusterState
    ) -> None:
        """`record` is None if no role wrote it so. `state` has folded it."""
        self._timeline.see_record(pool, record, writer, state)
        before, self._digests[pool] = self._digests.get(pool), (state.digest.hex(), state.now_ms)
        match record:
            case None if before and before != self._digests[pool]:
                raise Violation(f"the stray record {state.chain.offset} has changed the state")
            case {"type": "Claimed", "role": "allocator"}:
                self._epochs[pool] = state.chain.offset
            case {"type": "DecisionPart", "index": index}:
                if before != self._digests[pool]:
                    raise Violation(f"the part at {state.chain.offset} has changed the state")
                self._parts[*_origin(pool, record), index] = record
            case {"type": "Decision", "parts": hashes}:
                self._see_parts(pool, record, len(hashes), state)
            case {"type": "Decision"}:
                self._see_decision(pool, record, state)
            case {"events": events}:
                for event in events:
                    if event["type"] in ("BindFailed", "EvictionFailed"):
                        self._warrants[event["pod"]].pop((pool, event["command"]["seq"]), None)

    def see_eviction(self, pod: Json) -> None:
        self.evictions[name_of(pod)] += 1
        if self._has_outlived_a_restore(pod, None):
            return
        if not (warrant := self._warrant(pod, None)):
            raise Violation(f"{name_of(pod)} ({uid_of(pod)}) was evicted by no decision in force")
        order = warrant.order
        if not self._rules.had_its_places(warrant.pool, order, self._last_look(warrant)):
            raise Violation(f"{name_of(pod)} was evicted for {order.job}, which had lost its place")
        self.counts[f"evictions: {order.rule}"] += 1

    def see_fetch(self, command: Json, reader: Process | None) -> None:
        origin = command["id"]["pool"], command["id"]["seq"]
        if warrant := self._warrants[command["pod"]].get(origin):
            warrant.fetched_at.setdefault(reader, self._now)

    def excuses(self, finding: Finding) -> bool:
        return "overtaken_at" in finding.figures and finding.figures["pod"] in self.excused

    def _see_parts(self, pool: str, decision: Json, count: int, state: ClusterState) -> None:
        parts = [self._parts.get((*_origin(pool, decision), index)) for index in range(count)]
        self.counts["decisions in parts" if all(parts) else "incomplete decisions"] += 1
        if all(parts):
            self._see_decision(pool, decision | _joined(parts), state)

    def _see_decision(self, pool: str, decision: Json, state: ClusterState) -> None:
        if decision["epoch"] != self._epochs.get(pool):
            self.counts["fenced decisions"] += 1
            return
        if (seq := decision["seq"]) != self._seqs[pool] + 1:
            return
        self._seqs[pool] += 1

        def warrant(step: Json, order: ClusterCommand | None = None) -> None:
            terms = step["uid"], step.get("node"), pool, decision["basis_offset"], self._now
            self._warrants[step["pod"]][pool, seq] = Warrant(*terms, {}, order)
            self._ordered_at.setdefault(terms[:2], self._now)

        for step in (step for group in decision["groups"] for step in group["steps"]):
            if step["step"] == "bind":
                warrant(step)
        for step, order, fault in self._rules.judge(pool, decision, state):
            if fault:
                raise Violation(f"decision {seq} evicts {step['pod']} by {order.rule}, but {fault}")
            warrant(step, order)

    def _see_change(self, change: Change) -> None:
        _, resource, old, new, restored = change
        if restored:
            self._restored_at = self._now
        if resource != "pods" or not _takes_room(new) or _seat(old) == _seat(new):
            return
        is_our_bind = old and is_ours(new) and not restored
        if is_our_bind:
            self.binds[name_of(new)] += 1
        if is_our_bind and not self._has_outlived_a_restore(new, node_of(new)):
            self._arrivals.pop(uid_of(new), None)
            self._see_bind(new)
        else:
            (self._arrivals[uid_of(new)],) = self._timeline.since("pods", name_of(new), self._now)

    def _has_outlived_a_restore(self, pod: Json, node: str | None) -> bool:
        """Its binder was held up with the call in its hands, while marks and locks were undone."""
        call, ordered_at = self._store.serving, self._ordered_at.get((uid_of(pod), node), math.inf)
        if not call or max(ordered_at, last_look(*call)) >= self._restored_at:
            return False
        self.counts["calls that outlived a restore"] += 1
        self.excused.add(f"default/{name_of(pod)}")
        return True

    def _see_bind(self, pod: Json) -> None:
        name, node = name_of(pod), node_of(pod)
        warrant = self._warrant(pod, node)
        if harm := _harm(pod, self._store.nodes.get(node), list(self._store.pods.values())):
            if not (warrant and self._was_unavoidable(pod, warrant)):
                raise Violation(f"{node} {harm}, with {name}")
            self.counts["binds that lost a race"] += 1
            self.excused.add(f"default/{name}")
        if not warrant:
            raise Violation(f"{name} ({uid_of(pod)}) was bound to {node} by no decision in force")

    def _was_unavoidable(self, pod: Json, warrant: Warrant) -> bool:
        """Whether the bind does no harm, but for what others did too late for Headrace to know.

        That is after the decision's horizon, and not in the log when the binder last could look.
        """
        timeline, pool = self._timeline, warrant.pool
        horizon = timeline.horizon(pool, warrant.basis)
        looked_at = self._last_look(warrant)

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

    def _last_look(self, warrant: Warrant) -> float:
        """The binder that is writing has no excuse for missing what the log showed by then."""
        process, sent_at = self._store.serving or (None, self._now)
        fetched_at = warrant.fetched_at.get(process, warrant.decided_at)
        return max(warrant.decided_at, fetched_at - NOTICE_S, last_look(process, sent_at))

    def _warrant(self, pod: Json, node: str | None) -> Warrant | None:
        warrants = reversed(self._warrants[f"default/{name_of(pod)}"].values())
        return next((each for each in warrants if each[:2] == (uid_of(pod), node)), None)

    @property
    def _now(self) -> float:
        return self._loop.time()


def _origin(pool: str, record: Json) -> tuple[object, ...]:
    return pool, record["epoch"], record["seq"], record["basis_offset"]


def _joined(parts: list[Json]) -> Json:
    groups: list[Json] = []
    for part in parts:
        for position, group in enumerate(part["groups"]):
            earlier = groups.pop()["steps"] if part.get("continues") and not position else []
            groups.append(group | {"steps": earlier + group["steps"]})
    return {"groups": groups, "charges": [each for part in parts for each in part["charges"]]}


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
