"""The Python API: `headrace.open_log(address)`. docs/python.md describes it."""

import asyncio
import gc
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from headrace.clock import to_ms
from headrace.errors import HeadraceError
from headrace.history import moments
from headrace.history.audit import listings
from headrace.history.explain.explanation import explain
from headrace.history.reports.jobs import JobListing, list_jobs, workload_rows
from headrace.history.reports.pool_runs import PoolRuns, read_runs, refuse_unknown_queues
from headrace.history.reports.usage import LABEL, Filter, check_columns, usage_rows
from headrace.history.state_diff import state_document
from headrace.kube.objects.validation import quote
from headrace.log import opening
from headrace.log.address import parse_address
from headrace.log.cursor import Moment, OnProgress, no_progress, state_at
from headrace.log.interface import Log, chosen_pool
from headrace.log.kafka_security import use_config

Row = dict[str, Any]
When = str | int | date | timedelta | None
"""An offset, a time, a date in UTC, or a length of time before the log's end, such as "7d"."""
Names = str | Iterable[str]

_Result = TypeVar("_Result")


def open_log(
    address: str | os.PathLike[str],
    pool: str | None = None,
    *,
    kafka_config: str | os.PathLike[str] | None = None,
) -> "LogReader":
    """`address` is an SQLite file, or kafka://HOST:PORT[/PREFIX]. Raises `HeadraceError`."""
    if kafka_config:
        use_config(os.fspath(kafka_config))
    reader = LogReader(os.fspath(address), pool, no_progress)
    reader.pools()
    return reader


