"""A working day in a small made-up cluster, played through the real core and then told."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from headrace.core.fork import fork
from headrace.core.ledger.fold import Folded
from headrace.core.message_texts import spell_slices
from headrace.core.reservation_status import reservation_statuses
from headrace.core.state import ClusterState
from headrace.core.table_rows import queue_rows
from headrace.kube.device_plugins.mig_models import MIG_PREFIX
from headrace.kube.device_plugins.nos import PARTITIONING_LABEL, STATUS_PREFIX
from headrace.kube.device_plugins.nvidia import COUNT_LABEL, PRODUCT_LABEL
from headrace.kube.objects.nodes import read_node
from headrace.kube.objects.pod_groups import KAI
from headrace.log.interface import Message
from headrace.simulation.claims import with_new_claims
from headrace.simulation.cluster import Simulation
from headrace.simulation.demo_devices import dra_objects, gpu_claim
from headrace.simulation.forecasts import forecast, forecast_record
from headrace.simulation.objects import deletion, gpu_queue
from headrace_schemas.commands import BindPod, Command, EvictPod, PartitionNode
from headrace_schemas.devices import WHOLE_CARD_MILLI, Card, ContainerGpus, GpuRequest, Slice
from headrace_schemas.dra import ClaimSpec, PodClaim
from headrace_schemas.events import ObjectUpserted
from headrace_schemas.groups import Membership, PodGroup, Reference, Wishes
from headrace_schemas.objects import AnyObject, Needs, Node, Pod
from headrace_schemas.queues import Budget, ModelAllowance, Queue, QueuePolicy
from headrace_schemas.reservations import Reservation
from headrace_schemas.rules import NodeRules, Requirement, Taint, Toleration

HOSTNAME = "kubernetes.io/hostname"
SERVING_ONLY = Taint(key="pool", value="serving", effect="NoSchedule")

_GIB = 2**30

MINUTE_MS = 60_000
FORECAST_MINUTES = 120
DAY_MINUTES = 600
# Time enough for victims to leave.
SCENE_MS = 2 * MINUTE_MS


@dataclass(frozen=True, slots=True)
class Job:
    minute: int
    key: str
    replicas: int
    needs: Needs
    run_minutes: int = DAY_MINUTES
    is_gang: bool = False
    story: str = ""
    """Jobs without one come and go in the background."""
    reserves: tuple[int, int] | None = None
    """Before any pod, a node that suits them is reserved for its team between these minutes."""
    template: ClaimSpec | None = None
    """Of each pod's ResourceClaim."""


@dataclass(slots=True)
class Scene:
    job: Job
    time_ms: int
    commands: list[tuple[int, Command]] = field(default_factory=list)
    """Each with the offset of its decision."""
    outcome: list[str] = field(default_factory=list)


def play_demo(simulation: Simulation) -> list[Scene]:
    """From the simulation's present time, for `DAY_MINUTES`. Returns what came of each story."""
    start_ms, day = simulation.now_ms, _Day(simulation)
    scenes = [Scene(job, start_ms + job.minute * MINUTE_MS) for job in _jobs_with_stories()]

    def collect(_: Message, folded: Folded) -> None:
        for scene in scenes:
            if 0 <= simulation.now_ms - scene.time_ms < SCENE_MS:
                scene.commands += [(simulation.state.chain.offset, c) for c in folded.commands]

    simulation.on_append = collect
    simulation.create(cluster())
    for minute in range(DAY_MINUTES):
        simulation.now_ms = start_ms + minute * MINUTE_MS
        for scene in scenes:
            if simulation.now_ms == scene.time_ms + SCENE_MS:
                scene.outcome = list(_outcome(scene, simulation.state))
        day.play(minute)
        # As a binder would, though less often.
        is_due = (DAY_MINUTES - 1 - minute) % FORECAST_MINUTES == 0
        if is_due and (made := forecast(fork(simulation.state)).jobs):
            simulation.append(forecast_record(made, simulation.now_ms))
    return scenes


def cluster() -> list[AnyObject]:
    a100, h100 = Card(model="A100", memory_mib=81920), Card(model="H100", memory_mib=81920)
    t4, a10 = Card(model="T4", memory_mib=15360), Card(model="A10", memory_mib=23028)
    return [
        *(node(f"a100-{i}", 96, (a100,) * 8) for i in (1, 2, 3)),
        *(node(f"h100-{i}", 96, (h100,) * 8) for i in (1, 2)),
        *(hami_node(f"t4-{i}", 32, t4, 2, SERVING_ONLY) for i in (1, 2)),
        *(node(name, 144, ()) for name in _GB200S),
        *dra_objects(_GB200S, "GB200", 4),
        node("a10-1", 48, (a10,) * 4),
        mig_node("mig-1", 2),
        node("cpu-1", 64, ()),
        queue("science", 40),
        queue("research", 16, parent="science"),
        queue("vision", 8, parent="science"),
        queue("speech", 16, parent="science"),
        queue("product", 10),
        queue("serving", 6, parent="product"),
        queue("notebooks", 4, parent="product"),
        queue("robotics", 8),
        policy("robotics", GB200=8),
        policy("research", A100=16),
        policy("speech", monthly_gpu_hours=60, H100=16),
        policy("notebooks", monthly_gpu_hours=16),
    ]


