"""Users, controllers and kubelets: who submits the made-up jobs, runs them and tidies up."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

from headrace.kube.objects.pod_groups import KAI
from headrace.simulation.objects import deletion, unplaced
from headrace_schemas.commands import BindPod, Command, EvictPod
from headrace_schemas.events import Event, ObjectUpserted
from headrace_schemas.groups import Membership, PodGroup, Reference, Wishes
from headrace_schemas.objects import Pod
from testbed.workload.fleet import TEAMS, Family
from testbed.workload.menu import MENU, JobKind

STEP_MS = 60_000

# Lengths of time, in steps.
_RUN = (3, 25)
_GRACE = 2
_RETENTION = 2
_PATIENCE = 5
# Searching for victims costs far more than anything else, so the whole cards run short only in
# the rush that opens each season, and only by this much. The other families never do.
_SEASON = 20
_RUSH = 3
_RUSH_EXCESS_MILLI = 8000
_USUAL_LOAD_PERCENT = 70
# Ordinary, urgent, and too high to be preempted.
_PRIORITIES = (50,) * 16 + (75,) * 3 + (125,)

_Chore = Callable[[], Iterable[Event]]


@dataclass(slots=True)
class _Job:
    family: Family
    kind: JobKind
    run_steps: int
    group: PodGroup | None
    pods_left: int


@dataclass(slots=True)
class _Task:
    job: _Job
    pod: Pod
    bound: bool = False
    ending: bool = False


class Traffic:
    def __init__(self, seed: int, capacity_milli: Counter[Family], scheduler_name: str) -> None:
        self._chance = random.Random(seed)
        self._capacity_milli, self._scheduler_name = capacity_milli, scheduler_name
        self._asked_milli: Counter[Family] = Counter()
        self._tasks: dict[str, _Task] = {}
        self._agenda: defaultdict[int, list[_Chore]] = defaultdict(list)
        self._numbers = count()
        self._step = self.now_ms = 0

    def step(self) -> Iterator[Event]:
        """What an informer would report next. Each event is made when it is asked for."""
        self._step += 1
        for chore in self._agenda.pop(self._step, ()):
            yield from chore()
        season, age = divmod(self._step, _SEASON)
        busy = TEAMS[season % len(TEAMS)]
        for family, capacity in self._capacity_milli.items():
            wanted = capacity * _USUAL_LOAD_PERCENT // 100
            teams: tuple[str, ...] = TEAMS
            if family == "whole" and season and age < _RUSH:
                # One team borrows all that is idle, and then everybody wants more.
                wanted = capacity + (_RUSH_EXCESS_MILLI if age else 0)
                teams = TEAMS if age else (busy,)
            while self._asked_milli[family] < wanted:
                yield from self._submit(family, self._chance.choice(teams))

    def obey(self, command: Command) -> None:
        if isinstance(command, BindPod):
            task = self._tasks[command.uid]
            task.bound = True
            self._later(1, partial(self._start, task, command))
            self._later(task.job.run_steps, partial(self._succeed, task))
        elif isinstance(command, EvictPod):
            task = self._tasks[command.uid]
            task.ending = True
            self._later(1, partial(self._change, task, terminating=True))
            self._later(_GRACE, partial(self._replace, task))

    def _later(self, steps: int, chore: _Chore) -> None:
        self._agenda[self._step + steps].append(chore)

    def _submit(self, family: Family, team: str) -> Iterator[Event]:
        chance, kinds = self._chance, MENU[family]
        (kind,) = chance.choices(kinds, [each.weight for each in kinds])
        name, priority = f"{kind.name}-{next(self._numbers)}", chance.choice(_PRIORITIES)
        group = reference = None
        if kind.pods > 1:
            reference = Reference(collection=KAI, name=name)
            group = PodGroup(
                namespace=team,
                name=name,
                uid=f"uid-{name}",
                source=KAI,
                created_ms=self.now_ms,
                min_member=kind.pods,
            )
            yield ObjectUpserted(object=group)
        job = _Job(family, kind, chance.randint(*_RUN), group, kind.pods)
        self._asked_milli[family] += kind.gpu_milli * kind.pods
        template = Pod(
            namespace=team,
            name=name,
            uid="",
            scheduler_name=self._scheduler_name,
            priority=priority,
            needs=kind.needs,
            membership=Membership(group=reference, wishes=Wishes(queue=team)),
        )
        for _ in range(kind.pods):
            yield self._create(job, template)

    def _create(self, job: _Job, template: Pod) -> Event:
        """A gang's controller makes up a name each time. A lone pod comes back under its own."""
        number = next(self._numbers)
        name = f"{job.group.name}-{number}" if job.group else template.name
        pod = unplaced(template, name=name, uid=f"uid-{number}", created_ms=self.now_ms)
        task = self._tasks[pod.uid] = _Task(job, pod)
        self._later(_PATIENCE, partial(self._give_up, task))
        return ObjectUpserted(object=pod)

    def _change(self, task: _Task, **fields: object) -> Iterator[Event]:
        task.pod = task.pod.model_copy(update=fields)
        yield ObjectUpserted(object=task.pod)

    def _start(self, task: _Task, bind: BindPod) -> Iterator[Event]:
        yield from self._change(
            task, phase="Running", node=bind.node, portions=bind.portions, started_ms=self.now_ms
        )

    def _succeed(self, task: _Task) -> Iterator[Event]:
        if not task.ending:
            self._asked_milli[task.job.family] -= task.job.kind.gpu_milli
            self._later(_RETENTION, partial(self._tidy, task))
            yield from self._change(task, phase="Succeeded")

    def _give_up(self, task: _Task) -> Iterator[Event]:
        if not task.bound:
            self._asked_milli[task.job.family] -= task.job.kind.gpu_milli
            yield from self._tidy(task)

    def _replace(self, task: _Task) -> Iterator[Event]:
        del self._tasks[task.pod.uid]
        yield deletion(task.pod)
        yield self._create(task.job, task.pod)

    def _tidy(self, task: _Task) -> Iterator[Event]:
        del self._tasks[task.pod.uid]
        yield deletion(task.pod)
        task.job.pods_left -= 1
        if task.job.group and not task.job.pods_left:
            yield deletion(task.job.group)
