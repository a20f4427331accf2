"""Why a pod has no place, where it stands in line, and what would get it one."""

from collections.abc import Callable

from headrace.core.engine.cycle import Cycle
from headrace.core.engine.decide import decide
from headrace.core.engine.placement.search import ANYWHERE, NodeSearch, blocker
from headrace.core.engine.queue_order import ServingOrder
from headrace.core.ledger.fold import fold
from headrace.core.ledger.pods import PodState
from headrace.core.messages import wording
from headrace.core.projections.jobs import Job, job_of
from headrace.core.state import ClusterState
from headrace.history.explain import scene
from headrace.history.explain.model import Line, Waiting
from headrace.history.explain.notes import MAX_NAMED, some_of
from headrace.history.explain.remedies import Experiments, Success, rerun, rerun_alone
from headrace_schemas.decisions import Verdict

# A cycle that gives up held room ends there, and only the next one places anything.
MAX_CATCH_UP_DECISIONS = 3


def explain_waiting(
    state: ClusterState, pod: PodState, on_progress: Callable[[int, int], None]
) -> Waiting:
    """It spoils the state, which goes on past the log."""
    told = pod.report.verdict if pod.report else None
    with scene.trial_cycle(state) as cycle:
        found = Waiting(
            **scene.heading(cycle, pod),
            reason=told.reason if told else None,
            message=wording(told) if told else "The allocator has not given it a reason yet",
        )
        if pod.nominated:
            return _held(state, pod, found)
        search = NodeSearch(state, pod, cycle.later, cycle.charges.narrow(ANYWHERE, pod))
        nodes = None if blocker(state, pod) else scene.count_nodes(search)
        found = found.model_copy(update={"nodes": nodes, "line": _line(cycle, job_of(pod))})
    if not state.current:
        stalled = "Nothing is decided while a list is under way or a watch is lost"
        return found.model_copy(update={"message": f"{found.message}. {stalled}"})
    result = _present_outlook(state, pod)
    if isinstance(result, Success):
        message = f"Nothing is in its way: the allocator's next decision gives it {result.node}"
        return found.model_copy(update={"reason": None, "message": message})
    if result is None:
        return found
    update = {"reason": result.reason, "message": wording(result)}
    return found.model_copy(update=Experiments(state, pod, on_progress).search(result) | update)


def _present_outlook(state: ClusterState, pod: PodState) -> Success | Verdict | None:
    if isinstance(alone := rerun_alone(state, pod), Verdict):
        return alone
    for _ in range(MAX_CATCH_UP_DECISIONS):
        if (result := rerun(state, pod)) or not (decision := decide(state, whole_cycle=True)):
            return result
        fold(state, state.chain.offset + 1, decision.encode())
    return None


def _held(state: ClusterState, pod: PodState, found: Waiting) -> Waiting:
    node = state.nodes[pod.node or ""]
    message = found.message if pod.report else f"Room is held for it on {node.name}"
    if leaving := sorted(key for key, each in node.pods.items() if each.leaving):
        message += f". Still leaving: {some_of(leaving)}"
    return found.model_copy(update={"reason": "WaitingForRoom", "message": message})


def _line(cycle: Cycle, job: Job) -> Line | None:
    """Among the jobs that are ready to be placed. None if this one is not."""
    queues: dict[str, None] = {}
    ours: list[Job] = []
    order = ServingOrder(cycle)
    for turn in order:
        queues[turn.leaf.name] = None
        if turn.leaf.name == job.spec.queue:
            ours.append(turn.job)
        else:
            order.skip_class()
    if job not in ours:
        return None
    position, names = ours.index(job), list(queues)
    return Line(
        position=position + 1,
        length=len(ours),
        ahead=tuple(each.spec.title for each in ours[: min(position, MAX_NAMED)]),
        queues_ahead=tuple(names[: names.index(job.spec.queue)]),
    )
