"""GPUs: what nodes have, what pods ask for, and who has which part of which card."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from headrace_schemas.base import Amount, Model

WHOLE_CARD_MILLI = 1000
WHOLE_CARD_CORES = 100
MAX_CARDS_PER_NODE = 1024
MAX_GPU_CONTAINERS = 64
# 64 TiB, which keeps every product of card figures within 64 bits.
MAX_CARD_FIGURE = 1 << 26
MAX_PARTITIONED_CARDS = 64
MAX_MIG_PROFILES = 16
MAX_MIG_POSITIONS = 8

Figure = Annotated[int, Field(ge=0, le=MAX_CARD_FIGURE)]
Milli = Annotated[int, Field(ge=1, le=WHOLE_CARD_MILLI)]
Index = Annotated[int, Field(ge=0)]

# A dialect says how a node's device plugin hands out its GPUs. Without one, it is NVIDIA's plugin
# with whole cards. These plugins are told each container's cards, memory and cores:
ShareDialect = Literal["hami", "tke"]
# With these, the `Card`s are equal parts of a GPU:
ReplicaDialect = Literal["time-slicing", "nvidia-mps", "mig-single"]
# With these, cards are partitioned into slices on demand:
PartitionDialect = Literal["nos-mig", "nos-mps"]
Dialect = Literal[ShareDialect, ReplicaDialect, PartitionDialect]
SHARE_DIALECTS = get_args(ShareDialect)
REPLICA_DIALECTS = get_args(ReplicaDialect)
PARTITION_DIALECTS = get_args(PartitionDialect)

CardKey = Literal["binpack", "spread", "numa"]


class Slice(Model):
    """Devices of one size, among which the kubelet picks.

    They are MIG instances, MPS slices, renamed replicas, or another vendor's GPUs than NVIDIA's.
    """

    resource: str
    """Such as `nvidia.com/mig-1g.5gb`."""
    count: Figure
    used: Figure = 0
    """On a card, how many of them its agent last reported in use."""
    memory_mib: Figure | None = None
    """Of each. Set for MPS slices, which can be cut to any size, and only for those."""
    milli: Milli | None = None
    """The part of a GPU that each is. Set for other vendors' GPUs, where no node changes that."""
    several: bool | None = None
    """Some container of the pod asks for more than one replica."""


class MigInstance(Model):
    """It takes `size` of a card's positions, from `start` on."""

    profile: str
    start: Annotated[int, Field(ge=0, lt=MAX_MIG_POSITIONS)]
    size: Annotated[int, Field(ge=1, le=MAX_MIG_POSITIONS)]


class InstanceProfile(Model):
    """A kind of MIG instance that a device plugin makes when a container is given one."""

    name: str
    """Such as `1g.5gb`."""
    memory_mib: Figure
    cores: Figure
    """In percent, as the plugin rounds them: a full card's add up to over 100."""
    milli: Milli
    """Its part of the GPU's compute slices, which it costs a queue."""
    size: Annotated[int, Field(ge=1, le=MAX_MIG_POSITIONS)]
    starts: tuple[Annotated[int, Field(ge=0, lt=MAX_MIG_POSITIONS)], ...]


class Card(Model):
    """One GPU, or one of the equal parts that a node offers as if they were GPUs.

    Its index is its position among the node's cards.
    """

    id: str | None = None
    model: str | None = None
    memory_mib: Amount | None = None
    cores: Figure | None = None
    """In percent, where the agent divides compute. Above 100 if it is oversubscribed."""
    slots: Figure | None = None
    """How many containers may share it. Null is any number."""
    numa: int | None = None
    mode: str | None = None
    fault: str | None = None
    """Why it takes no new pods, such as `unhealthy`."""
    milli: Milli | None = None
    """For a replica or an instance, the part of a GPU that it costs a queue."""
    slices: tuple[Slice, ...] | None = None
    """Its present geometry, on a node with `partitioning`."""
    profiles: Annotated[tuple[InstanceProfile, ...], Field(max_length=MAX_MIG_PROFILES)] | None = (
        None
    )
    """In HAMi's MIG mode, the smallest first. Each share of it is then an instance of one."""


