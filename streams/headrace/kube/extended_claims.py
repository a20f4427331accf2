"""The claim that a scheduler creates when slices serve a pod's extended resources.

It belongs to the command whose stamp it has. Another command deletes it and makes its own, so a
paused binder that deletes by UID can never take a later bind's claim.
"""

from collections.abc import Iterator
from http import HTTPStatus
from itertools import pairwise

from headrace.kube.api import Api, Json, namespaced, patch_pod_status
from headrace.kube.binding import settled
from headrace.kube.claims import (
    FINALIZER,
    STAMP_ANNOTATION,
    ClaimError,
    IsAbandoned,
    claim_key,
    claim_path,
    named,
    stamp_of,
    unprotect,
)
from headrace.kube.objects.containers import SizedSpec, requested
from headrace.kube.objects.quantities import whole_units
from headrace.kube.objects.resource_claims import EXTENDED_ANNOTATION
from headrace.kube.objects.validation import Findings, validate
from headrace.kube.revocation import REVOKED, read_pod
from headrace_schemas.commands import BindPod
from headrace_schemas.dra import AllocatedDevice, ClaimAllocation

_STATUS = "extendedResourceClaimStatus"


async def create(api: Api, command: BindPod, wanted: ClaimAllocation) -> ClaimAllocation:
    """Make the claim and name it in the pod's status. Return what it is to hold."""
    path = claim_path(claim_key(command, wanted))
    stamp = {"annotations": {STAMP_ANNOTATION: stamp_of(command)}}
    while True:
        # In this order: a claim that is not ours is then an earlier command's, and not a later's.
        claim, pod = await api.find(path), await read_pod(api, command)
        if pod is None or settled(command, pod):
            raise ClaimError(REVOKED)
        devices, requests, mappings = _split(pod, wanted)
        if claim is None:
            reply = await api.post(path.rpartition("/")[0], _manifest(command, wanted, requests))
            if reply.status == HTTPStatus.CONFLICT:
                continue
            claim = reply.json()
        elif not _is_owned(claim, command.uid):
            raise ClaimError(f"{named(wanted)} exists, and is not this pod's")
        elif _stamp(claim) != stamp_of(command):
            if await _delete(api, path, claim) and "deletionTimestamp" in claim["metadata"]:
                raise ClaimError(f"{named(wanted)} is still being deleted")
            continue
        status = {"resourceClaimName": wanted.claim, "requestMappings": mappings}
        # A binder that gave up meanwhile has marked the pod, which fails this.
        if await patch_pod_status(api, pod, {"metadata": stamp, "status": {_STATUS: status}}):
            break
    if _STATUS not in ((await read_pod(api, command)) or {}).get("status", {}):
        raise ClaimError(f"the API server did not keep the pod's {_STATUS}")
    return wanted.model_copy(update={"uid": claim["metadata"]["uid"], "devices": devices})


async def discard(
    api: Api, key: str, pod_key: str, pod_uid: str, is_abandoned: IsAbandoned
) -> None:
    """The pod's status goes first, since its kubelet would wait for a claim that is named there."""
    path = claim_path(key)
    while True:
        pod, claim = await api.find(namespaced("pods", pod_key)), await api.find(path)
        if not await is_abandoned():
            return
        names_it = pod and pod["metadata"]["uid"] == pod_uid and _STATUS in pod["status"]
        if pod and names_it and not await patch_pod_status(api, pod, {"status": {_STATUS: None}}):
            continue
        if not (claim and _is_owned(claim, pod_uid)) or await _delete(api, path, claim):
            return


async def _delete(api: Api, path: str, claim: Json) -> bool:
    if is_unchanged := await unprotect(api, path, claim):
        await api.delete(path, claim["metadata"]["uid"])
    return is_unchanged


def _stamp(claim: Json) -> object:
    return claim["metadata"].get("annotations", {}).get(STAMP_ANNOTATION)


def _is_owned(claim: Json, pod_uid: str) -> bool:
    return any(each["uid"] == pod_uid for each in claim["metadata"].get("ownerReferences", ()))


def _manifest(command: BindPod, wanted: ClaimAllocation, requests: list[Json]) -> Json:
    name = command.pod.partition("/")[2]
    owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": command.uid}
    metadata = {
        "name": wanted.claim,
        "annotations": {EXTENDED_ANNOTATION: "true", STAMP_ANNOTATION: stamp_of(command)},
        "ownerReferences": [owner | {"controller": True}],
        "finalizers": [FINALIZER],
    }
    return {"metadata": metadata, "spec": {"devices": {"requests": requests}}}


def _split(
    pod: Json, wanted: ClaimAllocation
) -> tuple[tuple[AllocatedDevice, ...], list[Json], list[Json]]:
    """The devices under their requests' names, the requests, and the containers that use each."""
    spec = validate(SizedSpec, pod, Findings(), "spec")
    devices: list[AllocatedDevice] = []
    requests: list[Json] = []
    mappings: list[Json] = []
    for resource, device_class in sorted((wanted.classes or {}).items()):
        given = [each for each in wanted.devices if each.request == resource]
        spans = dict(_spans(spec, resource))
        cuts = sorted({end for span in spans.values() for end in (span.start, span.stop)})
        if cuts[-1:] != [len(given)]:
            raise ClaimError(
                f"the command's devices are not the {resource} that the containers ask for"
            )
        for start, stop in pairwise(cuts):
            name = f"request-{len(requests)}"
            exactly = {"deviceClassName": device_class, "count": stop - start}
            requests.append({"name": name, "exactly": exactly})
            devices += [each.model_copy(update={"request": name}) for each in given[start:stop]]
            mappings += [
                {"containerName": container, "resourceName": resource, "requestName": name}
                for container, span in spans.items()
                if start in span
            ]
    return tuple(devices), requests, mappings


def _spans(spec: SizedSpec, resource: str) -> Iterator[tuple[str, range]]:
    """Which of the pod's devices each container has. Later ones reuse an init container's."""
    taken = 0
    for index, container in enumerate((*spec.init_containers, *spec.containers)):
        if count := whole_units(requested(container).get(resource, 0)):
            yield container.name, range(taken, taken + count)
            if container.is_sidecar or index >= len(spec.init_containers):
                taken += count
