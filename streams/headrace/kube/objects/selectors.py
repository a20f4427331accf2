"""Label selectors and node selectors."""

import re
from collections.abc import Collection, Iterable
from typing import cast, get_args

from pydantic import Field

from headrace.kube.objects.validation import Findings, Shape, StrictShape, quote
from headrace_schemas import NodeTerm, Requirement
from headrace_schemas.rules import NodeSelector, Operator, Selector

_LABEL_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")
_NODE_OPERATORS = get_args(Operator)
_FIELD_OPERATORS = ("In", "NotIn")
_NODE_NAME_FIELD = "metadata.name"
_DIGITS = re.compile(r"[0-9]{1,63}")
_MAX_COMPARABLE = 2**63 - 1


class Expression(Shape):
    key: str = Field(min_length=1)
    operator: str
    values: tuple[str, ...] = ()


class LabelSelector(Shape):
    match_labels: dict[str, str] = Field(default_factory=dict)
    match_expressions: tuple[Expression, ...] = ()


class _StrictExpression(Expression, StrictShape):
    pass


class StrictSelector(LabelSelector, StrictShape):
    match_expressions: tuple[_StrictExpression, ...] = ()


class SelectorTerm(Shape):
    match_expressions: tuple[Expression, ...] = ()
    match_fields: tuple[Expression, ...] = ()


class SelectorTerms(Shape):
    node_selector_terms: tuple[SelectorTerm, ...] = ()


def canonical(requirements: Iterable[Requirement]) -> Selector:
    """Order and repetition mean nothing in a selector, so equal ones are made to look equal."""
    unique = {(each.key, each.operator, each.values): each for each in requirements}
    return tuple(unique[identity] for identity in sorted(unique))


def equalities(labels: dict[str, str]) -> Selector:
    return tuple(
        Requirement(key=key, operator="In", values=(value,))
        for key, value in sorted(labels.items())
    )


def label_selector(raw: LabelSelector | None, path: str, findings: Findings) -> Selector | None:
    if raw is None:
        return None
    expressions = _requirements(
        raw.match_expressions, _LABEL_OPERATORS, f"{path}.matchExpressions", findings
    )
    return canonical(equalities(raw.match_labels) + expressions)


def node_selector(raw: SelectorTerms, path: str, findings: Findings) -> NodeSelector:
    terms = (
        node_term(term, f"{path}.nodeSelectorTerms[{index}]", findings)
        for index, term in enumerate(raw.node_selector_terms)
    )
    return tuple(term for term in terms if term is not None)


def node_term(raw: SelectorTerm, path: str, findings: Findings) -> NodeTerm | None:
    """Return the term, or None if it can match no node."""
    labels = _requirements(
        raw.match_expressions, _NODE_OPERATORS, f"{path}.matchExpressions", findings
    )
    fields = _requirements(raw.match_fields, _FIELD_OPERATORS, f"{path}.matchFields", findings)
    for index, field in enumerate(raw.match_fields):
        if field.key != _NODE_NAME_FIELD:
            findings.note_malformed(
                f"{path}.matchFields[{index}].key is {quote(field.key)}, "
                f"but should be {_NODE_NAME_FIELD}"
            )
            return None
    if not (labels or fields) or any(map(_compares_with_no_number, labels)):
        return None
    return NodeTerm(labels=canonical(labels), fields=canonical(fields))


def note_unknown_operator(
    operator: str, known: Collection[str], path: str, findings: Findings
) -> None:
    """A newer server may have more operators, but none that differs from ours only in case."""
    stated = f"{path}.operator is {quote(operator)}"
    if operator.lower() in ("", *map(str.lower, known)):
        findings.note_malformed(f"{stated}, but should be one of {', '.join(known)}")
    else:
        findings.note_unsupported(f"{stated}, and only {', '.join(known)} are supported")


def _requirements(
    expressions: tuple[Expression, ...], known: Collection[str], path: str, findings: Findings
) -> Selector:
    readable = []
    for index, raw in enumerate(expressions):
        if raw.operator not in known:
            note_unknown_operator(raw.operator, known, f"{path}[{index}]", findings)
        elif wanted := _values_wanted_instead(raw):
            findings.note_malformed(
                f"{path}[{index}].values has {len(raw.values)}, but {raw.operator} takes {wanted}"
            )
        else:
            operator = cast(Operator, raw.operator)
            values = tuple(sorted(set(raw.values)))
            readable.append(Requirement(key=raw.key, operator=operator, values=values))
    return tuple(readable)


def _values_wanted_instead(raw: Expression) -> str | None:
    if raw.operator in ("In", "NotIn"):
        return None if raw.values else "at least one value"
    if raw.operator in ("Gt", "Lt"):
        return None if len(raw.values) == 1 else "exactly one value"
    return "no values" if raw.values else None


def _compares_with_no_number(requirement: Requirement) -> bool:
    """The API server lets such a term through, and kube-scheduler then tries only the others."""
    if requirement.operator not in ("Gt", "Lt"):
        return False
    bound = requirement.values[0]
    return not _DIGITS.fullmatch(bound) or int(bound) > _MAX_COMPARABLE
