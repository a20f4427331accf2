"""What all kinds share: metadata, field types, and the labels that give a job's settings."""

from datetime import datetime
from typing import Annotated, TypeVar

from pydantic import AwareDatetime, BeforeValidator, Field, StrictInt

from headrace.kube.objects.validation import MAX_NAME_CHARS, Findings, Shape, quote
from headrace_schemas.groups import TopologyRule, Wishes

MAX_COUNT = 2**31 - 1
DEFAULT_NAMESPACE = "default"
POOL_LABEL = "kai.scheduler/node-pool"
# What a label or a scheduling condition calls the pool of objects that have no pool label.
DEFAULT_POOL_NAME = "default"

QUEUE_LABEL = "kai.scheduler/queue"
PROJECT_LABEL = "project"
PRIORITY_CLASS_LABEL = "priorityClassName"
PREEMPTIBILITY_LABEL = "kai.scheduler/preemptibility"
TOPOLOGY_ANNOTATION = "kai.scheduler/topology"
REQUIRED_LEVEL_ANNOTATION = "kai.scheduler/topology-required-placement"
PREFERRED_LEVEL_ANNOTATION = "kai.scheduler/topology-preferred-placement"
# The longest label key: a prefix, a slash and a name.
MAX_LEVEL_CHARS = 253 + 1 + 63

PREEMPTIBILITIES = {"preemptible": True, "non-preemptible": False}
NO_SETTINGS = Wishes()

_LABELS = frozenset(
    (QUEUE_LABEL, PROJECT_LABEL, PRIORITY_CLASS_LABEL, PREEMPTIBILITY_LABEL, POOL_LABEL)
)


def without_point(value: object) -> object:
    """kubectl sends 2.0 as 2."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


ValueT = TypeVar("ValueT")
Name = Annotated[str, Field(max_length=MAX_NAME_CHARS)]
Int32 = Annotated[StrictInt, Field(ge=-(2**31), lt=2**31), BeforeValidator(without_point)]
Int64 = Annotated[StrictInt, Field(ge=-(2**63), lt=2**63), BeforeValidator(without_point)]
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


def in_key_order(mapping: dict[str, ValueT]) -> dict[str, ValueT]:
    """Equal objects must encode to equal bytes."""
    return dict(sorted(mapping.items()))


class TopologyAnnotations(Shape):
    topology: Name = Field("", alias=TOPOLOGY_ANNOTATION)
    required_level: str = Field("", alias=REQUIRED_LEVEL_ANNOTATION, max_length=MAX_LEVEL_CHARS)
    preferred_level: str = Field("", alias=PREFERRED_LEVEL_ANNOTATION, max_length=MAX_LEVEL_CHARS)


class JobMetadata(DatedMetadata):
    annotations: TopologyAnnotations | None = None


def annotated_rule(raw: TopologyAnnotations | None, findings: Findings) -> TopologyRule | None:
    if raw is None:
        return None
    if raw.topology:
        return TopologyRule(
            topology=raw.topology,
            required=raw.required_level or None,
            preferred=raw.preferred_level or None,
        )
    if raw.required_level:
        findings.note_malformed(
            f"the annotation {REQUIRED_LEVEL_ANNOTATION} is set, "
            f"but {TOPOLOGY_ANNOTATION} is missing"
        )
    return None


def settings_of(metadata: JobMetadata, findings: Findings) -> Wishes:
    return job_settings(metadata.labels, annotated_rule(metadata.annotations, findings), findings)


def job_settings(
    labels: dict[str, str],
    topology: TopologyRule | None,
    findings: Findings,
    unlabelled_class: str = "",
) -> Wishes:
    if topology is None and not unlabelled_class and labels.keys().isdisjoint(_LABELS):
        return NO_SETTINGS
    labelled_class = name_in_label(labels, PRIORITY_CLASS_LABEL, findings)
    return Wishes(
        queue=name_in_label(labels, QUEUE_LABEL, findings),
        project=name_in_label(labels, PROJECT_LABEL, findings),
        priority_class=labelled_class or unlabelled_class or None,
        preemptible=_preemptible(labels.get(PREEMPTIBILITY_LABEL, ""), findings),
        topology=topology,
        pool=pool_in_label(labels, findings),
    )


def overruled(weaker: Wishes, **stronger: object) -> Wishes:
    """Replace each setting for which `stronger` states something."""
    return weaker.model_copy(
        update={name: value for name, value in stronger.items() if value not in (None, "")}
    )


def _preemptible(label: str, findings: Findings) -> bool | None:
    if label and label not in PREEMPTIBILITIES:
        findings.note_malformed(
            f"the label {PREEMPTIBILITY_LABEL} is {quote(label)}, "
            f"but should be {' or '.join(PREEMPTIBILITIES)}"
        )
    return PREEMPTIBILITIES.get(label)
