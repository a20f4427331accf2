"""The kinds of job that the made-up teams submit."""

from dataclasses import dataclass
from typing import Any, Literal

from headrace_schemas.devices import (
    WHOLE_CARD_CORES,
    WHOLE_CARD_MILLI,
    ContainerGpus,
    GpuRequest,
    Slice,
)
from headrace_schemas.objects import Needs
from headrace_schemas.rules import NodeRules, Requirement
from testbed.workload.fleet import (
    CARD_MIB,
    FAMILY_LABEL,
    GIB,
    MIG_PROFILES,
    TKE_BLOCK_MIB,
    TKE_CORES,
    TKE_MEMORY,
    Family,
)


@dataclass(frozen=True, slots=True)
class JobKind:
    name: str
    weight: int
    """How often it is drawn, among those of its family."""
    gpu_milli: int
    """Of each pod."""
    needs: Needs
    pods: int = 1
    """More than one is a gang."""


def _needs(family: Family, requests: dict[str, int] | None = None, **fields: Any) -> Needs:
    on_family = Requirement(key=FAMILY_LABEL, operator="In", values=(family,))
    return Needs(
        requests={"cpu": 2000, "memory": 8 * GIB} | (requests or {}),
        node_rules=NodeRules(selector=(on_family,)),
        **fields,
    )


def _whole(name: str, weight: int, cards: int, pods: int = 1) -> JobKind:
    needs = _needs("whole", gpus=GpuRequest(count=cards))
    return JobKind(name, weight, cards * WHOLE_CARD_MILLI, needs, pods)


def _fraction(milli: int, weight: int) -> JobKind:
    needs = _needs("whole", gpus=GpuRequest(count=1, milli=milli))
    return JobKind("fraction", weight, milli, needs)


def _share(dialect: Literal["hami", "tke"], cores: int) -> JobKind:
    memory_mib = CARD_MIB * cores // WHOLE_CARD_CORES
    container = ContainerGpus(count=1, memory_mib=memory_mib, cores=cores)
    gpus = GpuRequest(count=1, dialect=dialect, containers=(container,))
    counted = {TKE_CORES: cores, TKE_MEMORY: memory_mib // TKE_BLOCK_MIB}
    needs = _needs(dialect, counted if dialect == "tke" else None, gpus=gpus)
    return JobKind(dialect, 1, WHOLE_CARD_MILLI * cores // WHOLE_CARD_CORES, needs)


def _mig(resource: str, weight: int) -> JobKind:
    needs = _needs("nos-mig", {resource: 1}, slices=(Slice(resource=resource, count=1),))
    return JobKind("mig", weight, MIG_PROFILES[resource][0], needs)


def _mps(memory_gb: int) -> JobKind:
    piece = Slice(resource=f"nvidia.com/gpu-{memory_gb}gb", count=1, memory_mib=memory_gb * 1024)
    needs = _needs("nos-mps", {piece.resource: 1}, slices=(piece,))
    return JobKind("mps", 1, WHOLE_CARD_MILLI * memory_gb * 1024 // CARD_MIB, needs)


MENU: dict[Family, tuple[JobKind, ...]] = {
    "whole": (
        JobKind("loader", 40, 0, _needs("whole")),
        _fraction(250, 20),
        _fraction(500, 10),
        _whole("trial", 20, 1),
        _whole("tune", 4, 2),
        _whole("train", 1, 4),
        _whole("pair", 3, 1, pods=2),
        _whole("ring", 1, 2, pods=4),
    ),
    "hami": (_share("hami", 20), _share("hami", 30), _share("hami", 50)),
    "tke": (_share("tke", 25), _share("tke", 50)),
    "nos-mig": (
        _mig("nvidia.com/mig-1g.5gb", 4),
        _mig("nvidia.com/mig-2g.10gb", 2),
        _mig("nvidia.com/mig-3g.20gb", 1),
    ),
    "nos-mps": (_mps(5), _mps(10), _mps(20)),
}
