"""Keeping forecasts current in the log and on the pods, with no work in the binder's own process.

Each round is a process of its own, at the lowest priority, which reads the log and ends. So it
shares no interpreter lock with a bind, holds no memory between rounds, and its faults are its own.
"""

import asyncio
import os
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import structlog

from headrace.kube.api import Api
from headrace.kube.event_recorder import write_forecast
from headrace.log.address import Address
from headrace.log.interface import Log
from headrace.log.kafka_security import config_file
from headrace.pipeline.binder import forecast_round
from headrace.pipeline.binder.forecast_round import Request, Result
from headrace.pipeline.binder.log_view import LogView
from headrace.pipeline.binder.status_updater import write_with_retries
from headrace.pipeline.concurrency import BindLimiter, until_first_ends
from headrace_schemas.forecasts import MAX_FORECASTS_PER_EVENT

POLL_S = 5.0
MIN_REST_S = 15.0
# So that forecasts take a tenth of one core at most.
REST_PER_WORK = 9
MAX_REST_S = 600.0
# Jobs outlive their expected ends, so forecasts change even if nothing else does.
REFRESH_S = 300.0
ROUND_TIMEOUT_S = 300.0
LOWEST_PRIORITY = 19
MAX_CAUSE_CHARS = 500

FORECASTS_PER_S = 1.0
POD_WRITES_PER_S = 5.0

logger = structlog.get_logger()


class Forecaster:
    def __init__(
        self, api: Api, address: Address, log: Log, view: LogView, limiter: BindLimiter
    ) -> None:
        self._api, self._address, self._log = api, address, log
        self._view, self._limiter = view, limiter
        self._allowance, self._allowed_at = float(MAX_FORECASTS_PER_EVENT), time.monotonic()
        """How many forecasts may go to the log now."""
        self._unwritten: dict[str, tuple[str, str]] = {}
        """By pod, its UID and its latest forecast in words."""
        self._has_unwritten = asyncio.Event()
        self._is_first_round = True

    async def run(self) -> None:
        await until_first_ends(self._keep_forecasting(), self._keep_writing())

    async def _keep_forecasting(self) -> None:
        view, seen, due_s, was_waiting = self._view, None, 0.0, False
        while True:
            await asyncio.sleep(POLL_S)
            state, began_s = view.state, time.monotonic()
            # Most pods are bound within one poll, and need no forecast.
            had_waited, was_waiting = was_waiting, bool(state.job_index.job_classes)
            is_wanted = (now := (state.changed_at, state.chain.seq)) != seen or began_s >= due_s
            if had_waited and was_waiting and is_wanted and state.current:
                is_complete = await self._forecast()
                seen, due_s = now if is_complete else None, began_s + REFRESH_S
                rest_s = REST_PER_WORK * (time.monotonic() - began_s)
                await asyncio.sleep(min(max(MIN_REST_S, rest_s), MAX_REST_S) - POLL_S)

    async def _forecast(self) -> bool:
        """Return whether no news was left out."""
        earned = FORECASTS_PER_S * (time.monotonic() - self._allowed_at)
        self._allowance = min(self._allowance + earned, MAX_FORECASTS_PER_EVENT)
        self._allowed_at = time.monotonic()
        request = Request(
            address=self._address,
            kafka_config=config_file(),
            pool=self._log.name,
            now_ms=self._view.now_ms(),
            most=int(self._allowance),
            tells_every_pod=self._is_first_round,
        )
        if (result := await _in_another_process(request)) is None:
            return False
        self._allowance -= result.forecasts
        self._is_first_round = False
        if result.record:
            await self._limiter.wait_for_binds()
            await self._log.history.append([result.record])
        self._unwritten |= result.messages
        self._has_unwritten.set()
        return result.forecasts < request.most

    async def _keep_writing(self) -> None:
        while True:
            await self._has_unwritten.wait()
            self._has_unwritten.clear()
            for key in list(self._unwritten):
                await self._limiter.wait_for_binds()
                (uid, message), pod = self._unwritten.pop(key), self._view.state.pods.get(key)
                if pod and pod.uid == uid and pod.stage == "pending":
                    write = partial(write_forecast, self._api, key, uid, message)
                    await write_with_retries(write, f"Pod {key}")
                    await asyncio.sleep(1 / POD_WRITES_PER_S)


async def _in_another_process(request: Request) -> Result | None:
    """Not by the event loop's own means, which copy this process while the loop stands still."""
    command = sys.executable, "-P", "-m", forecast_round.__name__
    pipe, process = subprocess.PIPE, None
    try:
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)  # noqa: ASYNC220
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, process.pid, LOWEST_PRIORITY)
        sent = pickle.dumps(request)
        out, errors = await asyncio.to_thread(process.communicate, sent, ROUND_TIMEOUT_S)
        if process.returncode == 0:
            return Result(*pickle.loads(out))
        cause = errors.decode(errors="replace")[-MAX_CAUSE_CHARS:] or f"status {process.returncode}"
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    finally:
        if process:
            process.kill()
    logger.warning("a round of forecasts failed", pool=request.pool, cause=cause)
    return None
