"""What must hold after every write, by books that share no code with the core."""

from collections import Counter, defaultdict

import orjson

from headrace.log.interface import Entry
from testbed.faults.room import free_room
from testbed.faults.store import Change, Store, name_of, node_of, uid_of
from testbed.manifests import Json

Warrant = tuple[str, str | None]
"""A UID, with the node of its bind or None for its eviction."""


class Violation(AssertionError):  # noqa: N818 (the audit's word)
    """The scheduler has broken a promise."""


class Referee:
    """A pod may be bound or evicted only on a warrant.

    A decision in force gives one, for that very UID, and the command's logged failure ends it.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._epochs: dict[str, int] = {}
        self._seqs = Counter[str]()
        self._warrants: defaultdict[str, dict[tuple[str, int], Warrant]] = defaultdict(dict)
        """By pod, then pool and decision."""
        self._nodes: dict[str, Json] = {}
        """As last seen, since a bind may be under way when its node goes."""
        self.binds, self.evictions = Counter[str](), Counter[str]()
        self.fenced_decisions = 0
        store.observers.append(self._see_change)

    def see_record(self, pool: str, entry: Entry) -> None:
        if entry.type == "EventBatch" and b'Failed"' not in entry.value:
            return
        match orjson.loads(entry.value):
            case {"type": "Claimed", "role": "allocator"}:
                self._epochs[pool] = entry.offset
            case {"type": "Decision"} as decision:
                self._see_decision(pool, decision)
            case {"events": events}:
                for event in events:
                    if event["type"] in ("BindFailed", "EvictionFailed"):
                        self._warrants[event["pod"]].pop((pool, event["command"]["seq"]), None)

    def see_eviction(self, pod: Json) -> None:
        self._require_warrant(pod, None, "evicted")
        self.evictions[name_of(pod)] += 1

    def _see_decision(self, pool: str, decision: Json) -> None:
        if decision["epoch"] != self._epochs[pool]:
            self.fenced_decisions += 1
        elif decision["seq"] == self._seqs[pool] + 1:
            self._seqs[pool] += 1
            for step in (step for group in decision["groups"] for step in group["steps"]):
                if step["step"] in ("bind", "evict"):
                    node = step["node"] if step["step"] == "bind" else None
                    self._warrants[step["pod"]][pool, decision["seq"]] = step["uid"], node

    def _see_change(self, change: Change) -> None:
        _, resource, old, new, restored = change
        if resource == "nodes" and new:
            self._nodes[name_of(new)] = new
        elif (
            resource == "pods"
            and not restored
            and old
            and not node_of(old)
            and (node := node_of(new))
        ):
            free = free_room(self._nodes[node], self._store.pods.values())
            if short := -free:
                raise Violation(f"{node} is overbooked by {dict(short)}, with {name_of(new)}")
            self._require_warrant(new, node, f"bound to {node}")
            self.binds[name_of(new)] += 1

    def _require_warrant(self, pod: Json, node: str | None, deed: str) -> None:
        if (uid_of(pod), node) not in self._warrants[f"default/{name_of(pod)}"].values():
            raise Violation(f"{name_of(pod)} ({uid_of(pod)}) was {deed} by no decision in force")
