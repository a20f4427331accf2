"""Reading the text of annotations and labels, which nothing has validated."""

import re
from collections.abc import Mapping

from headrace.kube.objects.validation import MAX_OBJECT_BYTES, Raw, quote
from headrace_schemas.devices import MAX_CARDS_PER_NODE

Annotations = Mapping[str, object]

MAX_LABEL_CHARS = 63

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")
_SURROGATE = re.compile("[\ud800-\udfff]")


class GarbledError(ValueError):
    """Its message names the annotation, label or field, and says what is wrong with it."""


def annotations_of(raw: Raw) -> Annotations:
    """Uncopied and unchecked, since most objects have many and none that we read."""
    annotations = raw["metadata"].get("annotations")
    return annotations if isinstance(annotations, dict) else {}


def annotation(annotations: Annotations, key: str) -> str:
    """Return an annotation without the space around it. A missing one is empty."""
    value = annotations.get(key)
    if value is None:
        return ""
    if not isinstance(value, str):
        raise GarbledError(f"the annotation {key} should be a string: quote it")
    if len(value) > MAX_OBJECT_BYTES:
        raise GarbledError(
            f"the annotation {key} is over the limit of {MAX_OBJECT_BYTES // 1024} KiB"
        )
    if not value.isascii() and _SURROGATE.search(value):
        raise GarbledError(f"the annotation {key} should be valid Unicode")
    return value.strip()


def comma_list(text: str) -> list[str]:
    """Blank items are left out."""
    return [item for part in text.split(",") if (item := part.strip())]


def whole_number(text: str, subject: str, least: int, most: int) -> int:
    if not _WHOLE_NUMBER.fullmatch(text) or not least <= int(text) <= most:
        raise GarbledError(
            f"{subject} is {quote(text)}, but should be a whole number from {least} to {most:,}"
        )
    return int(text)


def card_indexes(text: str, subject: str, count: int) -> list[int]:
    """Read a comma list of exactly `count` different indexes."""
    indexes = [whole_number(item, subject, 0, MAX_CARDS_PER_NODE - 1) for item in comma_list(text)]
    if not len(indexes) == len(set(indexes)) == count:
        raise GarbledError(f"{subject} should list {count} different cards")
    return indexes
