"""The made-up cluster: its nodes, of every GPU dialect, and its teams' queues."""

from itertools import cycle, islice
from typing import Any, Literal

from headrace.simulation.objects import gpu_queue
from headrace_schemas.devices import WHOLE_CARD_CORES, Card, MigProfile, Partitioning
from headrace_schemas.objects import Node
from headrace_schemas.queues import Queue

Family = Literal["whole", "hami", "tke", "nos-mig", "nos-mps"]

FAMILY_LABEL = "example.com/gpu-family"
TEAMS = ("research", "vision", "speech", "serving")
GIB = 2**30
TKE_CORES = "tencent.com/vcuda-core"
TKE_MEMORY = "tencent.com/vcuda-memory"
TKE_BLOCK_MIB = 256
CARD_MIB = 40_960
# An A100's profiles: the part of the card that each costs, its size, starts and greatest count.
MIG_PROFILES = {
    "nvidia.com/mig-1g.5gb": (143, 1, (0, 1, 2, 3, 4, 5, 6), 7),
    "nvidia.com/mig-2g.10gb": (286, 2, (0, 2, 4), 3),
    "nvidia.com/mig-3g.20gb": (429, 4, (0, 4), 2),
    "nvidia.com/mig-7g.40gb": (1000, 8, (0,), 1),
}

# The first five have one of each, so that even a small cluster has them all.
_PATTERN: tuple[Family, ...] = ("whole", "hami", "tke", "nos-mig", "nos-mps", *("whole",) * 5)
_CARDS: dict[Family, int] = {"whole": 8, "hami": 4, "tke": 4, "nos-mig": 2, "nos-mps": 2}
_MPS_SERVER_MIB = 1024
_HAMI_SLOTS = 10


def make_nodes(count: int) -> list[Node]:
    families = islice(cycle(_PATTERN), count)
    return [_node(f"{family}-{number:04}", family) for number, family in enumerate(families)]


def make_queues(gpu_milli: int) -> list[Queue]:
    """Two departments of two teams. Each team has an equal quota, and may borrow up to half."""
    quota = gpu_milli // len(TEAMS)
    departments = {"science": TEAMS[:2], "product": TEAMS[2:]}
    return [
        queue
        for department, teams in departments.items()
        for queue in (
            gpu_queue(department, quota * len(teams)),
            *(gpu_queue(team, quota, department, gpu_milli // 2) for team in teams),
        )
    ]


def _node(name: str, family: Family) -> Node:
    count = _CARDS[family]
    allocatable = {"cpu": 128_000, "memory": 1024 * GIB, "pods": 110}
    card: dict[str, Any] = {"model": "A100", "memory_mib": CARD_MIB}
    fields: dict[str, Any] = {} if family == "whole" else {"dialect": family}
    match family:
        case "hami":
            card |= {"cores": WHOLE_CARD_CORES, "slots": _HAMI_SLOTS, "numa": 0}
        case "tke":
            card |= {"cores": WHOLE_CARD_CORES}
            allocatable[TKE_CORES] = count * WHOLE_CARD_CORES
            allocatable[TKE_MEMORY] = count * CARD_MIB // TKE_BLOCK_MIB
        case "nos-mig":
            card |= {"slices": ()}
            profiles = tuple(
                MigProfile(resource=resource, size=size, starts=starts, max_count=most)
                for resource, (_, size, starts, most) in MIG_PROFILES.items()
            )
            fields["partitioning"] = Partitioning(profiles=profiles)
            fields["slice_milli"] = {name: milli for name, (milli, *_) in MIG_PROFILES.items()}
        case "nos-mps":
            card |= {"slices": ()}
            fields["partitioning"] = Partitioning(reserved_mib=_MPS_SERVER_MIB)
    return Node(
        name=name,
        uid=f"uid-{name}",
        labels={FAMILY_LABEL: family, "kubernetes.io/hostname": name},
        allocatable=allocatable,
        cards=tuple(
            Card(id=f"GPU-{name}-{index}" if family == "hami" else None, **card)
            for index in range(count)
        ),
        **fields,
    )
