"""A pending job, and changes to it that can be tried on a state."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

from headrace.core.engine.cycle_state import Cycle
from headrace.core.engine.placement.search import NodeSearch, blocker
from headrace.core.engine.queue_order import ServingOrder
from headrace.core.ledger.pods import PodState
from headrace.core.projections.jobs import Job, job_of
from headrace.history.explain.instructions import Holder, Holders, patch, set_on, wishes_of
from headrace.history.explain.model import Change
from headrace.simulation.objects import described
from headrace_schemas.decisions import Cause, Verdict
from headrace_schemas.objects import AnyObject, Needs


class Edit(NamedTuple):
    change: Change
    objects: tuple[AnyObject, ...]

    @classmethod
    def of(
        cls,
        kind: str,
        message: str,
        *objects: AnyObject,
        how: str | None = None,
        command: str | None = None,
    ) -> "Edit":
        return cls(Change(kind=kind, message=message, how=how, command=command), objects)


Degrees = list[Edit]
"""Of one change, the mildest first. Only the first that works is offered."""


class PendingJob:
    def __init__(self, cycle: Cycle, pod: PodState, verdict: Verdict) -> None:
        self.cycle, self.state, self.pod, self.reason = cycle, cycle.state, pod, verdict.reason
        job = self.job = job_of(pod)
        self.leaf = cycle.tree.leaf(job.spec.queue)
        self.pods = [p for p in job.pods.values() if p.stage == "pending" and not p.replaces]
        batch = cycle.batch_of(job)
        self.batch = batch if pod in batch else [*batch, pod]
        self.wanted = cycle.charges.least_cost(self.batch)
        self.holders = Holders(self.state, pod)
        self.causes: tuple[Cause, ...] = verdict.causes
        # Nodes set aside for another job hide what bars the pod from the others.
        if self.reason == "HeldForAnother" and not blocker(self.state, pod):
            self.causes = NodeSearch(self.state, pod, cycle.later).causes()

    def with_needs(
        self,
        kind: str,
        message: str,
        change: Callable[[Needs], Needs],
        in_place: Mapping[str, object] | list[object] | None = None,
    ) -> Degrees:
        """Of all the job's pending pods. Empty if that would change none of them.

        `in_place` is the patch, for the few changes that a pod accepts.
        """
        pods = [
            described(pod).model_copy(update={"needs": needs})
            for pod in self.pods
            if (needs := change(pod.shape.needs)) != pod.shape.needs
        ]
        each = f", in {len(pods)} pods of the job" if len(pods) > 1 else ""
        names = [pod.name for pod in pods]
        command = patch("Pod", names, in_place, self.pod.namespace) if in_place else None
        how = None if in_place else self.holders.for_pod_spec().how
        return [Edit.of(kind, message + each, *pods, how=how, command=command)] if pods else []

    def with_setting(self, kind: str, purpose: str, name: str, value: object, text: str) -> Degrees:
        """On the object whose word counts, and so for all of its pods. `text` spells the value."""
        if (holder := self.holders.for_setting(name)) is None:
            return []
        how, command = set_on(holder, name, text)
        edited = with_wishes(holder, **{name: value})
        return [Edit.of(kind, f"{how}, {purpose}", edited, command=command)]

    @cached_property
    def ahead(self) -> list[Job]:
        """The pending jobs of its queue up to itself, in serving order. Empty if it has no turn."""
        classes = self.cycle.job_classes.values()
        own = [jobs for jobs in classes if jobs[0].spec.queue == self.job.spec.queue]
        found: dict[Job, None] = {}
        for attempt in ServingOrder(self.cycle, own):
            found[attempt.job] = None
            if attempt.job is self.job:
                return list(found)
        return []


def with_wishes(holder: Holder, **settings: object) -> AnyObject:
    wishes = wishes_of(holder).model_copy(update=settings)
    if not isinstance(holder, PodState):
        return holder.model_copy(update={"wishes": wishes})
    membership = holder.membership.model_copy(update={"wishes": wishes})
    return described(holder).model_copy(update={"membership": membership})
