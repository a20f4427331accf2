"""What the API server held at each moment, and from when Headrace could have known it.

No scheduler sees another's write at once. A change is *known* once the log shows it, or once the
pool's informer has run for `NOTICE_S` since, neither frozen nor waiting for a delayed call. By then
the log must show the change, or say that its view is stale.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.core.ledger.pods import Stage
from headrace.core.state import ClusterState
from testbed.faults.loop import Process, VirtualLoop
from testbed.faults.store import Change, Store, name_of, node_of, uid_of
from testbed.manifests import Json

# A call takes at most 10 ms, and an event may linger for 250 ms to share a record.
NOTICE_S = 1.0
PLACED = ("waiting", "reserved", "bound")


@dataclass(slots=True)
class Version:
    since: float
    item: Json | None
    shown_at: dict[str, float] = field(default_factory=dict)
    """By pool, when its log first showed this version. Kept for nodes and pods."""


class Moment(NamedTuple):
    """Just after a record."""

    time: float
    informer: Process | None
    claimed_at: float
    last_batch_at: float
    places: dict[str, Stage]
    """By name, the pods that the fold gives room to. A moved pod waits for its next."""


class Timeline:
    def __init__(self, loop: VirtualLoop, store: Store) -> None:
        self._loop = loop
        self._versions: defaultdict[tuple[str, str], list[Version]] = defaultdict(
            lambda: [Version(-math.inf, None)]
        )
        self.moments: defaultdict[str, list[Moment]] = defaultdict(list)
        """By pool and offset."""
        self._informer_epochs: dict[str, int] = {}
        store.observers.append(self._see_change)

    def see_record(
        self, pool: str, record: Json | None, writer: Process | None, state: ClusterState
    ) -> None:
        now, moments = self._loop.time(), self.moments[pool]
        last = moments[-1] if moments else Moment(now, None, now, now, {})
        moment = last._replace(time=now, places=_places(state))
        match record:
            case {"type": "Claimed", "role": "informer"}:
                self._informer_epochs[pool] = len(moments)
                moment = moment._replace(informer=writer, claimed_at=now, last_batch_at=now)
            case {"events": events, "epoch": epoch} if epoch == self._informer_epochs.get(pool):
                moment = moment._replace(last_batch_at=now)
                for event in events:
                    self._see_event(pool, event)
        moments.append(moment)

    def names(self, resource: str) -> list[str]:
        return [name for its, name in self._versions if its == resource]

    def since(self, resource: str, name: str, time: float) -> list[Version]:
        """The version that it had at that time, and all later ones."""
        versions = self._versions[resource, name]
        return versions[max(0, bisect_right(versions, time, key=lambda each: each.since) - 1) :]

    def latest(self, resource: str, name: str) -> Json:
        """Even if it is gone."""
        return next(each.item for each in reversed(self._versions[resource, name]) if each.item)

    def horizon(self, pool: str, basis: int) -> float:
        """A decision with this basis has no excuse for missing a change from before this time."""
        at_basis, following = self.moments[pool][basis : basis + 2]
        return max(at_basis.claimed_at, last_look(at_basis.informer, following.time))

    def earliest_log_time(self, moment: Moment) -> float:
        """Log time moves with the informer's batches, and one that was held up is dated before."""
        return last_look(moment.informer, moment.last_batch_at)

    def _see_change(self, change: Change) -> None:
        if change.resource not in ("events", "leases"):
            versions = self._versions[change.resource, name_of(change.new or change.old)]
            versions.append(Version(self._loop.time(), change.new))

    def _see_event(self, pool: str, event: Json) -> None:
        match event:
            case {"type": "ObjectDeleted", "kind": "Node", "key": name}:
                self._show(pool, "nodes", name, None)
            case {"object": {"kind": "Node"} as node}:
                facts = node["uid"], bool(node.get("taints")), bool(node.get("cordoned"))
                self._show(pool, "nodes", node["name"], facts)
            case {"object": {"kind": "Pod"} as pod}:
                self._show(pool, "pods", pod["name"], (pod["uid"], pod.get("node")))

    def _show(self, pool: str, resource: str, name: str, facts: tuple | None) -> None:
        """Among versions that look alike, it is taken to be the earliest that it could be."""
        versions = self._versions[resource, name]
        shown = max((i for i, each in enumerate(versions) if pool in each.shown_at), default=0)
        for version in versions[shown:]:
            if _facts(version.item) == facts:
                version.shown_at.setdefault(pool, self._loop.time())
                return


def last_look(process: Process | None, time: float) -> float:
    """The latest moment that leaves the process `NOTICE_S` of undisturbed running before `time`."""
    left_s = NOTICE_S
    for delay in sorted(process.delays if process else (), key=lambda each: -each.end):
        if delay.start < time:
            if (clear_s := max(0, time - delay.end)) >= left_s:
                break
            left_s, time = left_s - clear_s, delay.start
    return time - left_s


def _facts(item: Json | None) -> tuple | None:
    if item is None:
        return None
    if item["kind"] == "Pod":
        return uid_of(item), node_of(item)
    return uid_of(item), bool(item["spec"].get("taints")), bool(item["spec"].get("unschedulable"))


def _places(state: ClusterState) -> dict[str, Stage]:
    pods = (*state.pods.values(), *state.replacements.values())
    return {pod.name: pod.stage for pod in pods if pod.node and pod.stage in PLACED}