def _jobs_with_stories() -> Iterator[Job]:
    story = "Research starts an 8-GPU trainer"
    yield Job(5, "research/pretrain", 1, whole(8, _A100S), 450, story=story)
    story = "Serving wants six replicas, each with 4,000 MiB of a T4 through HAMi"
    yield Job(25, "serving/chat", 6, hami_share(4000, 25, _T4S), story=story)
    story = "A class opens six notebooks, each on a quarter of a card"
    yield Job(65, "notebooks/class", 6, fraction(250, _A10S), 180, story=story)
    story = "Vision starts ten 2-GPU trials"
    yield Job(125, "vision/sweep", 10, whole(2, _A100S), story=story)
    story = "Serving wants seven small MIG slices"
    yield Job(185, "serving/rerank", 7, mig_slice("1g.10gb"), 150, story=story)
    story = "Research submits a gang of two 4-GPU workers"
    yield Job(305, "research/finetune", 2, whole(4, _A100S), is_gang=True, story=story)
    story = "An administrator reserves an H100 node for serving's launch"
    yield Job(325, "serving/launch", 0, whole(4, _H100S), story=story, reserves=(505, 565))
    story = "Serving now wants three large MIG slices"
    yield Job(365, "serving/summarize", 3, mig_slice("3g.40gb"), story=story)
    story = "Robotics submits a gang of two, each claiming four GB200s and an NVLink channel by DRA"
    claim = gpu_claim(4, with_channel=True)
    yield Job(465, "robotics/policy", 2, whole(0), is_gang=True, story=story, template=claim)
    story = "The Reservation starts, and serving launches two 4-GPU replicas"
    yield Job(505, "serving/launch", 2, whole(4, _H100S), 55, story=story)
    story = "Serving asks for 20,000 MiB of a T4"
    yield Job(545, "serving/translate", 1, hami_share(20_000, 50, _T4S), story=story)


def _background_jobs() -> Iterator[Job]:
    yield Job(5, "research/loader", 1, whole(0))
    yield Job(5, "robotics/sim", 8, whole(0), 455, template=gpu_claim(1))
    yield Job(210, "serving/embed", 4, hami_share(3000, 20, _T4S), 220)
    yield Job(400, "speech/distill", 2, whole(4, _H100S), 120, is_gang=True)
    yield Job(570, "serving/spell", 1, mig_slice("2g.20gb"))
    # Lengths of patterns that share no factor, so that the day does not repeat itself.
    for turn, minute in enumerate(range(10, DAY_MINUTES, 20)):
        gpus, run_minutes = (2, 1, 4, 1, 2)[turn % 5], (70, 130, 40, 160, 90, 50, 110)[turn % 7]
        yield Job(minute, f"speech/train{turn + 1}", 1, whole(gpus, _H100S), run_minutes)
    for turn, minute in enumerate(range(40, DAY_MINUTES, 40)):
        milli, run_minutes = (500, 250, 300)[turn % 3], (150, 60, 210, 100)[turn % 4]
        yield Job(minute, f"notebooks/lab{turn + 1}", 1, fraction(milli, _A10S), run_minutes)


