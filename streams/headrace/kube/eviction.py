"""Evicting a pod so that the outcome is final, however often and however late it is tried.

A controller judges a pod the moment that it starts to terminate, and would count our eviction as
the pod's failure, so the pod is detached first. One write to `pods/status` does that and records
what it changed, and one write undoes it. The owner is never edited, so there is no count to get
wrong, however often either write is tried.
"""

import re
from collections.abc import Iterable
from functools import partial
from http import HTTPStatus
from typing import Final, get_args

from headrace.core.ledger.label_selectors import matches
from headrace.core.ledger.pods import FINISHED
from headrace.kube.api import (
    MERGE,
    Api,
    ApiError,
    Json,
    cluster_scoped,
    namespaced,
    patch_pod_status,
)
from headrace.kube.objects.disruptions import (
    DETACHED_ANNOTATION,
    SAFE_TO_EVICT_ANNOTATION,
    TRAINING_OPERATOR_API,
    Detached,
    JobLabel,
    TrainingLabel,
    eviction_fails,
    read_budget,
    read_detached,
)
from headrace.kube.objects.owners import OwnedMetadata, OwnerReference, controller_reference
from headrace.kube.objects.validation import Findings, validate
from headrace.kube.revocation import REVOKED, is_revoked, read_pod, revoke
from headrace_schemas.commands import EvictPod
from headrace_schemas.events import EvictionFailed, EvictionSucceeded
from headrace_schemas.groups import DisruptionBudget

_BUDGET_CAUSE = "DisruptionBudget"
# One to detach the pod, one to evict it, and one in case it changes meanwhile.
_MAX_READS = 3

TRACKING_FINALIZER: Final = "batch.kubernetes.io/job-tracking"
INDEX_FAILURES_ANNOTATION: Final = "batch.kubernetes.io/job-index-failure-count"

# What a Job with `backoffLimitPerIndex` gets if it names no `backoffLimit`.
_NO_BACKOFF_LIMIT = 2**31 - 1
# A signal, or the general error with which launchers such as torchrun answer one.
_EXIT_CODES_OF_EVICTION = frozenset((1, *range(128, 256)))
_POSITIVE_COUNT = re.compile(r"[1-9][0-9]{0,9}")
_FALSE_ONCE_STOPPED = ("Ready", "ContainersReady", "PodReadyToStartContainers")

Outcome = EvictionSucceeded | EvictionFailed


class _HarmfulEvictionError(Exception):
    """The eviction would cost more than the pod, and nothing that we may do prevents that."""


async def prepare(api: Api, command: EvictPod) -> Outcome | None:
    """Go as far as `evict` would without stopping the pod. One of the two below must follow."""
    return await _advance(api, command, may_evict=False)


async def evict(api: Api, command: EvictPod) -> Outcome:
    """Raises `ApiError` if the outcome is not known yet. Calling again is always safe."""
    for _ in range(_MAX_READS):
        if outcome := await _advance(api, command, may_evict=True):
            return outcome
    raise ApiError("the pod keeps changing", HTTPStatus.CONFLICT)


async def give_up(api: Api, command: EvictPod, cause: str) -> Outcome:
    """Make sure that this command can never evict the pod, unless that is already leaving."""
    outcome = await revoke(api, command, partial(_settled, command)) or _failed(command, cause)
    await _leave_attached_or_gone(api, command, await read_pod(api, command))
    return outcome


async def _advance(api: Api, command: EvictPod, *, may_evict: bool) -> Outcome | None:
    # Read first: the server charges the budget before it looks at the preconditions.
    pod = await read_pod(api, command)
    if outcome := _settled(command, pod):
        await _leave_attached_or_gone(api, command, pod)
        return outcome
    assert pod is not None
    try:
        if plan := await _plan_detachment(api, pod):
            # This finds most refusals while there is still nothing to undo.
            await _post_eviction(api, command, pod, dry_run=True)
            await _detach(api, pod, plan)
        elif may_evict:
            await _post_eviction(api, command, pod)
            return _succeeded(command)
    except _HarmfulEvictionError as error:
        return await give_up(api, command, str(error))
    except ApiError as error:
        if (cause := _refusal(error)) is None:
            raise
        return await give_up(api, command, cause)
    return None


async def _leave_attached_or_gone(api: Api, command: EvictPod, pod: Json | None) -> None:
    """It comes before the outcome, so that the next binder does it if this one dies.

    It is safe whoever detached the pod: it moves the version, so their eviction starts again.
    """
    while pod and not _is_leaving(pod) and (taken := _detachment_of(pod)):
        # It was about to go, and may well have died because the rest of its gang went first.
        if pod["status"].get("phase") == "Failed" and not is_revoked(command, pod):
            try:
                return await _post_eviction(api, command, pod)
            except ApiError as error:
                if _refusal(error) is None:
                    raise
        if await _reattach(api, pod, taken):
            break
        pod = await read_pod(api, command)
    return None


