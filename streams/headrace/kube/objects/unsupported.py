"""Things that a pod may ask for and that we cannot honour. Each keeps the pod pending."""

from pydantic import Field

from headrace.kube.objects.validation import Shape

_SEGMENT_PLACEMENT = "kai.scheduler/segment-topology-required-placement"
_NO_DRA = "DRA (dynamic resource allocation) is not supported"
_NO_SHARES = "shares of a GPU are not supported"
_NO_SEGMENTS = "segments are not supported: give a PodGroup a subgroup for each"


class UnsupportedAnnotations(Shape):
    """Only their presence matters, so their values are neither checked nor quoted."""

    gpu_fraction: object = Field(None, alias="gpu-fraction")
    gpu_memory: object = Field(None, alias="gpu-memory")
    segment_placement: object = Field(None, alias=_SEGMENT_PLACEMENT)


def unsupported_feature(
    has_resource_claims: bool, annotations: UnsupportedAnnotations | None
) -> str | None:
    if has_resource_claims:
        return f"spec.resourceClaims is set, and {_NO_DRA}"
    if annotations is not None:
        for name, value, refusal in (
            ("gpu-fraction", annotations.gpu_fraction, _NO_SHARES),
            ("gpu-memory", annotations.gpu_memory, _NO_SHARES),
            (_SEGMENT_PLACEMENT, annotations.segment_placement, _NO_SEGMENTS),
        ):
            if value not in (None, ""):
                return f"the annotation {name} is set, and {refusal}"
    return None