class _Day:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._jobs = [*_jobs_with_stories(), *_background_jobs()]
        self._live: dict[str, tuple[Pod, Job]] = {}
        self._ending: defaultdict[int, list[Pod]] = defaultdict(list)

    def play(self, minute: int) -> None:
        simulation = self._simulation
        offset = simulation.state.chain.offset
        self._replace_the_evicted()
        # One that was evicted since has a successor, with an end of its own.
        self._finish([p for p in self._ending.pop(minute, []) if self._live[p.key][0] is p])
        for job in self._jobs:
            if job.minute == minute:
                self._submit(job)
        if simulation.state.chain.offset > offset:
            for bind in simulation.schedule():
                pod, job = self._live[bind.pod]
                self._ending[minute + job.run_minutes].append(pod)

    def _finish(self, done: list[Pod]) -> None:
        known = self._simulation.state.pods
        ended = (
            pod.model_copy(update={"phase": "Succeeded", "node": known[pod.key].node})
            for pod in done
        )
        succeeded = (ObjectUpserted(object=pod) for pod in ended)
        self._simulation.publish([*succeeded, *map(deletion, done)])

    def _submit(self, job: Job) -> None:
        now_ms = self._simulation.now_ms
        created = pods(job.key, job.replicas, job.needs, now_ms, as_gang=job.is_gang)
        objects = [each for pod in created for each in self._admit(pod, job)]
        group = [gang(job.key, job.replicas, now_ms)] if job.is_gang else []
        self._simulation.create([*group, *_reservations(job, now_ms), *objects])

    def _replace_the_evicted(self) -> None:
        simulation = self._simulation
        evicted = [self._live[key] for key, pod in simulation.state.pods.items() if pod.evicted]
        simulation.delete(pod for pod, _ in evicted)
        again = [(replacement(pod, simulation.now_ms), job) for pod, job in evicted]
        simulation.create(each for pod, job in again for each in self._admit(pod, job))

    def _admit(self, pod: Pod, job: Job) -> list[AnyObject]:
        """With the claim that a controller would make for it."""
        specs = {"devices": job.template} if job.template else {}
        entries = tuple(PodClaim(entry=name, generated=True) for name in specs) or None
        pod, claims = with_new_claims(pod.model_copy(update={"resource_claims": entries}), specs)
        self._live[pod.key] = pod, job
        return [*claims, pod]


def _reservations(job: Job, now_ms: int) -> Iterator[Reservation]:
    if job.reserves and job.needs.node_rules:
        team, _, name = job.key.partition("/")
        start_ms, end_ms = (now_ms + (each - job.minute) * MINUTE_MS for each in job.reserves)
        yield Reservation(
            name=name,
            uid=f"uid-{name}",
            created_ms=now_ms,
            start_ms=start_ms,
            end_ms=end_ms,
            selector=job.needs.node_rules.selector,
            count=1,
            queues=(team,),
        )


def _outcome(scene: Scene, state: ClusterState) -> Iterator[str]:
    job, commands = scene.job, [command for _, command in scene.commands]

    def is_its_own(pod: str) -> bool:
        return pod.rpartition("-")[0] == job.key

    if job.reserves:
        status = reservation_statuses(state)[job.key.partition("/")[2]]
        start, end = ((time or "")[11:16] for time in (status.start, status.end))
        yield f"Reserved {_listed(status.nodes)} from {start} to {end}. {status.message}."
        return
    evictions = [each for each in commands if isinstance(each, EvictPod)]
    for why in dict.fromkeys(each.message for each in evictions):
        yield f"{why}: {_listed(each.pod for each in evictions if each.message == why)}."
    for command in commands:
        if isinstance(command, PartitionNode):
            yield from _repartitions(command)
    if binds := [each for each in commands if isinstance(each, BindPod) and is_its_own(each.pod)]:
        yield _placement(job, binds)
    team = job.key.partition("/")[0]
    row = queue_rows(state)[team]
    if (has := row.allocated.gpu) > (quota := row.deserved.gpu):
        yield f"Queue {team} borrows: it has {has:g} GPUs, on a quota of {quota:g}."
    reports = (each for each in state.reports() if is_its_own(each.pod))
    for why, count in Counter(each.message for each in reports).items():
        yield f"Left {_count_pods(count)} pending. {why}."


def _repartitions(command: PartitionNode) -> Iterator[str]:
    for index, (old, new) in enumerate(zip(command.previous, command.cards, strict=True)):
        if old != new:
            card = f"card {index} of {command.node}"
            yield f"Repartitioned {card} from {spell_slices(old)} into {spell_slices(new)}."


def _placement(job: Job, binds: list[BindPod]) -> str:
    together = " together" if job.is_gang and len({each.id.seq for each in binds}) == 1 else ""
    cards = [(each.node, card) for each in binds for card in each.cards]
    shared = f", sharing {len(set(cards))} cards" if len(set(cards)) < len(cards) else ""
    nodes = _listed(each.node for each in binds)
    if claimed := [
        d.device for each in binds for claim in each.claims or () for d in claim.devices
    ]:
        shared = f", with {_listed(claimed)} of each"
    return f"Bound {_count_pods(len(binds))}{together} to {nodes}{shared}."


def _count_pods(count: int) -> str:
    return f"{count} pod{'s' * (count != 1)}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(set(names)))


def queue(name: str, gpus: int, parent: str | None = None) -> Queue:
    return gpu_queue(name, gpus * WHOLE_CARD_MILLI, parent)


def policy(name: str, monthly_gpu_hours: int = 0, **quotas: int) -> QueuePolicy:
    models = (ModelAllowance(pattern=m, quota=n * WHOLE_CARD_MILLI) for m, n in quotas.items())
    budget = Budget(gpu_hours_milli=monthly_gpu_hours * 1000, per="month")
    return QueuePolicy(
        name=name,
        uid=f"uid-{name}",
        models=tuple(models),
        budget=budget if monthly_gpu_hours else None,
    )


