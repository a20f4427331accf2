"""Nodes and cards that have been given more than they have."""

from collections.abc import Iterator

from headrace.history.audit.accounts import Host, Tenant
from headrace.history.audit.findings import Finding
from headrace.history.audit.footprints import GPU_MILLI, Measure

_UNITS = {
    "cpu": "millicores",
    "memory": "bytes of memory",
    GPU_MILLI: "thousandths of a GPU",
    "memory_mib": "MiB",
}


def overcommits(
    offset: int, host: Host, measures: dict[Measure, int], pod: str | None
) -> Iterator[Finding]:
    """One finding at most, for the first of the measures that is overdrawn."""
    # A card says more than the node's total does.
    found = sorted(host.excesses(measures), key=lambda excess: excess[0][0] is None)
    for (card, resource), capacity in found[:1]:
        used = host.used[card, resource]
        place = "the node" if card is None else f"card {card}"
        message = (
            f"{f'With {pod}, pods' if pod else 'Pods'} have {used:,} "
            f"{_UNITS.get(resource, resource)} of {place}, which has {capacity:,}"
        )
        figures = {"pod": pod, "card": card, "resource": resource, "used": used}
        yield Finding(offset, "Overcommit", host.name, message, {**figures, "capacity": capacity})


def untimely_slices(offset: int, host: Host, tenant: Tenant) -> Iterator[Finding]:
    """An agent that is cutting cards may destroy the very slice that the kubelet hands out."""
    partitioning = host.node.partitioning if host.node else None
    if tenant.needs.slices and partitioning and (host.partition or not partitioning.settled):
        message = f"{tenant.key} was bound to a slice while the node's cards were being cut anew"
        started = host.partition.since.offset if host.partition else None
        figures = {"pod": tenant.key, "partition_offset": started}
        yield Finding(offset, "SliceDuringPartition", host.name, message, figures)
