"""The JSON API: what each route answers, and which thread works it out."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar

import orjson
from pydantic import BaseModel

from headrace.core.state import ClusterState
from headrace.history.explain.explanation import explain
from headrace.log.interface import Log
from headrace.web import queries
from headrace.web.colours import Colours
from headrace.web.extent import Extent, extent_of
from headrace.web.feed import decisions, neighbour
from headrace.web.nodes import node_detail, node_map
from headrace.web.overview import overview
from headrace.web.pending import pending_jobs
from headrace.web.queries import MomentQuery, Query
from headrace.web.states import States, unwatched
from headrace.web.survey import Survey
from headrace.web.timeline import Timeline
from headrace.web.workers import Opener, Worker, working

MAX_KEPT_ANSWER_BYTES = 64 * 2**20
MAX_KEPT_ANSWERS = 512

Asked = TypeVar("Asked", bound=MomentQuery)


class Api:
    def __init__(self, log: Log, folder: Worker, searcher: Worker, explainer: Worker) -> None:
        self._log, self._folder, self._searcher, self._explainer = log, folder, searcher, explainer
        self._colours, self._states = Colours(), States()
        self._timeline = Timeline(self._colours)
        self._answers: OrderedDict[Query, bytes] = OrderedDict()
        self.survey = Survey(self._timeline, lambda: bool(folder.jobs or explainer.jobs))

    async def answer(self, path: str, parameters: Iterable[tuple[str, str]]) -> bytes:
        route = ROUTES[path]
        return await route.answer(self, route.query.read(parameters))

    async def log(self, _: Query) -> bytes:
        extent, survey = await extent_of(self._log), self.survey
        return _json(extent._asdict() | {"surveyed": survey.offset, "problem": survey.problem})

    async def state(self, query: MomentQuery) -> bytes:
        return await self._view(lambda state, _: overview(state, self._colours), query)

    async def nodes(self, query: queries.NodesQuery) -> bytes:
        return await self._view(node_map, query)

    async def node(self, query: queries.NodeQuery) -> bytes:
        return await self._view(node_detail, query)

    async def pending(self, query: queries.PendingQuery) -> bytes:
        return await self._view(pending_jobs, query)

    async def history(self, query: queries.HistoryQuery) -> bytes:
        async def read(log: Log) -> bytes:
            return _json(self._timeline.series(query, (await extent_of(log)).first))

        return await self._searcher.run(read)

    async def decisions(self, query: queries.DecisionsQuery) -> bytes:
        extent, offset = await self._locate(query)
        until, took_effect = extent._replace(last=offset), self.survey.took_effect
        found = await self._searcher.run(lambda log: decisions(log, until, query, took_effect))
        return _json({"offset": offset} | found)

    async def step(self, query: queries.StepQuery) -> bytes:
        extent, offset = await self._locate(query)
        find = partial(neighbour, extent=extent, offset=offset, later=query.to == "next")
        return _json({"offset": await self._searcher.run(find)})

    async def explain(self, query: queries.ExplainQuery) -> bytes:
        async def read(log: Log, offset: int) -> object:
            return await explain(log, query.name.strip(), offset, unwatched, as_job=query.job)

        return await self._kept(self._explainer, read, query)

    async def _view(
        self, view: Callable[[ClusterState, Asked], dict[str, object]], query: Asked
    ) -> bytes:
        async def read(log: Log, offset: int) -> object:
            state = await self._states.at_offset(log, offset)
            return {"offset": offset, "time_ms": state.now_ms} | view(state, query)

        return await self._kept(self._folder, read, query)

    async def _kept(
        self, worker: Worker, read: Callable[[Log, int], Awaitable[object]], query: MomentQuery
    ) -> bytes:
        """The past does not change, so going back to a moment costs nothing."""
        _, offset = await self._locate(query)
        key, answers = query.model_copy(update={"at": offset}), self._answers

        async def encode(log: Log) -> bytes:
            return _json(await read(log, offset))

        answer = answers.pop(key, None) or await worker.run(encode)
        answers[key] = answer
        while (
            len(answers) > MAX_KEPT_ANSWERS
            or sum(map(len, answers.values())) > MAX_KEPT_ANSWER_BYTES
        ):
            answers.popitem(last=False)
        return answer

    async def _locate(self, query: MomentQuery) -> tuple[Extent, int]:
        if isinstance(at := query.at, datetime):
            at = await self._folder.run(partial(self._states.offset_at, time=at))
        extent = await extent_of(self._log)
        return extent, extent.checked(at)


class Route(NamedTuple):
    query: type[Query]
    answer: Callable[[Api, Any], Awaitable[bytes]]


ROUTES = {
    "/api/log": Route(Query, Api.log),
    "/api/state": Route(MomentQuery, Api.state),
    "/api/nodes": Route(queries.NodesQuery, Api.nodes),
    "/api/node": Route(queries.NodeQuery, Api.node),
    "/api/pending": Route(queries.PendingQuery, Api.pending),
    "/api/history": Route(queries.HistoryQuery, Api.history),
    "/api/decisions": Route(queries.DecisionsQuery, Api.decisions),
    "/api/step": Route(queries.StepQuery, Api.step),
    "/api/explain": Route(queries.ExplainQuery, Api.explain),
}


@asynccontextmanager
async def open_api(opener: Opener) -> AsyncIterator[Api]:
    async with AsyncExitStack() as stack:
        log = await stack.enter_async_context(opener())
        surveyor, folder, searcher, explainer = [
            await stack.enter_async_context(working(opener)) for _ in range(4)
        ]
        api = Api(log, folder, searcher, explainer)
        survey = asyncio.create_task(surveyor.run(api.survey.run))
        stack.push_async_callback(asyncio.wait, [survey])
        stack.callback(survey.cancel)
        yield api


def _json(document: object) -> bytes:
    def plain(model: BaseModel) -> object:
        return orjson.Fragment(model.model_dump_json(exclude_none=True))

    return orjson.dumps(document, default=plain)