class LogReader:
    """Each call reads the log as it is then. It only reads, and holds nothing open in between."""

    def __init__(self, address: str, pool: str | None, on_progress: OnProgress) -> None:
        self._address, self._pool, self._on_progress = parse_address(address), pool, on_progress
        self.first_offset = 0
        """Above 0 if the last report began after a trim or a fresh start."""
        self.time_ms = 0
        """The log time up to which the last report went."""

    def pools(self) -> list[str]:
        """The node pools that `jobs`, `usage` and `decisions` cover."""

        async def names(log: Log) -> list[str]:
            return [each.name for each in self._pools_of(log)]

        return self._read(names)

    def jobs(
        self,
        name: str | None = None,
        *,
        all: bool = False,  # noqa: A002 (as the command's option)
        queue: Names = (),
        namespace: Names = (),
        since: When = None,
    ) -> list[Row]:
        """Those that wait and those that run. With `all`, or `since`, those that ended too.

        `name` is `namespace/name` of a job or a workload, whose row sums up its pods.
        """
        with _garbage_kept():
            return list(self.job_listing(name, all, queue, namespace, since).rows())

    def job_listing(
        self, name: str | None, has_all: bool, queue: Names, namespace: Names, since: When
    ) -> JobListing:
        """What `jobs` and the command make their rows from."""
        chosen = Filter(_names(queue), _names(namespace))

        async def listing(log: Log) -> JobListing:
            pools = await self._runs(log, chosen)
            if name is None:
                since_ms = await self._time_ms(log, pools, since, "since")
                with_ended = has_all or since is not None
                return list_jobs(pools, chosen, with_ended=with_ended, since_ms=since_ms)
            if not (found := workload_rows(pools, name, chosen)):
                raise HeadraceError(
                    f"the log has no job or workload {quote(name)}", "Give it as NAMESPACE/NAME."
                )
            return JobListing(found)

        return self._read(listing)

    def usage(
        self,
        by: Names = ("queue",),
        *,
        queue: Names = (),
        namespace: Names = (),
        node: Names = (),
        since: When = None,
        until: When = None,
    ) -> list[Row]:
        """GPU-hours, in rows that add up to the whole."""
        columns = list(dict.fromkeys(by.split(",") if isinstance(by, str) else by))
        check_columns(columns)
        chosen = Filter(_names(queue), _names(namespace), _names(node))
        with_labels = any(each.startswith(LABEL) for each in columns)

        async def rows(log: Log) -> list[Row]:
            pools = await self._runs(log, chosen, with_labels)
            since_ms = await self._time_ms(log, pools, since, "since")
            until_ms = await self._time_ms(log, pools, until, "until")
            if since_ms is not None and until_ms is not None and since_ms > until_ms:
                raise HeadraceError("the period begins after it ends", "Swap its ends.")
            return usage_rows(pools, columns, chosen, since_ms, until_ms)

        return self._read(rows)

    def decisions(
        self,
        *,
        queue: Names = (),
        namespace: Names = (),
        node: Names = (),
        action: Names = (),
        since: When = None,
        until: When = None,
    ) -> list[Row]:
        """A row for each step, as `audit --list decisions` gives them, with its `pool`."""
        selection = listings.Selection(*map(_names, (queue, namespace, node, action)))
        listings.check_actions(selection.actions)

        async def rows(log: Log) -> list[Row]:
            found: list[Row] = []
            await check_queues(self._pools_of(log), selection.queues)
            for pool in self._pools_of(log):
                ends = [
                    await moment_in(pool, since, "since"),
                    await moment_in(pool, until, "until"),
                ]
                period = listings.Period(*ends)
                async for row in listings.list_decisions(
                    pool, period, selection, self._on_progress
                ):
                    found.append(row._asdict() | {"cards": list(row.cards), "pool": pool.name})
            return found

        return self._read(rows)

    def state(self, at: When = None) -> Row:
        """As `state --json`. A log of several pools must have been opened with one."""

        async def document(log: Log) -> Row:
            pool = chosen_pool(log, self._pool)
            moment = await moment_in(pool, at, "at")
            found = state_document(await state_at(pool, moment, self._on_progress))
            return dict(to_jsonable_python(found))

        return self._read(document)

    def explain(self, name: str, at: When = None, *, job: bool = False) -> Row:
        """As `explain --json`. A log of several pools must have been opened with one."""

        async def document(log: Log) -> Row:
            pool = chosen_pool(log, self._pool)
            moment = await moment_in(pool, at, "at")
            found = await explain(pool, name.strip(), moment, self._on_progress, as_job=job)
            return found.model_dump(mode="json", exclude_none=True)

        return self._read(document)

    def _pools_of(self, log: Log) -> list[Log]:
        return [log.pool(name) for name in ([self._pool] if self._pool else log.pools)]

    async def _runs(self, log: Log, chosen: Filter, labels: bool = False) -> list[PoolRuns]:
        logs = self._pools_of(log)
        pools = [await read_runs(each, self._on_progress, with_labels=labels) for each in logs]
        refuse_unknown_queues(chosen.queues, pools)
        self.first_offset = max(pool.first_offset for pool in pools)
        self.time_ms = max(pool.state.now_ms for pool in pools)
        return pools

    async def _time_ms(self, log: Log, pools: list[PoolRuns], when: When, name: str) -> int | None:
        moment = _written(when, name)
        if isinstance(moment, timedelta):
            moment = moments.before(max(pool.state.now_ms for pool in pools), moment)
        if isinstance(moment, int):
            return (await state_at(chosen_pool(log, self._pool), moment)).now_ms
        return to_ms(moment) if moment else None

    def _read(self, work: Callable[[Log], Awaitable[_Result]]) -> _Result:
        async def run() -> _Result:
            async with opening.open_log(self._address) as log:
                return await work(log)

        with _garbage_kept():
            try:
                asyncio.get_running_loop()
            except RuntimeError:
                pass
            else:
                # A notebook's thread is running a loop already.
                with ThreadPoolExecutor(1) as threads:
                    return threads.submit(asyncio.run, run()).result()
            return asyncio.run(run())


async def moment_in(log: Log, when: When, name: str) -> Moment:
    moment = _written(when, name)
    if isinstance(moment, timedelta):
        return moments.before((await state_at(log, None)).now_ms, moment)
    return moment


async def check_queues(logs: list[Log], names: frozenset[str]) -> None:
    """Only a name that no queue has now takes a look at the past."""
    if names:
        declared = [(await state_at(log, None)).catalog.queues for log in logs]
        if unknown := names.difference(*declared):
            refuse_unknown_queues(unknown, [await read_runs(log, no_progress) for log in logs])


def _written(when: When, name: str) -> moments.Written | None:
    if isinstance(when, str):
        return moments.parse_moment(when, name)
    if isinstance(when, datetime):
        return moments.parse_time(when.isoformat(), name)
    if isinstance(when, date):
        return datetime(when.year, when.month, when.day, tzinfo=UTC)
    if isinstance(when, int) and when < 0:
        raise HeadraceError(f"{name} {when} is no offset", "Offsets count from 0.")
    return when


def _names(given: Names) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)


@contextmanager
def _garbage_kept() -> Iterator[None]:
    """Looking for garbage among a long history's rows would take longer than making them."""
    thresholds = gc.get_threshold()
    gc.set_threshold(3_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
