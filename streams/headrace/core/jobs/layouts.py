"""A group's subgroups and topology rules, as a tree of parts."""

from collections.abc import Sequence

from headrace.core.catalog import Catalog
from headrace.core.jobs.spec import Confinement, Part
from headrace_schemas.groups import Subgroup, TopologyRule

MAX_SUBGROUP_DEPTH = 16


class LayoutError(Exception):
    """The job cannot be laid out as it asks."""


def lay_out(
    catalog: Catalog, minimum: int, subgroups: Sequence[Subgroup], rule: TopologyRule | None
) -> Part:
    if not subgroups:
        return Part("", max(minimum, 1), _confinement(catalog, rule))

    def children(parent: str | None, depth: int) -> tuple[Part, ...]:
        found = sorted((each for each in subgroups if each.parent == parent), key=lambda s: s.name)
        if found and depth > MAX_SUBGROUP_DEPTH:
            raise LayoutError(f"its subgroups nest deeper than the limit of {MAX_SUBGROUP_DEPTH}")
        return tuple(
            Part(
                each.name,
                each.min_member,
                _confinement(catalog, each.topology),
                children(each.name, depth + 1),
            )
            for each in found
        )

    return Part("", max(minimum, 1), _confinement(catalog, rule), children(None, 1))


def _confinement(catalog: Catalog, rule: TopologyRule | None) -> Confinement | None:
    if rule is None:
        return None
    topology = catalog.topologies.get(rule.topology)
    if topology is None:
        raise LayoutError(f'Topology "{rule.topology}" does not exist')

    def depth(level: str | None) -> int:
        if level is not None and level not in topology.levels:
            raise LayoutError(f'Topology "{topology.name}" has no level {level}')
        return 0 if level is None else topology.levels.index(level) + 1

    required, preferred = depth(rule.required), depth(rule.preferred)
    if not (required or preferred):
        return None
    return Confinement(topology.levels, required, max(required, preferred))
