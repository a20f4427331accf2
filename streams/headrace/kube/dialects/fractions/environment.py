"""How a fraction's container learns its cards: variables that read the pod's own annotations.

The kubelet resolves them when it starts the container, which is after the Binding wrote them.
"""

from collections.abc import Sequence

from headrace.kube.dialects.fractions.names import CONTAINER_ANNOTATION, UUIDS_ANNOTATION
from headrace.kube.objects.validation import Raw
from headrace_schemas.devices import WHOLE_CARD_MILLI

DEVICES_VARIABLE = "NVIDIA_VISIBLE_DEVICES"
PORTION_VARIABLE = "GPU_PORTION"

CDI_DEVICES_ANNOTATION = "headrace.io/gpu-cdi-devices"
PORTION_ANNOTATION = "headrace.io/gpu-portion"

_CDI_KIND = "k8s.device-plugin.nvidia.com/gpu"


def variables(*, cdi: bool) -> list[Raw]:
    return [
        _reading(DEVICES_VARIABLE, CDI_DEVICES_ANNOTATION if cdi else UUIDS_ANNOTATION),
        _reading(PORTION_VARIABLE, PORTION_ANNOTATION),
    ]


def values(uuids: Sequence[str], milli: int) -> dict[str, str]:
    """The annotations that the variables read."""
    return {
        UUIDS_ANNOTATION: ",".join(uuids),
        CDI_DEVICES_ANNOTATION: ",".join(f"{_CDI_KIND}={uuid}" for uuid in uuids),
        PORTION_ANNOTATION: f"{milli / WHOLE_CARD_MILLI:g}",
    }


def fraction_container(pod: Raw) -> Raw | None:
    """None if the pod names a container that it does not have."""
    name = pod["metadata"].get("annotations", {}).get(CONTAINER_ANNOTATION, "").strip()
    candidates = every_container(pod) if name else pod["spec"]["containers"]
    return next((each for each in candidates if name in ("", each["name"])), None)


def every_container(pod: Raw) -> list[Raw]:
    return [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]


def unreachable(pod: Raw) -> str | None:
    """Why the cards would not reach the pod's container, if they would not."""
    container = fraction_container(pod)
    if container is None:
        return f"the annotation {CONTAINER_ANNOTATION} names no container of the pod"
    # Of two variables with one name, the later one counts.
    devices = {each["name"]: each for each in container.get("env", ())}.get(DEVICES_VARIABLE, {})
    source = devices.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
    if source in (_field(UUIDS_ANNOTATION), _field(CDI_DEVICES_ANNOTATION)):
        return None
    return (
        f'container "{container["name"]}" would not get its GPU. Install `headrace webhook` or '
        f"bring it back up, or set {DEVICES_VARIABLE} from the fieldRef "
        f"{_field(UUIDS_ANNOTATION)}. Then create the pod again"
    )


def _reading(variable: str, annotation: str) -> Raw:
    field = {"apiVersion": "v1", "fieldPath": _field(annotation)}
    return {"name": variable, "valueFrom": {"fieldRef": field}}


def _field(annotation: str) -> str:
    return f"metadata.annotations['{annotation}']"
