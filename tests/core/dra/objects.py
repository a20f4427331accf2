"""DRA's objects in few words. A selector here is `name=value`, of an attribute that is a string."""

from hashlib import sha256

from headrace_schemas import (
    AllocatedDevice,
    Allocation,
    Capacity,
    ClaimSpec,
    Device,
    DeviceClass,
    DeviceGpu,
    DeviceRequest,
    NodeTerm,
    PodClaim,
    Requirement,
    ResourceClaim,
    ResourceSlice,
    SelectorResult,
    SelectorResults,
)
from tests.core.fold import stories

DRIVER = "gpu.example.com"
CLASSES = [
    DeviceClass(name=name, uid=f"class-{name}", selectors=(f"type={name}",))
    for name in ("gpu", "mig", "channel", "nic")
]


def device(name, kind="nic", attributes=(), **fields):
    tagged = {key: f"s:{value}" for key, value in {"type": kind, **dict(attributes)}.items()}
    return Device(name=name, attributes=tagged, **fields)


def gpu(index, model="H100", attributes=(), **fields):
    attributes = {"model": model, **dict(attributes)}
    card = DeviceGpu(card=f"GPU-{index}", model=model, memory_mib=81_920)
    return device(f"gpu-{index}", "gpu", attributes, gpu=card, **fields)


def shareable_gpu(index, memory=80, **policy):
    return gpu(index, shareable=True, capacity={"memory": Capacity(value=memory, **policy)})


def positions(card, start, size):
    return {f"card-{card}": {f"position-{each}": 1 for each in range(start, start + size)}}


def mig(card, start, size):
    """Of a card with four positions."""
    part = DeviceGpu(card=f"GPU-{card}", model="H100", milli=250 * size)
    name, consumes = f"gpu-{card}-mig-{size}g-{start}", positions(card, start, size)
    return device(name, "mig", {"profile": f"{size}g"}, gpu=part, consumes=consumes)


def partitionable(card):
    parts = [mig(card, start, size) for size in (1, 2) for start in range(0, 4, size)]
    return [gpu(card, consumes=positions(card, 0, 4)), *parts]


def resource_slice(node, devices, name=None, **fields):
    name = name or f"{node}-devices"
    seen = str([each.attributes for each in devices]).encode()
    counters = {}
    for each in devices:
        for counter_set, amounts in (each.consumes or {}).items():
            counters[counter_set] = counters.get(counter_set, {}) | amounts
    fields = {"pool": node or name, "uid": f"uid-{name}", "counters": counters or None} | fields
    content = sha256(seen).hexdigest()[:16]
    return ResourceSlice(
        name=name, driver=DRIVER, node=node, content=content, devices=tuple(devices), **fields
    )


def dra_node(name, devices=1, **fields):
    devices = [gpu(index) for index in range(devices)] if isinstance(devices, int) else devices
    return [stories.node(name, gpus=0, **fields), resource_slice(name, devices)]


def request(name="gpu", *selectors, of="gpu", **fields):
    return DeviceRequest(name=name, device_class=of, selectors=selectors, **fields)


def claim(name, *requests, constraints=(), **fields):
    """A list among the requests is a `firstAvailable`."""
    alternatives = [tuple(r) if isinstance(r, list) else (r,) for r in requests or [request()]]
    spec = ClaimSpec(requests=tuple(alternatives), constraints=tuple(constraints))
    return ResourceClaim(namespace="ns", name=name, spec=spec, **{"uid": f"claim-{name}"} | fields)


def allocation(node, *names, request="gpu"):
    results = [AllocatedDevice(request=request, driver=DRIVER, pool=node, device=n) for n in names]
    on_node = Requirement(key="metadata.name", operator="In", values=(node,))
    return Allocation(devices=tuple(results), node_selector=(NodeTerm(fields=(on_node,)),))


def user(name, *claims, **fields):
    """A pod that names these claims."""
    entries = tuple(PodClaim(entry=each, claim=each) for each in claims)
    return stories.pod(name, **{"gpus": 0, "resource_claims": entries} | fields)


def templated(name, *requests, constraints=(), **fields):
    """A pod, and the claim that was made for it."""
    entry = PodClaim(entry="devices", claim=f"{name}-devices", generated=True)
    pod = stories.pod(name, **{"gpus": 0, "resource_claims": (entry,)} | fields)
    return [pod, claim(entry.claim, *requests, constraints=constraints, owner_uid=pod.uid)]


def selector_results(objects, known=()):
    """Each selector's verdicts on each slice, for the pairs whose names are not `known`."""
    selectors = {s for each in objects if each.kind == "DeviceClass" for s in each.selectors}
    for each in (each for each in objects if each.kind == "ResourceClaim"):
        selectors |= {s for options in each.spec.requests for r in options for s in r.selectors}
    results = {}
    for each in (each for each in objects if each.kind == "ResourceSlice"):
        for selector in sorted(selectors):
            key, _, value = selector.partition("=")
            values = [device.attributes.get(key) for device in each.devices]
            verdicts = "".join("e" if v is None else "01"[v == f"s:{value}"] for v in values)
            result = SelectorResult(
                selectors=(selector,),
                contents=(each.content,),
                verdicts=verdicts,
                error=f"no such key: {key}" if "e" in verdicts else None,
            )
            name = f"{selector}/{each.content}"
            results[name] = SelectorResults(name=name, uid=name, results=(result,))
    return [each for name, each in results.items() if name not in known]


def add(sim, *objects):
    """With the selectors' results first, as the informer would log them."""
    objects = [each for item in objects for each in (item if isinstance(item, list) else [item])]
    collections = sim.state.catalog.collections
    kinds = "DeviceClass", "ResourceClaim", "ResourceSlice"
    present = [each for kind in kinds for each in collections.get(kind, {}).values()]
    results = selector_results([*present, *objects], collections.get("SelectorResults", ()))
    sim.create([*results, *objects])


def cluster(*objects, placement="binpack"):
    sim = stories.cluster(placement=placement)
    add(sim, CLASSES, *objects)
    return sim


def devices(sim, name):
    """Where the pod is, and its devices in the order of its requests. None if it has no place."""
    pod = stories.tracked(sim, name)
    held = [each.device for held in pod.allocation.claims for each in held.allocation.devices]
    return pod.node and (pod.node, *held)


def stored(sim, name):
    return sim.state.catalog.collections["ResourceClaim"][f"ns/{name}"]


def changed(item, **fields):
    return item.model_copy(update=fields)
