"""Freeing a state's memory at once."""

from headrace.core.state import ClusterState


def dismantle(state: ClusterState) -> None:
    """The state is of no use afterwards.

    Pods and their jobs refer to each other. Left to the garbage collector, many dead states would
    pile up, and then every thread would stop for seconds while it went through them.
    """
    for job in state.job_index.jobs.values():
        for pod in job.pods.values():
            pod.job = None
