"""Keeping a pod's controller from counting our eviction as the pod's failure.

A controller judges a pod the moment that it starts to terminate, so the pod is detached first. One
write does that and records what it changed, and one write undoes it. The owner is never edited, so
there is no count to get wrong, however often either write is tried.

All of it goes through `pods/status`, which can change labels, annotations and finalizers, but
neither a pod's spec nor its owner references.
"""

import re
from collections.abc import Iterable
from typing import Final, get_args

from headrace.core.ledger.selectors import matches
from headrace.kube.api import MERGE, Api, Json
from headrace.kube.objects.budgets import read_budget
from headrace.kube.objects.evictions import (
    DETACHED_ANNOTATION,
    SAFE_TO_EVICT_ANNOTATION,
    TRAINING_OPERATOR_API,
    Detached,
    JobLabel,
    TrainingLabel,
    eviction_fails,
    read_detached,
)
from headrace.kube.objects.owners import OwnedMetadata, OwnerReference, controller_reference
from headrace.kube.objects.validation import Findings, salvage
from headrace.kube.paths import cluster_scoped, namespaced
from headrace_schemas.groups import DisruptionBudget

TRACKING_FINALIZER: Final = "batch.kubernetes.io/job-tracking"
INDEX_FAILURES_ANNOTATION: Final = "batch.kubernetes.io/job-index-failure-count"

# What a Job with `backoffLimitPerIndex` gets if it names no `backoffLimit`.
_NO_BACKOFF_LIMIT = 2**31 - 1
# A signal, or the general error with which launchers such as torchrun answer one.
_EXIT_CODES_OF_EVICTION = frozenset((1, *range(128, 256)))
_POSITIVE_COUNT = re.compile(r"[1-9][0-9]{0,9}")
_FALSE_ONCE_STOPPED = ("Ready", "ContainersReady", "PodReadyToStartContainers")


class HarmfulEvictionError(Exception):
    """The eviction would cost more than the pod, and nothing that we may do prevents that."""


def detachment_of(pod: Json) -> Detached | None:
    return read_detached(_annotations(pod).get(DETACHED_ANNOTATION))


async def plan_detachment(api: Api, pod: Json) -> Detached | None:
    """What to take off the pod. None means that it can be evicted as it is."""
    if detachment_of(pod):
        return None
    owner, labels = _controller(pod), pod["metadata"].get("labels", {})
    if eviction_fails(owner, labels, _annotations(pod).get(SAFE_TO_EVICT_ANNOTATION, "")):
        whole = f"{owner.kind} {owner.name}" if owner else "its application"
        raise HarmfulEvictionError(f"it would fail {whole}")
    if owner is None:
        return None
    if (owner.api_version, owner.kind) == ("batch/v1", "Job"):
        return await _from_job(api, pod, owner)
    keys = [key for key in get_args(TrainingLabel) if key in labels]
    if owner.api_version == TRAINING_OPERATOR_API and keys:
        # The operator counts even a terminating pod as failed, but lists pods by these labels.
        # The replacement has the same name, so it still waits until this pod is gone.
        return Detached.model_validate({"labels": await _spare_label(api, pod, owner, keys)})
    return None


async def detach(api: Api, pod: Json, plan: Detached) -> None:
    """It does nothing to a pod that has changed since it was read."""
    annotations = {DETACHED_ANNOTATION: plan.model_dump_json(by_alias=True, exclude_defaults=True)}
    changes: Json = {"annotations": annotations, "labels": dict.fromkeys(plan.labels)}
    if plan.finalizer:
        changes["finalizers"] = _other_finalizers(pod)
    if plan.index_failures is not None:
        annotations[INDEX_FAILURES_ANNOTATION] = str(plan.index_failures - 1)
    await _patch(api, pod, changes)


async def reattach(api: Api, pod: Json, taken: Detached) -> bool:
    """False means that the pod has changed since it was read."""
    annotations: Json = {DETACHED_ANNOTATION: None}
    changes: Json = {"annotations": annotations, "labels": taken.labels}
    # A Job adds the finalizer as it adopts a pod, and would race with itself to strip an orphan's.
    if taken.finalizer and _controller(pod):
        changes["finalizers"] = [*_other_finalizers(pod), TRACKING_FINALIZER]
    if taken.index_failures is not None:
        annotations[INDEX_FAILURES_ANNOTATION] = str(taken.index_failures)
    return await _patch(api, pod, changes)


