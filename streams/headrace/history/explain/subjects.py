"""Finding the pod or the job that a name stands for, and its notes."""

from collections.abc import Callable, Set
from contextlib import ExitStack
from datetime import datetime
from difflib import get_close_matches
from typing import NamedTuple

from headrace.clock import to_ms
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.history.dismantling import dismantle
from headrace.history.explain.chronicle import Chronicle
from headrace.history.explain.notes import MAX_NAMED
from headrace.history.explain.scan import Needles, Point, Scan
from headrace.history.moments import state_at, stop_after
from headrace.log.interface import Log, TrimmedError
from headrace.log.snapshots import afresh, origin, reached_by

# A namespace, a slash, and a job's name made of two objects' names and a UID.
MAX_NAME_CHARS = 1024
MIN_LIKENESS = 0.75


class UnknownNameError(HeadraceError):
    """No pod or job of this name is in the log."""


class Subject(NamedTuple):
    is_job: bool
    chronicle: Chronicle
    end: Point


async def find_subject(
    log: Log,
    name: str,
    moment: int | datetime | None,
    on_progress: Callable[[int, int], None],
    as_job: bool,
) -> Subject:
    if len(name) > MAX_NAME_CHARS or not name.isprintable():
        raise HeadraceError("that cannot be a pod's or a job's name", "Give it as NAMESPACE/NAME.")
    start, stop, until_ms = await _span(log, moment, on_progress)

    async def follow(keys: Set[str], stop: int, oldest: ClusterState) -> tuple[Chronicle, Point]:
        chronicle = Chronicle(keys, oldest)
        needles = Needles(name.partition("/")[0], [key.partition("/")[2] for key in keys])
        scan = Scan(needles, chronicle, oldest, until_ms)
        end = await scan.run(log.history, stop, on_progress)
        if scan.fresh_start:
            return await follow(keys, stop, afresh(log, scan.fresh_start).state)
        return chronicle, end

    with ExitStack() as states:
        states.callback(dismantle, start)
        found, end = await follow({name}, stop if "/" in name else 0, start)
        if found.lives and not as_job:
            return Subject(False, found, end)
        members = found.members
        if not members:
            # An owner's pods do not name their job. Only the state knows those never placed.
            state = await state_at(log, moment, on_progress)
            states.callback(dismantle, state)
            job = state.job_index.jobs.get(name) if "/" in name else None
            members = found.decided_for | (job.pods.keys() & state.pods.keys() if job else set())
            if not members:
                raise _unknown(state, name, as_job, moment is not None)
        return Subject(True, *await follow(members, end.offset + 1, start))


async def _span(
    log: Log, moment: int | datetime | None, on_progress: Callable[[int, int], None]
) -> tuple[ClusterState, int, int | None]:
    """The oldest state that leads to the moment, and the offset and the time at which to stop."""
    stop = await stop_after(log, moment)
    start = await origin(log, stop)
    if stop < start.first_offset:
        raise TrimmedError(start.first_offset)
    if not isinstance(moment, datetime):
        return start.state, stop, None
    if start.first_offset or await reached_by(log, to_ms(moment)) >= 0:
        # Only a fold tells whether the time is before a trim, a fresh start or a clock's step.
        return await _span(
            log, (await state_at(log, moment, on_progress)).chain.offset, on_progress
        )
    return start.state, stop, to_ms(moment)


def _unknown(state: ClusterState, name: str, as_job: bool, is_past: bool) -> UnknownNameError:
    gangs = [job.spec.title for job in state.job_index.jobs.values() if not job.spec.lone]
    known = sorted({*gangs, *(() if as_job else state.pods)})
    namespace, _, bare = name.rpartition("/")
    near = [key for key in known if key.partition("/")[2] == bare]
    near += [key for key in known if key.startswith(namespace) and bare in key.partition("/")[2]]
    near = near or get_close_matches(name, known, MAX_NAMED, MIN_LIKENESS)
    if near:
        remedy = f"Did you mean {', '.join(list(dict.fromkeys(near))[:MAX_NAMED])}?"
    else:
        remedy = "Give it as NAMESPACE/NAME; `headrace state` lists the pods."
    what = "job" if as_job else "pod or job"
    where = f" up to offset {state.chain.offset}" if is_past else ""
    return UnknownNameError(f"the log has no {what} {name}{where}", remedy)
