"""Who has which of a node's DRA devices, for the tables, `plan`, `explain` and the dashboard."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from headrace.core.ledger.dra.allocator import Allocator
from headrace.core.ledger.dra.claims import held_by, same_devices
from headrace.core.ledger.dra.inventory import named_by
from headrace.core.ledger.dra.pools import PoolDevice
from headrace.core.ledger.nodes import NodeState
from headrace.core.ledger.pods import PodState
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.dra import AllocatedDevice, Allocation
from headrace_schemas.rows import CardRow, DeviceCount


class Use(NamedTuple):
    """One claim's allocation of one device."""

    claim: str
    device: PoolDevice
    gpu_milli: int
    pods: tuple[PodState, ...]
    """Those that stay come first. None has a claim that only its status holds."""
    is_promised: bool
    """Only nominated pods have it."""


class DraCard(NamedTuple):
    number: int
    """After those of any device plugin."""
    device: PoolDevice
    milli: int
    is_cordoned: bool
    uses: list[Use]


def dra_cards(node: NodeState) -> list[DraCard]:
    """Its own GPUs."""
    if node.published is None:
        return []
    reach, uses = _allocator(node).inventory.reach(node.name), list(_uses(node))
    return [
        DraCard(
            index,
            device,
            milli,
            reach.is_cordoned(device),
            [
                use
                for use in uses
                if (use.device.pool, use.device.card) == (device.pool, device.card)
            ],
        )
        for index, (device, milli) in enumerate(reach.cards, len(node.cards))
        if device.node
    ]


def card_rows(node: NodeState) -> Iterator[CardRow]:
    for index, device, milli, is_cordoned, uses in dra_cards(node):
        gpu, uses = device.object.gpu, [each for each in uses if not each.is_promised]
        assert gpu is not None
        by_claim: dict[str, tuple[str, ...]] = {}
        for each in uses:
            by_claim[each.claim] = *by_claim.get(each.claim, ()), each.device.object.name
        yield CardRow(
            index=index,
            id=gpu.card,
            model=gpu.model,
            memory_mib=gpu.memory_mib if gpu.milli == WHOLE_CARD_MILLI else None,
            fault="cordoned" if is_cordoned else None,
            milli=milli if milli < WHOLE_CARD_MILLI else None,
            used_milli=min(sum(each.gpu_milli for each in uses), milli) * WHOLE_CARD_MILLI // milli,
            device=device.object.name,
            claims=by_claim,
            pods=tuple(
                sorted({pod.key for each in uses for pod in each.pods if not pod.nominated})
            ),
        )


def other_devices(node: NodeState) -> tuple[DeviceCount, ...] | None:
    """By driver, its own devices that are no GPUs."""
    if node.published is None:
        return None
    devices = _allocator(node).inventory.reach(node.name).devices
    counts = Counter(each.pool[0] for each in devices if each.node and not each.object.gpu)
    in_use = {each.device for each in _uses(node) if not each.is_promised}
    used = Counter(each.pool[0] for each in in_use if not each.object.gpu)
    rows = (DeviceCount(driver=d, count=n, used=used[d]) for d, n in sorted(counts.items()))
    return tuple(rows) or None


def cordon_problem(node: NodeState) -> str | None:
    if not (node.published and node.object and node.object.cordoned_gpus):
        return None
    reach = _allocator(node).inventory.reach(node.name)
    strays = (name for name in node.object.cordoned_gpus if not named_by(name, reach, node.object))
    stray = None if node.cards else next(strays, None)
    return stray and f'Its cordon names "{stray}", which is no index, UUID or name of its devices'


def claims_of(pod: PodState) -> dict[str, tuple[str, ...]] | None:
    """By the name of each of a placed pod's claims, those of its devices."""
    return {
        held.key.rpartition("/")[2]: tuple(each.device for each in held.allocation.devices)
        for held in pod.allocation.claims
    } or None


def spell_devices(claims: Iterable[Allocation]) -> str:
    return ", ".join(each.device for claim in claims for each in claim.devices) or "no devices"


def card_parts(
    node: NodeState, devices: list[AllocatedDevice]
) -> Iterator[tuple[int, PoolDevice, int]]:
    """For each of these that is on one of the node's own GPUs: its index, and the part of it."""
    indexes = {(each.device.pool, each.device.card): each.number for each in dra_cards(node)}
    for result in devices if indexes else ():
        device = _allocator(node).inventory.find(result)
        if device and (index := indexes.get((device.pool, device.card))) is not None:
            yield index, device, device.gpu_milli(result.consumed)


def _uses(node: NodeState) -> Iterator[Use]:
    inventory, claims = _allocator(node).inventory, _allocator(node).claims
    pools = {each.pool for each in inventory.reach(node.name).devices if each.node}
    for key in sorted({key for pool in pools for key in claims.in_pool(pool)}):
        holders = sorted(
            claims.by_key[key].holders.values(), key=lambda p: (p.nominated, p.leaving, p.key)
        )
        for booking in claims.by_key[key].bookings:
            allocation = booking.allocation
            pods = tuple(p for p in holders if same_devices(allocation, held_by(p, key).allocation))
            for result in allocation.devices:
                device = None if result.admin_access else inventory.find(result)
                if device and device.node == node.name:
                    milli = device.gpu_milli(result.consumed)
                    yield Use(key, device, milli, pods, booking.stages == ("nominated",))


def _allocator(node: NodeState) -> Allocator:
    assert isinstance(node.dra, Allocator)
    return node.dra
