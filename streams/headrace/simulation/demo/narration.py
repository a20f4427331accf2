"""What the scheduler did about each of the demo's stories, read from the log."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from headrace.core.fold.records import fold
from headrace.core.rows import queue_rows
from headrace.core.state import ClusterState
from headrace.log.interface import Message
from headrace.simulation.demo.play import MINUTE_MS
from headrace.simulation.demo.story import Job, jobs
from headrace.simulation.geometries import spell_slices
from headrace_schemas.commands import BindPod, Command, EvictPod, PartitionNode
from headrace_schemas.records import EventBatch, decode_record

# Time enough for victims to leave.
SCENE_MS = 2 * MINUTE_MS


@dataclass(slots=True)
class Scene:
    job: Job
    time_ms: int
    commands: list[tuple[int, Command]] = field(default_factory=list)
    """Each with the offset of its decision."""
    outcome: list[str] = field(default_factory=list)


def narrate(log: Sequence[Message], start_ms: int) -> list[Scene]:
    scenes = [Scene(job, start_ms + job.minute * MINUTE_MS) for job in jobs() if job.story]
    state, unreported = ClusterState(), list(scenes)
    for offset, message in enumerate(log):
        record = decode_record(message.value)
        # Told just before the first record that is past it.
        while unreported and isinstance(record, EventBatch):
            if record.time_ms < unreported[0].time_ms + SCENE_MS:
                break
            scene = unreported.pop(0)
            scene.outcome = list(_outcome(scene.job, [each for _, each in scene.commands], state))
        commands = fold(state, offset, message.value).commands
        if unreported and state.now_ms >= unreported[0].time_ms:
            unreported[0].commands += [(offset, command) for command in commands]
    return scenes


def _outcome(job: Job, commands: list[Command], state: ClusterState) -> Iterator[str]:
    def is_its_own(pod: str) -> bool:
        return pod.rpartition("-")[0] == job.key

    evictions = [each for each in commands if isinstance(each, EvictPod)]
    for why in dict.fromkeys(each.message for each in evictions):
        yield f"{why}: {_listed(each.pod for each in evictions if each.message == why)}."
    for command in commands:
        if isinstance(command, PartitionNode):
            yield from _cuts(command)
    if binds := [each for each in commands if isinstance(each, BindPod) and is_its_own(each.pod)]:
        yield _placement(job, binds)
    team = job.key.partition("/")[0]
    row = queue_rows(state)[team]
    if (has := row.allocated.gpu) > (quota := row.deserved.gpu):
        yield f"Queue {team} borrows: it has {has:g} GPUs, on a quota of {quota:g}."
    reports = (each for each in state.reports() if is_its_own(each.pod))
    for why, count in Counter(each.message for each in reports).items():
        yield f"Left {_pods(count)} pending. {why}."


def _cuts(command: PartitionNode) -> Iterator[str]:
    for index, (old, new) in enumerate(zip(command.previous, command.cards, strict=True)):
        if old != new:
            card = f"card {index} of {command.node}"
            yield f"Cut {card} from {spell_slices(old)} into {spell_slices(new)}."


def _placement(job: Job, binds: list[BindPod]) -> str:
    together = " together" if job.is_gang and len({each.id.seq for each in binds}) == 1 else ""
    cards = [(each.node, card) for each in binds for card in each.cards]
    shared = f", sharing {len(set(cards))} cards" if len(set(cards)) < len(cards) else ""
    nodes = _listed(each.node for each in binds)
    return f"Bound {_pods(len(binds))}{together} to {nodes}{shared}."


def _pods(count: int) -> str:
    return f"{count} pod{'s' * (count != 1)}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(set(names)))
