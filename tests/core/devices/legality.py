"""Whether a card can have a geometry, judged without the planner's code."""

from itertools import combinations, product

from tests.core.devices.gear import a_slice


def is_legal(node, index, geometry):
    if node.dialect == "nos-mps":
        taken = sum(a_slice(name, 1).memory_mib * count for name, count in geometry.items())
        return taken + node.partitioning.reserved_mib <= node.cards[index].memory_mib
    profiles = {each.resource: each for each in node.partitioning.profiles}
    if any(count > profiles[name].max_count for name, count in geometry.items()):
        return False
    if sum(count for name, count in geometry.items() if profiles[name].media) > 1:
        return False
    choices = [combinations(profiles[name].starts, count) for name, count in geometry.items()]
    for choice in product(*choices):
        positions = [
            position
            for name, starts in zip(geometry, choice, strict=True)
            for start in starts
            for position in range(start, start + profiles[name].size)
        ]
        if len(positions) == len(set(positions)):
            return True
    return False
