"""Why the fold refused a group although nothing had happened since its decision's basis."""

from dataclasses import replace

from headrace.history.audit.accounts import Host
from headrace.history.audit.books import Books
from headrace.history.audit.findings import Finding
from headrace.history.audit.footprints import Measure, footprint
from headrace.history.audit.geometries import partition_faults
from headrace.history.audit.room import overcommits, untimely_slices
from headrace_schemas.decisions import Bind, Group, Partition


def faults_of_refused(books: Books, group: Group) -> list[Finding]:
    """The books are left as they were."""
    offset = books.now.offset
    faults: list[Finding] = []
    tried: list[tuple[Host, dict[Measure, int]]] = []
    for step in group.steps:
        if isinstance(step, Partition) and step.node in books.nodes:
            faults += partition_faults(books, books.host(step.node), step.cards)
        elif isinstance(step, Bind) and (tenant := books.find(step.pod, step.uid)):
            host = books.hosts.get(step.node) or Host(step.node)
            takes = footprint(tenant.needs, step, host.node).takes
            host.charge(takes, +1)
            tried.append((host, takes))
            faults += overcommits(offset, host, takes, tenant.key)
            faults += untimely_slices(offset, host, tenant)
    for host, takes in tried:
        host.charge(takes, -1)
    message = f"Its {group.action} group does not fit the very state that it was decided on"
    faults = faults or [Finding(offset, "RefusedGroup", group.job, message, {})]
    refusal = "the fold refused the group, so no command was sent"
    return [replace(each, message=f"{each.message}; {refusal}") for each in faults]
