"""ResourceClaims and DeviceClasses. Opaque configuration may hold secrets, and is left out."""

from collections.abc import Iterator, MutableMapping, Sequence
from hashlib import blake2b
from typing import Annotated

from pydantic import Field, PlainValidator, StrictBool

from headrace.kube.objects.affinity import RawToleration, read_tolerations
from headrace.kube.objects.metadata import (
    DEFAULT_NAMESPACE,
    Condition,
    DatedMetadata,
    Int64,
    Metadata,
    Name,
    in_key_order,
)
from headrace.kube.objects.quantities import parse_milli
from headrace.kube.objects.selectors import SelectorTerms, node_selector
from headrace.kube.objects.storage import Owner
from headrace.kube.objects.validation import (
    Findings,
    Raw,
    Reading,
    Shape,
    WholeShape,
    note_unknown_fields,
    quote,
    validate,
    within_limit,
)
from headrace_schemas.base import MAX_AMOUNT
from headrace_schemas.dra import (
    MAX_CLAIM_CONSUMERS,
    MAX_DEVICES_PER_CLAIM,
    AllocatedDevice,
    Allocation,
    ClaimSpec,
    DeviceClass,
    DeviceConstraint,
    DeviceRequest,
    ResourceClaim,
)

EXTENDED_ANNOTATION = "resource.kubernetes.io/extended-resource-claim"
# The API server's own limits.
MAX_SELECTORS = 32
MAX_SUBREQUESTS = 8
MAX_CONSTRAINTS = 32

Expressions = MutableMapping[str, str]
"""By selector id. A slim object has only the ids, so its reader puts the texts here."""
Thousandths = Annotated[int, PlainValidator(lambda value: min(parse_milli(value), MAX_AMOUNT))]


def short_hash(text: bytes) -> str:
    """Long enough that nobody can make a selector that passes for another's."""
    return blake2b(text, digest_size=12).hexdigest()


class Cel(WholeShape):
    expression: str


class RawSelector(WholeShape):
    cel: Cel | None = None


Selectors = Annotated[tuple[RawSelector, ...], Field(max_length=MAX_SELECTORS)]


def selector_ids(
    selectors: Selectors, path: str, findings: Findings, expressions: Expressions | None
) -> tuple[str, ...]:
    ids = []
    for index, selector in enumerate(selectors):
        if selector.cel is None:
            findings.note_unsupported(f"{path}.selectors[{index}] has no cel")
            continue
        ids.append(short_hash(selector.cel.expression.encode()))
        if expressions is not None:
            expressions[ids[-1]] = selector.cel.expression
    return tuple(ids)


class ClassSpec(WholeShape):
    selectors: Selectors = ()
    config: tuple[Shape, ...] = ()
    extended_resource_name: Name = ""


def read_device_class(raw: Raw, expressions: Expressions | None = None) -> Reading:
    findings = Findings()
    metadata = validate(DatedMetadata, raw, findings, "metadata")
    spec = validate(ClassSpec, raw, findings, "spec")
    note_unknown_fields(spec, "spec", findings)
    slim = DeviceClass(
        name=metadata.name,
        uid=metadata.uid,
        selectors=selector_ids(spec.selectors, "spec", findings, expressions),
        extended_resource=spec.extended_resource_name or None,
        created_ms=metadata.created_ms,
        has_config=bool(spec.config),
        problem=findings.any_fault,
    )
    return Reading(slim, slim.problem)


class CapacityRequests(WholeShape):
    requests: dict[str, Thousandths] = Field(default_factory=dict)


class Alternative(WholeShape):
    name: Name = ""
    device_class_name: Name
    selectors: Selectors = ()
    allocation_mode: Name = ""
    count: Annotated[Int64, Field(ge=0)] = 0
    admin_access: StrictBool = False
    tolerations: tuple[RawToleration, ...] = ()
    capacity: CapacityRequests = CapacityRequests()


class RawRequest(WholeShape):
    name: Name
    exactly: Alternative | None = None
    first_available: tuple[Alternative, ...] = Field((), max_length=MAX_SUBREQUESTS)


class RawConstraint(WholeShape):
    requests: tuple[Name, ...] = ()
    match_attribute: Name = ""
    distinct_attribute: Name = ""


class RawDevices(WholeShape):
    requests: tuple[RawRequest, ...] = Field((), max_length=MAX_DEVICES_PER_CLAIM)
    constraints: tuple[RawConstraint, ...] = Field((), max_length=MAX_CONSTRAINTS)
    config: tuple[Shape, ...] = ()


class RawClaimSpec(WholeShape):
    devices: RawDevices = RawDevices()


class DeviceName(Shape):
    driver: Name
    pool: Name
    device: Name
    share_id: Name = Field("", alias="shareID")

    @property
    def identity(self) -> tuple[str, ...]:
        return self.driver, self.pool, self.device, self.share_id


class RawResult(DeviceName):
    request: Name = ""
    admin_access: StrictBool = False
    consumed_capacity: dict[str, Thousandths] = Field(default_factory=dict)
    binding_conditions: tuple[Name, ...] = ()
    binding_failure_conditions: tuple[Name, ...] = ()


class Results(Shape):
    results: tuple[RawResult, ...] = ()


class RawAllocation(Shape):
    devices: Results = Results()
    node_selector: SelectorTerms | None = None


class DeviceStatus(DeviceName):
    conditions: tuple[Condition, ...] = ()


class ClaimStatus(Shape):
    allocation: RawAllocation | None = None
    reserved_for: tuple[Owner, ...] = Field((), max_length=MAX_CLAIM_CONSUMERS)
    devices: tuple[DeviceStatus, ...] = ()


class ClaimAnnotations(Shape):
    extended: str = Field("", alias=EXTENDED_ANNOTATION)


