"""No card is overbooked and every geometry is legal, by sums of the test's own."""

from collections import Counter

from tests.core.devices.legality import is_legal


def check_cards(node, pod, pods):
    """`pods` are those that have room at one time, with `pod` among them."""
    for index in pod.cards:
        card, sharers = node.cards[index], [each for each in pods if index in each.cards]
        if node.dialect in ("hami", "tke"):
            loads = [_most_at_once(each.allocation.portions or (), index) for each in sharers]
            slots, cores, mib = map(sum, zip(*loads, strict=True))
            assert slots <= (card.slots or slots), f"{pod.key} takes a slot too many"
            assert cores <= card.cores, f"{pod.key} overbooks cores"
            assert mib <= card.memory_mib, f"{pod.key} overbooks memory"
            assert not card.fault, f"{pod.key} is on a faulty card"
        else:
            asked, size = [each.shape.needs.gpus for each in sharers], card.memory_mib or 1
            taken = sum(a.memory_mib * 1000 if a.memory_mib else a.milli * size for a in asked)
            assert taken <= 1000 * size, f"{pod.key} overbooks a card"
    _check_request_is_met(node, pod)


def check_slices(node, pod, pods):
    for wanted in pod.shape.slices:
        taken = sum(each.shape.needs.requests.get(wanted.resource, 0) for each in pods)
        assert taken <= node.allocatable.get(wanted.resource, 0), f"{pod.key} has no slice"


def check_partition(node, step):
    described, made = node.object, Counter()
    present = [{each.resource: each.count for each in card.slices} for card in described.cards]
    assert list(step.cards) != present, "an equal state was emitted"
    for index, (card, geometry) in enumerate(zip(described.cards, step.cards, strict=True)):
        assert is_legal(described, index, geometry), f"{geometry} is illegal"
        assert all(geometry.get(each.resource, 0) >= each.used for each in card.slices)
        made.update(geometry)
    for pod in node.pods.values():
        if pod.nominated and not pod.leaving:
            staying = [each for each in node.pods.values() if not each.leaving]
            check_slices(described.model_copy(update={"allocatable": made}), pod, staying)


def _most_at_once(portions, index):
    lasting, most = (0, 0, 0), (0, 0, 0)
    for portion in sorted(portions, key=lambda portion: portion.container):
        if portion.card == index:
            now = lasting[0] + 1, lasting[1] + portion.cores, lasting[2] + portion.memory_mib
            most = tuple(map(max, most, now))
            lasting = lasting if portion.passing else now
    return most


def _check_request_is_met(node, pod):
    gpus = pod.shape.needs.gpus
    assert gpus is None or gpus.dialect in (None, node.dialect)
    for position, ask in enumerate(gpus.containers or () if pod.allocation.portions else ()):
        own = [each for each in pod.allocation.portions if each.container == position]
        assert len({each.card for each in own}) == ask.count
        assert all(each.cores == ask.cores for each in own)
        assert all(each.memory_mib == ask.memory_mib for each in own if ask.memory_mib)
        if gpus.rules and gpus.rules.one_numa_node:
            assert len({node.cards[each.card].numa for each in own}) == 1
