"""What a pod's claims and extended resources ask for, as a part of its shape.

The shape has the claims' names only where those matter. So the pods of one template share a shape,
as other replicas do.
"""

from collections.abc import Iterable

from headrace.core.ledger.dra.claims import claims_by_key
from headrace.core.ledger.dra.inventory import Inventory
from headrace.core.ledger.ledger import Ledger
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import WHOLE_GPUS, Shape
from headrace_schemas.dra import (
    ClaimNeed,
    ClaimSpec,
    DeviceNeeds,
    DeviceRequest,
    PodClaim,
    ResourceClaim,
)
from headrace_schemas.objects import Obstacle, Pod

# Keeps one pod's bind well within a decision, and its search short.
MAX_CLAIMS_PER_POD = 32
MAX_REQUESTS_PER_POD = 64
MAX_CACHED_SHAPES = 4096

_Want = tuple[bytes, str | None, bool]
"""A claim's spec, its key if that matters, and whether it counts in this pod's demand."""


def resolve(ledger: Ledger, pod: Pod | PodState, plain: Shape, *, is_placed: bool) -> Shape:
    inventory, entries = (
        ledger.allocations.inventory,
        claims_by_key(pod.namespace, pod.resource_claims),
    )
    if entries and not is_placed and (fault := _unready(ledger, pod, entries)):
        obstacle = plain.needs.obstacle or Obstacle(reason="ClaimNotReady", detail=fault)
        return ledger.shapes.of(plain.needs.model_copy(update={"obstacle": obstacle}))
    wants = [_want(ledger, pod, key, is_placed) for key in entries]
    known, name = inventory.cache.shapes, (plain, *wants)
    if (shape := known.get(name)) is None:
        if len(known) >= MAX_CACHED_SHAPES:
            known.clear()
        needs = tuple(
            ClaimNeed(spec=_with_classes(inventory, spec), key=key, counted=counted)
            for spec, key, counted in wants
        )
        devices = DeviceNeeds(claims=needs, extended=tuple(_extended(inventory, plain)))
        if devices.claims or devices.extended:
            devices = _quoted(inventory, devices, plain)
            plain = ledger.shapes.of(plain.needs.model_copy(update={"devices": devices}))
        shape = known[name] = plain
    return shape


def _want(ledger: Ledger, pod: Pod | PodState, key: str, is_placed: bool) -> _Want:
    claim = ledger.allocations.claims.by_key.get(key)
    if claim is None or claim.object is None:
        return ClaimSpec().encode(), None, True
    others = [(each.created_ms, each.key) for each in claim.users.values() if each.key != pod.key]
    is_named = others or (claim.written and not is_placed)
    is_first = not others or (pod.created_ms, pod.key) < min(others)
    return claim.object.spec.encode(), key if is_named else None, is_first


def _unready(ledger: Ledger, pod: Pod | PodState, entries: dict[str, PodClaim]) -> str | None:
    if len(entries) > MAX_CLAIMS_PER_POD:
        return f"It uses {len(entries)} ResourceClaims, and the limit is {MAX_CLAIMS_PER_POD}"
    if ledger.allocations.dra.is_blind:
        return "Its ResourceClaims wait until all of DRA's objects can be read again"
    requests = 0
    for key, entry in entries.items():
        if entry.claim is None:
            return f'The ResourceClaim for "{entry.entry}" has not been made from its template yet'
        claim = ledger.catalog.collections["ResourceClaim"].get(key)
        if fault := _fault(ledger.allocations.inventory, claim, entry, pod.uid):
            return f'ResourceClaim "{entry.claim}" {fault}'
        requests += sum(map(len, claim.spec.requests)) if claim else 0
    if requests > MAX_REQUESTS_PER_POD:
        return f"Its claims have {requests} requests, and the limit is {MAX_REQUESTS_PER_POD}"
    return None


def _fault(
    inventory: Inventory, claim: ResourceClaim | None, entry: PodClaim, uid: str
) -> str | None:
    if claim is None:
        return "does not exist"
    if claim.problem:
        return f"is not supported: {claim.problem}"
    if claim.terminating:
        return "is being deleted"
    if entry.generated and claim.owner_uid != uid:
        return "was not created for this pod"
    for alternatives in () if claim.allocation else claim.spec.requests:
        for name in (request.device_class for request in alternatives):
            if (found := inventory.classes.get(name)) is None:
                return f'needs DeviceClass "{name}", which does not exist'
            if found.problem:
                return f'needs DeviceClass "{name}", which is not supported: {found.problem}'
    return None


def _with_classes(inventory: Inventory, encoded: bytes) -> ClaimSpec:
    def extended(request: DeviceRequest) -> DeviceRequest:
        found = inventory.classes.get(request.device_class)
        # No selector has the empty id, so without its class a request matches nothing.
        first = found.selectors if found and not found.problem else ("",)
        return request.model_copy(update={"selectors": first + request.selectors})

    spec = ClaimSpec.model_validate_json(encoded)
    requests = tuple(tuple(map(extended, alternatives)) for alternatives in spec.requests)
    return spec.model_copy(update={"requests": requests})


def _extended(inventory: Inventory, plain: Shape) -> Iterable[DeviceRequest]:
    amounts, gpus = dict(plain.requests), plain.needs.gpus
    if gpus and not (plain.is_fraction or plain.dialect or gpus.rules or gpus.placeholder):
        amounts[WHOLE_GPUS] = plain.card_count
    for name in sorted(amounts.keys() & inventory.extended.keys()):
        served = inventory.extended[name]
        yield DeviceRequest(
            name=name, device_class=served.name, selectors=served.selectors, count=amounts[name]
        )


def _quoted(inventory: Inventory, devices: DeviceNeeds, plain: Shape) -> DeviceNeeds:
    whole = counted = most = 0
    for need in devices.claims:
        for alternatives in need.spec.requests:
            quotes = [inventory.quote(request) for request in alternatives]
            dearest = max(each.most for each in quotes)
            counted, most = counted + dearest * need.counted, most + dearest
            if not (need.key or plain.wants_gpus):
                whole += min(each.whole for each in quotes)
    for request in devices.extended:
        if request.name != WHOLE_GPUS and not plain.has_slice(request.name):
            dearest = inventory.quote(request).most
            counted, most = counted + dearest, most + dearest
    figures = {"whole_gpu_milli": whole, "counted_gpu_milli": counted, "most_gpu_milli": most}
    return devices.model_copy(update=figures)


def is_misquoted(inventory: Inventory, shape: Shape) -> bool:
    devices = shape.needs.devices
    return bool(devices and shape.plain and devices != _quoted(inventory, devices, shape.plain))
