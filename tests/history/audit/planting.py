"""Writing decisions that no allocator would, with a valid chain, and auditing the result."""

from headrace.core.engine.decide import ENGINE_VERSION
from headrace.history.audit.auditor import Auditor
from headrace.log.interface import Entry
from headrace_schemas import (
    Allowance,
    Bind,
    Decision,
    Evict,
    Group,
    Hold,
    Membership,
    PodGroup,
    Queue,
    Reference,
    Wishes,
)
from headrace_schemas.decisions import Charge
from tests.core.fold import stories

HOUR_MS = 3_600_000
GROUPS = "PodGroup.scheduling.run.ai"


def decision(sim, *steps, action="allocate", job="", **fields):
    chain = sim.state.chain
    return Decision(
        version=chain.format,
        epoch=chain.allocator.epoch,
        seq=chain.seq + 1,
        basis_offset=chain.offset,
        log_hash=chain.log_hash.hex(),
        state_digest=sim.state.digest.hex(),
        prev_hash=chain.head_hash,
        engine_version=ENGINE_VERSION,
        time_ms=sim.now_ms,
        groups=(Group(action=action, job=job, steps=steps),),
    ).model_copy(update=fields)


def plant(sim, *steps, **group):
    """Return the decision's offset."""
    stories.append(sim, decision(sim, *steps, **group))
    return sim.state.chain.offset


def bind(name, *cards, node="n", **fields):
    return Bind(pod=f"ns/{name}", uid=f"uid-{name}", node=node, cards=cards, **fields)


def charged(queue, gpu_milli):
    """A decision's `charges`, for its steps with `charge=0`."""
    return (Charge(queue=queue, priority=0, preemptible=True, resources={"gpu": gpu_milli}),)


def hold(name, *cards, node="n"):
    return Hold(pod=f"ns/{name}", uid=f"uid-{name}", node=node, cards=cards)


def evict(name, **fields):
    return Evict(pod=f"ns/{name}", uid=f"uid-{name}", **fields)


def queue(name, quota=0, limit=-1, parent=None):
    rest = Allowance(quota=-1, limit=-1)
    gpu = Allowance(quota=quota, limit=limit, weight_milli=1000)
    return Queue(name=name, uid=name, parent=parent, gpu=gpu, cpu=rest, memory=rest)


def queued(name, queue, preemptible=True, **fields):
    wishes = Wishes(queue=queue, preemptible=preemptible)
    return stories.pod(name, membership=Membership(wishes=wishes), **fields)


def gang(size, **fields):
    """The group `ns/g`, and its pods `g0`, `g1` and so on."""
    group = PodGroup(source=GROUPS, namespace="ns", name="g", uid="g", min_member=size)
    membership = Membership(group=Reference(collection=GROUPS, name="g"))
    return [group, *(stories.pod(f"g{i}", membership=membership, **fields) for i in range(size))]


def auditor_of(messages):
    auditor = Auditor()
    for offset, message in enumerate(messages):
        auditor.read(Entry(offset, message.type, message.value))
    return auditor


def report_of(sim):
    return auditor_of(sim.log).finish().report


def violations(sim):
    return [(f.offset, f.kind, f.subject) for f in report_of(sim).violations.in_order()]


def notices(sim):
    """Fails if there is any violation."""
    report = report_of(sim)
    assert report.violations.in_order() == []
    return [(f.offset, f.kind, f.subject) for f in report.notices.in_order()]


def the_violation(sim):
    (found,) = report_of(sim).violations.in_order()
    return found
