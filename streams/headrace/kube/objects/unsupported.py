"""Things that a pod may ask for and that we cannot honour. Each keeps the pod pending."""

from pydantic import Field

from headrace.kube.objects.validation import Shape

_POD_GROUP_LABEL = "scheduling.x-k8s.io/pod-group"
_NO_DRA = "DRA (dynamic resource allocation) is not supported"
_NO_SHARES = "shares of a GPU are not supported"
_NO_GANGS = "gang scheduling is not supported"


class PodAnnotations(Shape):
    """Only their presence matters, so their values are neither checked nor quoted."""

    gpu_fraction: object = Field(None, alias="gpu-fraction")
    gpu_memory: object = Field(None, alias="gpu-memory")
    pod_group_name: object = Field(None, alias="pod-group-name")
    group_name: object = Field(None, alias="scheduling.k8s.io/group-name")


def unsupported_feature(
    has_resource_claims: bool, annotations: PodAnnotations | None, labels: dict[str, str]
) -> str | None:
    if has_resource_claims:
        return f"spec.resourceClaims is set, and {_NO_DRA}"
    if annotations is not None:
        for name, value, refusal in (
            ("gpu-fraction", annotations.gpu_fraction, _NO_SHARES),
            ("gpu-memory", annotations.gpu_memory, _NO_SHARES),
            ("pod-group-name", annotations.pod_group_name, _NO_GANGS),
            ("scheduling.k8s.io/group-name", annotations.group_name, _NO_GANGS),
        ):
            if value not in (None, ""):
                return f"the annotation {name} is set, and {refusal}"
    if labels.get(_POD_GROUP_LABEL):
        return f"the label {_POD_GROUP_LABEL} is set, and {_NO_GANGS}"
    return None
