"""Nodes of every dialect, and requests for their GPUs, as the informer would report them."""

from collections import Counter

from headrace.kube.device_plugins.mig_models import BUILT_IN_MODELS
from headrace_schemas import (
    Card,
    CardRules,
    ContainerGpus,
    GpuRequest,
    Needs,
    Node,
    Partitioning,
    Slice,
)

MIG, MPS = "nvidia.com/mig-", "nvidia.com/gpu-"
MPS_SERVER_MIB = 27
ROOM = {"cpu": 64_000, "pods": 110}


def gpu_node(name, cards, dialect=None, allocatable=None, **fields):
    room = ROOM | (allocatable or {})
    return Node(name=name, uid=name, allocatable=room, cards=cards, dialect=dialect, **fields)


def plain_node(name, count=1, mib=16_000, **fields):
    return gpu_node(name, (Card(memory_mib=mib),) * count, **fields)


def sliced_node(name, count=1, replicas=4, dialect="time-slicing", **fields):
    return gpu_node(name, (Card(milli=1000 // replicas),) * count * replicas, dialect, **fields)


def hami_card(card_id, mib=16_000, **fields):
    usual = {"model": "NVIDIA-T4", "cores": 100, "slots": 10, "numa": 0, "mode": "hami-core"}
    return Card(id=card_id, memory_mib=mib, **usual | fields)


def hami_node(name, count=1, mib=16_000, cards=None, **fields):
    cards = cards or [hami_card(f"{name}-{index}", mib) for index in range(count)]
    return gpu_node(name, tuple(cards), "hami", **fields)


def tke_node(name, count=1, mib=16_384, **fields):
    return gpu_node(name, (Card(memory_mib=mib, cores=100),) * count, "tke", **fields)


def mig_node(name, *cards, model="A100-40", settled=True, **fields):
    """Each card is a dict from profile to count, or to (count, used)."""
    known = BUILT_IN_MODELS[model]
    prices = {
        each.resource: 1000 * int(each.resource.removeprefix(MIG)[0]) // known.compute_slices
        for each in known.profiles
    }
    means = Partitioning(profiles=known.profiles, settled=settled)
    return _cut_node(name, "nos-mig", MIG, cards, 40_960, means, slice_milli=prices, **fields)


def mps_node(name, *cards, mib=32_768, **fields):
    means = Partitioning(reserved_mib=MPS_SERVER_MIB)
    return _cut_node(name, "nos-mps", MPS, cards, mib, means, **fields)


def _cut_node(name, dialect, prefix, geometries, mib, means, **fields):
    cards, made = [], Counter()
    for geometry in geometries:
        slices = tuple(
            a_slice(prefix + profile, *(count if isinstance(count, tuple) else (count,)))
            for profile, count in sorted(geometry.items())
        )
        made.update({each.resource: each.count for each in slices})
        cards.append(Card(memory_mib=mib, slices=slices))
    return gpu_node(name, tuple(cards), dialect, made, partitioning=means, **fields)


def a_slice(resource, count, used=0):
    mib = 1024 * int(resource.removeprefix(MPS)[:-2]) if resource.startswith(MPS) else None
    return Slice(resource=resource, count=count, used=used, memory_mib=mib)


def whole(count=1, **rules):
    return Needs(gpus=GpuRequest(count=count, rules=CardRules(**rules) if rules else None))


def fraction(milli=1000, mib=None, count=1):
    return Needs(gpus=GpuRequest(count=count, milli=milli, memory_mib=mib))


def placeholder():
    return Needs(gpus=GpuRequest(count=1, placeholder=True))


def ask(mib=None, cores=0, count=1, percent=100, passing=False):
    return ContainerGpus(
        count=count, memory_mib=mib, memory_percent=percent, cores=cores, passing=passing
    )


def shares(*containers, dialect="hami", **rules):
    count = sum(each.count for each in containers if not each.passing) or 1
    wanted = CardRules(**rules) if rules else None
    return Needs(gpus=GpuRequest(count=count, dialect=dialect, containers=containers, rules=wanted))


def slices(profile, count=1):
    resource = (MIG if "." in profile else MPS) + profile
    return Needs(requests={resource: count}, slices=(a_slice(resource, count),))


def profiles_of(geometry):
    return {name.removeprefix(MIG).removeprefix(MPS): count for name, count in geometry.items()}
