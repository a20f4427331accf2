"""Plays the demo's users, kubelets and controllers around the real core."""

from collections import defaultdict

from headrace.simulation.cluster import Simulation
from headrace.simulation.demo.objects import gang, pods, replacement
from headrace.simulation.demo.story import DAY_MINUTES, Job, cluster, jobs
from headrace_schemas.objects import Pod

MINUTE_MS = 60_000


def play_demo(simulation: Simulation) -> None:
    """From the simulation's present time, for `DAY_MINUTES`."""
    start_ms, day = simulation.now_ms, _Day(simulation)
    simulation.create(cluster())
    for minute in range(DAY_MINUTES):
        simulation.now_ms = start_ms + minute * MINUTE_MS
        day.play(minute)


class _Day:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._jobs = jobs()
        self._live: dict[str, tuple[Pod, Job]] = {}
        self._ending: defaultdict[int, list[Pod]] = defaultdict(list)

    def play(self, minute: int) -> None:
        simulation = self._simulation
        offset = simulation.state.chain.offset
        self._replace_the_evicted()
        self._finish(self._ending.pop(minute, []))
        for job in self._jobs:
            if job.minute == minute:
                self._submit(job)
        if simulation.state.chain.offset > offset:
            for bind in simulation.schedule():
                pod, job = self._live[bind.pod]
                self._ending[minute + job.run_minutes].append(pod)

    def _submit(self, job: Job) -> None:
        now_ms = self._simulation.now_ms
        created = pods(job.key, job.replicas, job.needs, now_ms, as_gang=job.is_gang)
        self._live |= {pod.key: (pod, job) for pod in created}
        group = [gang(job.key, job.replicas, now_ms)] if job.is_gang else []
        self._simulation.create([*group, *created])

    def _finish(self, due: list[Pod]) -> None:
        # One that was evicted since has a successor, with an end of its own.
        done = [pod for pod in due if self._live[pod.key][0] is pod]
        self._simulation.delete(done)

    def _replace_the_evicted(self) -> None:
        simulation = self._simulation
        evicted = [self._live[key] for key, pod in simulation.state.pods.items() if pod.evicted]
        simulation.delete(pod for pod, _ in evicted)
        for pod, job in evicted:
            self._live[pod.key] = replacement(pod, simulation.now_ms), job
        simulation.create(self._live[pod.key][0] for pod, _ in evicted)
