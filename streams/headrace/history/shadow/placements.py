"""What the core would do with one pod that another scheduler is about to place."""

from headrace.core.engine.decide import decide
from headrace.core.ledger.nodes import View
from headrace.core.ledger.pods import PodState
from headrace.core.messages import gpus, wording
from headrace.core.state import ClusterState
from headrace.history.shadow.findings import Difference
from headrace_schemas.decisions import Bind, Evict, Hold, Partition, Step


def judge_placement(state: ClusterState, pod: PodState, node: str) -> Difference | None:
    """None if the core agrees. The pod must be pending."""
    assert pod.job is not None
    # Room that we would give to other jobs is in truth still free, so they get no turn.
    decision = decide(state, whole_cycle=True, only=pod.job)
    groups = decision.groups if decision else ()
    steps = [step for group in groups if group.job == pod.job.spec.id for step in group.steps]
    binds = [step for step in steps if isinstance(step, Bind)]
    # Equal pods of one job can swap places.
    if any(bind.node == node and _are_alike(state.pods[bind.pod], pod) for bind in binds):
        return None
    for step in steps:
        if isinstance(step, Bind) and step.pod == pod.key:
            message = f"{_free(state, node)}, and {_free(state, step.node)}"
            return Difference("other_node", pod.key, message, node, step.node)
        if isinstance(step, Hold) and step.pod == pod.key:
            message = f"It would wait for room on {step.node}{_means(steps)}"
            return Difference("left_pending", pod.key, message, node, step.node, "WaitingForRoom")
    for deferral in decision.deferrals if decision else ():
        if pod.key in deferral.pods:
            verdict = deferral.verdict
            return Difference("left_pending", pod.key, wording(verdict), node, None, verdict.reason)
    message = "It would wait for a later cycle"
    return Difference("left_pending", pod.key, message, node, None, "WaitingForRoom")


def _are_alike(one: PodState, other: PodState) -> bool:
    return (one.job, one.shape, one.subgroup) == (other.job, other.shape, other.subgroup)


def _free(state: ClusterState, node: str) -> str:
    host = state.ledger.nodes.get(node)
    if host is None or host.node is None:
        return f"{node} had not been seen"
    return f"{node} had {gpus(host.free_gpu_milli(View.NOW))} GPUs free"


def _means(steps: list[Step]) -> str:
    victims = [step.pod for step in steps if isinstance(step, Evict)]
    if victims:
        others = f" and {len(victims) - 1} more" if victims[1:] else ""
        return f", after evicting {victims[0]}{others}"
    return ", after partitioning it" if any(isinstance(step, Partition) for step in steps) else ""
