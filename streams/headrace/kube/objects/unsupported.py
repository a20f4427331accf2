"""Things that a pod may ask for and that we cannot honour. Each keeps the pod pending."""

from pydantic import Field

from headrace.kube.objects.validation import Shape

_SEGMENT_PLACEMENT = "kai.scheduler/segment-topology-required-placement"
_NO_DRA = "DRA (dynamic resource allocation) is not supported"
_NO_SEGMENTS = "segments are not supported: give a PodGroup a subgroup for each"


class UnsupportedAnnotations(Shape):
    """Only their presence matters, so their values are neither checked nor quoted."""

    segment_placement: object = Field(None, alias=_SEGMENT_PLACEMENT)


def unsupported_feature(
    has_resource_claims: bool, annotations: UnsupportedAnnotations | None
) -> str | None:
    if has_resource_claims:
        return f"spec.resourceClaims is set, and {_NO_DRA}"
    if annotations is not None and annotations.segment_placement not in (None, ""):
        return f"the annotation {_SEGMENT_PLACEMENT} is set, and {_NO_SEGMENTS}"
    return None
