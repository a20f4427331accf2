"""The phase of Volcano's PodGroups. Their controllers make no pods until a scheduler sets it."""

from collections import Counter
from collections.abc import Sequence

from headrace.core.ledger.pods import FINISHED
from headrace.core.state import ClusterState
from headrace.kube.api import Json
from headrace.kube.objects.owners import VOLCANO_SCHEDULER
from headrace.kube.objects.pod_groups import VOLCANO
from headrace_schemas.groups import PodGroup, Workload

NO_PODS: Json = {"phase": "Inqueue", "running": None, "succeeded": None, "failed": None}


def volcano_status(group: PodGroup, states: Sequence[ClusterState]) -> Json | None:
    """By the states of all pools. None if nothing says that the group is ours to schedule."""
    jobs = filter(None, (state.job_index.jobs.get(group.key) for state in states))
    pods = [
        pod
        for job in jobs
        for pod in job.pods.values()
        if (named := pod.membership.group) and named.collection == VOLCANO and not pod.replaces
    ]
    named_by_owner, ours = _schedulers(group, states[0]), set(states[0].policy.scheduler_names)
    # A Volcano that has some of its pods writes the phase itself.
    if not (pods or named_by_owner & ours) or VOLCANO_SCHEDULER in named_by_owner - ours:
        return None
    phases = Counter(pod.phase for pod in pods)
    ended = sum(pod.phase in FINISHED for pod in pods)
    placed = sum(bool(p.node and not p.nominated and p.phase not in FINISHED) for p in pods)
    if placed + ended >= group.min_member:
        phase = "Running" if placed else "Completed"
    else:
        # Every group is admitted at once. Its queue then judges its pods, which can say why not.
        phase = "Unknown" if phases["Running"] else "Inqueue"
    counts = {name.lower(): phases[name] or None for name in ("Running", "Succeeded", "Failed")}
    return {"phase": phase, **counts}


def _schedulers(group: PodGroup, state: ClusterState) -> set[str]:
    """Those that its owner's pods will name."""
    if (owner := group.owner) is None:
        return set()
    found = state.catalog.find(owner.collection, f"{group.namespace}/{owner.name}")
    if isinstance(found, Workload) and found.uid == owner.uid:
        return set(found.scheduler_names or ())
    return set()
