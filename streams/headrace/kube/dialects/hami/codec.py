"""The strings in which HAMi registers a node's cards and hands them to a pod."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from headrace.kube.dialects.hami.names import ALLOCATED_ANNOTATION, DEVICE_TYPE, REGISTER_ANNOTATION
from headrace.kube.dialects.texts import GarbledError, whole_number
from headrace.kube.objects.validation import MAX_NAME_CHARS, quote
from headrace_schemas.devices import MAX_CARD_FIGURE, MAX_CARDS_PER_NODE, Figure, Portion

DEFAULT_MODE = "hami-core"

_REGISTER = f"the annotation {REGISTER_ANNOTATION}"
_ALLOCATED = f"the annotation {ALLOCATED_ANNOTATION}"
# In the order of the older encodings, the oldest of which lacks the last two.
_FIELDS = ("id", "count", "devmem", "devcore", "type", "numa", "health", "index", "mode")
_FILLER = ",,0,0"


class Registered(BaseModel):
    """One card. Go's JSON leaves out zero values, so a card without `health` is unhealthy."""

    model_config = ConfigDict(frozen=True, str_max_length=MAX_NAME_CHARS)

    # With a separator in it, no pod could be given the card.
    id: str = Field(pattern=r"^[^,:;\[\s]+$")
    slots: Figure = Field(0, alias="count")
    memory_mib: Figure = Field(0, alias="devmem")
    cores: Figure = Field(0, alias="devcore")
    type: str = ""
    numa: int = Field(0, ge=-1, le=MAX_CARD_FIGURE)
    healthy: bool = Field(False, alias="health")
    index: Figure = 0
    mode: str = ""


class Allocated(NamedTuple):
    card_id: str
    memory_mib: int
    """Zero is unlimited."""
    cores: int


_CARDS: TypeAdapter[list[Registered]] = TypeAdapter(
    Annotated[list[Registered], Field(max_length=MAX_CARDS_PER_NODE, fail_fast=True)]
)


def decode_register(text: str) -> list[Registered]:
    try:
        if text.startswith(("[", "{")):
            return _CARDS.validate_json(text, strict=True)
        return _CARDS.validate_python([_fields(card) for card in text.split(":") if card])
    except ValidationError as failure:
        error = failure.errors(include_url=False)[0]
        place = ""
        if path := error["loc"]:
            place = " in " + " of ".join([*map(str, path[1:]), f"entry {int(path[0]) + 1}"])
        raise GarbledError(f"{_REGISTER} is garbled{place}: {error['msg']}") from None


def _fields(card: str) -> dict[str, str]:
    values = card.split(",")
    if len(values) not in (len(_FIELDS) - 2, len(_FIELDS)):
        raise GarbledError(f"{_REGISTER} has the entry {quote(card)}, which needs 7 or 9 fields")
    return {"mode": DEFAULT_MODE} | dict(zip(_FIELDS, values, strict=False))


def encode_allocation(portions: Sequence[Portion], asking: Sequence[bool]) -> str:
    """`asking` says of every container, init containers first, whether it asks for GPUs."""
    entries, asked = [], 0
    for asks in asking:
        own = [each for each in portions if asks and each.container == asked]
        entries += [f"{p.card_id},{DEVICE_TYPE},{p.memory_mib or 0},{p.cores}:" for p in own]
        entries.append(";")
        asked += asks
    return "".join(entries)


def decode_allocation(text: str) -> list[list[Allocated]]:
    """One list for each entry. Versions differ in which containers get an empty one."""
    return [
        [_allocated(card) for card in entry.split(":") if card and card != _FILLER]
        for entry in text.removesuffix(";").split(";")
    ]


def _allocated(card: str) -> Allocated:
    values = card.split(",")
    # A MIG instance is written as its card's id followed by `[template-slot]`.
    card_id = values[0].partition("[")[0]
    if len(values) < 4 or not 0 < len(card_id) <= MAX_NAME_CHARS:
        raise GarbledError(f"{_ALLOCATED} has the garbled entry {quote(card)}")
    memory_mib, cores = (whole_number(each, _ALLOCATED, 0, MAX_CARD_FIGURE) for each in values[2:4])
    return Allocated(card_id, memory_mib, cores)