def _refusal(error: ApiError) -> str | None:
    """Why the server will not evict the pod. None if it may when it is asked again."""
    # Flow control and a budget that is still being processed answer 429 too, but name a pause.
    if (budget := error.cause(_BUDGET_CAUSE)) and not error.details.get("retryAfterSeconds"):
        return budget
    # A conflict is the pod changing, or other evictions charging the same budget.
    if error.is_outage or error.status == HTTPStatus.CONFLICT:
        return None
    return str(error)


def _settled(command: EvictPod, pod: Json | None) -> Outcome | None:
    if pod and is_revoked(command, pod):
        return _failed(command, REVOKED)
    # A pod that has finished holds nothing, and its owner has yet to see how it ended.
    if pod is None or _is_leaving(pod) or pod["status"].get("phase") in FINISHED:
        return _succeeded(command)
    return None


def _is_leaving(pod: Json) -> bool:
    return bool(pod["metadata"].get("deletionTimestamp"))


async def _post_eviction(api: Api, command: EvictPod, pod: Json, *, dry_run: bool = False) -> None:
    version = pod["metadata"]["resourceVersion"]
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": command.pod.partition("/")[2]},
        "deleteOptions": {"preconditions": {"uid": command.uid, "resourceVersion": version}},
    }
    path = f"{namespaced('pods', command.pod)}/eviction{'?dryRun=All' if dry_run else ''}"
    (await api.post(path, eviction)).raise_for_status()


def _succeeded(command: EvictPod) -> EvictionSucceeded:
    return EvictionSucceeded(command=command.id, pod=command.pod)


def _failed(command: EvictPod, cause: str) -> EvictionFailed:
    return EvictionFailed(command=command.id, pod=command.pod, cause=cause)


def _detachment_of(pod: Json) -> Detached | None:
    return read_detached(_annotations(pod).get(DETACHED_ANNOTATION))


async def _plan_detachment(api: Api, pod: Json) -> Detached | None:
    """What to take off the pod. None means that it can be evicted as it is."""
    if _detachment_of(pod):
        return None
    owner, labels = _controller(pod), pod["metadata"].get("labels", {})
    if eviction_fails(owner, labels, _annotations(pod).get(SAFE_TO_EVICT_ANNOTATION, "")):
        whole = f"{owner.kind} {owner.name}" if owner else "its application"
        raise _HarmfulEvictionError(f"it would fail {whole}")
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


async def _detach(api: Api, pod: Json, plan: Detached) -> None:
    """It does nothing to a pod that has changed since it was read."""
    annotations = {DETACHED_ANNOTATION: plan.model_dump_json(by_alias=True, exclude_defaults=True)}
    changes: Json = {"annotations": annotations, "labels": dict.fromkeys(plan.labels)}
    if plan.finalizer:
        changes["finalizers"] = _other_finalizers(pod)
    if plan.index_failures is not None:
        annotations[INDEX_FAILURES_ANNOTATION] = str(plan.index_failures - 1)
    await patch_pod_status(api, pod, {"metadata": changes}, MERGE)


async def _reattach(api: Api, pod: Json, taken: Detached) -> bool:
    """False means that the pod has changed since it was read."""
    annotations: Json = {DETACHED_ANNOTATION: None}
    changes: Json = {"annotations": annotations, "labels": taken.labels}
    # A Job adds the finalizer as it adopts a pod, and would race with itself to strip an orphan's.
    if taken.finalizer and _controller(pod):
        changes["finalizers"] = [*_other_finalizers(pod), TRACKING_FINALIZER]
    if taken.index_failures is not None:
        annotations[INDEX_FAILURES_ANNOTATION] = str(taken.index_failures)
    return await patch_pod_status(api, pod, {"metadata": changes}, MERGE)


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
    cause = f"a PodDisruptionBudget selects by {keys[0]}" if keys else "it has a manualSelector"
    raise _HarmfulEvictionError(
        f"it could fail {owner.kind} {owner.name}, and the pod cannot be detached: {cause}"
    )


def _controller(pod: Json) -> OwnerReference | None:
    metadata = validate(OwnedMetadata, pod["metadata"], Findings())
    return controller_reference(metadata.owner_references)


def _annotations(pod: Json) -> dict[str, str]:
    annotations: dict[str, str] = pod["metadata"].get("annotations", {})
    return annotations


def _other_finalizers(pod: Json) -> list[str]:
    return [each for each in pod["metadata"].get("finalizers", ()) if each != TRACKING_FINALIZER]
