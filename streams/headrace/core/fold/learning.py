"""Where the fold tells the `value` policy what has happened.

Fits fall due by counts of pods, and never at the end of a record, so that the same events
give the same model however they are batched.
"""

from headrace.core.ledger.pods import PodState
from headrace.core.projections.value.learner import DIGEST_PARTS, Learner, is_sampled
from headrace.core.state import ClusterState


def follow_policy(state: ClusterState) -> None:
    if state.policy.placement != "value":
        state.learner = None
        for part in DIGEST_PARTS:
            state.digest.drop(part)
    elif state.learner is None:
        pods = state.pods.values()
        state.learner = Learner.starting_from(pods, state.allocations, state.columns, state.digest)


def note(state: ClusterState, pod: PodState, *, arrived: bool) -> None:
    if state.learner is None:
        return
    if is_sampled(pod):
        state.learner.note(pod, arrived, state.digest)
    review(state)


def note_departure(state: ClusterState, pod: PodState) -> None:
    """Call it while the pod still has its place."""
    if state.learner and pod.node is not None and not pod.nominated and is_sampled(pod):
        state.learner.note_departure(state.digest)


def review(state: ClusterState) -> None:
    if state.learner:
        state.revision += state.learner.refit_if_due(state.allocations, state.columns, state.digest)
