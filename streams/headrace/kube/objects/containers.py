"""Containers, and the host ports that they hold."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field, StrictInt

from headrace.kube.objects.quantities import ResourceList
from headrace.kube.objects.validation import Shape
from headrace_schemas import HostPort

MAX_PORT = 65535

PortNumber = Annotated[StrictInt, Field(ge=0, le=MAX_PORT)]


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
