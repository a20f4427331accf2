"""The resource vector of nodes, pods, quotas and bills, keyed by resource and flavor."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

# The resources that fair shares divide: thousandths of a GPU, millicores and bytes.
RESOURCES = ("gpu", "cpu", "memory")
# Above any sum of amounts, so that no comparison needs a special case.
UNLIMITED = 1 << 100

Basic = tuple[int, int, int]
"""The amounts of `RESOURCES`."""

Key = TypeVar("Key")


class FlavorResource(NamedTuple):
    resource: str
    flavor: str = ""
    """The GPU's model."""


class Resources(NamedTuple):
    """Every cycle adds up the first three, so they have fields of their own."""

    gpu: int = 0
    """Of all models together."""
    cpu: int = 0
    memory: int = 0
    keyed: Mapping[FlavorResource, int] = {}
    """GPUs by model, and all other resources. It has no zeros, and is shared, so never changed."""

    def __hash__(self) -> int:
        return hash(self[:3])

    @classmethod
    def of(cls, gpu: int, by_name: Mapping[str, int]) -> "Resources":
        """From amounts under their Kubernetes names, which never include whole GPUs."""
        others = {FlavorResource(r): n for r, n in by_name.items() if n and r not in RESOURCES}
        return cls(gpu, by_name.get("cpu", 0), by_name.get("memory", 0), others)

    def with_gpus(self, milli: int, by_model: Iterable[tuple[str | None, int]] = ()) -> "Resources":
        """For a vector that has no GPUs by model yet. Those of an unknown model count in `gpu`."""
        keyed = dict(self.keyed)
        for model, amount in by_model:
            if model:
                tally(keyed, FlavorResource("gpu", model), amount)
        return Resources(milli, self.cpu, self.memory, keyed)

    @property
    def basic(self) -> Basic:
        return self[:3]

    @property
    def as_written(self) -> Basic:
        """Records and rows have -1 for unlimited."""
        gpu, cpu, memory = (-1 if amount == UNLIMITED else amount for amount in self.basic)
        return gpu, cpu, memory

    @property
    def gpus_by_model(self) -> dict[str, int]:
        return {key.flavor: amount for key, amount in sorted(self.keyed.items()) if key.flavor}


NOTHING = Resources()

# Skips the constructor's Python frame, which would cost as much as the sum.
_new = tuple.__new__


def plus(a: Resources, b: Resources, times: int = 1) -> Resources:
    # A job of one pod then shares that pod's vector, which saves both time and memory.
    if a is NOTHING and times == 1:
        return b
    if a is b and times == -1:
        return NOTHING
    (gpu, cpu, memory, keyed), (more_gpu, more_cpu, more_memory, more) = a, b
    if more:
        keyed = {**keyed}
        for key, amount in more.items():
            tally(keyed, key, times * amount)
    sums = gpu + times * more_gpu, cpu + times * more_cpu, memory + times * more_memory, keyed
    return _new(Resources, sums)


def total(parts: Iterable[Resources]) -> Resources:
    gpu = cpu = memory = 0
    keyed: dict[FlavorResource, int] = {}
    for more_gpu, more_cpu, more_memory, more in parts:
        gpu, cpu, memory = gpu + more_gpu, cpu + more_cpu, memory + more_memory
        for key in more:
            keyed[key] = keyed.get(key, 0) + more[key]
    return _new(Resources, (gpu, cpu, memory, keyed))


def within(a: Resources, bound: Resources) -> bool:
    """As the three functions below, it goes by `RESOURCES` alone."""
    return a.gpu <= bound.gpu and a.cpu <= bound.cpu and a.memory <= bound.memory


def least(a: Resources, b: Resources) -> Resources:
    return resources_of(map(min, a.basic, b.basic))


def most(a: Resources, b: Resources) -> Resources:
    return resources_of(map(max, a.basic, b.basic))


def resources_of(basic: Iterable[int]) -> Resources:
    gpu, cpu, memory = basic
    return Resources(gpu, cpu, memory)


def tally(totals: dict[Key, int], key: Key, change: int) -> None:
    """Dropping zeros lets a charge and its refund leave no trace, and bounds the dict."""
    if total := totals.get(key, 0) + change:
        totals[key] = total
    else:
        totals.pop(key, None)
