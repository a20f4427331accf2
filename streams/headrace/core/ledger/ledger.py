"""The ledger: what the log's records mean, to every reader and in every release.

It changes only behind a new format level. It needs no projection, and calls its `on_` handlers so
that a subclass can keep some. Nothing that a handler does may reach the digest.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Final

from headrace.core.ledger.allocations import Allocations
from headrace.core.ledger.dra.claims import NO_LAG, Lag
from headrace.core.ledger.epochs_and_hashes import Chain, Digest
from headrace.core.ledger.nodes import NodeState
from headrace.core.ledger.pods import Memberships, PodState
from headrace.core.ledger.resources import Shapes
from headrace_schemas.commands import BindPod, CommandId, EvictPod, PartitionNode, ReportPending
from headrace_schemas.decisions import Bind, Evict, Group, Hold, Pause
from headrace_schemas.events import Policy
from headrace_schemas.forecasts import Forecast
from headrace_schemas.groups import DisruptionBudget, Workload
from headrace_schemas.objects import (
    AnyObject,
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    Kind,
    Namespace,
    StorageClass,
    Volume,
    VolumeAttachment,
    VolumeClaim,
)
from headrace_schemas.queues import PriorityClass, Queue, QueuePolicy, Topology
from headrace_schemas.records import Decision
from headrace_schemas.reservations import NextJob, Reservation

DEFAULT_POOL = "default"


class Catalog:
    """The objects other than nodes and pods, just as the informer reported them."""

    def __init__(self, pods: Mapping[str, object]) -> None:
        self._pods = pods
        self.collections: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self.namespaces: dict[str, Namespace] = self.collections["Namespace"]
        self.claims: dict[str, VolumeClaim] = self.collections["VolumeClaim"]
        self.volumes: dict[str, Volume] = self.collections["Volume"]
        self.storage_classes: dict[str, StorageClass] = self.collections["StorageClass"]
        self.csi_nodes: dict[str, CSINode] = self.collections["CSINode"]
        self.csi_drivers: dict[str, CSIDriver] = self.collections["CSIDriver"]
        self.capacities: dict[str, CSIStorageCapacity] = self.collections["CSIStorageCapacity"]
        self.attachments: dict[str, dict[str, VolumeAttachment]] = {}
        """By node, and then by their own names."""
        self.queues: dict[str, Queue] = self.collections["Queue"]
        self.queue_policies: dict[str, QueuePolicy] = self.collections["QueuePolicy"]
        self.reservations: dict[str, Reservation] = self.collections["Reservation"]
        self.next_jobs: dict[str, NextJob] = self.collections["NextJob"]
        self.priority_classes: dict[str, PriorityClass] = self.collections["PriorityClass"]
        self.topologies: dict[str, Topology] = self.collections["Topology"]
        self.budgets: dict[str, DisruptionBudget] = self.collections["DisruptionBudget"]
        self.budget_offsets: dict[str, int] = {}
        """When each last changed. Evictions decided since are not in its status yet."""
        self.progressed: dict[str, dict[str, Workload]] = {}
        """By the UID of a JobSet, those of its Jobs that have pods that succeeded."""
        self.layouts: dict[int, Any] = {}
        """A cache, which any change of an object empties."""

    def put(self, item: AnyObject) -> AnyObject | None:
        """Return the object that it replaces."""
        before: AnyObject | None = self.collections[item.collection].get(item.key)
        self._unindex(before)
        self.collections[item.collection][item.key] = item
        if isinstance(item, Workload) and item.succeeded and item.part and item.owner:
            self.progressed.setdefault(item.owner.uid, {})[item.key] = item
        if isinstance(item, VolumeAttachment):
            self.attachments.setdefault(item.node, {})[item.name] = item
        return before

    def remove(self, collection: str, key: str) -> AnyObject:
        item: AnyObject = self.collections[collection].pop(key)
        self._unindex(item)
        if collection == "DisruptionBudget":
            del self.budget_offsets[key]
        return item

    def _unindex(self, item: AnyObject | None) -> None:
        self.layouts.clear()
        if isinstance(item, Workload) and item.succeeded and item.part and item.owner:
            del self.progressed[item.owner.uid][item.key]
            if not self.progressed[item.owner.uid]:
                del self.progressed[item.owner.uid]
        if isinstance(item, VolumeAttachment):
            del self.attachments[item.node][item.name]
            if not self.attachments[item.node]:
                del self.attachments[item.node]

    def find(self, collection: str, key: str) -> object | None:
        """Pods can be found too, since they may own things."""
        objects = self._pods if collection == "Pod" else self.collections.get(collection, {})
        return objects.get(key)

    def namespace_labels(self, name: str) -> Mapping[str, str]:
        namespace = self.namespaces.get(name)
        return namespace.labels if namespace else {}


class Ledger:
    def __init__(self, pool: str = DEFAULT_POOL) -> None:
        self.pool = pool
        self.chain: Final = Chain()
        """Never replaced, since the digest goes by its format level."""
        self.digest = Digest(self.chain)
        self.policy = Policy()
        self.now_ms = 0
        self.stepped_ms = 0
        """By how much the clock has been set, in all."""
        self.wake_ms: int | None = None
        self.pause: Pause | None = None

        self.watches: dict[Kind, bool] = {}
        """Whether the informer's view of each kind is complete and current."""
        self.listed: dict[Kind, set[str]] = {}
        """The keys seen so far by each list that is under way."""
        self.unavailable: dict[Kind, str] = {}
        """The kinds that cannot be followed, and why. Only the pods that depend on them wait."""
        self.unconfirmed: dict[str, int] = {}
        """By pod, the offset of a success that no list has checked and no watch has shown."""

        self.pods: dict[str, PodState] = {}
        self.replacements: dict[str, PodState] = {}
        """Nominations for the pods that are to replace those that were moved."""
        self.catalog = Catalog(self.pods)
        self.allocations = Allocations()
        self.nodes = self.allocations.nodes
        self.shapes = Shapes()
        self.memberships = Memberships()
        self.outstanding: dict[str, PodState] = {}
        """The pods with a command that has no outcome yet, oldest first."""
        self.partitioning: dict[str, NodeState] = {}
        """The nodes that are being repartitioned, or that back off after a failure."""

        self.changed_pods: dict[PodState, None] | None = None
        """Those that changed or went, for a reader that sets it, and empties it."""

        # Projections add to these two, so they are outside the digest.
        self.revision = 0
        """Grows with every change that could alter a decision, apart from time passing."""
        self.changed_at = 0
        """The offset of the last record that did more than give reasons or let time pass."""

    @property
    def steady_ms(self) -> int:
        """For measuring durations: it only ever passes, whatever the clock is set to."""
        return self.now_ms - self.stepped_ms

    @property
    def current(self) -> bool:
        """Whether it can be trusted to describe the cluster."""
        # An informer of an older format leaves out what this one's decisions depend on.
        complete = self.chain.informer.version == self.chain.format and self.chain.batches.whole
        followed = (healthy or kind in self.unavailable for kind, healthy in self.watches.items())
        return complete and bool(self.watches) and all(followed)

    def open_commands(self) -> list[BindPod | EvictPod | PartitionNode]:
        """Partitions last, since each waits for the binds to its node."""
        pods = self.outstanding.values()
        partitioning = (node.partitioning for _, node in sorted(self.partitioning.items()))
        return [
            *(command for pod in pods for command in (pod.command, pod.eviction) if command),
            *(each.wanted for each in partitioning if each and each.wanted and not each.answered),
        ]

    def add_pod(self, pod: PodState) -> None:
        (self.replacements if pod.replaces else self.pods)[pod.key] = pod
        self.stamp(pod)
        self.on_pod_added(pod)

    def remove_pod(self, pod: PodState) -> None:
        del (self.replacements if pod.replaces else self.pods)[pod.key]
        self.outstanding.pop(pod.key, None)
        self.unconfirmed.pop(pod.key, None)
        self.digest.drop(pod.key)
        if self.changed_pods is not None:
            self.changed_pods[pod] = None
        self.on_pod_removed(pod)
        if pod.node is not None:
            self.nodes[pod.node].updated_at = self.chain.offset
            self.allocations.release(pod)

    def drop_replacement_of(self, staying: PodState) -> None:
        if replacement := self.replacements.get(staying.replacement_key):
            self.remove_pod(replacement)

    def editing(self, pod: PodState) -> "_Editing":
        """Every lasting change to a pod's place, size or stage is made within this."""
        return _Editing(self, pod)

    def touch(self, pod: PodState) -> None:
        """Call after a change that leaves its place, size and stage as they were."""
        self.stamp(pod)
        self.on_pod_touched(pod)

    def stamp(self, pod: PodState) -> None:
        key, pod.updated_at = pod.key, self.chain.offset
        if pod.node is not None:
            self.nodes[pod.node].updated_at = pod.updated_at
        if pod.command or pod.eviction:
            self.outstanding[key] = pod
        elif key in self.outstanding:
            del self.outstanding[key]
        self.digest.changed[key] = pod
        if self.changed_pods is not None:
            self.changed_pods[pod] = None
        if pod.shape.plain or self.allocations.inventory.extended:
            self.allocations.claims.unsettled.add(key)

    def hash_object(self, item: AnyObject) -> None:
        """The log's own hash covers what it says, so this need only tell which ones are there."""
        offset = self.chain.offset if self.chain.format < 2 else ""
        self.digest.put(f"{item.collection} {item.key}", f"{item.uid} {offset}")

    def hash_all(self) -> None:
        """From level 2 the digest follows from the ledger alone, and no snapshot stores it."""
        if self.chain.format < 2:
            return
        self.digest.clear()
        self.digest.changed |= {"Ledger": self, **self.pods, **self.replacements}
        for items in self.catalog.collections.values():
            for item in items.values():
                self.hash_object(item)
        for node in self.nodes.values():
            self.hash_node(node)
        for key, claim in self.allocations.claims.by_key.items():
            self.hash_lag(key, claim.lag)

    def hash_lag(self, key: str, lag: Lag) -> None:
        if lag == NO_LAG:
            self.digest.drop(f"Lag {key}")
        else:
            self.digest.put(f"Lag {key}", f"{lag.departed} {bool(lag.unwritten)} {lag.until_ms}")

    def hash_node(self, node: NodeState) -> None:
        if self.chain.format < 2:
            return
        if node.object is None:
            self.digest.drop(f"Node {node.name}")
            return
        facts = [node.object.uid, node.described_at, node.capacity.basic]
        if each := node.partitioning:
            plan, retry_ms = (
                each.wanted and each.wanted.id.seq,
                each.backoff and each.backoff.retry_ms,
            )
            facts += (
                plan,
                each.answered,
                retry_ms,
                each.report_due_ms,
                sorted(each.unclaimed.items()),
            )
        self.digest.put(f"Node {node.name}", str(facts))

    def fingerprint(self, level: int) -> str:
        """Of what belongs to no one object."""
        chain, listed = self.chain, {kind: len(keys) for kind, keys in self.listed.items()}
        maps = self.watches, self.unavailable, listed
        epochs = chain.informer.epoch, chain.allocator.epoch
        times = self.now_ms, self.stepped_ms, self.wake_ms
        names = self.pool, self.policy.scheduler_names
        return (
            f"{epochs} {times} {names} {[sorted(m.items()) for m in maps]} {len(self.unconfirmed)}"
        )

    def on_pod_added(self, pod: PodState) -> None: ...

    def on_pod_admitted(self, pod: PodState) -> None:
        """A pod that the informer has reported for the first time has all that was kept for it."""

    def on_claims_ready(self, pod: PodState) -> None:
        """Its shape now says what its ResourceClaims ask for, and did not before."""

    def on_pod_changing(self, pod: PodState) -> None: ...

    def on_pod_changed(self, pod: PodState) -> None: ...

    def on_pod_touched(self, pod: PodState) -> None: ...

    def on_pod_updated(self, pod: PodState, *, relabelled: bool) -> None:
        """It has ended, or `relabelled`: its labels, owner, priority or scheduler have changed."""

    def on_pod_ending(self, pod: PodState) -> None:
        """It has finished or is deleted, and still has its place."""

    def on_pod_removed(self, pod: PodState) -> None:
        """Before it gives up its place."""

    def on_pod_deleted(self, key: str) -> None:
        """Unlike a pod that is removed for its namesake."""

    def on_pod_recharged(self, pod: PodState) -> None:
        """In the place of `on_pod_changed`, if only the models that it is charged for have."""

    def on_command_succeeded(self) -> None: ...

    def on_bind_failed(self, pod: PodState, cause: str) -> None:
        """Before it backs off and gives up its place."""

    def on_object_changed(self, before: AnyObject | None, after: AnyObject | None) -> None:
        """Of any kind but pods."""

    def on_grouping_changed(self) -> None:
        """The format level has, or which kinds are unavailable."""

    def on_policy_changed(self) -> None: ...

    def on_list_finished(self) -> None: ...

    def on_time_passed(self) -> None: ...

    def on_forecasts(self, by_job: dict[str, Forecast]) -> None:
        """They only inform, so the ledger keeps none."""

    def on_clock_set(self, move: Callable[[int], int], by_ms: int, *, corrected: bool) -> None:
        """Before `now_ms` moves. `corrected` if only the times that lie in the future move."""

    def on_step(self, group: Group, step: Bind | Hold | Evict, pod: PodState) -> None:
        """After a placement, and before an eviction."""

    def on_replaced(self, replacement: PodState, pod: PodState) -> None: ...

    def on_decision(self, decision: Decision, ids: Iterator[CommandId]) -> Iterable[ReportPending]:
        """Return what to tell pending pods. That books nothing, so it is not the ledger's."""
        return []

    def eviction_message(self, group: Group, step: Evict) -> str:
        return group.action

    def replaces_at_level_1(self, pod: PodState, replacement: PodState, related: bool) -> bool:
        raise NotImplementedError("level 1 tells a replacement by its job, which is a projection")


class _Editing:
    """A class, because a generator's context manager costs more than most edits."""

    __slots__ = ("_ledger", "_pod")

    def __init__(self, ledger: Ledger, pod: PodState) -> None:
        self._ledger, self._pod = ledger, pod

    def __enter__(self) -> None:
        ledger, pod = self._ledger, self._pod
        if pod.node is not None:
            ledger.nodes[pod.node].updated_at = ledger.chain.offset
        ledger.on_pod_changing(pod)

    def __exit__(self, *failure: object) -> None:
        self._ledger.stamp(self._pod)
        self._ledger.on_pod_changed(self._pod)
