"""What containers ask of TKE's gpu-manager, and which cards they were given."""

from headrace.kube.dialects.asks import Asker, Asks
from headrace.kube.dialects.texts import Annotations, annotation, card_indexes
from headrace.kube.dialects.tke.names import (
    CORES_RESOURCE,
    INDEXES_ANNOTATION_PREFIX,
    MEMORY_RESOURCE,
    MEMORY_UNIT_MIB,
)
from headrace.kube.objects.validation import Findings
from headrace_schemas.devices import MAX_CARD_FIGURE, WHOLE_CARD_CORES, ContainerGpus, Portion


def read_asks(containers: list[Asker], findings: Findings) -> Asks:
    return [(each, gpus) for each in containers if (gpus := _ask(each, findings))]


def _ask(container: Asker, findings: Findings) -> ContainerGpus | None:
    cores = container.amount(CORES_RESOURCE) or 0
    memory_mib = (container.amount(MEMORY_RESOURCE) or 0) * MEMORY_UNIT_MIB
    if not (cores or memory_mib):
        return None
    if fault := _fault(container, cores, memory_mib):
        findings.note_unsupported(fault)
    if cores >= WHOLE_CARD_CORES:
        count = container.cards(cores // WHOLE_CARD_CORES, CORES_RESOURCE, findings)
        return ContainerGpus(count=count, passing=container.passing)
    known_mib = memory_mib if 0 < memory_mib <= MAX_CARD_FIGURE else None
    return ContainerGpus(count=1, memory_mib=known_mib, cores=cores, passing=container.passing)


def _fault(container: Asker, cores: int, memory_mib: int) -> str | None:
    """Say why the agent would fail the container, if it would."""
    field = container.field(CORES_RESOURCE if cores else MEMORY_RESOURCE)
    if container.init:
        return f"{field} is set, but gpu-manager does not serve init containers"
    if not cores:
        return f"{field} is set, but a share needs {CORES_RESOURCE} too"
    if cores > WHOLE_CARD_CORES and cores % WHOLE_CARD_CORES:
        return f"{field} is {cores}, but should be below 100 or a multiple of 100"
    if cores < WHOLE_CARD_CORES and not memory_mib:
        return f"{field} is {cores}, but a share needs {MEMORY_RESOURCE} too"
    if memory_mib > MAX_CARD_FIGURE:
        return (
            f"{container.field(MEMORY_RESOURCE)} is {memory_mib // MEMORY_UNIT_MIB:,}, but it "
            f"counts blocks of {MEMORY_UNIT_MIB} MiB and takes no unit: write 64 for 16Gi"
        )
    return None


def read_portions(annotations: Annotations, asks: Asks) -> tuple[Portion, ...] | None:
    portions = []
    for position, (container, gpus) in enumerate(asks):
        if not container.init:
            key = f"{INDEXES_ANNOTATION_PREFIX}{container.position}"
            portions += [
                Portion(container=position, card=card, memory_mib=gpus.memory_mib, cores=gpus.cores)
                for card in card_indexes(annotation(annotations, key), key, gpus.count)
            ]
    return tuple(portions) or None
