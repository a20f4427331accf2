"""Nodes whose cards an agent shares, and pods that ask for a part."""

from headrace_schemas import Card, ContainerGpus, GpuRequest, Needs
from tests.core.fold.stories import node, pod


def shared(name, dialect, cards=2):
    card = {"memory_mib": 16_384, "cores": 100, "slots": 10 if dialect == "hami" else None}
    own = tuple(Card(id=f"{name}-{index}", **card) for index in range(cards))
    return node(name).model_copy(update={"dialect": dialect, "cards": own})


def share(name, dialect, memory_mib=4096, cores=25):
    ask = ContainerGpus(count=1, memory_mib=memory_mib, cores=cores)
    return pod(name, needs=Needs(gpus=GpuRequest(count=1, dialect=dialect, containers=(ask,))))
