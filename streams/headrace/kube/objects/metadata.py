"""The metadata and field types that all kinds share."""

from typing import Annotated

from pydantic import BeforeValidator, Field, StrictInt

from headrace.kube.objects.validation import Shape

MAX_NAME_CHARS = 253
DEFAULT_NAMESPACE = "default"


def _without_point(value: object) -> object:
    """kubectl sends 2.0 as 2."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Name = Annotated[str, Field(max_length=MAX_NAME_CHARS)]
Int32 = Annotated[StrictInt, Field(ge=-(2**31), lt=2**31), BeforeValidator(_without_point)]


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
