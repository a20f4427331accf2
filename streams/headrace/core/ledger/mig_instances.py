"""Cards whose device plugin makes a MIG instance for each container, where the scheduler says.

HAMi's plugin makes all of a pod's instances when the pod is admitted, and keeps them until it ends.
So an init container frees nothing by ending, but a later container can be given its instance.
"""

from collections.abc import Iterable, Iterator, Sequence

from headrace_schemas.devices import (
    WHOLE_CARD_MILLI,
    Card,
    ContainerGpus,
    InstanceProfile,
    MigInstance,
    Portion,
)

# HAMi places these from the top, which leaves the low positions to the profiles that need them.
_FROM_THE_TOP = ("1g.", "3g.")


def instance_users(containers: Sequence[ContainerGpus], cards: Sequence[Card]) -> list[list[int]]:
    """For each instance that a pod needs, the positions of the containers that use it in turn."""
    order = list(range(len(containers))) if cards else []
    if any(ask.passing for ask in containers):
        order.sort(key=lambda at: -max(memory_needed([containers[at]], card) for card in cards))
    instances: list[list[int]] = []
    for position in order:
        reusable = [
            users
            for users in instances
            if all(containers[min(position, other)].passing for other in users)
        ]
        count = containers[position].count
        for users in reusable[:count]:
            users.append(position)
        instances += ([position] for _ in range(count - len(reusable)))
    return instances


def memory_needed(asks: Iterable[ContainerGpus], card: Card) -> int:
    """Even the instance that is the whole GPU has a little less memory than the card."""
    card_mib = card.memory_mib or 0
    whole = (each.memory_mib for each in card.profiles or () if each.milli == WHOLE_CARD_MILLI)
    most = max(whole, default=card_mib)
    return max(ask.memory_mib or min(card_mib * ask.memory_percent // 100, most) for ask in asks)


def profiles_for(asks: Iterable[ContainerGpus], card: Card) -> list[InstanceProfile]:
    """Those with enough memory, the smallest first. As in HAMi, cores play no part."""
    needed = memory_needed(asks, card)
    return [each for each in card.profiles or () if each.memory_mib >= needed]


def free_instances(profile: InstanceProfile, taken: set[int]) -> Iterator[MigInstance]:
    """In HAMi's order of preference."""
    for start in sorted(profile.starts, reverse=profile.name.startswith(_FROM_THE_TOP)):
        if taken.isdisjoint(range(start, start + profile.size)):
            yield MigInstance(profile=profile.name, start=start, size=profile.size)


def profile_of(instance: MigInstance | None, card: Card) -> InstanceProfile | None:
    profiles = card.profiles or ()
    return next((each for each in profiles if instance and each.name == instance.profile), None)


def can_deliver(share: Portion, cards: Sequence[Card]) -> bool:
    """Whether its card still takes new pods, and still in the way that the share was chosen."""
    if share.card is None or share.card >= len(cards) or (card := cards[share.card]).fault:
        return False
    if share.instance and (profile := profile_of(share.instance, card)):
        return share.instance in free_instances(profile, set())
    return not (share.instance or card.profiles)
