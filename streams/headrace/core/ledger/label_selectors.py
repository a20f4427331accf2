"""Label selectors and tolerations, judged for one object at a time."""

import re
from collections.abc import Iterable, Mapping

from headrace_schemas.rules import NodeSelector, Requirement, Selector, Taint, Toleration

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


def holds(requirement: Requirement, value: str | None) -> bool:
    """Judge a requirement against its label's value, which is None if the label is absent."""
    match requirement.operator:
        case "In":
            return value in requirement.values
        case "NotIn":
            return value not in requirement.values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
    if value is None or len(requirement.values) != 1:
        return False
    bound = requirement.values[0]
    if not (_INTEGER.fullmatch(value) and _INTEGER.fullmatch(bound)):
        return False
    return int(value) > int(bound) if requirement.operator == "Gt" else int(value) < int(bound)


def matches(selector: Selector | None, labels: Mapping[str, str]) -> bool:
    if selector is None:
        return False
    return all(holds(requirement, labels.get(requirement.key)) for requirement in selector)


def reaches(selector: NodeSelector | None, labels: Mapping[str, str]) -> bool:
    """Whether a volume's selector, which speaks of labels alone, allows a node."""
    return selector is None or any(matches(term.labels, labels) for term in selector)


def selects_node(selector: NodeSelector | None, name: str, labels: Mapping[str, str]) -> bool:
    return selector is None or any(
        matches(term.labels, labels) and all(holds(each, name) for each in term.fields)
        for term in selector
    )


def tolerates(tolerations: Iterable[Toleration], taint: Taint) -> bool:
    return any(
        toleration.key in (None, taint.key)
        and toleration.value in (None, taint.value)
        and toleration.effect in (None, taint.effect)
        for toleration in tolerations
    )
