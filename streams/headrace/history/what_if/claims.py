"""Which of a record's ResourceClaims a rerun repeats, without what decisions wrote to them.

A rerun makes a claim of its own for each entry that has a template, from the recorded spec.
"""

from collections.abc import Iterator

from headrace.core.state import ClusterState
from headrace.history.what_if.lifecycle import TrackedPod
from headrace.simulation.claims import template_specs
from headrace_schemas.dra import ClaimSpec, ResourceClaim


class RecordedClaims:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._followed: dict[str, TrackedPod] = {}
        """By UID, the pods that a rerun runs."""
        self._taken_over: set[str] = set()
        """The UIDs of the claims whose status is the rerun's from here on."""
        self._lacking_specs: dict[TrackedPod, int] = {}

    def follow(self, tracked: TrackedPod) -> None:
        """Call as a pod arrives."""
        pod = tracked.pod
        self._followed[pod.uid] = tracked
        if templates := sum(bool(each.generated) for each in pod.resource_claims or ()):
            self._lacking_specs[tracked] = templates

    def forget(self, tracked: TrackedPod) -> None:
        self._followed.pop(tracked.pod.uid, None)
        self._lacking_specs.pop(tracked, None)

    def new_specs(self) -> Iterator[tuple[TrackedPod, dict[str, ClaimSpec]]]:
        """Call after each record."""
        for tracked, templates in list(self._lacking_specs.items()):
            if len(specs := template_specs(self._state, tracked.pod)) == templates:
                del self._lacking_specs[tracked]
                yield tracked, specs

    def for_rerun(self, claim: ResourceClaim, *, is_new: bool) -> ResourceClaim | None:
        """None if the rerun does without this report of it."""
        if claim.uid in self._taken_over:
            return None
        owner, known = self._followed.get(claim.owner_uid or ""), self._state.allocations.claims
        users = known.by_key[claim.key].users.values() if claim.key in known.by_key else ()
        uids = {*claim.reserved_for, *(pod.uid for pod in users)}
        consumers = [self._followed[uid] for uid in uids if uid in self._followed]
        if not (owner or consumers):
            return claim
        self._taken_over.add(claim.uid)
        if not is_new or (owner and not owner.came_placed):
            return None
        if any(not each.came_placed and each.pod.uid in claim.reserved_for for each in consumers):
            return claim.model_copy(update={"allocation": None, "reserved_for": ()})
        return claim

    def note_deletion(self, uid: str) -> None:
        self._taken_over.discard(uid)
