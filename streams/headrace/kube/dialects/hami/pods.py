"""What containers ask of HAMi, and what it gave them. A bare count asks for whole cards."""

from headrace.kube.dialects.asks import Asker, Asks
from headrace.kube.dialects.hami import names
from headrace.kube.dialects.hami.codec import decode_allocation
from headrace.kube.dialects.nvidia.names import GPU_RESOURCE
from headrace.kube.dialects.texts import Annotations, annotation
from headrace.kube.objects.validation import Findings
from headrace_schemas.devices import MAX_CARD_FIGURE, WHOLE_CARD_CORES, ContainerGpus, Portion

_ALL_MEMORY_PERCENT = 100
# What the suffixes M and Mi multiply by. No card comes near that many MiB.
_SUFFIX_FACTORS = (10**6, 2**20)


def read_asks(containers: list[Asker], findings: Findings) -> Asks:
    return [(each, gpus) for each in containers if (gpus := _ask(each, findings))]


def _ask(container: Asker, findings: Findings) -> ContainerGpus | None:
    count = container.amount(GPU_RESOURCE)
    if not count:
        share = next(filter(container.amount, names.SHARE_RESOURCES), None)
        if share is None:
            return None
        findings.note_unsupported(
            f"{container.field(share)} is set, but {GPU_RESOURCE} is not, "
            f"so the container would get no GPU: add {GPU_RESOURCE}: 1"
        )
    # To HAMi a zero is as good as nothing, except for cores.
    memory_mib = container.amount(names.MEMORY_RESOURCE) or None
    percent = container.amount(names.MEMORY_PERCENT_RESOURCE)
    if memory_mib or not percent or percent > _ALL_MEMORY_PERCENT:
        percent = _ALL_MEMORY_PERCENT
    cores = container.amount(names.CORES_RESOURCE)
    if cores is None:
        cores = WHOLE_CARD_CORES if not memory_mib and percent == _ALL_MEMORY_PERCENT else 0
    if memory_mib and _had_a_unit(memory_mib):
        findings.note_unsupported(
            f"{container.field(names.MEMORY_RESOURCE)} is {memory_mib:,} MiB, but it counts MiB "
            "and takes no unit: write 16384 for 16Gi"
        )
        memory_mib = None
    return ContainerGpus(
        count=container.cards(count or 1, GPU_RESOURCE, findings),
        memory_mib=memory_mib,
        memory_percent=percent,
        cores=min(cores, WHOLE_CARD_CORES),
        passing=container.passing,
    )


def _had_a_unit(memory_mib: int) -> bool:
    return memory_mib > MAX_CARD_FIGURE or any(memory_mib % each == 0 for each in _SUFFIX_FACTORS)


def read_portions(
    annotations: Annotations, asks: Asks, initialised: bool
) -> tuple[Portion, ...] | None:
    """Null unless the annotation gives each container as many cards as it asks for.

    A pod's author can write the annotation, so it says which cards, and the requests how much.
    """
    text = annotation(annotations, names.ALLOCATED_ANNOTATION)
    entries = [entry for entry in decode_allocation(text) if entry]
    served = list(enumerate(asks))
    if len(entries) < len(asks):
        # Schedulers before 2.9 ignore init containers.
        served = [(position, ask) for position, ask in served if not ask[0].init]
    if not entries or list(map(len, entries)) != [gpus.count for _, (_, gpus) in served]:
        return None
    return tuple(
        Portion(
            container=position,
            card_id=card.card_id,
            memory_mib=gpus.memory_mib,
            memory_percent=gpus.memory_percent % _ALL_MEMORY_PERCENT or None,
            cores=gpus.cores,
            passing=gpus.passing or None,
        )
        for (position, (_, gpus)), entry in zip(served, entries, strict=True)
        if not (gpus.passing and initialised)
        for card in entry
    )
