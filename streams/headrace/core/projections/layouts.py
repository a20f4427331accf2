"""A job's tree of subgroups, each with its minimum and its topology levels."""

from headrace.core.ledger.ledger import Catalog
from headrace.core.projections.jobs import Part, TopologyConstraint
from headrace_schemas.groups import Gang, PodGroup, Subgroup, TopologyRule

MAX_SUBGROUP_DEPTH = 16


class LayoutError(Exception):
    """The job cannot be laid out as it asks."""


def lay_out(
    catalog: Catalog, minimum: int, shape: PodGroup | Gang, rule: TopologyRule | None
) -> Part:
    confinement = _topology_constraint(catalog, rule)
    if not (subgroups := shape.subgroups):
        return Part("", max(minimum, 1), confinement)
    # Each of the job's pods asks. The entry holds the subgroups, so that their id is not reused.
    if id(subgroups) not in catalog.layouts:
        catalog.layouts[id(subgroups)] = subgroups, _parts(catalog, subgroups)
    # A job that needs none of its subgroups still starts with one.
    needed = None if shape.min_subgroups is None else max(shape.min_subgroups, 1)
    return Part("", max(minimum, 1), confinement, catalog.layouts[id(subgroups)][1], needed)


def _parts(catalog: Catalog, subgroups: tuple[Subgroup, ...]) -> tuple[Part, ...]:
    below: dict[str | None, list[Subgroup]] = {}
    for each in sorted(subgroups, key=lambda each: each.name):
        below.setdefault(each.parent, []).append(each)

    def children(parent: str | None, depth: int) -> tuple[Part, ...]:
        if parent in below and depth > MAX_SUBGROUP_DEPTH:
            raise LayoutError(f"its subgroups nest deeper than the limit of {MAX_SUBGROUP_DEPTH}")
        return tuple(
            Part(
                each.name,
                each.min_member,
                _topology_constraint(catalog, each.topology),
                children(each.name, depth + 1),
                each.min_subgroups,
            )
            for each in below.get(parent, ())
        )

    return children(None, 1)


def _topology_constraint(catalog: Catalog, rule: TopologyRule | None) -> TopologyConstraint | None:
    if rule is None:
        return None
    if rule.required and not rule.topology:
        return TopologyConstraint((rule.required,), 1, 1)
    topology = catalog.topologies.get(rule.topology)
    if topology is None:
        raise LayoutError(f'Topology "{rule.topology}" does not exist')

    def depth(level: str | None) -> int:
        level = (topology.aliases or {}).get(level or "", level)
        if level is not None and level not in topology.levels:
            raise LayoutError(f'Topology "{topology.name}" has no level {level}')
        return 0 if level is None else topology.levels.index(level) + 1

    required, preferred = depth(rule.required), depth(rule.preferred)
    if not (required or preferred):
        return None
    return TopologyConstraint(topology.levels, required, max(required, preferred))
