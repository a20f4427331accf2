"""The annotations of KAI-Scheduler and Volcano: those that we honour, and those that we name.

One that we cannot honour keeps its pods pending if it is a requirement or a protection. A mere
preference is listed as ignored, and the pod is told when it is bound.
"""

from collections.abc import Collection
from typing import Annotated

from pydantic import Field, PlainValidator

from headrace.kube.objects.metadata import Name
from headrace.kube.objects.quantities import DurationMs, parse_duration_ms
from headrace.kube.objects.validation import Findings, Raw, Shape, validate
from headrace_schemas.events import NEVER
from headrace_schemas.groups import Wishes

KAI_MIN_MEMBER = "kai.scheduler/batch-min-member"
VOLCANO_MIN_MEMBER = "scheduling.volcano.sh/group-min-member"
# Volcano fills this in for every group that names no queue.
VOLCANO_DEFAULT_QUEUE = "default"
NO_HYPERNODES = "Volcano's HyperNodes are not supported"

_NETWORK_MODE = "volcano.sh/network-topology-mode"
_NETWORK_TIER = "volcano.sh/network-topology-highest-tier"
_NUMA_POLICY = "volcano.sh/numa-topology-policy"
_NO_BUDGETS = "Volcano's disruption budgets are not supported: use a PodDisruptionBudget"
_REFUSED = {
    "kai.scheduler/segment-topology-required-placement": (
        "segments are not supported: give a PodGroup a subgroup for each"
    ),
    _NETWORK_MODE: NO_HYPERNODES,
    _NETWORK_TIER: NO_HYPERNODES,
    _NUMA_POLICY: "NUMA nodes are not supported",
    "volcano.sh/cooldown-time": "that is not supported: give its Queue a preemptMinRuntime",
    "volcano.sh/jdb-max-unavailable": _NO_BUDGETS,
    "volcano.sh/jdb-min-available": _NO_BUDGETS,
}
_IGNORED = (
    KAI_MIN_MEMBER,
    "kai.scheduler/segment-size",
    "kai.scheduler/segment-topology-preferred-placement",
    VOLCANO_MIN_MEMBER,
    "scheduling.volcano.sh/group-min-resources",
    "scheduling.volcano.sh/queue-allocation-gate",
    "sla-waiting-time",
    "volcano.sh/qos-level",
    "volcano.sh/resource-group",
    "volcano.sh/resource-strategy-scoring-type",
    "volcano.sh/resource-strategy-weight",
    "volcano.sh/revocable-zone",
    "volcano.sh/sla-waiting-time",
    "volcano.sh/task-topology-affinity",
    "volcano.sh/task-topology-anti-affinity",
    "volcano.sh/task-topology-task-order",
)


def _grace_ms(value: object) -> int:
    is_negative = isinstance(value, str) and value.startswith("-")
    length_ms = parse_duration_ms(str(value)[1:] if is_negative else value)
    return NEVER if is_negative and length_ms else length_ms


GraceMs = Annotated[int, PlainValidator(_grace_ms)]


class StatedMinimum(Shape):
    kai_minimum: str | None = Field(None, alias=KAI_MIN_MEMBER, pattern=r"^[0-9]{1,9}$")
    volcano_minimum: str | None = Field(None, alias=VOLCANO_MIN_MEMBER, pattern=r"^[0-9]{1,9}$")


class Honoured(Shape):
    preemption_delay: DurationMs | None = Field(None, alias="kai.scheduler/preemption-delay")
    staleness_grace: GraceMs | None = Field(None, alias="kai.scheduler/staleness-grace-period")
    skip_grouper: Name = Field("", alias="kai.scheduler/skip-podgrouper")
    volcano_queue: Name = Field("", alias="scheduling.volcano.sh/queue-name")
    volcano_job_queue: Name = Field("", alias="volcano.sh/queue-name")
    volcano_preemptable: bool | None = Field(None, alias="volcano.sh/preemptable")


_KEYS = frozenset((*_REFUSED, *_IGNORED, *(str(f.alias) for f in Honoured.model_fields.values())))
# Volcano reads these from labels too.
LABEL_KEYS = frozenset(
    f"volcano.sh/{name}" for name in ("cooldown-time", "preemptable", "resource-group")
)


def annotated(settings: Wishes, raw: Raw, findings: Findings, read: Collection[str] = ()) -> Wishes:
    """Add what the object's annotations say. `read` are those that its own reader honours."""
    labels, annotations = (_mapping(raw["metadata"].get(key)) for key in ("labels", "annotations"))
    if _KEYS.isdisjoint(annotations) and LABEL_KEYS.isdisjoint(labels):
        return settings
    stated = {key: labels[key] for key in LABEL_KEYS if key in labels} | annotations
    said = validate(
        Honoured, {"metadata": {"annotations": stated}}, findings, "metadata.annotations"
    )
    keys = {key for key in _KEYS if stated.get(key) not in (None, "") and key not in read}
    preferences = set(_IGNORED)
    if stated.get(_NETWORK_MODE) == "soft":
        preferences |= {_NETWORK_MODE, _NETWORK_TIER}
    if stated.get(_NUMA_POLICY) == "best-effort":
        preferences.add(_NUMA_POLICY)
    elif stated.get(_NUMA_POLICY) == "none":
        keys.remove(_NUMA_POLICY)
    refused = next((key for key in _REFUSED if key in keys - preferences), None)
    named = {key: f"the {'annotation' if key in annotations else 'label'} {key}" for key in keys}
    queue = said.volcano_queue or said.volcano_job_queue
    more = {
        "queue": None if queue == VOLCANO_DEFAULT_QUEUE else queue or None,
        "preemptible": said.volcano_preemptable,
        "preemption_delay_ms": said.preemption_delay,
        "stale_grace_ms": said.staleness_grace,
        "needs_group": said.skip_grouper == "true" or None,
        "unsupported": refused and f"{named[refused]} is set, and {_REFUSED[refused]}",
    }
    unsaid = {name: value for name, value in more.items() if getattr(settings, name) is None}
    ignored = (named[key] for key in sorted(keys & preferences))
    return ignoring(settings.model_copy(update=unsaid), *ignored)


def _mapping(value: object) -> Raw:
    return value if isinstance(value, dict) else {}


def ignoring(settings: Wishes, *fields: str) -> Wishes:
    return settings.model_copy(update={"ignored": (*(settings.ignored or ()), *fields) or None})
