"""Everything that can be reached from a state, as plain values, whatever its classes' fields."""

from collections.abc import Mapping, Set
from enum import Enum

from pydantic import BaseModel

from headrace.core.ledger.nodes import NodeState
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import Shape
from headrace.core.projections.jobs import Job
from headrace.core.state import ClusterState

# Caches and their counters. No result may depend on these.
NOT_KEPT = {
    "ClusterState": {"changed_pods", "revision", "columns", "shapes", "memberships"},
    "Allocations": {"rows", "changed_nodes", "described_nodes", "_spare_rows"},
    "QuotaCharges": {"revision", "_estimates"},
    "NodeState": {"row", "available_in", "dra"},
    "Catalog": {"layouts"},
    "Inventory": {"cache"},
    "Claims": {"_standings"},
}
_VALUES = (str, int, bytes, Enum, BaseModel, type(None))


def fields_of(thing):
    slots = (name for kind in type(thing).__mro__ for name in getattr(kind, "__slots__", ()))
    names = {*slots, *getattr(thing, "__dict__", ())} - {"__weakref__"}
    return sorted(names - NOT_KEPT.get(type(thing).__name__, set()))


def likeness(state: ClusterState):
    """Pods and jobs stand in full once, and elsewhere by name if they are the state's own."""
    pods, jobs = state.pods | state.replacements, state.job_index.jobs
    # Reading the digest brings it up to date.
    state.digest.hex()

    def plain(thing):
        if isinstance(thing, _VALUES):
            return thing
        if isinstance(thing, PodState):
            return "pod", thing.key, pods.get(thing.key) is thing
        if isinstance(thing, Job):
            return "job", thing.spec.id, jobs.get(thing.spec.id) is thing
        if isinstance(thing, Shape):
            return thing.needs.encode(), state.shapes.of(thing.needs) is thing
        if isinstance(thing, Mapping):
            return {plain(key): plain(value) for key, value in thing.items() if value != {}}
        if isinstance(thing, list | tuple | set | frozenset):
            members = map(plain, thing)
            return type(thing), frozenset(members) if isinstance(thing, Set) else tuple(members)
        return tuple(in_full(thing).items())

    def in_full(thing):
        return {name: plain(getattr(thing, name)) for name in fields_of(thing)} | _unused(thing)

    return {
        "state": in_full(state),
        "policy": state.policy,
        "pods": [in_full(pod) for pod in pods.values()],
        "jobs": [in_full(job) for job in jobs.values()],
        "oldest command first": list(state.outstanding),
    }


def _unused(thing):
    """Fields that have outlived their use. Nothing reads them until they are set again."""
    if isinstance(thing, NodeState) and thing.object is None:
        return {"described_at": 0, "updated_at": 0}
    if isinstance(thing, Job) and thing.strays not in map(thing.set_of, thing.pods.values()):
        return {"strays": None}
    return {}
