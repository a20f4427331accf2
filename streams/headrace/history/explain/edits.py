"""A change to try for a pending pod, and the facts that suggest one."""

from collections.abc import Callable
from typing import NamedTuple

from headrace.core.engine.cycle import Cycle
from headrace.core.engine.placement.search import ANYWHERE, blocker
from headrace.core.ledger.pods import PodState
from headrace.core.projections.jobs import job_of
from headrace.history.explain.model import Change
from headrace.history.explain.survey import Survey
from headrace.simulation.objects import described
from headrace_schemas.decisions import Cause, Verdict
from headrace_schemas.groups import PodGroup, Wishes
from headrace_schemas.objects import AnyObject, Needs
from headrace_schemas.queues import PriorityClass


class Edit(NamedTuple):
    change: Change
    objects: tuple[AnyObject, ...]

    @classmethod
    def of(cls, kind: str, message: str, *objects: AnyObject) -> "Edit":
        return cls(Change(kind=kind, message=message), objects)


Ladder = list[Edit]
"""Degrees of one change, the mildest first. Only the first that works is offered."""


class Case:
    def __init__(self, cycle: Cycle, pod: PodState, verdict: Verdict) -> None:
        self.cycle, self.state, self.pod, self.reason = cycle, cycle.state, pod, verdict.reason
        job = self.job = job_of(pod)
        self.leaf = cycle.tree.leaf(job.spec.queue)
        self.pending = [p for p in job.pods.values() if p.stage == "pending" and not p.replaces]
        batch = cycle.batch_of(job)
        self.batch = batch if pod in batch else [*batch, pod]
        self.wanted = cycle.charges.least_cost(self.batch)
        self.group: PodGroup | None = self.state.catalog.collections.get(
            job.spec.group or "", {}
        ).get(job.spec.title)
        self.causes: tuple[Cause, ...] = verdict.causes
        # Room that is kept for another job hides what bars the pod from the other nodes.
        if self.reason == "HeldForAnother" and not blocker(self.state, pod):
            self.causes = Survey(self.state, pod, cycle.later, ANYWHERE).count().failed

    def with_needs(self, kind: str, message: str, change: Callable[[Needs], Needs]) -> Ladder:
        """Of all the job's pending pods. Empty if that would change none of them."""
        pods = [
            described(pod).model_copy(update={"needs": needs})
            for pod in self.pending
            if (needs := change(pod.shape.needs)) != pod.shape.needs
        ]
        each = f", in {len(pods)} pods of the job" if len(pods) > 1 else ""
        return [Edit.of(kind, message + each, *pods)] if pods else []

    def with_priority(self, priority_class: PriorityClass) -> Edit:
        name, value = priority_class.name, priority_class.value
        message = f'Use priority class "{name}" ({value})'
        if self.state.catalog.queues:
            return self.with_wishes("priority", message, priority_class=name)
        pods = (described(pod).model_copy(update={"priority": value}) for pod in self.pending)
        return Edit.of("priority", message, *pods)

    def with_wishes(self, kind: str, message: str, **wishes: object) -> Edit:
        if self.group:
            changed = self.group.wishes.model_copy(update=wishes)
            return Edit.of(kind, message, self.group.model_copy(update={"wishes": changed}))
        pods = []
        for pod in self.pending:
            changed = (pod.membership.wishes or Wishes()).model_copy(update=wishes)
            membership = pod.membership.model_copy(update={"wishes": changed})
            pods.append(described(pod).model_copy(update={"membership": membership}))
        return Edit.of(kind, message, *pods)
