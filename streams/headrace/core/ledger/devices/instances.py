"""Each container's MIG instances in HAMi's MIG mode, chosen as HAMi's scheduler chooses them."""

from collections.abc import Iterator
from itertools import groupby, islice
from operator import itemgetter

from headrace.core.ledger.device_model import (
    Load,
    Misfit,
)
from headrace.core.ledger.devices.shares import (
    accepts,
    capacity_of,
    card_scores,
    hami_order,
    pick,
    share_of,
)
from headrace.core.ledger.mig_instances import (
    free_instances,
    instance_users,
    memory_needed,
)
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.resources import Shape
from headrace_schemas.devices import (
    InstanceProfile,
    MigInstance,
    Portion,
)
from headrace_schemas.events import Policy


def choose_instances(
    node: NodeState, shape: Shape, policy: Policy, view: View
) -> list[Portion] | Misfit:
    indexes = [index for index, card in enumerate(node.cards) if card.profiles]
    anywhere = _choose_among(node, indexes, shape, policy, view)
    several = any(ask.count > 1 for ask in shape.containers)
    if isinstance(anywhere, Misfit) or not (several and shape.card_rules.one_numa_node):
        return anywhere
    # Its containers may pass instances on, so the whole pod keeps to one NUMA node.
    for numa in sorted({node.cards[index].numa or 0 for index in indexes}):
        near = [index for index in indexes if (node.cards[index].numa or 0) == numa]
        if not isinstance(found := _choose_among(node, near, shape, policy, view), Misfit):
            return found
    return Misfit("GpuNuma")


def _choose_among(
    node: NodeState, indexes: list[int], shape: Shape, policy: Policy, view: View
) -> list[Portion] | Misfit:
    """A container's instances fill the best card before they take the next."""
    cards, rules, loads = node.cards, shape.card_rules, node.card_loads(view)
    taken = {index: node.taken_positions(index, view) for index in indexes}

    def options(index: int) -> Iterator[tuple[InstanceProfile, MigInstance]]:
        """The best free place of each profile that has one, the smallest profile first."""
        left = capacity_of(cards[index]).plus(loads[index], -1)
        for profile in cards[index].profiles or ():
            if min(left.plus(Load.of_instance(profile), -1)) >= 0:
                for instance in islice(free_instances(profile, taken[index]), 1):
                    yield profile, instance

    shares: list[Portion] = []
    wanted = instance_users(shape.containers, [card for card in cards if card.profiles])
    for first, instances in groupby(wanted, itemgetter(0)):
        ask, before = shape.containers[first], list(loads)
        order = hami_order(cards, card_scores(cards, before, ask, rules, policy), rules, policy)
        order = [index for index in order if index in taken]
        # A card must pass the tests of a share, but for that of memory.
        one = ask.model_copy(update={"count": 1, "memory_mib": 0})
        passed = [i for i in order if not isinstance(pick(cards, before, [i], one, rules), Misfit)]
        for users in instances:
            asks = [shape.containers[position] for position in users]
            needed = {index: memory_needed(asks, cards[index]) for index in order}
            fitting = (
                (i, p, at) for i in passed for p, at in options(i) if p.memory_mib >= needed[i]
            )
            if (best := next(fitting, None)) is None:
                usable = passed or [
                    i for i in order if accepts(rules, cards[i]) and not cards[i].fault
                ]
                room = {i: max((p.memory_mib for p, _ in options(i)), default=0) for i in usable}
                return _misfit(pick(cards, before, order, one, rules), needed, room)
            index, profile, instance = best
            loads[index] = loads[index].plus(Load.of_instance(profile))
            taken[index].update(range(instance.start, instance.start + instance.size))
            for position, user in zip(users, asks, strict=True):
                share = share_of(position, user, index, cards[index])
                shares.append(share.model_copy(update={"instance": instance}))
    return shares


def _misfit(as_share: list[int] | Misfit, needed: dict[int, int], room: dict[int, int]) -> Misfit:
    """A lack of room says more than the lack of cores or slots that comes with it."""
    if isinstance(as_share, Misfit) and (not room or any(needed[i] <= room[i] for i in room)):
        return as_share
    best = max(room, key=room.__getitem__)
    return Misfit("GpuMemory", "instance", needed[best], room[best])
