"""The parameters that each route takes, their limits, and the errors that refuse a request."""

import re
import traceback
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, ValidationError

from headrace.errors import HeadraceError
from headrace.history.explain.log_search import MAX_NAME_CHARS
from headrace.history.moments import Written, parse_moment
from headrace.kube.objects.validation import quote
from headrace_schemas.decisions import Reason

MAX_SEARCH_CHARS = 200
MAX_PAGE_ROWS = 200
# More than a record can hold.
MAX_STEPS = 100_000
MAX_MOMENT_CHARS = 64

Resource = Literal["gpu", "cpu", "memory"]
Kind = Literal["bind", "evict", "hold", "release", "partition", "pending"]


class RefusalError(HeadraceError):
    def __init__(self, status: HTTPStatus, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.status = status


def report_bug(error: Exception) -> str:
    """The rest of the dashboard goes on, since it changes nothing. Return what to tell the user."""
    traceback.print_exception(error)
    return f"an internal error, {type(error).__name__}. Report it, with the server's output."


def _moment(text: str) -> Written:
    if len(text) <= MAX_MOMENT_CHARS:
        with suppress(HeadraceError):
            # An unescaped plus arrives as a space.
            written = re.sub(r"(?i)(t[0-9:.]+) (?=\d\d:\d\d$)", r"\1+", text)
            return parse_moment(written, "at")
    raise ValueError(
        "it should be an offset, or a time such as 2026-01-15T10:00:00Z, 2026-01-15 or 7d"
    )


@lru_cache(maxsize=16)
def _patterns(search: str) -> list[re.Pattern[str]]:
    patterns = []
    for word in search.lower().split():
        bare = re.escape(word.strip('"').rstrip("*"))
        if word[0] == word[-1] == '"':
            bare = rf"(?<![\w.-]){bare}(?![\w-]|\.\w)"
        # So that train-1 leaves out train-10.
        elif re.search(r"-\d+$", word):
            bare += r"(?!\d)"
        patterns.append(re.compile(bare))
    return patterns


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("no name has such characters")
    return text


Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS), AfterValidator(_printable)]
Limit = Annotated[int, Field(ge=1, le=MAX_PAGE_ROWS)]


class Query(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    pool: Name | None = None

    @classmethod
    def read(cls, pairs: Iterable[tuple[str, str]]) -> Self:
        given: dict[str, str] = {}
        for name, text in pairs:
            if name in given:
                raise cls._refusal(f"the parameter {quote(name)} is given twice")
            given[name] = text
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
        name = str(fault["loc"][0])
        if name not in cls.model_fields:
            raise cls._refusal(f"there is no parameter {quote(name)}")
        if name not in given:
            raise cls._refusal(f"the parameter {name} is missing")
        why = fault["msg"].removeprefix("Value error, ")
        raise cls._refusal(f"{name} cannot be {quote(given[name])}: {why[0].lower()}{why[1:]}")

    @classmethod
    def _refusal(cls, cause: str) -> RefusalError:
        taken = ", ".join(cls.model_fields)
        return RefusalError(HTTPStatus.BAD_REQUEST, cause, f"This route takes {taken}.")


class MomentQuery(Query):
    at: Annotated[Written | None, PlainValidator(_moment)] = None


class SearchQuery(MomentQuery):
    q: Annotated[str, Field(max_length=MAX_SEARCH_CHARS)] = ""

    def finds(self, texts: Iterable[str | None]) -> bool:
        """Whether each word of the search is in one of these, in any case."""
        if not self.q:
            return True
        text = "\n".join(filter(None, texts)).lower()
        return all(pattern.search(text) for pattern in _patterns(self.q))


class NodesQuery(SearchQuery):
    only: Literal["free", "shared", "changing", "faulty"] | None = None


class NodeQuery(MomentQuery):
    name: Name


class PendingQuery(SearchQuery):
    reason: Reason | None = None
    skip: Annotated[int, Field(ge=0, le=2**31)] = 0
    limit: Limit = 50


class DecisionsQuery(SearchQuery):
    kind: Kind | None = None
    cursor: Annotated[str, Field(pattern=r"^[0-9]{1,18}\.[0-9]{1,9}$")] | None = None
    limit: Limit = 50
    steps: Annotated[int, Field(ge=1, le=MAX_STEPS)] = 8


class StepQuery(MomentQuery):
    to: Literal["next", "previous"]


class ExplainQuery(MomentQuery):
    name: Name
    job: bool = False


class HistoryQuery(Query):
    resource: Resource = "gpu"
    queue: Name | None = None
