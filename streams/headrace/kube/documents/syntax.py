"""What the JSON and YAML parsers share."""

from typing import NamedTuple

from headrace.errors import HeadraceError
from headrace.kube.objects.validation import quote

MAX_NESTING = 100


class Document(NamedTuple):
    line: int
    value: object


def too_deep(file: str, line: int) -> HeadraceError:
    return HeadraceError(
        f"{file}, line {line}: nested deeper than the limit of {MAX_NESTING} levels",
        "Check that it is the right file.",
    )


def repeated_key(file: str, line: int, key: str) -> HeadraceError:
    return HeadraceError(
        f"{file}, line {line}: the key {quote(key)} appears twice in one mapping",
        "Remove one or, if a new object starts here, put a line of --- before it.",
    )