class ClaimMetadata(Metadata):
    annotations: ClaimAnnotations = ClaimAnnotations()
    owner_references: tuple[Owner, ...] = ()


def read_resource_claim(raw: Raw, expressions: Expressions | None = None) -> Reading:
    findings = Findings()
    metadata = validate(ClaimMetadata, raw, findings, "metadata")
    spec = validate(RawClaimSpec, raw, findings, "spec")
    status = validate(ClaimStatus, raw, findings, "status")
    note_unknown_fields(spec, "spec", findings)
    requests = tuple(_requests(spec.devices.requests, findings, expressions))
    constraints = tuple(_constraints(spec.devices.constraints, requests, findings))
    allocation = _allocation(status.allocation, findings) if status.allocation else None
    awaited, failed = _conditions(status)
    slim = ResourceClaim(
        namespace=metadata.namespace or DEFAULT_NAMESPACE,
        name=metadata.name,
        uid=metadata.uid,
        spec=ClaimSpec(requests=requests, constraints=constraints),
        allocation=allocation,
        reserved_for=tuple([each.uid for each in status.reserved_for]),
        owner_uid=next((each.uid for each in metadata.owner_references if each.controller), None),
        extended=metadata.annotations.extended == "true" or None,
        awaited=awaited,
        failed=failed,
        terminating=bool(metadata.deletion_timestamp),
        problem=findings.any_fault,
    )
    return within_limit(slim, slim.problem, lambda why: _cuts(allocation, why))


def _cuts(allocation: Allocation | None, problem: str) -> Iterator[dict[str, object]]:
    """The devices that it holds go last."""
    yield {"spec": ClaimSpec(), "problem": problem}
    if allocation:
        yield {"allocation": Allocation(devices=allocation.devices, node_selector=())}
        yield {"allocation": None}


def _requests(
    listed: Sequence[RawRequest], findings: Findings, expressions: Expressions | None
) -> Iterator[tuple[DeviceRequest, ...]]:
    if len({each.name for each in listed}) < len(listed):
        findings.note_malformed("spec.devices.requests has two of one name")
    for index, request in enumerate(listed):
        path = f"spec.devices.requests[{index}]"
        options = [(request.name, f"{path}.exactly", request.exactly)] if request.exactly else []
        options += [
            (f"{request.name}/{each.name}", f"{path}.firstAvailable[{rank}]", each)
            for rank, each in enumerate(request.first_available)
        ]
        if bool(request.exactly) == bool(request.first_available):
            findings.note_unsupported(f"{path} should have either exactly or firstAvailable")
        else:
            yield tuple([_request(*each, findings, expressions) for each in options])


def _request(
    name: str, path: str, raw: Alternative, findings: Findings, expressions: Expressions | None
) -> DeviceRequest:
    if raw.allocation_mode not in ("", "ExactCount", "All"):
        findings.note_unsupported(
            f"{path}.allocationMode is {quote(raw.allocation_mode)}, "
            "and only ExactCount and All are supported"
        )
    return DeviceRequest(
        name=name,
        device_class=raw.device_class_name,
        selectors=selector_ids(raw.selectors, path, findings, expressions),
        count=min(raw.count, MAX_AMOUNT) or 1,
        all=raw.allocation_mode == "All" or None,
        admin_access=raw.admin_access or None,
        tolerations=read_tolerations(raw.tolerations, path, findings) or None,
        capacity=in_key_order(raw.capacity.requests) or None,
    )


def _constraints(
    listed: Sequence[RawConstraint], requests: Sequence[Sequence[DeviceRequest]], findings: Findings
) -> Iterator[DeviceConstraint]:
    for index, raw in enumerate(listed):
        path = f"spec.devices.constraints[{index}]"
        names = {each.name for options in requests for each in options}
        names |= {name.partition("/")[0] for name in names}
        if unknown := set(raw.requests) - names:
            findings.note_malformed(
                f"{path}.requests has {quote(min(unknown))}, which is no request"
            )
        if bool(raw.match_attribute) == bool(raw.distinct_attribute):
            findings.note_unsupported(
                f"{path} should have either matchAttribute or distinctAttribute"
            )
        elif "/" not in (attribute := raw.match_attribute or raw.distinct_attribute):
            findings.note_malformed(f"{path} names {quote(attribute)}, which lacks its domain")
        else:
            distinct = bool(raw.distinct_attribute) or None
            yield DeviceConstraint(attribute=attribute, distinct=distinct, requests=raw.requests)


def _allocation(raw: RawAllocation, findings: Findings) -> Allocation:
    devices = [
        AllocatedDevice(
            request=each.request,
            driver=each.driver,
            pool=each.pool,
            device=each.device,
            admin_access=each.admin_access or None,
            consumed=in_key_order(each.consumed_capacity) if each.share_id else None,
            binding_conditions=each.binding_conditions or None,
            binding_failure_conditions=each.binding_failure_conditions or None,
        )
        for each in raw.devices.results
    ]
    path = "status.allocation.nodeSelector"
    reach = node_selector(raw.node_selector, path, findings) if raw.node_selector else None
    return Allocation(devices=tuple(devices), node_selector=reach)


def _conditions(status: ClaimStatus) -> tuple[str | None, str | None]:
    """The first binding condition that is not true, and the first failure condition that is."""
    true = {
        (device.identity, condition.type)
        for device in status.devices
        for condition in device.conditions
        if condition.status == "True"
    }
    results = status.allocation.devices.results if status.allocation else ()
    awaited = (c for r in results for c in r.binding_conditions if (r.identity, c) not in true)
    failed = (c for r in results for c in r.binding_failure_conditions if (r.identity, c) in true)
    return next(awaited, None), next(failed, None)
