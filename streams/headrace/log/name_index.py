"""Which names occur in the records from one snapshot to the next, so that a search can skip them.

It goes by the stored bytes, so it covers every kind of record, and those that had no effect too.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import orjson

from headrace.core.ledger.epochs_and_hashes import Chain
from headrace.core.snapshot import Saved
from headrace.log.interface import Log
from headrace.log.snapshots import Label, belonging, stored_bytes

LIST_MARK = b'{"type":"Sync'
_CLAIM_MARK = b'"Claimed"'
# An object's own record has its name apart from its namespace. All others have its key.
_NAME, _END_OF_KEY = re.compile(rb'"name":"([^"]*)"'), re.compile(rb'/([^"/]*)"')


class _Head(Saved):
    chain: Chain
    has_lists: bool


class NameIndex:
    def __init__(self) -> None:
        self._names, self._has_lists = set[bytes](), False

    def add(self, value: bytes) -> None:
        self._names.update(_NAME.findall(value), _END_OF_KEY.findall(value))
        self._has_lists = self._has_lists or LIST_MARK in value or _CLAIM_MARK in value

    def encode(self, chain: Chain) -> bytes:
        """`chain` is that after the last record."""
        head = _Head(chain=chain, has_lists=self._has_lists)
        return b"\n".join([head.encode(), *sorted(self._names)])


class Span(NamedTuple):
    label: Label
    chain: Chain
    """After its last record."""
    has_lists: bool
    """Or claims, which cut a list short. A list can show that a pod is gone without naming it."""


async def spans_without(log: Log, names: Iterable[str], first: int, stop: int) -> list[Span]:
    """Those within these offsets that are known to have none of the names, oldest first."""
    sought = {_END_OF_KEY.findall(b"/" + orjson.dumps(name)[1:])[0] for name in names}
    spans = []
    for label in await belonging(log, first, stop):
        if label.names and (stored := await stored_bytes(log, label.names)):
            text, *found = stored.split(b"\n")
            if sought.isdisjoint(found):
                head = _Head.model_validate_json(text)
                spans.append(Span(label, head.chain, head.has_lists))
    return spans
