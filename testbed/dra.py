"""Builders of DRA's objects as plain dicts, shaped as NVIDIA's driver makes them."""

from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from testbed.manifests import Json

GPUS, CHANNELS = "gpu.nvidia.com", "compute-domain.nvidia.com"
"""Each is a driver, and the name of its class."""
FINALIZER = "resource.kubernetes.io/delete-protection"
VERSION = "resource.k8s.io/v1"
_GATES = "--feature-gates=" + ",".join(
    f"DRA{gate}=true"
    for gate in (
        "ConsumableCapacity",
        "DeviceBindingConditions",
        "DeviceTaints",
        "ExtendedResource",
        "PartitionableDevices",
    )
)
SERVER_FLAGS = (_GATES, "--runtime-config=resource.k8s.io/v1alpha3=true")

_TYPES = {GPUS: "gpu", CHANNELS: "channel"}


def manifest(kind: str, name: str, spec: Json, **metadata: Any) -> Json:
    metadata |= {"name": name}
    return {"apiVersion": VERSION, "kind": kind, "metadata": metadata, "spec": spec}


def selectors(*expressions: str) -> list[Json]:
    return [{"cel": {"expression": each}} for each in expressions]


def device_class(driver: str = GPUS, **spec: Any) -> Json:
    own = f"device.driver == '{driver}' && device.attributes['{driver}'].type == '{_TYPES[driver]}'"
    return manifest("DeviceClass", driver, {"selectors": selectors(own)} | spec)


def resource_slice(node: str, count: int, driver: str = GPUS, **device_fields: Any) -> Json:
    """A pool of so many GPUs or channels, which has the node's name."""
    devices = []
    for index in range(count):
        strings, capacity = {"type": _TYPES[driver]}, {}
        if driver == GPUS:
            strings |= {"uuid": f"GPU-{node}-{index}", "productName": "NVIDIA H100 80GB HBM3"}
            capacity = {"capacity": {"memory": {"value": "80Gi"}}}
        attributes = {name: {"string": text} for name, text in strings.items()}
        name = f"{_TYPES[driver]}-{index}"
        devices.append({"name": name, "attributes": attributes} | capacity | device_fields)
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "pool": pool, "nodeName": node, "devices": devices}
    return manifest("ResourceSlice", f"{node}-{driver}", spec)


def claim(name: str, count: int = 1, driver: str = GPUS, config: Any = (), **exactly: Any) -> Json:
    request = {"name": _TYPES[driver], "exactly": {"deviceClassName": driver, "count": count}}
    request["exactly"] |= exactly
    devices = {"requests": [request]} | ({"config": config} if config else {})
    return manifest("ResourceClaim", name, {"devices": devices}, namespace="default")


def template(of: Json) -> Json:
    """With the claim's name."""
    return of | {"kind": "ResourceClaimTemplate", "spec": {"spec": of["spec"]}}


def claiming(pod: Json, *claims: Json) -> Json:
    """A copy of the pod, whose containers use these claims or templates."""
    pod, names = deepcopy(pod), [each["metadata"]["name"] for each in claims]
    pod["spec"]["resourceClaims"] = [
        {"name": name, f"r{each['kind'][1:]}Name": name}
        for name, each in zip(names, claims, strict=True)
    ]
    for container in pod["spec"]["containers"]:
        container["resources"]["claims"] = [{"name": name} for name in names]
    return pod


def results(claim: Json) -> list[Json]:
    return claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", [])


def consumers(claim: Json) -> list[str]:
    """Their UIDs."""
    return [each["uid"] for each in claim.get("status", {}).get("reservedFor", ())]


def claim_names(pod: Json) -> list[str]:
    """Of those that exist so far."""
    status = pod.get("status", {})
    entries = [*pod["spec"].get("resourceClaims", ()), *status.get("resourceClaimStatuses", ())]
    entries.append(status.get("extendedResourceClaimStatus", {}))
    return [each["resourceClaimName"] for each in entries if "resourceClaimName" in each]


def doubled(claims: Iterable[Json]) -> list[tuple[str, ...]]:
    """The devices that are allocated more than once, other than as shares or for admin access."""
    held = (each for claim in claims for each in results(claim) if not each.get("adminAccess"))
    counts = Counter((r["driver"], r["pool"], r["device"], r.get("shareID", "")) for r in held)
    return sorted(device for device, count in counts.items() if count > 1)
