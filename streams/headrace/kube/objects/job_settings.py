"""The labels and annotations by which a group, an owner or a pod speaks for its job."""

from pydantic import Field

from headrace.kube.objects.metadata import POOL_LABEL, Name, name_in_label, pool_in_label
from headrace.kube.objects.validation import Findings, Shape, quote
from headrace_schemas.groups import TopologyRule, Wishes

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
NO_WISHES = Wishes()

_LABELS = frozenset(
    (QUEUE_LABEL, PROJECT_LABEL, PRIORITY_CLASS_LABEL, PREEMPTIBILITY_LABEL, POOL_LABEL)
)


class TopologyAnnotations(Shape):
    topology: Name = Field("", alias=TOPOLOGY_ANNOTATION)
    required_level: str = Field("", alias=REQUIRED_LEVEL_ANNOTATION, max_length=MAX_LEVEL_CHARS)
    preferred_level: str = Field("", alias=PREFERRED_LEVEL_ANNOTATION, max_length=MAX_LEVEL_CHARS)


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


def wishes(
    labels: dict[str, str],
    topology: TopologyRule | None,
    findings: Findings,
    unlabelled_class: str = "",
) -> Wishes:
    if topology is None and not unlabelled_class and labels.keys().isdisjoint(_LABELS):
        return NO_WISHES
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
    """Replace each wish for which `stronger` states something."""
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
