"""A namespace's LimitRanges: the defaults that they give, and what they refuse."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import combinations
from typing import Annotated

from pydantic import AfterValidator, Field

from headrace.kube.objects.containers import (
    Container,
    Resources,
    SizedSpec,
    limited,
    peak,
    pod_level_requests,
    requested,
)
from headrace.kube.objects.quantities import MILLI, ResourceList
from headrace.kube.objects.validation import Findings, Raw, Shape, quote, validate
from headrace.manifests.entries import Entry, Remarks

CONTAINER, POD, CLAIM = "Container", "Pod", "PersistentVolumeClaim"

_CONTAINER_LISTS = ("containers", "initContainers")
_POD_LEVEL_RESOURCES = ("cpu", "memory")
_BINARY_SUFFIXES = {"Ti": 2**40, "Gi": 2**30, "Mi": 2**20, "Ki": 2**10}


def _limit_type(name: str) -> str:
    # Other projects have types of their own, such as openshift.io/Image.
    if name not in (CONTAINER, POD, CLAIM) and "/" not in name:
        raise ValueError(f"should be {CONTAINER}, {POD} or {CLAIM}")
    return name


class _Limit(Shape):
    type: Annotated[str, AfterValidator(_limit_type)]
    min: ResourceList = Field(default_factory=dict)
    max: ResourceList = Field(default_factory=dict)
    default: ResourceList = Field(default_factory=dict)
    default_request: ResourceList = Field(default_factory=dict)
    max_limit_request_ratio: ResourceList = Field(default_factory=dict)

    @property
    def default_limits(self) -> ResourceList:
        return self.max | self.default if self.type == CONTAINER else {}

    @property
    def default_requests(self) -> ResourceList:
        if self.type != CONTAINER:
            return {}
        return self.min | self.default_limits | self.default_request


class _LimitRangeSpec(Shape):
    limits: tuple[_Limit, ...] = ()


class LimitRanges:
    """Those of one namespace."""

    def __init__(self, entries: Sequence[Entry], remarks: Remarks) -> None:
        self._limits: list[tuple[str, _Limit]] = []
        self._default_limits: ResourceList = {}
        self._default_requests: ResourceList = {}
        for entry in sorted(entries, key=lambda each: each.name):
            for limit in _read_limits(entry, remarks):
                self._limits.append((entry.name, limit))
                for known, more in (
                    (self._default_limits, limit.default_limits),
                    (self._default_requests, limit.default_requests),
                ):
                    for resource, milli in more.items():
                        if known.setdefault(resource, milli) != milli:
                            remarks.notes.append(entry.describe(_conflicting_default(resource)))

    def admit_pod(self, spec: Raw) -> tuple[Raw, str | None]:
        """Return the spec with its defaults, and why the API server would refuse it, if so."""
        findings = Findings()
        before = validate(SizedSpec, spec, findings)
        if findings.any_fault:
            # The pod's reader reports it.
            return spec, None
        spec = spec | {
            key: [self._with_defaults(each) for each in spec[key] if each is not None]
            for key in _CONTAINER_LISTS
            if spec.get(key)
        }
        # A pod's own requests are defaulted before admission, so from the containers as written.
        if before.resources and (own := pod_level_requests(before, before.resources)):
            spec["resources"] = spec["resources"] | {"requests": _quantities(own)}
        after = validate(SizedSpec, spec, findings)
        return spec, next(self._pod_refusals(before, after), None)

    def refuse_claim(self, raw: Raw) -> str | None:
        findings = Findings()
        requests = validate(Resources, raw, findings, "spec.resources").requests
        if findings.any_fault:
            return None
        return next(self._violations(CLAIM, "the claim", {"request": requests}), None)

    def _with_defaults(self, container: Raw) -> Raw:
        stated = container.get("resources") or {}
        limits, requests = stated.get("limits") or {}, stated.get("requests") or {}
        resources = {
            "limits": _quantities(self._default_limits) | limits,
            # A stated limit has become the request before admission sees the pod.
            "requests": _quantities(self._default_requests) | limits | requests,
        }
        return container | {"resources": stated | resources}

    def _pod_refusals(self, before: SizedSpec, spec: SizedSpec) -> Iterator[str]:
        own = spec.resources or Resources()
        for written, container in zip(_containers(before), _containers(spec), strict=True):
            title = f"the container {quote(container.name)}"
            yield from _invalid_defaults(title, written, container, own)
            figures = {"request": requested(container), "limit": limited(container)}
            yield from self._violations(CONTAINER, title, figures)
        requests, limits = peak(spec, requested), peak(spec, limited, limited)
        for resource, milli in own.requests.items():
            if requests.get(resource, 0) > max(milli, peak(before, requested).get(resource, 0)):
                yield (
                    f"with a LimitRange's defaults, the containers' {resource} requests come to "
                    f"{_spell(requests[resource])}, over the pod's own {_spell(milli)}"
                )
        for total, stated in ((requests, own.requests), (limits, own.limits)):
            total.update({name: stated[name] for name in _POD_LEVEL_RESOURCES if name in stated})
        yield from self._violations(POD, "the pod", {"request": requests, "limit": limits})

    def _violations(self, sort: str, title: str, figures: dict[str, ResourceList]) -> Iterator[str]:
        for name, limit in self._limits:
            if limit.type == sort:
                for rule, violation in _broken_rules(limit, figures):
                    yield f"the LimitRange {name} has {rule}, and {title} has {violation}"


def _read_limits(entry: Entry, remarks: Remarks) -> tuple[_Limit, ...]:
    """One that the API server would refuse has no effect."""
    findings = Findings()
    limits = validate(_LimitRangeSpec, entry.raw, findings, "spec").limits
    if len({limit.type for limit in limits}) < len(limits):
        findings.note_malformed("spec.limits has one type twice")
    for index, limit in enumerate(limits):
        if limit.type == POD and (limit.default or limit.default_request):
            findings.note_malformed(f"spec.limits[{index}] has defaults, but its type is {POD}")
        rising = {
            "min": limit.min,
            "defaultRequest": limit.default_request,
            "default": limit.default,
            "max": limit.max,
        }
        for (low, lows), (high, highs) in combinations(rising.items(), 2):
            for resource, milli in lows.items():
                if milli > highs.get(resource, milli):
                    findings.note_malformed(
                        f"in spec.limits[{index}], the {low} of {resource} is over its {high}"
                    )
    if findings.any_fault:
        remarks.problems.append(entry.describe(findings.any_fault))
        return ()
    return limits


def _conflicting_default(resource: str) -> str:
    return (
        f"another LimitRange has a different default for {resource}. The API server may take "
        "either, and the plan takes the first by name"
    )


def _broken_rules(limit: _Limit, figures: dict[str, ResourceList]) -> Iterator[tuple[str, str]]:
    """`figures` has the requests and, except for a claim, the limits."""
    for bound, bounds, needed, sign in (
        ("min", limit.min, "request", -1),
        ("max", limit.max, "limit" if "limit" in figures else "request", 1),
    ):
        for resource, allowed in bounds.items():
            rule = f"a {resource} {bound} of {_spell(allowed)}"
            if resource not in figures[needed]:
                yield rule, f"no {needed}"
            for word in (needed, *figures):
                if sign * ((stated := figures[word].get(resource, allowed)) - allowed) > 0:
                    yield rule, f"a {word} of {_spell(stated)}"
    for resource, ratio in limit.max_limit_request_ratio.items() if "limit" in figures else ():
        low, high = figures["request"].get(resource, 0), figures["limit"].get(resource, 0)
        if not (low and high) or high * MILLI > low * ratio:
            yield (
                f"a {resource} maxLimitRequestRatio of {Decimal(ratio) / MILLI}",
                f"a request of {_spell(low)} and a limit of {_spell(high)}",
            )


def _invalid_defaults(
    title: str, written: Container, admitted: Container, pod: Resources
) -> Iterator[str]:
    """Defaults are given whether or not the pod is then valid."""
    limits = limited(admitted)
    for resource, request in requested(admitted).items():
        limit = limits.get(resource)
        if resource in limited(written) or (limit is None and resource in requested(written)):
            continue
        start = f"with a LimitRange's defaults, {title} has"
        exact = resource.startswith("hugepages-") or (
            "/" in resource and "kubernetes.io/" not in resource
        )
        if request != limit if exact else limit is not None and request > limit:
            most = "no limit" if limit is None else f"a limit of {_spell(limit)}"
            yield f"{start} a {resource} request of {_spell(request)} and {most}"
        elif limit and limit > pod.limits.get(resource, limit):
            yield f"{start} a {resource} limit of {_spell(limit)}, over the pod's own"


def _containers(spec: SizedSpec) -> tuple[Container, ...]:
    return *spec.containers, *spec.init_containers


def _quantities(resources: ResourceList) -> dict[str, str]:
    return {resource: _spell(milli) for resource, milli in resources.items()}


def _spell(milli: int) -> str:
    if milli % MILLI:
        return f"{milli}m"
    for suffix, size in _BINARY_SUFFIXES.items():
        if milli and milli % (size * MILLI) == 0:
            return f"{milli // (size * MILLI)}{suffix}"
    return str(milli // MILLI)
