"""The metadata and field types that all kinds share."""

from typing import Annotated

from pydantic import Field, StrictInt

from headrace.kube.objects.validation import Shape

MAX_NAME_CHARS = 253
DEFAULT_NAMESPACE = "default"

Name = Annotated[str, Field(max_length=MAX_NAME_CHARS)]
Int32 = Annotated[StrictInt, Field(ge=-(2**31), lt=2**31)]


class Metadata(Shape):
    name: str
    uid: str
    namespace: Name = ""
    labels: dict[str, str] = Field(default_factory=dict)
    deletion_timestamp: Name = ""


class Condition(Shape):
    type: str = ""
    status: str = ""
    reason: str = ""


def in_key_order(labels: dict[str, str]) -> dict[str, str]:
    """Equal objects must encode to equal bytes."""
    return dict(sorted(labels.items()))
