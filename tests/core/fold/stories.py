"""Words for telling stories to a simulation: objects, and what each role would append."""

from headrace.core.engine.decide import decide
from headrace.log.interface import Message
from headrace.simulation.cluster import Simulation
from headrace_schemas import (
    FORMAT_VERSION,
    BindFailed,
    BindSucceeded,
    Card,
    Claimed,
    EventBatch,
    GpuRequest,
    Needs,
    Node,
    ObjectUpserted,
    Pod,
    Policy,
    SyncFinished,
    SyncStarted,
    Ticked,
)

START_MS = 1_700_000_000_000


def cluster(*objects, placement="binpack"):
    sim = Simulation(Policy(placement=placement), START_MS, keep_log=True)
    sim.create(objects)
    return sim


def node(name, gpus=1, cpu=64_000, **fields):
    allocatable = {"cpu": cpu, "pods": 10_000}
    fields = {"uid": f"uid-{name}", "allocatable": allocatable} | fields
    return Node(name=name, cards=(Card(),) * gpus, **fields)


def pod(name, gpus=1, milli=1000, cpu=1000, **fields):
    needs = Needs(requests={"cpu": cpu}, gpus=GpuRequest(count=gpus, milli=milli) if gpus else None)
    fields = {"uid": f"uid-{name}", "scheduler_name": "headrace", "needs": needs} | fields
    return Pod(namespace="ns", name=name, **fields)


def append(sim, record):
    return sim.append(Message.of(record))


def claim(sim, role):
    owner = f"{role}-after-{sim.state.chain.offset}"
    append(sim, Claimed(version=FORMAT_VERSION, role=role, owner=owner))


def cycle(sim):
    return append(sim, decide(sim.state))


def tick(sim, elapsed_ms):
    sim.now_ms += elapsed_ms
    sim.publish([Ticked()])


def relist(sim, kind, *objects):
    upserts = [ObjectUpserted(object=each) for each in objects]
    sim.publish([SyncStarted(kind=kind), *upserts, SyncFinished(kind=kind)])


def succeed(sim, bind):
    outcome = BindSucceeded(command=bind.id, pod=bind.pod, node=bind.node)
    append(sim, EventBatch(time_ms=sim.now_ms, events=(outcome,)))


def fail(sim, bind, cause="refused"):
    outcome = BindFailed(command=bind.id, pod=bind.pod, cause=cause)
    append(sim, EventBatch(time_ms=sim.now_ms, events=(outcome,)))


def places(sim):
    """The node of each pod that takes up room, by the pod's name."""
    return {p.name: p.node for p in sim.state.pods.values() if p.node and not p.nominated}


def tracked(sim, name):
    return sim.state.pods[f"ns/{name}"]


def told(sim, name):
    """The last reason that the pod was given for waiting."""
    return tracked(sim, name).report.command
