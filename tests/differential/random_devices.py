"""Random slices, classes and claims, without those that kube-scheduler 1.34 gets wrong.

It loses the counters of a partition that a taint or a constraint rules out, so even seeds have
partitions and odd ones constraints. It mixes up subrequests after an `All`. It gives up on every
node if all the devices of one do not meet a constraint. And it meets a selector's error only on
the devices that its search happens to try, unless the request is for all of them.
"""

from testbed import dra, manifests
from tests.differential.dice import Dice
from tests.differential.scenarios import SCHEDULER, Scenario

NODES = [f"n{index}" for index in range(6)]
PROBES = 100
NICS = "nic.example.com"
GPU = f"device.attributes['{dra.GPUS}']"
MEMORY = f"device.capacity['{dra.GPUS}'].memory"
ROOT = "resource.kubernetes.io/pcieRoot"
TAINT = {"key": "xid", "value": "79", "effect": "NoSchedule"}
CLASSES = {
    "gpu": [f"device.driver == '{dra.GPUS}'", f"{GPU}.type == 'gpu'"],
    "mig": [f"device.driver == '{dra.GPUS}' && {GPU}.type == 'mig'"],
    "nic": [f"device.driver == '{NICS}'"],
}
GPU_SELECTORS = (
    f"{GPU}.productName == 'H100'",
    f"{GPU}.productName.lowerAscii().matches('^a1')",
    f"{GPU}.productName.find('[0-9]+') in ['4', '100'] && {GPU}.index < 2.5",
    f"{GPU}.absent || {GPU}.index >= 0",
    f"{GPU}.?ecc.orValue(false)",
    f"has({GPU}.ecc) && !{GPU}.ecc",
    f"{MEMORY}.compareTo(quantity('80G')) > 0",
    f"{MEMORY} == quantity('40960Mi')",
    f"{MEMORY}.sub(quantity('1Gi')).isLessThan(quantity('79Gi'))",
    f"{GPU}.driverVersion.isGreaterThan(semver('550.54.15-rc.1'))",
    f"cel.bind(v, {GPU}.driverVersion, v.major() == 550 && v.minor() < 60)",
    f"{GPU}.driverVersion == semver('v550.54.15', true)",
    "'resource.kubernetes.io' in device.attributes",
    "!has(device.attributes['unknown.example.com'].x)",
    f"[int({GPU}.index), 1].isSorted() && sets.contains([0, 3], [int({GPU}.index)])",
)


def scenario(seed):
    dice, has_partitions = Dice(seed), seed % 2 == 0
    cluster = [
        dra.manifest("DeviceClass", name, {"selectors": dra.selectors(*expressions)})
        for name, expressions in CLASSES.items()
    ]
    for name in NODES:
        cluster.append(manifests.node(name, gpus=0, labels={"rack": dice.pick("a", "b")}))
        cluster += _gpu_slices(dice, name, has_partitions)
        if dice.chance(0.6):
            nics = [_nic(dice, index) for index in range(dice.randint(1, 2))]
            cluster.append(_slice(f"{name}-nics", NICS, name, nics, {"nodeName": name}))
    rack = {"matchExpressions": [{"key": "rack", "operator": "In", "values": ["a"]}]}
    reach = {"nodeSelector": {"nodeSelectorTerms": [rack]}}
    cluster.append(_slice("rack-nics", NICS, "rack", [_nic(dice, 0)], reach))
    cluster += [*_held_claims(dice, cluster)]
    probes = []
    for index in range(PROBES):
        names = [f"c{index}-{each}" for each in range(dice.pick(1, 1, 1, 2))]
        claims = [_claim(dice, name, has_partitions) for name in names]
        cluster += claims
        probes.append(
            dra.claiming(manifests.pod(f"probe-{index}", 0, scheduler=SCHEDULER), *claims)
        )
    return Scenario(seed, cluster, probes)


def _slice(name, driver, pool, devices, fields, generation=2, count=1):
    pool = {"name": pool, "generation": generation, "resourceSliceCount": count}
    spec = {"driver": driver, "pool": pool, "devices": devices}
    return dra.manifest("ResourceSlice", name, spec | fields)