def node(name: str, cores: int, cards: tuple[Card, ...], *taints: Taint) -> Node:
    model = cards[0].model if cards else None
    return Node(
        name=name,
        uid=f"uid-{name}",
        labels={HOSTNAME: name} | ({PRODUCT_LABEL: model} if model else {}),
        allocatable={"cpu": cores * 1000, "memory": cores * 8 * _GIB, "pods": 110},
        cards=cards,
        taints=taints,
    )


def hami_node(name: str, cores: int, card: Card, count: int, *taints: Taint) -> Node:
    shared = {"cores": 100, "slots": 10, "numa": 0, "mode": "hami-core"}
    cards = tuple(card.model_copy(update={"id": f"GPU-{name}-{i}", **shared}) for i in range(count))
    return node(name, cores, cards, *taints).model_copy(update={"dialect": "hami"})


def mig_node(name: str, count: int) -> AnyObject:
    """A100s that nos partitions on demand, each still in one piece."""
    labels = {
        HOSTNAME: name,
        PARTITIONING_LABEL: "mig",
        PRODUCT_LABEL: "NVIDIA-A100-SXM4-80GB",
        COUNT_LABEL: str(count),
    }
    uncut = {f"{STATUS_PREFIX}{index}-7g.80gb-free": "1" for index in range(count)}
    allocatable = {
        "cpu": "64",
        "memory": "512Gi",
        "pods": "110",
        f"{MIG_PREFIX}7g.80gb": str(count),
    }
    metadata = {"name": name, "uid": f"uid-{name}", "labels": labels, "annotations": uncut}
    status = {"allocatable": allocatable, "conditions": [{"type": "Ready", "status": "True"}]}
    return read_node({"metadata": metadata, "status": status}).object


def is_in(key: str, value: str) -> Requirement:
    return Requirement(key=key, operator="In", values=(value,))


def on(model: str, *tolerated: Taint) -> NodeRules:
    tolerations = tuple(Toleration(key=taint.key) for taint in tolerated)
    return NodeRules(selector=(is_in(PRODUCT_LABEL, model),), tolerations=tolerations)


def whole(gpus: int, where: NodeRules | None = None) -> Needs:
    asked = GpuRequest(count=gpus) if gpus else None
    return Needs(requests=_requests(8 * max(gpus, 1)), gpus=asked, node_rules=where)


def fraction(milli: int, where: NodeRules) -> Needs:
    return Needs(requests=_requests(2), gpus=GpuRequest(count=1, milli=milli), node_rules=where)


def hami_share(memory_mib: int, cores: int, where: NodeRules) -> Needs:
    share = ContainerGpus(count=1, memory_mib=memory_mib, cores=cores)
    asked = GpuRequest(count=1, dialect="hami", containers=(share,))
    return Needs(requests=_requests(2), gpus=asked, node_rules=where)


def mig_slice(profile: str) -> Needs:
    asked = Slice(resource=MIG_PREFIX + profile, count=1)
    return Needs(requests=_requests(2) | {asked.resource: 1}, slices=(asked,))


def gang(job: str, size: int, created_ms: int) -> PodGroup:
    namespace, _, name = job.partition("/")
    return PodGroup(
        namespace=namespace,
        name=name,
        uid=f"uid-{name}",
        source=KAI,
        created_ms=created_ms,
        min_member=size,
    )


def pods(
    job: str, replicas: int, needs: Needs, created_ms: int, *, as_gang: bool = False
) -> list[Pod]:
    """Each team has a namespace and a queue of the same name."""
    namespace, _, app = job.partition("/")
    group = Reference(collection=KAI, name=app) if as_gang else None
    return [
        Pod(
            namespace=namespace,
            name=f"{app}-{index}",
            uid=f"uid-{app}-{index}",
            created_ms=created_ms,
            labels={"app": app},
            scheduler_name="headrace",
            membership=Membership(group=group, wishes=Wishes(queue=namespace)),
            needs=needs,
        )
        for index in range(replicas)
    ]


def replacement(pod: Pod, created_ms: int) -> Pod:
    return pod.model_copy(update={"uid": f"{pod.uid}-again", "created_ms": created_ms})


def _requests(cores: int) -> dict[str, int]:
    return {"cpu": cores * 1000, "memory": cores * 4 * _GIB}


_GB200S = ["gb200-1", "gb200-2"]
_A100S, _H100S, _A10S, _T4S = on("A100"), on("H100"), on("A10"), on("T4", SERVING_ONLY)
