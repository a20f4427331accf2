"""One round of forecasts. As a program, it reads a request and writes the result."""

import asyncio
import pickle
import sys
from typing import NamedTuple

from headrace.clock import timestamp
from headrace.core.state import ClusterState
from headrace.log.address import Address
from headrace.log.cursor import state_at
from headrace.log.interface import Message
from headrace.log.kafka_security import use_config
from headrace.log.opening import open_log
from headrace.simulation.cluster import Simulation
from headrace.simulation.forecasts import forecast, forecast_record, in_words, waiting_pods
from headrace_schemas.events import Ticked
from headrace_schemas.forecasts import Forecast

# A forecast is news if a time has moved by a minute and by a tenth of the wait, or its position by
# a tenth.
MIN_SHIFT_MS = 60_000
PARTS = 10


class Request(NamedTuple):
    address: Address
    kafka_config: str | None
    pool: str
    now_ms: int
    """The log's time, which an idle log has yet to record."""
    most: int
    """How many forecasts the record may hold."""
    tells_every_pod: bool
    """And not only those with news, since the last binder may have stopped halfway."""


class Result(NamedTuple):
    record: Message | None
    forecasts: int
    messages: dict[str, tuple[str, str]]
    """By pod, its UID and its job's forecast in words."""


def make_round(state: ClusterState, request: Request) -> Result:
    """It uses the state up."""
    if state.chain.format < 2 or not state.current:
        return Result(None, 0, {})
    clock = Simulation(state.policy)
    clock.resume(state)
    clock.now_ms = max(state.now_ms, request.now_ms)
    clock.publish([Ticked()])
    now_ms, jobs = state.now_ms, dict(state.job_index.jobs)
    pods = {name: list(waiting_pods(job)) for name, job in jobs.items()}
    # A pod that has come since has not been told.
    told = {
        name: job.forecast
        for name, job in jobs.items()
        if job.forecast and all(pod.created_ms <= job.forecast.made_ms for pod in pods[name])
    }
    made = forecast(state).jobs

    def urgency(name: str) -> tuple[int, int]:
        return told[name].made_ms if name in told else -1, made[name].position or 0

    changed = (name for name in made if name not in told or _is_news(told[name], made[name]))
    news = {name: made[name] for name in sorted(changed, key=urgency)[: request.most]}
    messages = {
        pod.key: (pod.uid, _message(found, jobs[name].spec.queue))
        for name, found in (news | told | news if request.tells_every_pod else news).items()
        for pod in pods[name]
    }
    return Result(forecast_record(news, now_ms) if news else None, len(news), messages)


def _is_news(old: Forecast, new: Forecast) -> bool:
    if (old.no_basis, old.position is None) != (new.no_basis, new.position is None):
        return True
    if abs((old.position or 0) - (new.position or 0)) * PARTS > (new.position or 0):
        return True
    if old.latest_ms is not None and old.latest_ms + MIN_SHIFT_MS < new.made_ms:
        return True
    times = (
        (old.expected_ms, new.expected_ms),
        (old.earliest_ms, new.earliest_ms),
        (old.latest_ms, new.latest_ms),
    )
    least_ms = max(MIN_SHIFT_MS, ((new.expected_ms or 0) - new.made_ms) // PARTS)
    return any(
        # A time that has passed says "any moment now", as does the present.
        abs(max(was, new.made_ms) - now) > max(least_ms, (now - new.made_ms) // PARTS)
        for was, now in times
        if was is not None and now is not None
    )


def _message(found: Forecast, queue: str) -> str:
    place = f' Its job is number {found.position} in queue "{queue}".' if found.position else ""
    return f"{timestamp(found.made_ms)}: {in_words(found)}.{place}"


async def _read(request: Request) -> ClusterState:
    use_config(request.kafka_config)
    async with open_log(request.address) as log:
        return await state_at(log.pool(request.pool), None)


def main() -> None:
    request: Request = pickle.load(sys.stdin.buffer)
    result = make_round(asyncio.run(_read(request)), request)
    # As a plain tuple, since this module's classes are those of `__main__` here.
    pickle.dump(tuple(result), sys.stdout.buffer)


if __name__ == "__main__":
    main()
