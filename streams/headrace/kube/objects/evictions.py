"""What a pod's metadata says about evicting it. The informer and the binder both read this."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from headrace.kube.objects.owners import OwnerReference
from headrace.kube.objects.validation import Shape

DETACHED_ANNOTATION = "headrace.io/detached"
SAFE_TO_EVICT_ANNOTATION = "cluster-autoscaler.kubernetes.io/safe-to-evict"
TRAINING_OPERATOR_API = "kubeflow.org/v1"

JobLabel = Literal["batch.kubernetes.io/controller-uid", "controller-uid"]
TrainingLabel = Literal["training.kubeflow.org/operator-name", "training.kubeflow.org/job-name"]
LabelValue = Annotated[str, Field(pattern=r"^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)?$")]

# They find their pods by name, so no change to a pod keeps its end from them.
_FAILED_BY_EVICTION = {
    (TRAINING_OPERATOR_API, "MPIJob"),
    ("argoproj.io/v1alpha1", "Workflow"),
}
# It owns its executors, and by default nothing starts it again.
_SPARK_DRIVER = ("spark-role", "driver")


class Detached(Shape):
    """What was taken off a pod before its eviction, and is put back if the pod stays.

    The pod's owner can write the annotation too, so it can name no other label or finalizer.
    """

    finalizer: bool = False
    labels: dict[JobLabel | TrainingLabel, LabelValue] = Field(default_factory=dict)
    index_failures: int | None = None
    released_by: OwnerReference | None = None
    """The Job, which removes its reference from a pod that its selector no longer matches."""


def read_detached(annotation: str | None) -> Detached | None:
    try:
        return Detached.model_validate_json(annotation) if annotation else None
    except ValidationError:
        return None


def eviction_fails(
    owner: OwnerReference | None, labels: Mapping[str, str], safe_to_evict: str
) -> bool:
    """Whether evicting a pod would fail its whole job, and its author has not accepted that."""
    is_fragile = owner is not None and (owner.api_version, owner.kind) in _FAILED_BY_EVICTION
    return (is_fragile or _SPARK_DRIVER in labels.items()) and safe_to_evict.lower() != "true"
