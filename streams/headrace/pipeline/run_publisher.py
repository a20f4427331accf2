"""Publishing each run that has ended, and counting waits and lost GPU-time."""

from contextlib import suppress

from pydantic import ValidationError

from headrace.core.state import ClusterState
from headrace.log.interface import Log, Message, MissingRecordError, entry_at
from headrace.log.runs import Labels, PodRun, order, published
from headrace.pipeline.metrics import EVICTED_GPU_SECONDS, WAIT_SECONDS
from headrace_schemas.runs import Run

_MILLI_MS_PER_GPU_SECOND = 1_000_000


class RunPublisher:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._unsent: list[tuple[tuple[int, str, int], Run]] = []
        self._counts_from = 0
        self._is_placed = False
        """Whether it has seen how far the topic goes."""

    async def take_over(self) -> None:
        """Another process has counted what the log holds by now, and published some of it."""
        self._counts_from, self._is_placed = await self._log.history.end(), False

    def note(
        self, state: ClusterState, started: list[PodRun], ended: list[tuple[PodRun, Labels]]
    ) -> None:
        """Call after each record."""
        if state.chain.offset >= self._counts_from:
            for run in started:
                waited_s = (run.start_ms - run.created_ms) / 1000
                WAIT_SECONDS.labels(state.pool, run.queue).observe(max(0, waited_s))
                # Prometheus sees no increase in a counter's first sample.
                EVICTED_GPU_SECONDS.labels(state.pool, run.queue)
            for run in (run for run, _ in ended if run.ending == "Evicted"):
                lost_s = run.gpu_milli * run.duration_ms / _MILLI_MS_PER_GPU_SECOND
                EVICTED_GPU_SECONDS.labels(state.pool, run.queue).inc(lost_s)
        if ended and self._log.runs:
            made = ((order(run), published(run, labels, state)) for run, labels in ended)
            self._unsent += ((place, run) for place, run in made if run)

    async def publish(self) -> None:
        if not (self._unsent and (topic := self._log.runs)):
            return
        if not self._is_placed:
            if last := await self._last_published():
                log_id, place = (
                    last.id.partition("/")[0],
                    (last.offset, last.pod, last.start_offset),
                )
                self._unsent = [
                    (at, run)
                    for at, run in self._unsent
                    if at > place or not run.id.startswith(log_id)
                ]
                # Those that it has yet to fold may be there too.
                self._is_placed = bool(self._unsent)
            else:
                self._is_placed = True
        if count := len(self._unsent):
            await topic.append([Message("Run", run.encode(), run.id) for _, run in self._unsent])
            del self._unsent[:count]

    async def _last_published(self) -> Run | None:
        topic = self._log.runs
        with suppress(MissingRecordError, ValidationError):
            if topic and (end := await topic.end()) > await topic.start():
                return Run.model_validate_json((await entry_at(topic, end - 1)).value)
        return None
