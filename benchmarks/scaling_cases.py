"""Kubernetes objects for `scaling.py`: each case's cluster, for any number of nodes.

Most cases have four pending pods for each node. Those named `-each` give every pod a rule of its
own, and those named `-many` every four pods. Racks, queues, budgets and claims grow with the nodes.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from headrace.clock import timestamp
from testbed import dra
from testbed.agents.hami_mig import CARD as MIG_CARD
from testbed.manifests import GPU, Json, node, pod
from testbed.sharing import (
    disruption_budget,
    member,
    pod_group,
    priority_class,
    queue,
    queue_policy,
    reservation,
    topology,
)

NOW_MS = 1_767_225_600_000
HOUR_MS = 3_600_000
GPUS_PER_NODE, PODS_PER_NODE, NODES_PER_RACK, ZONES = 8, 4, 10, 3
HOST, RACK, ZONE = "kubernetes.io/hostname", "example.com/rack", "topology.kubernetes.io/zone"
MODEL, MODELS = f"{GPU}.product", ("A100", "H100")
QUEUE = "kai.scheduler/queue"
DISKS = "disk.example.com"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"

Objects = Iterator[Json]


class Case(NamedTuple):
    manifests: Callable[[int], Iterable[Json]]
    outcomes: frozenset[str] = frozenset({"bind"})
    """All that its pods have in the plan."""


def _host(index: int) -> str:
    return f"node-{index:05}"


def _node(index: int, gpus: int = GPUS_PER_NODE, **spec: Any) -> Json:
    rack = index // NODES_PER_RACK
    labels = {RACK: f"rack-{rack}", ZONE: f"zone-{rack % ZONES}"}
    if gpus:
        labels |= {MODEL: MODELS[rack % 2], f"{GPU}.memory": "81920"}
    return node(_host(index), gpus, labels=labels, **spec)


def _nodes(count: int, gpus: int = GPUS_PER_NODE) -> Objects:
    return (_node(index, gpus) for index in range(count))


def _pods(nodes: int) -> range:
    return range(nodes * PODS_PER_NODE)


def _object(version: str, kind: str, name: str, **fields: Any) -> Json:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}


def _annotated(item: Json, annotations: dict[str, str]) -> Json:
    return item | {"metadata": item["metadata"] | {"annotations": annotations}}


def _limited(name: str, limits: dict[str, int]) -> Json:
    made = pod(name, gpus=0)
    made["spec"]["containers"][0]["resources"]["limits"] = limits
    return made


def _with_spec(spec_of: Callable[[int, int], Json]) -> Case:
    """Of the pod's number, and the number of nodes."""

    def manifests(nodes: int) -> Objects:
        yield from _nodes(nodes)
        yield from (pod(f"pod-{each}", **spec_of(each, nodes)) for each in _pods(nodes))

    return Case(manifests)


def _one_of(key: str, *values: str) -> Json:
    return {"matchExpressions": [{"key": key, "operator": "In", "values": list(values)}]}


def _node_affinity(required: Json, preferred: Json) -> Json:
    rules = {
        REQUIRED: {"nodeSelectorTerms": [required]},
        PREFERRED: [{"weight": 1, "preference": preferred}],
    }
    return {"affinity": {"nodeAffinity": rules}}


