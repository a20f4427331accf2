"""No node, card or slice is overbooked, and every geometry is legal, by sums of the tests' own."""

from collections import Counter

from tests.core.devices.legality import is_legal


def assert_fits(node, pod, pods):
    """`pods` are those that have room on the node at one time, with `pod` among them."""
    rules = pod.needs.node_rules
    assert not node.cordoned, f"{pod.key} is on a cordoned node"
    assert all(taint.effect != "NoSchedule" for taint in node.taints), f"{pod.key} ignores a taint"
    assert all(
        node.labels.get(each.key) in each.values for each in (rules.selector if rules else ())
    )
    assert len(pods) <= node.allocatable["pods"], f"{pod.key} overbooks pod slots"
    cpu = sum(each.needs.requests.get("cpu", 0) for each in pods)
    assert cpu <= node.allocatable["cpu"], f"{pod.key} overbooks CPU"
    if pod.needs.host_ports:
        assert sum(bool(each.needs.host_ports) for each in pods) == 1, f"{pod.key} shares a port"
    if pod.needs.gpus:
        _assert_request_is_met(node, pod)
        (_assert_shares_fit if node.dialect in ("hami", "tke") else _assert_cards_fit)(
            node, pod, pods
        )
    # A nominated pod's slices may have yet to be made.
    if not (pod.nominated and node.partitioning):
        needing = [each for each in pods if not (each.nominated and node.partitioning)]
        _assert_slices_fit(node.allocatable, pod, needing)


def assert_partition_is_legal(node, step, pods):
    present, made = [{s.resource: s.count for s in card.slices} for card in node.cards], Counter()
    assert list(step.cards) != present, "it changes nothing"
    for index, (card, geometry) in enumerate(zip(node.cards, step.cards, strict=True)):
        assert is_legal(node, index, geometry), f"{geometry} is illegal"
        assert all(geometry.get(each.resource, 0) >= each.used for each in card.slices)
        made.update(geometry)
    staying = [pod for pod in pods if not pod.leaving]
    for pod in staying:
        if pod.nominated:
            _assert_slices_fit(made, pod, staying)


def _assert_request_is_met(node, pod):
    gpus = pod.needs.gpus
    assert gpus.dialect in (None, node.dialect)
    assert all(index < len(node.cards) for index in pod.cards), f"{pod.key} is on a missing card"
    assert gpus.containers or len(set(pod.cards)) == gpus.count
    for position, ask in enumerate(gpus.containers or ()):
        own = [each for each in pod.portions if each.container == position]
        assert len({(each.card, each.instance) for each in own}) == ask.count
        for each in own:
            if each.instance:
                assert each.memory_mib >= (ask.memory_mib or 1)
            else:
                assert each.cores == ask.cores
                assert ask.memory_mib in (None, each.memory_mib)
        if gpus.rules and gpus.rules.one_numa_node:
            assert len({node.cards[each.card].numa for each in own}) == 1


def _assert_cards_fit(node, pod, pods):
    size = node.cards[0].memory_mib or 1
    taken = Counter()
    for each in pods:
        for index in each.cards if (gpus := each.needs.gpus) else ():
            asked = gpus.memory_mib * 1000 if gpus.memory_mib else gpus.milli * size
            # Another scheduler's pod may ask for more than its card has.
            taken[index] += asked if each is pod else min(asked, 1000 * size)
    assert all(taken[index] <= 1000 * size for index in pod.cards), f"{pod.key} overbooks a card"
    # Pods may be on cards that the node has lost.
    assert taken.total() <= 1000 * size * len(node.cards), f"{pod.key} overbooks the node's GPUs"


def _assert_shares_fit(node, pod, pods):
    for index in pod.cards:
        card = node.cards[index]
        assert not card.fault, f"{pod.key} is on a faulty card"
        if card.profiles:
            _assert_instances_fit(card, index, pod, pods)
            continue
        loads = [_most_at_once(each.portions, index) for each in pods]
        slots, cores, mib = map(sum, zip(*loads, strict=True))
        assert slots <= (card.slots or slots), f"{pod.key} takes a slot too many"
        assert cores <= card.cores, f"{pod.key} overbooks cores"
        assert mib <= card.memory_mib, f"{pod.key} overbooks memory"


def _assert_instances_fit(card, index, pod, pods):
    def instances(holder):
        return {share.instance for share in holder.portions if share.card == index}

    held = [each for holder in pods for each in instances(holder)]
    assert None not in held, f"{pod.key} is beside an instance that could be anywhere"
    taken = Counter(each.start + offset for each in held for offset in range(each.size))
    legal = {(each.name, start, each.size) for each in card.profiles for start in each.starts}
    for each in instances(pod):
        assert (each.profile, each.start, each.size) in legal
        assert all(taken[each.start + offset] == 1 for offset in range(each.size)), pod.key


def _most_at_once(portions, index):
    lasting, most = (0, 0, 0), (0, 0, 0)
    for portion in sorted(portions, key=lambda portion: portion.container):
        if portion.card == index:
            now = lasting[0] + 1, lasting[1] + portion.cores, lasting[2] + portion.memory_mib
            most = tuple(map(max, most, now))
            lasting = lasting if portion.passing else now
    return most


def _assert_slices_fit(allocatable, pod, pods):
    for wanted in pod.needs.slices or ():
        taken = sum(each.needs.requests.get(wanted.resource, 0) for each in pods)
        assert taken <= allocatable.get(wanted.resource, 0), f"{pod.key} has no slice"
