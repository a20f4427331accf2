"""Validation that keeps whatever is readable and says what is not."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from headrace_schemas.objects import AnyObject

MAX_OBJECT_BYTES = 256 * 1024
MAX_NAME_CHARS = 253
MAX_QUOTED_CHARS = 80
MAX_QUOTED_BITS = 256

Raw = dict[str, Any]
FieldPath = tuple[Any, ...]

_REMOVED = object()
_EXPECTATIONS = {
    "model_type": "should be a mapping",
    "dict_type": "should be a mapping",
    "tuple_type": "should be a list",
    "int_type": "should be a whole number, without quotes",
    "bool_type": "should be true or false, without quotes",
    "string_type": "should be a string",
    "string_unicode": "should be valid Unicode",
}

MAX_KEPT_RESOURCES = 64

_BASIC_RESOURCES = ("cpu", "memory", "ephemeral-storage", "pods")

ObjectT = TypeVar("ObjectT", bound=AnyObject)


class Shape(BaseModel):
    """The fields that we read of one part of a Kubernetes object."""

    # The length limit also makes pydantic refuse lone surrogates, which no record can hold.
    model_config = ConfigDict(
        alias_generator=to_camel, frozen=True, str_max_length=MAX_OBJECT_BYTES
    )


ShapeT = TypeVar("ShapeT", bound=Shape)


@dataclass(slots=True)
class Findings:
    """The first fault of each sort met in one object."""

    malformed: str | None = None
    unsupported: str | None = None

    def note_malformed(self, detail: str) -> None:
        self.malformed = self.malformed or detail

    def note_unsupported(self, detail: str) -> None:
        self.unsupported = self.unsupported or detail

    @property
    def any_fault(self) -> str | None:
        """For kinds other than pods, which have no way to tell the two sorts apart."""
        return self.malformed or self.unsupported


def salvage(shape: type[ShapeT], raw: Raw, findings: Findings) -> ShapeT:
    """Validate `raw`, leaving out the smallest parts that fail. `raw` is not changed.

    Raises `ValidationError` only if a part that the whole cannot do without is unreadable.
    """
    while True:
        try:
            valid: ShapeT = shape.__pydantic_validator__.validate_python(raw)
        except ValidationError as failure:
            repairs = dict(_repair(error, findings) for error in failure.errors(include_url=False))
            if () in repairs:
                raise
            raw = _repaired(raw, repairs.items())
        else:
            return valid


def _repair(error: ErrorDetails, findings: Findings) -> tuple[FieldPath, object]:
    """Return where to mend the object and what to put there."""
    path, value = error["loc"], error["input"]
    if error["type"] == "missing":
        findings.note_malformed(describe(error))
        return path[:-1], _REMOVED
    if path[-1:] == ("[key]",):
        findings.note_malformed(describe(error))
        return (*path[:-2], value), _REMOVED
    if value is None:
        # Kubernetes reads a null as the zero value of the field's type.
        return path, "" if error["type"] == "string_type" else _REMOVED
    findings.note_malformed(describe(error))
    return path, _REMOVED


def describe(error: ErrorDetails) -> str:
    """Name the field, and say what is wrong with it."""
    path = error["loc"]
    if error["type"] == "missing":
        return f"{spell_path(path)} is missing"
    if path[-1:] == ("[key]",):
        return f"a key of {spell_path(path[:-2])} {_complaint(error)}"
    return f"{spell_path(path) or 'it'} {_complaint(error)}"


def _complaint(error: ErrorDetails) -> str:
    value = error["input"]
    expectation = _EXPECTATIONS.get(error["type"]) or error["msg"]
    for preamble in ("Value error, ", "Input ", "String ", "Tuple ", "List ", "Dictionary "):
        expectation = expectation.removeprefix(preamble)
    if error["type"] == "string_type" and isinstance(value, int | float):
        expectation += ": quote it"
    if error["loc"][-1:] == ("annotations",):
        # Whatever stands there may be an annotation that is none of our business.
        return expectation
    return f"is {quote(value)}, but {expectation}"


def quote(value: object) -> str:
    """Show a value briefly, on one line. Collections may hold secrets, so they are only named."""
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, int) and value.bit_length() > MAX_QUOTED_BITS:
        return "a huge number"
    if isinstance(value, str) and len(value) > MAX_QUOTED_CHARS:
        return json.dumps(value[:MAX_QUOTED_CHARS] + "...")
    if value is None or isinstance(value, str | int | float):
        return json.dumps(value)
    return f"a {type(value).__name__}"


def spell_path(path: FieldPath) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else "." + quote(step)[1:-1] for step in path)
    return "".join(steps).removeprefix(".")


def _repaired(value: Any, repairs: Iterable[tuple[FieldPath, object]]) -> Any:
    """Copy `value` along the paths to be mended, and share the rest."""
    below: dict[Any, list[tuple[FieldPath, object]]] = {}
    for path, replacement in repairs:
        if not path:
            return replacement
        below.setdefault(path[0], []).append((path[1:], replacement))
    children = value.items() if isinstance(value, dict) else enumerate(value)
    mended = (
        (step, _repaired(child, below[step]) if step in below else child)
        for step, child in children
    )
    kept = {step: child for step, child in mended if child is not _REMOVED}
    return kept if isinstance(value, dict) else list(kept.values())


class Reading(NamedTuple):
    object: AnyObject
    problem: str | None
    """What was unreadable, in one line. `object` is then in its safest form."""


def within_limit(
    slim: ObjectT, problem: str | None, smaller_forms: Callable[[ObjectT, str], Iterable[ObjectT]]
) -> Reading:
    """Return `slim` or, if one record could not carry it, the first smaller form that fits."""
    size = len(slim.encode())
    if size <= MAX_OBJECT_BYTES:
        return Reading(slim, problem)
    problem = (
        f"its scheduling fields take {size:,} bytes, over the limit of "
        f"{MAX_OBJECT_BYTES // 1024} KiB"
    )
    for form in smaller_forms(slim, problem):
        slim = form
        if len(slim.encode()) <= MAX_OBJECT_BYTES:
            break
    return Reading(slim, problem)


def main_resources(resources: dict[str, int]) -> dict[str, int]:
    """Cut a list of resources down to a bounded size, keeping the basic ones."""
    names = [name for name in resources if len(name) <= MAX_NAME_CHARS]
    names.sort(key=lambda name: name not in _BASIC_RESOURCES)
    return {name: resources[name] for name in sorted(names[:MAX_KEPT_RESOURCES])}
