"""When each waiting job is expected to start, and how to say so."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from headrace.clock import timestamp
from headrace.core.engine.cycle_state import QuotaHeadroom, next_batch
from headrace.core.engine.demand import most_for_one_job, queue_tree
from headrace.core.engine.empty_cluster import EmptyCluster
from headrace.core.fork import fork
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import Shape, within
from headrace.core.projections.jobs import Job
from headrace.core.projections.queue_policies import ancestry
from headrace.core.state import ClusterState
from headrace.log.interface import Message
from headrace.simulation.calibration import Calibration
from headrace.simulation.cluster import OWNER
from headrace.simulation.future import HORIZON_MS, ForwardRun
from headrace_schemas.forecasts import Forecast, JobForecast, NoBasis, StartsForecast
from headrace_schemas.records import FORMAT_VERSION, EventBatch

_DAY_MS = 24 * 3_600_000


class Forecasts(NamedTuple):
    jobs: dict[str, Forecast]
    """By id. A job starts when the first of its waiting pods does."""
    pods: dict[str, Forecast]


def forecast(
    state: ClusterState,
    *,
    only: Job | None = None,
    resubmits: bool | None = None,
    limits_alone: bool = False,
) -> Forecasts:
    """For every waiting job, or `only` for one. It uses the state up, so give it a fork.

    `resubmits` is whether an evicted pod comes back without a controller, as a simulation's do.
    `limits_alone` leaves out the run times that were learned, to show what they are worth.
    """
    now_ms, positions = state.now_ms, _positions(state)
    jobs = [only] if only else [*positions, *state.job_index.nominated.values()]
    waiting = {job: list(waiting_pods(job)) for job in jobs}
    hopeless = set(_hopeless(state, waiting))
    learned_ms = {} if limits_alone else _learned_ms(state)
    calibration = Calibration(state, _guessed_share(state, learned_ms))
    if resubmits is None:
        resubmits = state.chain.informer.owner == OWNER
    awaited = [pod.key for pods in waiting.values() for pod in pods if pod not in hopeless]
    soonest_ms = _soonest_ms(state, awaited)
    run = ForwardRun(state, learned_ms, resubmits=resubmits)
    run.until_started(awaited)
    blockers = _Blockers(state)

    def of_pod(job: Job, pod: PodState) -> Forecast:
        if (start_ms := run.starts_ms.get(pod.key)) is not None:
            from_ms = min(start_ms, soonest_ms.get(pod.key, now_ms))
            earliest, latest = calibration.range_ms(start_ms - from_ms)
            return Forecast(
                made_ms=now_ms,
                position=positions.get(job),
                expected_ms=start_ms,
                earliest_ms=from_ms + earliest,
                latest_ms=from_ms + latest,
            )
        why: NoBasis = "NeedsChange"
        blocker = None
        if pod not in hopeless and run.is_cut_short:
            why = "TooFarAhead"
        elif pod not in hopeless and (blocker := blockers.of(pod)):
            why = "UnknownRunTimes"
        return Forecast(made_ms=now_ms, position=positions.get(job), no_basis=why, blocker=blocker)

    made = Forecasts({}, {})
    for job, pods in waiting.items():
        if own := {pod.key: of_pod(job, pod) for pod in pods}:
            made.pods.update(own)
            made.jobs[job.spec.id] = min(own.values(), key=_soonest_first)
    return made


def forecast_record(made: dict[str, Forecast], now_ms: int) -> Message:
    """Like the binder's outcomes it has no epoch, but only format level 2 knows it."""
    jobs = tuple(JobForecast(job=name, forecast=found) for name, found in made.items())
    events = (StartsForecast(jobs=jobs),)
    return Message.of(EventBatch(version=FORMAT_VERSION, time_ms=now_ms, events=events))


def in_words(found: Forecast) -> str:
    if found.expected_ms is not None:
        if found.earliest_ms == found.latest_ms:
            return f"Expected to start at {timestamp(found.expected_ms)}"
        return (
            f"Expected to start at {timestamp(found.expected_ms)}, and with 80% chance between "
            f"{timestamp(found.earliest_ms or 0)} and {timestamp(found.latest_ms or 0)}"
        )
    match found.no_basis:
        case "UnknownRunTimes":
            why = (
                f"it waits for pods such as {found.blocker}, which have no time limit left and no "
                "history to go by"
            )
        case "TooFarAhead":
            why = (
                "it lies beyond what a forecast covers, which is "
                f"{HORIZON_MS // _DAY_MS} days or a fixed amount of work"
            )
        case _:
            why = "waiting alone will not start it"
    return f"No start can be forecast: {why}"


