"""Whether a node's cards can be cut as a partition says, and whether used slices survive it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from headrace.history.audit.accounts import Host
from headrace.history.audit.books import Books
from headrace.history.audit.findings import Finding, Kind
from headrace_schemas.commands import Command, PartitionNode
from headrace_schemas.devices import MAX_MIG_POSITIONS, Card, Geometry, MigProfile
from headrace_schemas.objects import Node

_Fault = tuple[Kind, str, Mapping[str, object]]


def partition_faults(books: Books, host: Host, wanted: Sequence[Geometry]) -> Iterator[Finding]:
    for kind, message, figures in _faults(host, wanted, books.slice_mib):
        yield Finding(books.now.offset, kind, host.name, message, figures)


def shows(node: Node, command: Command) -> bool:
    """Whether its agent has finished that partition."""
    settled = node.partitioning is not None and node.partitioning.settled
    present = tuple(map(_present, node.cards))
    return settled and isinstance(command, PartitionNode) and present == command.cards


def _faults(host: Host, wanted: Sequence[Geometry], slice_mib: dict[str, int]) -> Iterator[_Fault]:
    node = host.node
    if node is None or node.partitioning is None or len(wanted) != len(node.cards):
        count = len(node.cards) if node and node.partitioning else 0
        message = f"It cuts {len(wanted)} cards, and the node has {count} that can be cut"
        yield "IllegalPartition", message, {"cards": len(wanted), "capacity": count}
        return
    for index, (card, geometry) in enumerate(zip(node.cards, wanted, strict=True)):
        cut = {resource: count for resource, count in geometry.items() if count}
        if cut != _present(card) and (why := _impossibility(node, card, cut, slice_mib)):
            spelt = ", ".join(f"{count} {resource}" for resource, count in cut.items())
            yield "IllegalPartition", f"Card {index} cannot be {spelt}: {why}", {"card": index}
        for each in card.slices or ():
            if 0 <= (kept := cut.get(each.resource, 0)) < min(each.used, each.count):
                yield _dropped(index, each.resource, each.used, kept)
    # The agent's report lags, so the pods that are bound there count too.
    for resource, count in sum(map(Counter, map(_present, node.cards)), Counter[str]()).items():
        used = min(count, host.used.get((None, resource), 0))
        reported = sum(s.used for c in node.cards for s in c.slices or () if s.resource == resource)
        if reported <= (kept := sum(geometry.get(resource, 0) for geometry in wanted)) < used:
            yield _dropped(None, resource, used, kept)


def _dropped(card: int | None, resource: str, used: int, kept: int) -> _Fault:
    place = "the node" if card is None else f"card {card}"
    message = f"It leaves {kept} {resource} on {place}, where {used} are in use"
    figures = {"card": card, "resource": resource, "used": used, "kept": kept}
    return "UsedSliceDropped", message, figures


def _present(card: Card) -> Geometry:
    return {each.resource: each.count for each in card.slices or () if each.count}


def _impossibility(node: Node, card: Card, cut: Geometry, slice_mib: dict[str, int]) -> str | None:
    assert node.partitioning is not None
    if min(cut.values(), default=0) < 0:
        return "a count is negative"
    if node.dialect != "nos-mps":
        return _mig_impossibility(node.partitioning.profiles, cut)
    sizes = slice_mib | {s.resource: s.memory_mib or 0 for c in node.cards for s in c.slices or ()}
    needed = sum(sizes.get(resource, 0) * count for resource, count in cut.items())
    room = (card.memory_mib or 0) - node.partitioning.reserved_mib
    return f"that is {needed:,} MiB, and the MPS server leaves {room:,}" if needed > room else None


def _mig_impossibility(profiles: Sequence[MigProfile], cut: Geometry) -> str | None:
    by_resource = {profile.resource: profile for profile in profiles}
    instances: list[MigProfile] = []
    for resource, count in cut.items():
        if resource not in by_resource:
            return f"its model has no profile {resource}"
        if count > (most := min(by_resource[resource].max_count, MAX_MIG_POSITIONS)):
            return f"it can have {most} {resource} at most"
        instances += [by_resource[resource]] * count
    if sum(profile.media for profile in instances) > 1:
        return "only one instance can have the media engines"

    @cache
    def fits(placed: int, taken: int) -> bool:
        """Whether the instances after the first `placed` fit beside these positions, as bits."""
        if placed == len(instances):
            return True
        profile = instances[placed]
        spans = ((2**profile.size - 1) << start for start in profile.starts)
        return any(not span & taken and fits(placed + 1, span | taken) for span in spans)

    return None if fits(0, 0) else "the instances overlap however they are placed"
