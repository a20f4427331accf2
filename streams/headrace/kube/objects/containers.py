"""Containers: their host ports, and their requests in thousandths, summed as Kubernetes does."""

from collections.abc import Callable, Iterable
from typing import Annotated, Literal

from pydantic import Field, StrictInt

from headrace.kube.objects.metadata import Condition
from headrace.kube.objects.quantities import ResourceList
from headrace.kube.objects.validation import Shape
from headrace_schemas import HostPort

MAX_PORT = 65535

PortNumber = Annotated[StrictInt, Field(ge=0, le=MAX_PORT)]

_HUGE_PAGES = "hugepages-"


class Resources(Shape):
    requests: ResourceList = Field(default_factory=dict)
    limits: ResourceList = Field(default_factory=dict)


class Port(Shape):
    container_port: PortNumber = 0
    host_port: PortNumber = 0
    host_ip: str = Field("", alias="hostIP")
    protocol: Literal["", "TCP", "UDP", "SCTP"] = ""


class Container(Shape):
    name: str = ""
    resources: Resources | None = None
    ports: tuple[Port, ...] = ()
    restart_policy: str = ""

    @property
    def is_sidecar(self) -> bool:
        """Whether, as an init container, it runs for the pod's whole life."""
        return self.restart_policy == "Always"


def host_ports(lasting: Iterable[Container], host_network: bool) -> tuple[HostPort, ...]:
    """Return the ports held by the containers that run for the pod's whole life."""
    held = []
    for container in lasting:
        for port in container.ports:
            if number := port.host_port or (port.container_port if host_network else 0):
                ip = None if port.host_ip in ("", "0.0.0.0") else port.host_ip
                held.append(HostPort(port=number, protocol=port.protocol or "TCP", ip=ip))
    return tuple(dict.fromkeys(held))


class SizedSpec(Shape):
    """The part of a pod's spec that decides its size."""

    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Resources | None = None
    overhead: ResourceList | None = None


class ContainerStatus(Shape):
    name: str = ""
    resources: Resources | None = None
    allocated_resources: ResourceList = Field(default_factory=dict)


class SizedStatus(Shape):
    """The part of a pod's status that shows a resize."""

    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


def pod_requests(spec: SizedSpec, status: SizedStatus) -> ResourceList:
    resizable = bool(status.container_statuses or status.init_container_statuses)
    total = peak(spec, _held_during_resize(status) if resizable else requested)
    if spec.resources is not None:
        total.update(pod_level_requests(spec, spec.resources))
    if spec.overhead:
        _add(total, spec.overhead)
    return total


def requested(container: Container) -> ResourceList:
    if container.resources is None:
        return {}
    return container.resources.limits | container.resources.requests


def limited(container: Container) -> ResourceList:
    return container.resources.limits if container.resources else {}


def _held_during_resize(status: SizedStatus) -> Callable[[Container], ResourceList]:
    """A container holds the larger of its old and new sizes until the kubelet is done."""
    reports = {each.name: each for each in status.container_statuses}
    reports.update((each.name, each) for each in status.init_container_statuses)
    refused = any(
        condition.type == "PodResizePending" and condition.reason == "Infeasible"
        for condition in status.conditions
    )

    def held(container: Container) -> ResourceList:
        report = reports.get(container.name)
        if report is None or report.resources is None:
            return requested(container)
        largest = {} if refused else requested(container)
        _raise_to(largest, report.resources.requests)
        _raise_to(largest, report.allocated_resources)
        return largest

    return held


def peak(
    spec: SizedSpec,
    of_lasting: Callable[[Container], ResourceList],
    of_passing: Callable[[Container], ResourceList] = requested,
) -> ResourceList:
    """Return the most that the containers need at any one time."""
    running: ResourceList = {}
    start_up_peak: ResourceList = {}
    for container in spec.init_containers:
        if container.is_sidecar:
            _add(running, of_lasting(container))
        else:
            # It runs beside only those sidecars that come before it.
            step = dict(running)
            _add(step, of_passing(container))
            _raise_to(start_up_peak, step)
    for container in spec.containers:
        _add(running, of_lasting(container))
    _raise_to(running, start_up_peak)
    return running


def pod_level_requests(spec: SizedSpec, own: Resources) -> ResourceList:
    """Return the figures that replace the containers' sum, with the API server's defaults."""
    if not own.requests and not own.limits:
        return {}
    limits = _huge_pages(peak(spec, limited, limited)) | own.limits
    if not limits:
        return _settable_for_pod(own.requests)
    # Huge pages cannot be overcommitted, so for them alone a limit beats the containers' sum.
    defaults = limits | peak(spec, requested) | _huge_pages(limits)
    return _settable_for_pod(defaults | own.requests)


def _huge_pages(resources: ResourceList) -> ResourceList:
    return {name: milli for name, milli in resources.items() if name.startswith(_HUGE_PAGES)}


def _settable_for_pod(resources: ResourceList) -> ResourceList:
    basic = {name: resources[name] for name in ("cpu", "memory") if name in resources}
    return basic | _huge_pages(resources)


def _add(total: ResourceList, more: ResourceList) -> None:
    for name, milli in more.items():
        total[name] = total.get(name, 0) + milli


def _raise_to(total: ResourceList, floor: ResourceList) -> None:
    for name, milli in floor.items():
        if milli > total.get(name, -1):
            total[name] = milli
