"""The demo's DRA objects, as NVIDIA's driver would publish them."""

from collections.abc import Iterator

from headrace.kube.cel.results import selector_results
from headrace.kube.objects.resource_claims import Expressions, read_device_class
from headrace.kube.objects.resource_slices import read_slice
from headrace.kube.objects.validation import Raw
from headrace_schemas.dra import ClaimSpec, DeviceRequest
from headrace_schemas.objects import AnyObject

GPUS, CHANNELS = "gpu.nvidia.com", "compute-domain.nvidia.com"
_CLASSES = {GPUS: GPUS, CHANNELS: "compute-domain-default-channel.nvidia.com"}
_TYPES = {GPUS: "gpu", CHANNELS: "channel"}


def dra_objects(nodes: list[str], model: str, gpus: int) -> list[AnyObject]:
    """The classes, each node's GPUs and its one NVLink channel, and the selectors' results."""
    expressions: Expressions = {}
    objects = [read_device_class(_class(driver), expressions).object for driver in _CLASSES]
    for node in nodes:
        objects.append(read_slice(_slice(node, GPUS, list(_gpus(node, model, gpus)))).object)
        objects.append(read_slice(_slice(node, CHANNELS, [_device(CHANNELS, 0)])).object)
    return [*selector_results(objects, expressions), *objects]


def gpu_claim(count: int, *, with_channel: bool = False) -> ClaimSpec:
    gpus = DeviceRequest(name="gpu", device_class=_CLASSES[GPUS], count=count)
    channel = DeviceRequest(name="channel", device_class=_CLASSES[CHANNELS])
    return ClaimSpec(requests=((gpus,), (channel,)) if with_channel else ((gpus,),))


def _class(driver: str) -> Raw:
    own = f"device.driver == '{driver}' && device.attributes['{driver}'].type == '{_TYPES[driver]}'"
    return _named(_CLASSES[driver], {"selectors": [{"cel": {"expression": own}}]})


def _slice(node: str, driver: str, devices: list[Raw]) -> Raw:
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "pool": pool, "nodeName": node, "devices": devices}
    return _named(f"{node}-{driver}", spec)


def _gpus(node: str, model: str, count: int) -> Iterator[Raw]:
    for index in range(count):
        device = _device(GPUS, index, uuid=f"GPU-{node}-{index}", productName=model)
        yield {**device, "capacity": {"memory": {"value": "186Gi"}}}


def _device(driver: str, index: int, **strings: str) -> Raw:
    attributes = {
        name: {"string": text} for name, text in {"type": _TYPES[driver], **strings}.items()
    }
    return {"name": f"{_TYPES[driver]}-{index}", "attributes": attributes}


def _named(name: str, spec: Raw) -> Raw:
    return {"metadata": {"name": name, "uid": f"uid-{name}"}, "spec": spec}