def _own_node_affinity(index: int, nodes: int) -> Json:
    hosts = [_host((index + step) % nodes) for step in (0, 1 + index // nodes)]
    return _node_affinity(_one_of(HOST, *hosts), _one_of(HOST, hosts[0]))


def _taints(nodes: int, *, each: bool) -> Objects:
    def taint(index: int) -> Json:
        return {"key": "team", "value": f"team-{index % (nodes if each else 4)}"}

    yield from (_node(n, taints=[taint(n) | {"effect": "NoSchedule"}]) for n in range(nodes))
    yield from (pod(f"pod-{n}", tolerations=[taint(n)]) for n in _pods(nodes))


def _host_ports(nodes: int, *, each: bool) -> Objects:
    yield from _nodes(nodes)
    for index in _pods(nodes):
        made, port = pod(f"pod-{index}"), 1024 + (index if each else index % PODS_PER_NODE)
        made["spec"]["containers"][0]["ports"] = [{"containerPort": port, "hostPort": port}]
        yield made


def _deployments(spec_of: Callable[[Json], Json], *, many: bool) -> Case:
    """Four with a replica for each node, or one of four replicas for each node."""

    def manifests(nodes: int) -> Objects:
        yield from _nodes(nodes)
        count, replicas = (nodes, PODS_PER_NODE) if many else (PODS_PER_NODE, nodes)
        for name in (f"app-{index}" for index in range(count)):
            # As a Helm chart labels them: all share the first.
            labels = {"app.kubernetes.io/component": "server", "app.kubernetes.io/instance": name}
            selector = {"matchLabels": labels}
            template = {
                "metadata": {"labels": labels},
                "spec": pod(name, **spec_of(selector))["spec"],
            }
            spec = {"replicas": replicas, "selector": selector, "template": template}
            yield _object("apps/v1", "Deployment", name, spec=spec)

    return Case(manifests)


def _pod_rule(kind: str, key: str, selector: Json, *, required: bool) -> Json:
    term = {"labelSelector": selector, "topologyKey": key}
    rule = {REQUIRED: [term]} if required else {PREFERRED: [{"weight": 1, "podAffinityTerm": term}]}
    return {"affinity": {kind: rule}}


def _spread(selector: Json, *, required: bool) -> Json:
    when = "DoNotSchedule" if required else "ScheduleAnyway"
    rule = {"labelSelector": selector, "maxSkew": 1, "whenUnsatisfiable": when}
    return {"topologySpreadConstraints": [rule | {"topologyKey": key} for key in (RACK, HOST)]}


def _namespaces(nodes: int) -> Objects:
    """Each has the same chart, and so the same labels."""
    yield from _nodes(nodes)
    labels = {"app": "web"}
    apart = _pod_rule("podAntiAffinity", HOST, {"matchLabels": labels}, required=True)
    for index in _pods(nodes):
        yield pod(f"pod-{index}", namespace=f"team-{index % nodes}", labels=labels, **apart)


def _volume(name: str, reach: Json, **spec: Any) -> Json:
    spec |= {
        "storageClassName": "disks",
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Gi"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [reach]}},
    }
    return _object("v1", "PersistentVolume", name, spec=spec)


def _with_volume_claims(nodes: int, provisioner: str, *, bound: bool = False) -> Objects:
    storage = partial(_object, "storage.k8s.io/v1")
    yield from _nodes(nodes)
    mode = "WaitForFirstConsumer"
    yield storage("StorageClass", "disks", provisioner=provisioner, volumeBindingMode=mode)
    for host in map(_host, range(nodes)):
        drivers = [{"name": DISKS, "nodeID": host, "allocatable": {"count": 6}}]
        yield storage("CSINode", host, spec={"drivers": drivers})
    for name in (f"data-{index}" for index in _pods(nodes)):
        spec = {
            "storageClassName": "disks",
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Gi"}},
        }
        spec |= {"volumeName": name} if bound else {}
        yield _object("v1", "PersistentVolumeClaim", name, spec=spec)
        yield pod(name, volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": name}}])


def _bound_volumes(nodes: int) -> Objects:
    yield from _with_volume_claims(nodes, DISKS, bound=True)
    for index in _pods(nodes):
        name, zone = f"data-{index}", _node(index % nodes)["metadata"]["labels"][ZONE]
        yield _volume(name, _one_of(ZONE, zone), csi={"driver": DISKS, "volumeHandle": name})


def _provisioned_volumes(nodes: int) -> Objects:
    storage = partial(_object, "storage.k8s.io/v1")
    yield from _with_volume_claims(nodes, DISKS)
    yield storage("CSIDriver", DISKS, spec={"storageCapacity": True})
    for host in map(_host, range(nodes)):
        where = {"storageClassName": "disks", "nodeTopology": {"matchLabels": {HOST: host}}}
        yield storage("CSIStorageCapacity", host, capacity="1Ti", **where)


def _local_volumes(nodes: int) -> Objects:
    yield from _with_volume_claims(nodes, "kubernetes.io/no-provisioner")
    for index in _pods(nodes):
        yield _volume(f"disk-{index}", _one_of(HOST, _host(index % nodes)), local={"path": "/disk"})


def _inline_disk(index: int, _: int) -> Json:
    return {"volumes": [{"name": "data", "gcePersistentDisk": {"pdName": f"disk-{index}"}}]}


def _gang(name: str, pods: int, gpus: int = 1, team: str | None = None, **spec: Any) -> Objects:
    yield pod_group(name, team, pods, **spec)
    yield from (member(pod(f"{name}-{index}", gpus), name) for index in range(pods))


def _one_gang(nodes: int) -> Objects:
    yield from _nodes(nodes)
    yield from _gang("train", nodes, GPUS_PER_NODE)


def _gangs(nodes: int, **level: str) -> Objects:
    yield from _nodes(nodes)
    yield topology("datacenter", ZONE, RACK, HOST)
    rule = {"topologyConstraint": {"topology": "datacenter", **level}} if level else {}
    for index in range(nodes):
        yield from _gang(f"train-{index}", PODS_PER_NODE, **rule)


def _subgroups(nodes: int, *, many: bool) -> Objects:
    """Each of four pods in one rack. Either every job has two, or there is only one job."""
    yield from _nodes(nodes)
    yield topology("datacenter", ZONE, RACK, HOST)
    in_rack = {"topologyConstraint": {"topology": "datacenter", "requiredTopologyLevel": RACK}}
    jobs, parts = (nodes // 2, 2) if many else (1, nodes // NODES_PER_RACK)
    for job in (f"serve-{index}" for index in range(jobs)):
        names = [f"part-{index}" for index in range(parts)]
        subgroups = [{"name": name, "minMember": PODS_PER_NODE} | in_rack for name in names]
        yield pod_group(job, None, parts * PODS_PER_NODE, subGroups=subgroups)
        for name in names:
            yield from (member(pod(f"{job}-{name}-{n}"), job, name) for n in range(PODS_PER_NODE))


def _fractions(nodes: int) -> Objects:
    yield from _nodes(nodes)
    sizes = {"gpu-fraction": "0.25"}, {"gpu-fraction": "0.6"}, {"gpu-memory": "20000"}
    yield from (_annotated(pod(f"pod-{n}", gpus=0), sizes[n % 3]) for n in _pods(nodes))


def _hami(nodes: int, card: Json) -> Objects:
    for index in range(nodes):
        cards = [{"id": f"GPU-{index}-{n}", "index": n} | card for n in range(4)]
        made = node(_host(index), len(cards) * card["count"])
        yield _annotated(made, {"hami.io/node-nvidia-register": json.dumps(cards)})
    yield from (_limited(f"pod-{n}", {GPU: 1, f"{GPU}mem": 4000 << n % 3}) for n in _pods(nodes))


def _mig(nodes: int) -> Objects:
    """Half of the nodes have fixed slices, and the others are partitioned on demand."""
    labels = {MODEL: "NVIDIA-A100-SXM4-80GB", f"{GPU}.count": "2"}
    for index in range(nodes):
        if index % 2:
            made = node(_host(index), 0, labels=labels | {"nvidia.com/mig.strategy": "mixed"})
            made["status"]["allocatable"]["nvidia.com/mig-1g.10gb"] = "14"
        else:
            made = node(_host(index), 0, labels=labels | {"nos.nebuly.com/gpu-partitioning": "mig"})
            made["status"]["allocatable"]["nvidia.com/mig-7g.80gb"] = "2"
            whole = {f"nos.nebuly.com/status-gpu-{card}-7g.80gb-free": "1" for card in range(2)}
            made = _annotated(made, whole)
        yield made
    profiles = "nvidia.com/mig-1g.10gb", "nvidia.com/mig-2g.20gb"
    yield from (_limited(f"pod-{n}", {profiles[n % 2]: 1}) for n in _pods(nodes))


def _claims(
    nodes: int, claims: list[Json], slice_of: Callable[[str], Json] | None = None
) -> Objects:
    """The pods take turns with these claims or templates."""
    yield from _nodes(nodes, gpus=0)
    yield dra.device_class()
    for host in map(_host, range(nodes)):
        yield slice_of(host) if slice_of else dra.resource_slice(host, GPUS_PER_NODE)
    yield from claims
    for index in _pods(nodes):
        yield dra.claiming(pod(f"pod-{index}", gpus=0), claims[index % len(claims)])


def _claim_selectors(nodes: int) -> Objects:
    uuid = f"device.attributes['{dra.GPUS}'].uuid"
    selectors = (dra.selectors(f"{uuid}.endsWith('-{index}')") for index in range(GPUS_PER_NODE))
    claims = [dra.claim(f"gpu-{index}", selectors=each) for index, each in enumerate(selectors)]
    return _claims(nodes, list(map(dra.template, claims)))


def _partitionable(host: str) -> Json:
    """Two GPUs, each whole, in halves or in quarters."""
    made = dra.resource_slice(host, 0)
    made["spec"]["sharedCounters"] = []
    for card in ("gpu-0", "gpu-1"):
        counters = [(f"slice-{index}", {"value": "1"}) for index in range(4)]
        made["spec"]["sharedCounters"].append({"name": card, "counters": dict(counters)})
        made["spec"]["devices"] += (
            {
                "name": f"{card}-{size}g-{start}",
                "attributes": {"type": {"string": "gpu"}, "size": {"int": size}},
                "consumesCounters": [
                    {"counterSet": card, "counters": dict(counters[start:][:size])}
                ],
            }
            for size in (4, 2, 1)
            for start in range(0, 4, size)
        )
    return made


def _claim_partitions(nodes: int) -> Objects:
    size = f"device.attributes['{dra.GPUS}'].size"
    claims = [dra.claim(f"part-{n}", selectors=dra.selectors(f"{size} == {n}")) for n in (1, 2)]
    return _claims(nodes, list(map(dra.template, claims)), _partitionable)


def _in_teams(nodes: int, teams: int, **spec: Any) -> Objects:
    for index in _pods(nodes):
        yield pod(f"pod-{index}", labels={QUEUE: f"team-{index % teams}"}, **spec)


def _wide_tree(nodes: int) -> Objects:
    yield from _nodes(nodes)
    yield from (queue(f"team-{n}", quota=n % 5, weight=1 + n % 3) for n in range(nodes // 2))
    yield from _in_teams(nodes, nodes // 2)


def _deep_tree(nodes: int) -> Objects:
    """Each parent has two children, so ten times the teams make three more levels."""
    yield from _nodes(nodes)
    teams = nodes // 2
    names = [*(f"unit-{n}" for n in range(teams - 1)), *(f"team-{n}" for n in range(teams))]
    for index, name in enumerate(names):
        yield queue(name, names[(index - 1) // 2] if index else None, weight=1 + index % 3)
    yield from _in_teams(nodes, teams)


def _model_quotas(nodes: int, priority: int) -> Objects:
    """Every other team has quotas by model, and the rest only a general one."""
    yield from _nodes(nodes)
    teams = nodes // NODES_PER_RACK
    for index in range(teams):
        yield queue(f"team-{index}", quota=48)
        if index % 2:
            models = {"*A100*": {"quota": 24, "limit": 32}, "*H100*": {"quota": 24}}
            yield queue_policy(f"team-{index}", models=models)
    yield from _in_teams(nodes, teams, priority=priority)


def _gang_by_model(nodes: int) -> Objects:
    yield from _nodes(nodes)
    yield queue("team", quota=nodes * GPUS_PER_NODE)
    yield queue_policy("team", models={"*H100*": {"quota": nodes * GPUS_PER_NODE // 2}})
    yield from _gang("train", nodes, 2, "team")


def _reservations(nodes: int) -> Objects:
    """Each team has half of a rack, now or from tomorrow."""
    yield from _nodes(nodes)
    teams = nodes // NODES_PER_RACK
    for index in range(teams):
        start_ms = NOW_MS + (24 if index % 2 else -1) * HOUR_MS
        times = timestamp(start_ms), timestamp(start_ms + 8 * HOUR_MS)
        hosts = [_host(index * NODES_PER_RACK + n) for n in range(NODES_PER_RACK // 2)]
        yield queue(f"team-{index}", quota=48)
        yield reservation(f"window-{index}", *times, nodes=hosts, queues=[f"team-{index}"])
    yield from _in_teams(nodes, teams)


def _full(nodes: int, apps: int = 1) -> Objects:
    """A team borrows all that another is guaranteed, which is an eighth of the GPUs."""
    yield from _nodes(nodes)
    yield queue("borrower", quota=nodes * (GPUS_PER_NODE - 1))
    yield queue("owner", quota=nodes)
    for index in _pods(nodes):
        labels = {QUEUE: "borrower", "app": f"app-{index // PODS_PER_NODE % apps}"}
        made = pod(f"old-{index}", 2, labels=labels, nodeName=_host(index * 7 % nodes))
        yield made | {"status": {"phase": "Running"}}


def _reclaim(nodes: int, *, many: bool) -> Objects:
    yield from _full(nodes)
    if many:
        yield from (pod(f"new-{n}", 2, labels={QUEUE: "owner"}) for n in range(nodes // 2))
    else:
        yield from _gang("train", nodes // 2, 2, "owner")


def _budgets(nodes: int, *, many: bool) -> Objects:
    apps = nodes if many else 1
    yield from _full(nodes, apps)
    for app in (f"app-{index}" for index in range(apps)):
        yield disruption_budget(app, {"app": app}, maxUnavailable="25%")
    yield from _gang("train", nodes // 2, 2, "owner")


def _preemption(nodes: int) -> Objects:
    yield from _full(nodes)
    yield priority_class("urgent", 90)
    yield from _gang("train", nodes // 8, GPUS_PER_NODE, "borrower", priority_class="urgent")


def _pending(nodes: int) -> Objects:
    """Many teams want twice the cluster, in pods of several sizes."""
    yield from _nodes(nodes)
    teams = nodes // NODES_PER_RACK
    yield from (queue(f"team-{index}", quota=80) for index in range(teams))
    for index in _pods(nodes):
        yield pod(
            f"pod-{index}", 4, str(1 + index // teams % 3), labels={QUEUE: f"team-{index % teams}"}
        )


_EVICTS = frozenset({"running", "evict", "wait"})
_POD_RULES = {
    "anti-affinity": partial(_pod_rule, "podAntiAffinity", HOST),
    "affinity": partial(_pod_rule, "podAffinity", ZONE),
    "spread": _spread,
}
_HAMI_CARD = {"count": 10, "devmem": 24000, "devcore": 100, "type": "NVIDIA L4", "health": True}

CASES: dict[str, Case] = {
    "plain": _with_spec(lambda *_: {}),
    "node-selector": _with_spec(lambda n, _: {"nodeSelector": {MODEL: MODELS[n % 2]}}),
    "node-selector-many": _with_spec(lambda n, nodes: {"nodeSelector": {HOST: _host(n % nodes)}}),
    "node-affinity": _with_spec(
        lambda *_: _node_affinity(_one_of(MODEL, *MODELS), _one_of(ZONE, "zone-1"))
    ),
    "node-affinity-each": _with_spec(_own_node_affinity),
    "taints": Case(partial(_taints, each=False)),
    "taints-many": Case(partial(_taints, each=True)),
    "host-ports": Case(partial(_host_ports, each=False)),
    "host-ports-each": Case(partial(_host_ports, each=True)),
    **{
        f"{'' if required else 'preferred-'}{name}{'-many' * many}": _deployments(
            partial(rule, required=required), many=many
        )
        for name, rule in _POD_RULES.items()
        for required in (True, False)
        for many in (False, True)
    },
    "namespaces": Case(_namespaces),
    "bound-volumes": Case(_bound_volumes),
    "provisioned-volumes": Case(_provisioned_volumes),
    "local-volumes": Case(_local_volumes),
    "inline-disks": _with_spec(_inline_disk),
    "gang": Case(_one_gang),
    "gangs-many": Case(_gangs),
    "topology": Case(partial(_gangs, requiredTopologyLevel=RACK)),
    "preferred-topology": Case(partial(_gangs, preferredTopologyLevel=HOST)),
    "subgroups": Case(partial(_subgroups, many=False)),
    "subgroups-many": Case(partial(_subgroups, many=True)),
    "fractions": Case(_fractions),
    "hami": Case(partial(_hami, card=_HAMI_CARD)),
    "hami-mig": Case(partial(_hami, card=MIG_CARD)),
    "mig": Case(_mig, frozenset({"bind", "wait"})),
    "claim-templates": Case(partial(_claims, claims=[dra.template(dra.claim("gpu"))])),
    "shared-claims": Case(lambda n: _claims(n, [dra.claim(f"gpu-{each}") for each in range(n)])),
    "claim-selectors": Case(_claim_selectors),
    "claim-partitions": Case(_claim_partitions),
    "wide-tree": Case(_wide_tree),
    "deep-tree": Case(_deep_tree),
    "model-quotas": Case(partial(_model_quotas, priority=50)),
    "guaranteed-by-model": Case(partial(_model_quotas, priority=100)),
    "gang-by-model": Case(_gang_by_model),
    "reservations": Case(_reservations),
    "reclaim": Case(partial(_reclaim, many=False), _EVICTS),
    "reclaim-many": Case(partial(_reclaim, many=True), _EVICTS),
    "preemption": Case(_preemption, _EVICTS),
    "budget": Case(partial(_budgets, many=False), _EVICTS),
    "budgets-many": Case(partial(_budgets, many=True), _EVICTS),
    "pending": Case(_pending, frozenset({"bind", "pending"})),
}
