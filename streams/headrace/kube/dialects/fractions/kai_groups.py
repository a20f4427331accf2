"""Joining a card that a reservation pod of KAI-Scheduler's own holds.

Its binder keeps such a pod for as long as a pending or running pod is labelled with the group.
"""

from collections.abc import Iterable, Sequence

from headrace.kube.api import Json
from headrace.kube.dialects.fractions.names import (
    KAI_GROUP_LABEL,
    KAI_RESERVATION_NAMESPACE,
    KAI_UUID_ANNOTATION,
)
from headrace.kube.dialects.fractions.reservations import ReservationError
from headrace.kube.dialects.fractions.statuses import GPU_UUID
from headrace.kube.dialects.raw_pods import has_ended
from headrace.kube.objects.validation import quote


def group_labels(groups: Sequence[str]) -> dict[str, str]:
    """`groups` has one item for each of the pod's cards, which is empty for a card of ours."""
    return {
        KAI_GROUP_LABEL if len(groups) == 1 else f"{KAI_GROUP_LABEL}/{group}": group
        for group in groups
        if group
    }


def group_uuid(node_pods: Iterable[Json], group: str) -> str:
    for pod in node_pods:
        metadata = pod["metadata"]
        uuid: str = metadata.get("annotations", {}).get(KAI_UUID_ANNOTATION, "")
        if (
            metadata["namespace"] == KAI_RESERVATION_NAMESPACE
            and metadata.get("labels", {}).get(KAI_GROUP_LABEL) == group
            and not (has_ended(pod) or "deletionTimestamp" in metadata)
            and GPU_UUID.fullmatch(uuid)
        ):
            return uuid
    raise ReservationError(f"no pod of KAI-Scheduler holds a GPU for the group {quote(group)}")
