"""The metadata and field types that all kinds share."""

from datetime import datetime
from typing import Annotated

from pydantic import AwareDatetime, BeforeValidator, Field, StrictInt

from headrace.kube.objects.validation import Findings, Shape

MAX_NAME_CHARS = 253
MAX_COUNT = 2**31 - 1
DEFAULT_NAMESPACE = "default"
POOL_LABEL = "kai.scheduler/node-pool"
# What a label or a scheduling condition calls the pool of objects that have no pool label.
DEFAULT_POOL_NAME = "default"


def _without_point(value: object) -> object:
    """kubectl sends 2.0 as 2."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Name = Annotated[str, Field(max_length=MAX_NAME_CHARS)]
Int32 = Annotated[StrictInt, Field(ge=-(2**31), lt=2**31), BeforeValidator(_without_point)]
Int64 = Annotated[StrictInt, Field(ge=-(2**63), lt=2**63), BeforeValidator(_without_point)]
Count = Annotated[Int32, Field(ge=0)]


class Metadata(Shape):
    name: str
    uid: str
    namespace: Name = ""
    labels: dict[str, str] = Field(default_factory=dict)
    deletion_timestamp: Name = ""


class DatedMetadata(Metadata):
    creation_timestamp: AwareDatetime | None = None

    @property
    def created_ms(self) -> int:
        return epoch_ms(self.creation_timestamp) or 0


class Condition(Shape):
    type: str = ""
    status: str = ""
    reason: str = ""


def epoch_ms(moment: datetime | None) -> int | None:
    return None if moment is None else round(moment.timestamp() * 1000)


def name_in_label(labels: dict[str, str], key: str, findings: Findings) -> str | None:
    """Return a label's value, or None if it is missing, empty or too long to name anything."""
    value = labels.get(key)
    if value and len(value) > MAX_NAME_CHARS:
        findings.note_malformed(f"the label {key} is over the limit of {MAX_NAME_CHARS} characters")
        return None
    return value or None


def pool_in_label(labels: dict[str, str], findings: Findings) -> str | None:
    """None is the default pool, which may also be named."""
    pool = name_in_label(labels, POOL_LABEL, findings)
    return None if pool == DEFAULT_POOL_NAME else pool


def in_key_order(labels: dict[str, str]) -> dict[str, str]:
    """Equal objects must encode to equal bytes."""
    return dict(sorted(labels.items()))