def _soonest_first(found: Forecast) -> tuple[bool, int, bool]:
    return found.expected_ms is None, found.expected_ms or 0, found.no_basis == "NeedsChange"


def _positions(state: ClusterState) -> dict[Job, int]:
    """Jobs that cannot be tried as they stand come after those that can."""
    jobs = (job for job_class in state.job_index.job_classes.values() for job in job_class)
    lengths, positions = Counter[str](), {}
    for job in sorted(jobs, key=lambda job: (not next_batch(state, job), job.order())):
        lengths[job.spec.queue] += 1
        positions[job] = lengths[job.spec.queue]
    return positions


def waiting_pods(job: Job) -> Iterator[PodState]:
    return (p for p in job.pods.values() if p.stage in ("pending", "waiting") and not p.replaces)


def _hopeless(state: ClusterState, waiting: dict[Job, list[PodState]]) -> Iterator[PodState]:
    """The pods that would not start even if all others ended."""
    empty, tree, known = EmptyCluster(state), queue_tree(state), dict[object, bool]()
    charges = QuotaHeadroom(state, tree)
    for job, pods in waiting.items():
        if not job.unplaced_count:
            continue
        leaf = tree.leaf(job.spec.queue)
        if leaf is None or job.is_blocked or not job.is_ready:
            yield from pods
        elif job.spec.lone and job.listed_class in known:
            yield from pods if known[job.listed_class] else ()
        else:
            most = most_for_one_job(leaf, job.spec.preemptible)
            fits = within(charges.least_cost(next_batch(state, job)), most)
            unfit = empty.infeasible_pods(job) if fits else pods
            known[job.listed_class] = bool(unfit)
            yield from unfit
        yield from (pod for pod in pods if pod.shape.needs.gates)


def _soonest_ms(state: ClusterState, pods: list[str]) -> dict[str, int]:
    """Their starts if every job ended at once. What the calendar decides is not uncertain."""
    if not (pods and (state.catalog.reservations or state.spending.exhausted)):
        return {}
    run = ForwardRun(fork(state), dict.fromkeys(state.job_index.jobs, 0), resubmits=False)
    run.until_started(pods)
    return run.starts_ms


def _learned_ms(state: ClusterState) -> dict[str, int]:
    """How much longer each job will run, where more is known than its limit."""
    estimates = (
        (name, state.run_times.remaining(job, state.now_ms))
        for name, job in state.job_index.jobs.items()
    )
    return {name: e.quantile_ms(50) for name, e in estimates if e and e.basis == "history"}


def _guessed_share(state: ClusterState, learned_ms: dict[str, int]) -> float:
    """Of the jobs that are expected to end, those with no limit."""
    jobs = state.job_index.jobs
    guessed = sum(not jobs[name].limit_ms for name in learned_ms)
    return guessed and guessed / (guessed + sum(bool(job.limit_ms) for job in jobs.values()))


class _Blockers:
    """The pods that never ended in a forward run."""

    def __init__(self, state: ClusterState) -> None:
        self._state, self._empty = state, EmptyCluster(state)
        placed = (pod for pod in state.pods.values() if pod.node and not pod.nominated)
        self._pods = sorted(placed, key=lambda pod: (pod.frees.basic, pod.key), reverse=True)
        self._known: dict[tuple[Shape, str | None], str | None] = {}

    def of(self, waiting: PodState) -> str | None:
        """The largest of its like, by preference on a node that would suit it."""
        shape, verdict = waiting.shape, waiting.report and waiting.report.verdict
        queue = verdict.queue if verdict else None
        if (shape, queue) not in self._known:
            slots, nodes = self._empty.slots(shape), self._state.nodes
            alike = [pod for pod in self._pods if pod.shape.wants_gpus or not shape.wants_gpus]

            def rank(pod: PodState) -> tuple[bool, bool]:
                # If a queue's limit holds it back, only that queue's pods do.
                path = ancestry(self._state.catalog.queues, pod.job.spec.queue) if pod.job else ()
                return queue is None or queue in path, bool(slots[nodes[pod.node or ""].row])

            best = next((pod for pod in alike if all(rank(pod))), None)
            best = best or max(alike, key=rank, default=None)
            self._known[shape, queue] = best.key if best else None
        return self._known[shape, queue]
