"""The real router, fold and `decide` for two pools, with every delay in the test's hands."""

from collections import Counter

from headrace.core.engine.decide import decide
from headrace.core.ledger.fold import fold
from headrace.core.state import ClusterState
from headrace.log.records import new_claim
from headrace.pipeline.informer.pool_router import Router
from headrace_schemas import (
    BindFailed,
    BindSucceeded,
    EventBatch,
    ObjectDeleted,
    ObjectUpserted,
    Policy,
    PolicyChanged,
    SyncFinished,
    SyncStarted,
    Ticked,
)

POOLS = ("default", "a100")
GROUPS, JOBS = "PodGroup.scheduling.run.ai", "Job.batch"
KINDS = ("Node", "Pod", "Queue", GROUPS, JOBS)


class RoutedPools:
    def __init__(self, *objects):
        self.cluster = {(each.collection, each.key): each for each in objects}
        self.states = {pool: ClusterState() for pool in POOLS}
        self.in_flight, self.now_ms = [], 1_700_000_000_000
        for pool in POOLS:
            self.append(pool, new_claim("allocator", pool))
        self.restart()
        self.land_all()

    def restart(self):
        self.take_over()
        for kind in KINDS:
            self.relist(kind)

    def take_over(self):
        """The informer dies with whatever it has not logged, and another claims the pools."""
        self.unseen, self.queued = [], {pool: [] for pool in POOLS}
        for pool in POOLS:
            self.append(pool, new_claim("informer", pool))
        self.router = Router(
            self.states, ("headrace",), KINDS, lambda pool, event: self.queued[pool].append(event)
        )
        self.router.route(PolicyChanged(policy=Policy()))
        for kind in KINDS:
            self.router.route(SyncStarted(kind=kind))
        self.land_all()

    def relist(self, kind):
        self.unseen = [event for event in self.unseen if _kind(event) != kind]
        self.router.route(SyncStarted(kind=kind))
        for (collection, _), item in self.cluster.items():
            if collection == kind:
                self.router.route(ObjectUpserted(object=item))
        self.router.route(SyncFinished(kind=kind))

    def put(self, item):
        self.cluster[item.collection, item.key] = item
        self.unseen.append(ObjectUpserted(object=item))

    def delete(self, kind, key):
        self.unseen.append(ObjectDeleted(kind=kind, key=key, uid=self.cluster.pop((kind, key)).uid))

    def watch(self, count=None):
        for event in _take(self.unseen, count):
            self.router.route(event)

    def land(self, pool, count=None):
        if events := _take(self.queued[pool], count):
            epoch = self.states[pool].chain.informer.epoch
            self.append(pool, EventBatch(epoch=epoch, time_ms=self.now_ms, events=tuple(events)))

    def land_all(self):
        for pool in POOLS:
            self.land(pool)

    def release(self, pool):
        closed = dict(self.router.ownership.moves)
        self.land(pool)
        self.router.ownership.release(pool, self.states[pool], closed)

    def append(self, pool, record):
        state = self.states[pool]
        folded = fold(state, state.chain.offset + 1, record.encode())
        self.in_flight += [command for command in folded.commands if command.type == "BindPod"]
        return folded

    def schedule(self, pool):
        while decision := decide(self.states[pool]):
            self.append(pool, decision)

    def bind(self, position=0, refused=False):
        command = self.in_flight.pop(position)
        pod = self.cluster.get(("Pod", command.pod))
        if refused or not pod or pod.uid != command.uid or pod.node:
            outcome = BindFailed(command=command.id, pod=command.pod, cause="refused")
        else:
            self.put(pod.model_copy(update={"node": command.node}))
            outcome = BindSucceeded(command=command.id, pod=command.pod, node=command.node)
        self.append(command.id.pool, EventBatch(time_ms=self.now_ms, events=(outcome,)))

    def settle(self, *, binding=True, rounds=4):
        for _ in range(rounds):
            self.now_ms += 100_000
            self.watch()
            self.router.route(Ticked())
            for pool in POOLS:
                self.release(pool)
            self.land_all()
            for pool in POOLS:
                self.schedule(pool)
            while binding and self.in_flight:
                self.bind()

    def node_of(self, name):
        return self.cluster["Pod", f"ns/{name}"].node

    def open_in(self, node_name):
        nodes = {pool: state.nodes.get(node_name) for pool, state in self.states.items()}
        return [
            pool for pool, node in nodes.items() if node and node.object and not node.object.pool
        ]

    def stages(self, name):
        pods = {pool: state.pods.get(f"ns/{name}") for pool, state in self.states.items()}
        return {pool: pod.stage for pool, pod in pods.items() if pod}

    def gpus_used(self):
        pods = (item for (kind, _), item in self.cluster.items() if kind == "Pod")
        return Counter(pod.node for pod in pods if pod.node for _ in range(pod.needs.gpus.count))


def _take(items, count):
    taken = items[:count]
    del items[:count]
    return taken


def _kind(event):
    return event.object.collection if isinstance(event, ObjectUpserted) else event.kind
