"""Validation that keeps whatever is readable and says what is not, and the limit on size."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from headrace_schemas.objects import AnyObject

MAX_OBJECT_BYTES = 256 * 1024
MAX_NAME_CHARS = 253
MAX_KEPT_RESOURCES = 64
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
_BASIC_RESOURCES = ("cpu", "memory", "ephemeral-storage", "pods")


class Shape(BaseModel):
    """The fields that we read of one part of a Kubernetes object."""

    # The length limit also makes pydantic refuse lone surrogates, which no record can hold.
    model_config = ConfigDict(
        alias_generator=to_camel, frozen=True, str_max_length=MAX_OBJECT_BYTES
    )


class StrictShape(Shape):
    """A part of one of Headrace's own kinds, all of whose fields are known."""

    model_config = ConfigDict(extra="forbid")


class WholeShape(Shape):
    """A part in which any field may change what is meant, so one that we do not know is named."""

    model_config = ConfigDict(extra="allow")


ShapeT = TypeVar("ShapeT", bound=Shape)


class Reading(NamedTuple):
    object: AnyObject
    problem: str | None
    """What was unreadable, in one line. `object` is then in its safest form."""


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
        """Only a pod has a way to tell the two sorts apart."""
        return self.malformed or self.unsupported


def validate(shape: type[ShapeT], raw: Raw, findings: Findings, at: str = "") -> ShapeT:
    """Validate `raw`, or its mapping `at` a dotted path, leaving out the smallest parts that fail.

    Raises `ValidationError` only if a part that the whole cannot do without is unreadable.
    """
    above: FieldPath = ()
    for key in at.split(".") if at else ():
        above, part = (*above, key), raw.get(key)
        if not isinstance(part, dict | None):
            error = ErrorDetails(type="dict_type", loc=above, msg="", input=part)
            findings.note_malformed(describe(error))
        raw = part if isinstance(part, dict) else {}
    while True:
        try:
            valid: ShapeT = shape.__pydantic_validator__.validate_python(raw)
            return valid
        except ValidationError as failure:
            errors = failure.errors(include_url=False)
            repairs = dict(_repair(each, above, findings) for each in errors)
            if () in repairs:
                raise
            raw = _repaired(raw, repairs.items())


def note_unknown_fields(part: object, path: str, findings: Findings) -> None:
    if isinstance(part, WholeShape):
        for key, value in (part.model_extra or {}).items():
            if value not in (None, "", [], {}):
                findings.note_unsupported(f"{path}{_spell_step(key)} is not supported")
        for name, field in type(part).model_fields.items():
            if name in part.model_fields_set:
                note_unknown_fields(getattr(part, name), f"{path}.{field.alias}", findings)
    elif isinstance(part, tuple | dict):
        for step, child in part.items() if isinstance(part, dict) else enumerate(part):
            if isinstance(child, WholeShape):
                note_unknown_fields(child, path + _spell_step(step), findings)


def within_limit(
    slim: AnyObject, problem: str | None, cuts: Callable[[str], Iterable[Mapping[str, object]]]
) -> Reading:
    """While one record could not carry `slim`, make the next of `cuts`, which is told why."""
    size = len(slim.encode())
    if size <= MAX_OBJECT_BYTES:
        return Reading(slim, problem)
    problem = (
        f"its scheduling fields take {size:,} bytes, over the limit of "
        f"{MAX_OBJECT_BYTES // 1024} KiB"
    )
    for changes in cuts(problem):
        slim = slim.model_copy(update=changes)
        if len(slim.encode()) <= MAX_OBJECT_BYTES:
            break
    return Reading(slim, problem)


def main_resources(resources: dict[str, int]) -> dict[str, int]:
    """Cut a list of resources down to a bounded size, keeping the basic ones."""
    names = [name for name in resources if len(name) <= MAX_NAME_CHARS]
    names.sort(key=lambda name: name not in _BASIC_RESOURCES)
    return {name: resources[name] for name in sorted(names[:MAX_KEPT_RESOURCES])}


def _repair(error: ErrorDetails, above: FieldPath, findings: Findings) -> tuple[FieldPath, object]:
    """Return where to repair the object and what to put there."""
    path, value = error["loc"], error["input"]
    is_key = path[-1:] == ("[key]",)
    if value is None and not is_key:
        # Kubernetes reads a null as the zero value of the field's type.
        return path, "" if error["type"] == "string_type" else _REMOVED
    error["loc"] = above + path
    findings.note_malformed(describe(error))
    if error["type"] == "missing":
        return path[:-1], _REMOVED
    return (*path[:-2], value) if is_key else path, _REMOVED


def describe(error: ErrorDetails) -> str:
    """Name the field, and say what is wrong with it."""
    path = error["loc"]
    if error["type"] == "missing":
        return f"{spell_path(path)} is missing"
    if error["type"] == "extra_forbidden":
        return f"{spell_path(path)} is an unknown field"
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
    return "".join(map(_spell_step, path)).removeprefix(".")


def _spell_step(step: object) -> str:
    return f"[{step}]" if isinstance(step, int) else "." + quote(step)[1:-1]


def _repaired(value: Any, repairs: Iterable[tuple[FieldPath, object]]) -> Any:
    """Copy `value` along the paths to be repaired, and share the rest."""
    below: dict[Any, list[tuple[FieldPath, object]]] = {}
    for path, replacement in repairs:
        if not path:
            return replacement
        below.setdefault(path[0], []).append((path[1:], replacement))
    children = value.items() if isinstance(value, dict) else enumerate(value)
    repaired = (
        (step, _repaired(child, below[step]) if step in below else child)
        for step, child in children
    )
    kept = {step: child for step, child in repaired if child is not _REMOVED}
    return kept if isinstance(value, dict) else list(kept.values())
