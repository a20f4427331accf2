"""What the deliveries ask of a pod, just as the API server has it."""

from headrace.core.ledger.pods import FINISHED
from headrace.kube.api import Json


def has_ended(pod: Json) -> bool:
    return pod["status"]["phase"] in FINISHED


def awaits_kubelet(pod: Json) -> bool:
    """A kubelet writes no status until it has admitted the pod, and Allocate is part of that."""
    return pod["status"]["phase"] == "Pending" and "startTime" not in pod["status"]


def key_of(pod: Json) -> str:
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
