"""A world as Kubernetes objects, and what the product makes of them."""

from collections.abc import Iterator

from headrace.clock import timestamp
from headrace.kube.objects.kinds import SOURCES
from headrace.simulation.cluster import Simulation
from headrace_schemas import Policy
from testbed import manifests, sharing
from testbed.manifests import Json
from testbed.optimum.world import GPU, UNLIMITED, Job, Outcome, Place, Pod, Term, World

START_MS = 1_700_000_000_000
LABELS = {"zone": "zone", "rack": "rack", "host": "kubernetes.io/hostname"}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def schedule(world: World) -> Outcome:
    """Victims exit, and are not replaced. Only pods that are then bound count as placed."""
    simulation, objects = Simulation(Policy(), START_MS), list(map(_read, manifests_of(world)))
    simulation.create(objects)
    pods, evicted = simulation.state.pods, set[str]()
    while True:
        simulation.schedule()
        if not (victims := {pod.name for pod in pods.values() if pod.evicted}):
            break
        evicted |= victims
        simulation.delete(each for each in objects if each.kind == "Pod" and each.name in victims)
    places = {
        pod.name: Place(pod.node, pod.cards[0] if pod.shape.is_fraction else None)
        for pod in pods.values()
        if pod.stage == "bound" and pod.name not in world.places
    }
    return Outcome(places, frozenset(evicted))


def manifests_of(world: World) -> Iterator[Json]:
    """Each is younger than those before it. Pods have no owners, so none can be moved."""
    for serial, manifest in enumerate(_objects(world), 1):
        manifest["metadata"] |= {"uid": f"u{serial}", "creationTimestamp": timestamp(serial * 1000)}
        yield manifest


def _read(manifest: Json) -> object:
    kind = manifest["kind"], manifest["apiVersion"].rpartition("/")[0]
    source = next(s for s in SOURCES if (s.api_kind, s.api_version.rpartition("/")[0]) == kind)
    return source.read(manifest).object


def _objects(world: World) -> Iterator[Json]:
    for node in world.nodes:
        labels = {"zone": node.zone, "rack": node.rack, "model": node.model}
        yield manifests.node(node.name, node.gpu // GPU, str(node.cpu), f"{node.memory}Gi", labels)
    yield sharing.topology("dc", "zone", "rack")
    for name, quota, limit, takes_surplus in world.queues:
        limit = sharing.UNLIMITED if limit == UNLIMITED else limit // GPU
        yield sharing.queue(name, quota=quota // GPU, limit=limit, weight=int(takes_surplus))
    jobs = *world.running, world.first, *world.later
    for priority in sorted({job.priority for job in jobs}):
        yield sharing.priority_class(f"p{priority}", priority)
    for job in jobs:
        queue = job.queue if world.queues else None
        is_lone = len(job.pods) == 1 and not _group_spec(job)
        if not is_lone:
            spec = _group_spec(job)
            yield sharing.pod_group(job.name, queue, job.minimum, f"p{job.priority}", **spec)
        for pod in job.pods:
            made = _pod(job, pod, world.places.get(pod.name))
            if job in world.later:
                made["spec"]["preemptionPolicy"] = "Never"
            if queue:
                made["metadata"]["labels"]["kai.scheduler/queue"] = queue
            subgroup = pod.app if job.subgroups else None
            yield made if is_lone else sharing.member(made, job.name, subgroup)


def _group_spec(job: Job) -> Json:
    subgroups = [
        {"name": app, "minMember": sum(pod.app == app for pod in job.pods), **_topology(level)}
        for app, level in job.subgroups
    ]
    return _topology(job.required, job.preferred) | ({"subGroups": subgroups} if subgroups else {})


def _topology(required: str | None, preferred: str | None = None) -> Json:
    levels = {"requiredTopologyLevel": required, "preferredTopologyLevel": preferred}
    stated = {field: level for field, level in levels.items() if level}
    return {"topologyConstraint": {"topology": "dc", **stated}} if stated else {}


def _pod(job: Job, pod: Pod, place: Place | None) -> Json:
    size = pod.gpu // GPU, str(pod.cpu), f"{pod.memory}Gi"
    made = manifests.pod(pod.name, *size, labels={"app": pod.app}, priority=job.priority)
    spec, annotations = made["spec"], made["metadata"].setdefault("annotations", {})
    spec["priorityClassName"] = f"p{job.priority}"
    if pod.is_share:
        annotations["gpu-fraction"] = str(pod.gpu / GPU)
    if pod.model:
        spec["nodeSelector"] = {"model": pod.model}
    for field, term in (("podAffinity", pod.affinity), ("podAntiAffinity", pod.anti_affinity)):
        if term:
            spec.setdefault("affinity", {})[field] = {_REQUIRED: [_term(term)]}
    if pod.spread:
        rule = {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
        spec["topologySpreadConstraints"] = [rule | _term(Term(pod.app, pod.spread))]
    if place:
        spec["nodeName"], made["status"] = place.node, {"phase": "Running"}
        if pod.is_share:
            annotations["headrace.io/gpu-cards"] = str(place.card)
    return made


def _term(term: Term) -> Json:
    return {"labelSelector": {"matchLabels": {"app": term.app}}, "topologyKey": LABELS[term.level]}