class UnhealthyDevices(Model):
    """Those in a node's capacity, but not in its allocatable."""

    gpus: Amount = 0
    """Of `nvidia.com/gpu`."""
    card: Card | None = None
    """What each of those is, if the node's `cards` leave them out."""
    dialect: Dialect | None = None
    """What the node's would be with them."""
    resources: dict[str, Amount] = Field(default_factory=dict)
    """Slices, and TKE's resources."""


class MigProfile(Model):
    """An instance takes `size` positions from one of its `starts`, and none may overlap."""

    resource: str
    size: Annotated[int, Field(ge=1, le=MAX_MIG_POSITIONS)]
    starts: tuple[Annotated[int, Field(ge=0, lt=MAX_MIG_POSITIONS)], ...]
    max_count: Annotated[int, Field(ge=1)]
    base: bool = True
    """Only these fill the room that nobody has asked for."""
    media: bool = False
    """It takes the media engines, as only one instance of a card can."""
    fixed: bool | None = None
    """The node's agent cannot make one. Those that are there can be used."""


class Partitioning(Model):
    """How a node's cards can be cut anew."""

    profiles: Annotated[tuple[MigProfile, ...], Field(max_length=MAX_MIG_PROFILES)] = ()
    """For MIG. With none, its model is unknown and its present instances stay as they are."""
    reserved_mib: Figure = 0
    """For MPS, what the server takes of each card."""
    settled: bool = True
    """False while its agent has not answered the last plan."""


class ContainerGpus(Model):
    """What one container asks of each of `count` different cards."""

    count: Annotated[int, Field(ge=1, le=MAX_CARDS_PER_NODE)]
    memory_mib: Figure | None = None
    memory_percent: Annotated[int, Field(ge=0, le=100)] = 100
    """Counts only if `memory_mib` is null."""
    cores: Annotated[int, Field(ge=0, le=WHOLE_CARD_CORES)] = WHOLE_CARD_CORES
    passing: bool = False
    """An init container that ends before the next one starts, unlike a sidecar."""


class CardRules(Model):
    """Which cards a pod accepts, and which it prefers."""

    models: tuple[str, ...] = ()
    """Parts of a model's name, in upper case. With none, any model will do."""
    barred_models: tuple[str, ...] = ()
    ids: tuple[str, ...] = ()
    barred_ids: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    one_numa_node: bool = False
    """For the cards of each container."""
    idle_only: bool = False
    node_order: Literal["binpack", "spread"] | None = None
    card_order: tuple[CardKey, ...] = ()
    weights_milli: tuple[Figure, Figure, Figure] | None = None
    """Of slots, cores and memory, in a card's score."""


class GpuRequest(Model):
    """`milli` thousandths of each of `count` different cards, unless the rest says otherwise."""

    count: Annotated[Amount, Field(ge=1)]
    milli: Milli = WHOLE_CARD_MILLI
    memory_mib: Annotated[int, Field(ge=1, le=MAX_CARD_FIGURE)] | None = None
    """A fraction by memory, in the place of `milli`. Only whole cards can be cut into fractions."""
    dialect: ShareDialect | None = None
    """Only such nodes understand it. `containers` then say what it needs."""
    containers: (
        Annotated[tuple[ContainerGpus, ...], Field(max_length=MAX_GPU_CONTAINERS)] | None
    ) = None
    """Those that ask for GPUs, init containers first. Null if a single one takes whole cards."""
    rules: CardRules | None = None
    placeholder: bool | None = None
    """It is a reservation pod, which keeps a card for the fractions on it and goes with them."""


class Portion(Model):
    """One container's part of one card."""

    container: Index = 0
    """Its position among the containers that ask for GPUs."""
    card: Index | None = None
    card_id: str | None = None
    """It wins over `card`. On cards without ids, fractions with the same one share a card."""
    memory_mib: Figure | None = None
    """Null is the whole card's, or `memory_percent` of it."""
    memory_percent: Annotated[int, Field(ge=0, le=100)] | None = None
    cores: Figure = 0
    passing: bool | None = None
    reservation: str | None = None
    """The GPU's UUID, or KAI-Scheduler's group: what ties a fraction to its reservation pod."""
    instance: MigInstance | None = None
    """On a card with `profiles`. The pod holds it until it ends, even for a `passing` container."""


Geometry = dict[str, int]
"""How many slices of each resource a card is cut into."""
