"""The input of KAI-Scheduler's fair-share simulator, divided by our own tree of queues."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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

from headrace.clock import to_ms, zoned_time
from headrace.core.ledger.resources import RESOURCES, Resources, resources_of, total
from headrace.core.projections.fair_share_tree import QueueTree
from headrace.core.projections.queue_info import QueueShares
from headrace.core.table_rows import tree_rows
from headrace.kube.objects.validation import Shape, quote, spell_path
from headrace_schemas.base import MAX_AMOUNT
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.queues import Allowance, Queue
from headrace_schemas.rows import QueueRow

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

# Of each resource, in the input's unit, as in KAI's simulator.
DEFAULT_REQUEST = 100_000

_PARTS = {"gpu": WHOLE_CARD_MILLI, "cpu": 1, "memory": 1}
_WEIGHT_PARTS = 1000
# After the year 9999, so that queues with no timestamp are the youngest, in file order.
_UNDATED_MS = 10**15
# Each figure of a queue's shares, its name in the input, and what a leaf has that states none.
_DEMAND = (
    ("request", "request", DEFAULT_REQUEST),
    ("allocated", "allocated", 0),
    ("non_preemptible", "allocated_not_preemptible", 0),
)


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


@dataclass(frozen=True, slots=True)
class SimulatedShares:
    queues: dict[str, QueueRow]
    """By name, or by UID if names repeat. Figures are in the input's units."""
    uids: dict[str, str]


def simulate_shares(document: object, notes: list[str]) -> SimulatedShares:
    """Add a note for each field that is ignored or rounded. Raises `ValueError` for a fault."""
    given = _read_input(document, notes)
    queues = _by_key(given.queues)
    parents = _parents(queues)
    cluster = (_scaled(getattr(given.total_resource, r), _PARTS[r], notes) for r in RESOURCES)
    tree = QueueTree(
        (
            _queue(key, queue, parents.get(key), position, notes)
            for position, (key, queue) in enumerate(queues.items())
        ),
        resources_of(cluster),
    )
    if fault := next(filter(None, map(tree.fault, queues)), None):
        raise ValueError(fault)
    if parents:
        notes.append(
            "each parent's share is divided among its children, as schedulers do. "
            "KAI's simulator would treat all of the queues as siblings"
        )
    for shares in reversed(tree.queues.values()):
        _set_demand(shares, queues[shares.name], notes)
    # The input has no past use for a weight to act on.
    tree.divide(usage_weight_milli=0)
    rows = tree_rows(tree, offset=0)
    return SimulatedShares(
        queues={key: rows[key] for key in queues},
        uids={key: queue.uid or queue.name for key, queue in queues.items()},
    )


def _read_input(document: object, notes: list[str]) -> ShareInput:
    try:
        return ShareInput.model_validate(document, context=notes)
    except ValidationError as failure:
        error = failure.errors()[0]
    place = spell_path(error["loc"]) or "the document"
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


def _by_key(queues: Sequence[QueueInput]) -> dict[str, QueueInput]:
    if not queues:
        raise ValueError("queues is empty")
    uids = [queue.uid or queue.name for queue in queues]
    if "" in uids:
        raise ValueError(f"queues[{uids.index('')}] has neither a uid nor a name")
    uid, times = Counter(uids).most_common(1)[0]
    if times > 1:
        raise ValueError(f"{times} queues are called {quote(uid)}, and each needs its own uid")
    names = [queue.name or queue.uid for queue in queues]
    return dict(zip(names if len(set(names)) == len(names) else uids, queues, strict=True))


def _parents(queues: Mapping[str, QueueInput]) -> dict[str, str]:
    """Either end may state the link, by UID or else by name."""
    keys = {key: key for key in queues} | {q.uid: key for key, q in queues.items() if q.uid}
    stated = {queue.parent_queue for queue in queues.values()}
    # The children of one parent that is left out: the total is that parent's share.
    siblings = len(stated) == 1 and not stated & keys.keys()
    parents = {
        key: keys.get(queue.parent_queue, queue.parent_queue)
        for key, queue in queues.items()
        if queue.parent_queue and not siblings
    }
    for key, queue in queues.items():
        for child in queue.child_queues:
            if child not in keys:
                raise ValueError(f"the child {quote(child)} of queue {quote(key)} does not exist")
            if (other := parents.setdefault(keys[child], key)) != key:
                raise ValueError(
                    f"queue {quote(child)} has two parents, {quote(other)} and {quote(key)}"
                )
    return parents


def _queue(
    key: str, given: QueueInput, parent: str | None, position: int, notes: list[str]
) -> Queue:
    def allowance(resource: str) -> Allowance:
        stated, parts = getattr(given.resource_share, resource), _PARTS[resource]
        weight = stated.over_quota_weight
        return Allowance(
            quota=_scaled(stated.deserved, parts, notes),
            limit=_scaled(stated.max_allowed, parts, notes),
            # A weight of zero would give up all claim on surplus.
            weight_milli=_scaled(weight, _WEIGHT_PARTS, notes, least=1 if weight else 0),
        )

    created = given.creation_timestamp
    return Queue(
        name=key,
        uid=given.uid,
        parent=parent,
        priority=given.priority,
        created_ms=to_ms(created) if created else _UNDATED_MS + position,
        gpu=allowance("gpu"),
        cpu=allowance("cpu"),
        memory=allowance("memory"),
    )


def _set_demand(shares: QueueShares, given: QueueInput, notes: list[str]) -> None:
    """A parent that states no figure has the sum of its children's, which must be set already."""
    for figure, field, default in _DEMAND:
        unstated: Resources = (
            total(getattr(child, figure) for child in shares.children)
            if shares.children
            else resources_of(default * _PARTS[resource] for resource in RESOURCES)
        )
        stated = (getattr(getattr(given.resource_share, r), field) for r in RESOURCES)
        amounts = (
            otherwise if number is None else _scaled(number, _PARTS[resource], notes)
            for resource, number, otherwise in zip(RESOURCES, stated, unstated.basic, strict=True)
        )
        setattr(shares, figure, resources_of(amounts))


def _scaled(number: Decimal, parts: int, notes: list[str], least: int = 0) -> int:
    if number == UNLIMITED:
        return UNLIMITED
    scaled = max(least, min(round(number * parts), MAX_AMOUNT))
    if scaled != number * parts:
        notes.append(
            f"{number} is taken as {Decimal(scaled) / parts}: GPUs and weights are counted in "
            "thousandths, and CPU and memory in whole units"
        )
    return scaled
