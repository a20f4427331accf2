"""Many objects of one class, stored by column.

Most pods have most of their values in common with others. So a column holds each value once, and it
is also decoded once, and is then shared by all that have it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

from pydantic import create_model
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from headrace_schemas.base import Model

Column = tuple[Sequence[Any], Sequence[int]]
"""Values, and each row's position among them. With no positions: one for all, or one for each."""
ByField = dict[str, Iterable[Any]]
"""A value for each row, which can be gone through once."""

_SCALARS = frozenset((str, int, bool, type(None)))


class Table:
    def __init__(
        self,
        title: str,
        base: type[Model],
        fields: Mapping[str, FieldInfo],
        mutable: Collection[str] = (),
    ) -> None:
        """Rows never share a value of a field that is `mutable`."""
        self._fields, self._mutable = fields, mutable
        self._values_of = attrgetter(*fields)
        columns: dict[str, Any] = {
            name: (tuple[list[field.annotation], list[int]] | None, None)  # type: ignore[name-defined]
            for name, field in fields.items()
        }
        self.model: type[Model] = create_model(title, __base__=base, rows=(int, ...), **columns)

    def columns_of(self, rows: Iterable[object]) -> dict[str, Sequence[Any]]:
        return dict(zip(self._fields, zip(*map(self._values_of, rows), strict=True), strict=True))

    def pack(self, rows: Sequence[object]) -> dict[str, object]:
        """The fields of `model`."""
        columns = self.columns_of(rows).items()
        return {"rows": len(rows)} | {n: pack(c, n in self._mutable) for n, c in columns}

    def unpack(self, stored: Model) -> ByField:
        """A field that is younger than the snapshot has its default."""
        found, columns = vars(stored), ByField()
        for name, field in self._fields.items():
            if found[name] is None and field.is_required():
                raise ValueError(f"the column {name} is missing")
            columns[name] = unpack(found[name] or ([field.default], []), found["rows"])
        return columns


def pack(values: Sequence[Any], is_mutable: bool = False) -> Column:
    keys = values
    if not _SCALARS.issuperset(map(type, values)):
        if is_mutable:
            return values, ()
        # By content, since which of them are the same object depends on where the fold began.
        by_id = dict(zip(map(id, values), values, strict=True))
        contents = dict(zip(by_id, map(to_json, by_id.values()), strict=True))
        keys = list(map(contents.__getitem__, map(id, values)))
    distinct = dict(zip(keys, values, strict=True))
    if len(distinct) in (1, len(values)):
        return list(distinct.values()), ()
    positions = {key: position for position, key in enumerate(distinct)}
    return list(distinct.values()), list(map(positions.__getitem__, keys))


def unpack(column: Column, rows: int) -> Iterable[Any]:
    values, positions = column
    if len(values) == 1:
        return repeat(values[0], rows)
    if len(positions or values) != rows:
        raise ValueError("a column is not as long as its table")
    return map(values.__getitem__, positions) if positions else values