async def _from_job(api: Api, pod: Json, owner: OwnerReference) -> Detached | None:
    """A pod without the finalizer counts towards no limit, and does not delay its replacement."""
    metadata = pod["metadata"]
    if TRACKING_FINALIZER not in metadata.get("finalizers", ()):
        return None
    job = await api.find(namespaced("jobs", f"{metadata['namespace']}/{owner.name}", "batch/v1"))
    if job is None or job["metadata"].get("uid") != owner.uid:
        return None
    spec = job["spec"]
    actions = _possible_actions(spec.get("podFailurePolicy", {}).get("rules", ()), pod)
    if "FailJob" in actions:
        # That action is taken for every pod that the Job selects, with the finalizer or without.
        keys = [key for key in get_args(JobLabel) if key in spec["selector"].get("matchLabels", {})]
        labels = await _spare_label(api, pod, owner, keys)
        return Detached.model_validate({"finalizer": True, "labels": labels, "releasedBy": owner})
    # An index's failures are counted on its pod, and only a tracked pod hands the count on.
    failures = _annotations(pod).get(INDEX_FAILURES_ANNOTATION, "")
    if "backoffLimitPerIndex" in spec and _POSITIVE_COUNT.fullmatch(failures):
        if actions == {"Ignore"}:
            return None
        if actions == {"Count"} and spec["backoffLimit"] == _NO_BACKOFF_LIMIT:
            # The Job adds one for the eviction.
            return Detached.model_validate({"indexFailures": int(failures)})
    return Detached(finalizer=True)


def _possible_actions(rules: Iterable[Json], pod: Json) -> set[str]:
    """What a `podFailurePolicy` may do about this pod once it is evicted. The first match wins."""
    conditions = {(each["type"], each["status"]) for each in pod["status"].get("conditions", ())}
    conditions |= {(name, "False") for name in _FALSE_ONCE_STOPPED}
    actions: set[str] = set()
    for rule in rules:
        patterns = {(each["type"], each["status"]) for each in rule.get("onPodConditions") or ()}
        if ("DisruptionTarget", "True") in patterns:
            return actions | {rule["action"]}
        if patterns & conditions or _matches_an_exit_code(rule.get("onExitCodes")):
            actions.add(rule["action"])
    return actions | {"Count"}


def _matches_an_exit_code(requirement: Json | None) -> bool:
    if requirement is None:
        return False
    listed = set(requirement["values"])
    if requirement["operator"] == "In":
        return bool(_EXIT_CODES_OF_EVICTION & listed)
    return bool(_EXIT_CODES_OF_EVICTION - listed)


async def _spare_label(
    api: Api, pod: Json, owner: OwnerReference, keys: list[str]
) -> dict[str, str]:
    """One of these labels, such that the pod stays under the same disruption budgets without it."""
    labels = pod["metadata"].get("labels", {})
    scope = cluster_scoped("namespaces", pod["metadata"]["namespace"], "policy/v1")
    budgets = [read_budget(raw).object for raw in await api.items(f"{scope}/poddisruptionbudgets")]
    selectors = [each.selector for each in budgets if isinstance(each, DisruptionBudget)]
    for key in filter(labels.__contains__, keys):
        rest = {name: value for name, value in labels.items() if name != key}
        if all(matches(each, labels) == matches(each, rest) for each in selectors):
            return {key: labels[key]}
    hindrance = f"a PodDisruptionBudget selects by {keys[0]}" if keys else "it has a manualSelector"
    raise HarmfulEvictionError(
        f"it could fail {owner.kind} {owner.name}, and the pod cannot be detached: {hindrance}"
    )


async def _patch(api: Api, pod: Json, metadata: Json) -> bool:
    key = f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
    return await api.patch(f"{namespaced('pods', key)}/status", pod, {"metadata": metadata}, MERGE)


def _controller(pod: Json) -> OwnerReference | None:
    metadata = salvage(OwnedMetadata, pod["metadata"], Findings())
    return controller_reference(metadata.owner_references)


def _annotations(pod: Json) -> dict[str, str]:
    annotations: dict[str, str] = pod["metadata"].get("annotations", {})
    return annotations


def _other_finalizers(pod: Json) -> list[str]:
    return [each for each in pod["metadata"].get("finalizers", ()) if each != TRACKING_FINALIZER]
