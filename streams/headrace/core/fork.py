"""A copy of a state that can go its own way, for asking what would happen.

A generic deep copy costs nearly as much as a snapshot and its restore. So pods and jobs, which are
most of a state, are copied by hand. The rest is walked, and may gain fields with no change here.
"""

from dataclasses import fields
from enum import Enum
from functools import cache
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

from headrace.core.ledger.device_model import DeviceAllocation
from headrace.core.ledger.dra.inventory import Cache
from headrace.core.ledger.pods import Memberships, PodState
from headrace.core.ledger.resources import Resources, Shapes
from headrace.core.projections.jobs import Job, PodSet
from headrace.core.projections.node_columns import Columns
from headrace.core.state import ClusterState
from headrace_schemas.base import Model

# These are never changed, or only hand out what is never changed. Nor are frozen dataclasses.
_SHARED = (
    *(str, int, bytes, frozenset, Enum, type(None)),
    *(Model, Resources, DeviceAllocation, Shapes, Memberships),
)
_POD_FIELDS = attrgetter(*(each.name for each in fields(PodState)))
_JOB_FIELDS = attrgetter(*Job.__slots__)
_SET_FIELDS = attrgetter(*(each.name for each in fields(PodSet)))


def fork(state: ClusterState) -> ClusterState:
    """It shares all that never changes with the original, and starts with empty caches."""
    twin: ClusterState = _Copier(state).copy(state)
    twin.columns = Columns(twin.allocations, twin.policy)
    twin.changed_pods = None
    return twin


class _Copier:
    def __init__(self, state: ClusterState) -> None:
        self._copies: dict[int, Any] = {id(state.columns): None}
        self._copies[id(state.allocations.inventory.cache)] = Cache()
        pods = *state.pods.values(), *state.replacements.values()
        self._twins: dict[Any, Any] = {pod: PodState(*_POD_FIELDS(pod)) for pod in pods}
        for job in state.job_index.jobs.values():
            self._twins[job] = self._job(job)

    def copy(self, old: Any) -> Any:
        kind: type = type(old)
        if _is_shared(kind):
            return old
        if kind is PodState or kind is Job:
            return self._twins[old]
        if id(old) in self._copies:
            return self._copies[id(old)]
        if isinstance(old, tuple):
            return tuple.__new__(kind, map(self.copy, old))
        if isinstance(old, dict | list | set | WeakKeyDictionary):
            return self._container(old)
        new: Any = object.__new__(kind)
        self._copies[id(old)] = new
        for name in _slots(kind) or vars(old):
            value = getattr(old, name)
            setattr(new, name, self.copy(value))
        return new

    def _container(self, old: Any) -> Any:
        new = self._copies[id(old)] = old.copy()
        if isinstance(old, list):
            new[:] = map(self.copy, old)
        elif old and isinstance(old, dict):
            kinds = set(map(type, old.values()))
            if type(next(iter(old))) is Job:
                new.clear()
                new.update(zip(map(self.copy, old), map(self.copy, old.values()), strict=True))
            elif not all(map(_is_shared, kinds)):
                copy = self._twins.__getitem__ if kinds <= {PodState, Job} else self.copy
                new.update(zip(old, map(copy, old.values()), strict=True))
        return new

    def _job(self, old: Job) -> Job:
        twins, new = self._twins, object.__new__(Job)
        for name, value in zip(Job.__slots__, _JOB_FIELDS(old), strict=True):
            setattr(new, name, value)
        new.pods = {key: twins[pod] for key, pod in old.pods.items()}
        new.live = {key: twins[pod] for key, pod in old.live.items()} if old.live else {}
        new.sets = {name: self._pod_set(pods) for name, pods in old.sets.items()}
        new.only_set = old.only_set and new.sets[old.only_set.name]
        new.strays = old.strays and self._pod_set(old.strays)
        new.progress = old.progress and self.copy(old.progress)
        for pod in new.pods.values():
            pod.job = new
        return new

    def _pod_set(self, old: PodSet) -> PodSet:
        twins, new = self._twins, PodSet(*_SET_FIELDS(old))
        new.pending = [twins[pod] for pod in old.pending] if old.pending else []
        new.placed = {key: twins[pod] for key, pod in old.placed.items()}
        return new


@cache
def _is_shared(kind: Any) -> bool:
    parameters = getattr(kind, "__dataclass_params__", None)
    return issubclass(kind, _SHARED) or bool(parameters and parameters.frozen)


@cache
def _slots(kind: type) -> list[str]:
    return [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
