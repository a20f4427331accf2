"""The input of KAI-Scheduler's fair-share simulator, with its defaults."""

from datetime import datetime
from decimal import Decimal
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from headrace.clock import zoned_time
from headrace.kube.objects.validation import Shape, quote
from headrace_schemas.base import MAX_AMOUNT

UNLIMITED = -1

_NO_USAGE = "KAI's simulator leaves past use out too"
# Fields that change no share, by their names in lower case.
_INERT = {
    "kvalue": f"it weighs past use, and {_NO_USAGE}",
    "absoluteusage": _NO_USAGE,
    "vacantadjustedusage": _NO_USAGE,
    "fairshare": "it is the result, which starts from 0",
}
_EXPECTATIONS = {
    "model_type": "should be a mapping",
    "tuple_type": "should be a list",
    "string_type": "should be text, in quotes",
    "decimal_type": "should be a number",
    "decimal_parsing": "should be a number, without a unit or separators",
}


def _bound(number: Decimal) -> Decimal:
    if number < 0 and number != UNLIMITED:
        raise ValueError(f"should be at least 0, or {UNLIMITED} for unlimited")
    return number


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a whole number")
    return value


def _moment(value: object) -> datetime:
    if moment := zoned_time(str(value)):
        return moment
    raise ValueError("should be a time with a zone, such as 2026-01-15T10:00:00Z")


Figure = Annotated[Decimal, Field(ge=0, le=MAX_AMOUNT)]
Bound = Annotated[Decimal, Field(le=MAX_AMOUNT), AfterValidator(_bound)]


class _GoStruct(Shape):
    """As Go reads JSON: names match in any case, and nulls and unknown fields are passed over."""

    model_config = ConfigDict(str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _match_names(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        known = {str(field.alias).lower(): str(field.alias) for field in cls.model_fields.values()}
        matched = {}
        for written, value in given.items():
            name = known.get(str(written).lower())
            if name in matched:
                raise ValueError(f"has {name} twice, in different cases")
            if name and value is not None:
                matched[name] = value
            elif value not in (None, 0) and info.context is not None:
                info.context.append(_passed_over(str(written), known))
        return matched


class ResourceInput(_GoStruct):
    deserved: Bound = Decimal(0)
    max_allowed: Bound = Decimal(UNLIMITED)
    over_quota_weight: Figure = Decimal(1)
    request: Figure | None = None
    allocated: Figure | None = None
    allocated_not_preemptible: Figure | None = None


_UNRESTRICTED = ResourceInput.model_validate({"deserved": UNLIMITED})


class ResourcesInput(_GoStruct):
    gpu: ResourceInput = ResourceInput()
    cpu: ResourceInput = _UNRESTRICTED
    memory: ResourceInput = _UNRESTRICTED


class QueueInput(_GoStruct):
    uid: str = ""
    name: str = ""
    parent_queue: str = ""
    child_queues: tuple[str, ...] = ()
    creation_timestamp: Annotated[datetime, PlainValidator(_moment)] | None = None
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_no_boolean)] = 0
    resource_share: ResourcesInput = ResourcesInput()


class TotalInput(_GoStruct):
    gpu: Figure = Decimal(0)
    cpu: Figure = Decimal(0)
    memory: Figure = Decimal(0)


class ShareInput(_GoStruct):
    total_resource: TotalInput
    queues: tuple[QueueInput, ...]


def read_share_input(document: object, notes: list[str]) -> ShareInput:
    """Add a note for each field that is passed over. Raises `ValueError` for the first fault."""
    try:
        return ShareInput.model_validate(document, context=notes)
    except ValidationError as failure:
        error = failure.errors()[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
    place = "".join(steps).removeprefix(".") or "the document"
    if error["type"] == "missing":
        raise ValueError(f"{place} is missing")
    expectation = _EXPECTATIONS.get(error["type"], error["msg"])
    expectation = expectation.removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(error["input"], dict) and error["type"] == "value_error":
        raise ValueError(f"{place} {expectation}")
    raise ValueError(f"{place} is {quote(error['input'])}, but {expectation}")


def _passed_over(written: str, known: dict[str, str]) -> str:
    if reason := _INERT.get(written.lower()):
        return f"{quote(written)} is ignored: {reason}"
    close = get_close_matches(written.lower(), known, 1)
    hint = (
        f"Did you mean {known[close[0]]}?"
        if close
        else f"The fields there are {', '.join(known.values())}."
    )
    return f"{quote(written)} is no field of the input, and is ignored. {hint}"
