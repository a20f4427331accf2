"""Running the real allocator again, to see what becomes of one pending pod."""

from typing import NamedTuple

from headrace.core.engine.decide import decide
from headrace.core.ledger.pods import PodState
from headrace.core.projections.jobs import job_of
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Bind, Evict, Hold, Verdict


class Success(NamedTuple):
    node: str
    evicts: tuple[str, ...]


def rerun(state: ClusterState, pod: PodState) -> Success | Verdict | None:
    """It wipes the pod's last reason, so that the decision gives one with the latest figures."""
    pod.report = None
    decision = decide(state, whole_cycle=True)
    if decision is None:
        return None
    for step in (step for group in decision.groups for step in group.steps):
        if isinstance(step, Bind | Hold) and step.pod == pod.key:
            ours = (group for group in decision.groups if group.job == job_of(pod).spec.id)
            victims = (s.pod for group in ours for s in group.steps if isinstance(s, Evict))
            return Success(step.node, tuple(sorted(victims)))
    return next((each.verdict for each in decision.deferrals if pod.key in each.pods), None)


def rerun_alone(state: ClusterState, pod: PodState) -> Success | Verdict | None:
    """As if no other job were served. Behind a backlog, that is a small part of a cycle's work."""
    job_index, job = state.job_index, job_of(pod)
    lines, job_index.job_classes = job_index.job_classes, {job.spec.id: [job]}
    try:
        return rerun(state, pod)
    finally:
        job_index.job_classes = lines
