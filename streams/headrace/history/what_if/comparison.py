"""The record, beside its rerun as it was and its rerun as it might have been."""

from collections.abc import Callable
from contextlib import AbstractContextManager, aclosing
from dataclasses import dataclass
from datetime import UTC, datetime
from tempfile import TemporaryFile

from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.history.what_if.meter import Outcome
from headrace.history.what_if.recording import Recording
from headrace.history.what_if.rerun import Rerun
from headrace.history.what_if.scenario import Scenario
from headrace.history.what_if.script import Script
from headrace.log.cursor import Cursor, Moment, refuse_fresh_start, state_at
from headrace.log.interface import Log
from headrace.log.snapshots import Start, origin
from headrace.simulation.cluster import OWNER

Progress = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]


@dataclass(frozen=True, slots=True)
class Comparison:
    since_ms: int
    until_ms: int
    changes: list[str]
    reproduced: bool
    """The baseline has the record's placements and evictions, at their times, and its figures."""
    other_scheduler: bool
    """Another scheduler made the record, so the baseline is what Headrace would have done."""
    recorded: Outcome
    baseline: Outcome
    """Rerun with no change. How far it is from the record is the model's error."""
    rerun: Outcome
    assumptions: list[str]


async def what_if(
    log: Log, scenario: Scenario, since: Moment, until: Moment, progress: Progress
) -> Comparison:
    async def read_state(moment: Moment) -> ClusterState:
        if moment is None:
            return (await origin(log)).state
        with progress("Reading") as on_progress:
            return await state_at(log, moment, on_progress)

    state = await read_state(since)
    start = state.chain.offset + 1
    if isinstance(until, int):
        # A rerun cannot stop between an event and the decision that answers it.
        until = datetime.fromtimestamp((await read_state(until)).now_ms / 1000, UTC)
    end = await log.history.end() if until is None else (await read_state(until)).chain.offset + 1
    if start > end:
        raise HeadraceError("--since is later than --until", "Swap them.")
    # The log may be growing, so a time could mean another offset when it is asked for again.
    start_point = None if since is None else state.chain.offset
    with TemporaryFile() as cues, TemporaryFile() as fates:
        script = Script(cues, fates)
        recording = Recording(state, scenario, script)
        with progress("Reading") as on_progress:
            cursor = Cursor(log, Start(state), refuse_fresh_start)
            async with aclosing(cursor.read(end, on_progress)) as records:
                async for _, folded in records:
                    recording.read(folded)
        recorded, since_ms = recording.close(), recording.start_ms
        if since_ms is None:
            raise HeadraceError(
                "no cluster has been recorded up to this point", "Give a log with some history."
            )
        scenario.check_against(recording.overridden)
        keeps_time = state.chain.informer.owner != OWNER

        async def rerun(label: str, under: Scenario) -> Outcome:
            player = Rerun(await read_state(start_point), script, under, keeps_time=keeps_time)
            with progress(label) as on_progress:
                return player.play(since_ms, recording.overridden, on_progress)

        baseline = await rerun("Rerunning", Scenario(scheduler_names=scenario.scheduler_names))
        changed = scenario.changes_anything
        followed = scenario.policy_from(state.policy).scheduler_names
        return Comparison(
            since_ms=since_ms,
            until_ms=state.now_ms,
            changes=scenario.in_words(recording.overridden),
            reproduced=baseline == recorded,
            other_scheduler=not set(followed) <= set(state.policy.scheduler_names),
            recorded=recorded,
            baseline=baseline,
            rerun=await rerun("Rerunning with the changes", scenario) if changed else baseline,
            assumptions=_assumptions(script),
        )


def _assumptions(script: Script) -> list[str]:
    return [
        "Pods arrive at their recorded times, and run as long on any node as they did. One that "
        "was deleted while pending is deleted then too, unless it has started.",
        f"Pods that never ran or were cut short ({script.unfinished} here) run for the median of "
        "their queue's longer runs, or to the end if it has none.",
        "An eviction loses no work: the replacement runs for the time that was left. A recorded "
        "replacement comes only if its predecessor is evicted again, after the recorded delays.",
        f"A newly evicted pod has a termination grace of {script.grace_ms / 1000:g} s, and is "
        "then replaced.",
        "Other schedulers' pods, and pods first seen on a node, stay where they were recorded, "
        "even if that overfills the node. Volumes and disruption budgets stay as recorded.",
        "Binds and partitions take no time, and never fail.",
        "A wait runs from when the pod was first seen in this period. A pod that never started "
        "counts with its wait up to its deletion or the period's end.",
    ]
