"""What a cycle has done for one job, and the steps that say so in a decision."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from headrace.core.actions.trial import job_of
from headrace.core.jobs.job import Job
from headrace.core.pods import PodState
from headrace_schemas.decisions import Action, Bind, Evict, Hold, Release, Seat, Step, VictimRule

Eviction = tuple[PodState, PodState | None]
"""A victim, and the stand-in for its replacement if it is moved."""


@dataclass(slots=True, eq=False)
class Episode:
    """Becomes one group."""

    action: Action
    job: Job
    released: Sequence[PodState] = ()
    evicted: Sequence[Eviction] = ()
    placed: dict[str, PodState] = field(default_factory=dict)
    is_joint: bool = False
    """It is accepted or refused together with the cycle's other joint episodes."""

    def concerns(self) -> set[str | Job]:
        """The nodes and the jobs whose room it changes, apart from what it releases."""
        victims = (pod for eviction in self.evicted for pod in eviction if pod)
        nodes = (pod.node for pod in (*victims, *self.placed.values()) if pod.node)
        return {self.job, *map(job_of, self.placed.values()), *nodes}

    def steps(
        self, backfill_of: Callable[[Job], str | None], rules: Mapping[Job, VictimRule]
    ) -> Iterator[Step]:
        for pod in self.released:
            yield Release(pod=pod.key, uid=pod.uid)
        for victim, stand_in in self.evicted:
            seat = (
                Seat(node=stand_in.node, cards=stand_in.cards, portions=stand_in.grant.portions)
                if stand_in and stand_in.node
                else None
            )
            yield Evict(
                pod=victim.key, uid=victim.uid, move_to=seat, rule=rules.get(job_of(victim))
            )
        for pod in self.placed.values():
            if pod.node is not None:
                yield _placement(pod, pod.node, backfill_of(job_of(pod)))


def _placement(pod: PodState, node: str, backfill_for: str | None) -> Bind | Hold:
    step = partial(Bind, volumes=pod.volumes) if pod.volumes else Bind
    return (Hold if pod.held else step)(
        pod=pod.key,
        uid=pod.uid,
        node=node,
        cards=pod.grant.cards,
        portions=pod.grant.portions,
        backfill_for=backfill_for,
    )
