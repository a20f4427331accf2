"""Answers about a moment. The past does not change, so they can be kept."""

from collections import OrderedDict
from collections.abc import Callable

import orjson
from pydantic import BaseModel

from headrace.core.state import ClusterState
from headrace.web.colours import Colours
from headrace.web.nodes import node_detail, node_map
from headrace.web.overview import overview
from headrace.web.pending import pending_jobs
from headrace.web.queries import MomentQuery, NodeQuery, NodesQuery, PendingQuery

MAX_RECENT = 512
MAX_RECENT_BYTES = 64 * 2**20

_Key = tuple[object, ...]


def encode(document: object) -> bytes:
    def plain(model: BaseModel) -> object:
        return orjson.Fragment(model.model_dump_json(exclude_none=True))

    return orjson.dumps(document, default=plain)


def view_of(state: ClusterState, query: MomentQuery, colours: Colours) -> bytes:
    match query:
        case NodesQuery():
            view = node_map(state, query)
        case NodeQuery():
            view = node_detail(state, query)
        case PendingQuery():
            view = pending_jobs(state, query)
        case _:
            view = overview(state, colours)
    return encode({"offset": state.chain.offset, "time_ms": state.now_ms} | view)


class Answers:
    """The recent ones, and previews: the unfiltered views of moments spread over the log."""

    def __init__(self, colours: Colours) -> None:
        self._colours = colours
        self._recent: OrderedDict[_Key, bytes] = OrderedDict()
        self.previews: dict[int, dict[_Key, bytes]] = {}
        """By offset. It is replaced whole, since another thread adds to it."""

    def find(self, offset: int, query: MomentQuery) -> bytes | None:
        key = _key(offset, query)
        if key in self._recent:
            self._recent.move_to_end(key)
        return self._recent.get(key) or self.previews.get(offset, {}).get(key)

    def keep(self, offset: int, query: MomentQuery, answer: bytes) -> None:
        recent = self._recent
        recent[_key(offset, query)] = answer
        while len(recent) > MAX_RECENT or sum(map(len, recent.values())) > MAX_RECENT_BYTES:
            recent.popitem(last=False)

    def add_preview(self, state: ClusterState, stays: Callable[[int], bool]) -> None:
        offset, queries = state.chain.offset, (MomentQuery(), NodesQuery(), PendingQuery())
        views = {_key(offset, query): view_of(state, query, self._colours) for query in queries}
        self.previews = {at: old for at, old in self.previews.items() if stays(at)} | {
            offset: views
        }


def _key(offset: int, query: MomentQuery) -> _Key:
    return offset, type(query), *(value for name, value in query if name != "at")