def _gpu_slices(dice, node, has_partitions):
    here = {"nodeName": node}
    gpus = [_gpu(dice, index) for index in range(dice.randint(1, 5))]
    if has_partitions and dice.chance(0.6):
        # A GPU that can be had whole, or in overlapping parts.
        counters = {f"slice-{index}": {"value": "1"} for index in range(4)}
        for first, size in ((0, 4), (0, 2), (2, 2), (1, 1), (3, 1)):
            part = _gpu(dice, len(gpus), "gpu" if size == 4 else "mig") | {"taints": []}
            used = dict(list(counters.items())[first : first + size])
            gpus.append(part | {"consumesCounters": [{"counterSet": "s", "counters": used}]})
        here |= {"sharedCounters": [{"name": "s", "counters": counters}]}
        return [_slice(node, dra.GPUS, node, gpus, here)]
    parts = [each for each in (gpus[:2], gpus[2:]) if each]
    slices = [
        _slice(f"{node}-{n}", dra.GPUS, node, p, here, 2, len(parts)) for n, p in enumerate(parts)
    ]
    outdated = _slice(f"{node}-old", dra.GPUS, node, [_gpu(dice, 9)], here, generation=1)
    return slices + [outdated] * dice.chance(0.3)


def _gpu(dice, index, kind="gpu"):
    attributes = {
        "type": {"string": kind},
        "index": {"int": index},
        "productName": {"string": dice.pick("H100", "A100", "L4")},
        "driverVersion": {
            "version": dice.pick("550.54.15", "550.54.15-rc.1", "550.120.0", "9.0.0")
        },
        **dice.fields(0.6, ecc={"bool": dice.chance(0.5)}),
        **dice.fields(0.85, **{ROOT: {"string": dice.pick("p0", "p1")}}),
    }
    capacity = {"memory": {"value": dice.pick("40Gi", "80G", "80Gi")}}
    device = {"name": f"gpu-{index}", "attributes": attributes, "capacity": capacity}
    return device | dice.fields(0.15, taints=[TAINT])


def _nic(dice, index):
    return {"name": f"nic-{index}", "attributes": {ROOT: {"string": dice.pick("p0", "p1")}}}


def _held_claims(dice, cluster):
    """Whole GPUs and parts, which other claims have."""
    for each in cluster:
        spec = each["spec"]
        if spec.get("driver") == dra.GPUS and spec["pool"]["generation"] == 2 and dice.chance(0.5):
            device = dice.choice(spec["devices"])["name"]
            result = {
                "request": "gpu",
                "driver": dra.GPUS,
                "pool": spec["nodeName"],
                "device": device,
            }
            status = {"allocation": {"devices": {"results": [result]}}}
            yield dra.claim(f"held-{each['metadata']['name']}") | {"status": status}


def _claim(dice, name, has_partitions):
    requests = []
    for index in range(dice.pick(1, 1, 1, 2)):
        if dice.chance(0.25):
            options = [
                {"name": each} | _request(dice, has_partitions, 0) for each in ("first", "second")
            ]
            requests.append({"name": f"r{index}", "firstAvailable": options})
        else:
            requests.append({"name": f"r{index}", "exactly": _request(dice, has_partitions, 0.2)})
    constraints = [{"matchAttribute": ROOT}]
    chance = 0 if has_partitions or "All" in str(requests) else 0.5
    spec = {"devices": {"requests": requests} | dice.fields(chance, constraints=constraints)}
    return dra.manifest("ResourceClaim", name, spec, namespace="default")


def _request(dice, has_partitions, chance_of_all):
    request = {
        "deviceClassName": dice.pick(
            "gpu", "gpu", "gpu", "gpu", "nic", *["mig"] * 2 * has_partitions
        )
    }
    if request["deviceClassName"] != "nic" and dice.chance(0.6):
        request["selectors"] = dra.selectors(dice.choice(GPU_SELECTORS))
    request |= (
        {"allocationMode": "All"}
        if dice.chance(chance_of_all)
        else {"count": dice.pick(1, 1, 1, 2)}
    )
    if "allocationMode" in request and dice.chance(0.15):
        request["selectors"] = dra.selectors(f"{GPU}.ecc")
    toleration = {"key": "xid"} | dice.pick({"operator": "Exists"}, {"value": "79"}, {"value": "1"})
    return request | dice.fields(0.3, tolerations=[toleration])
