"""What can happen to a call between a process and a server."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from random import Random
from typing import NamedTuple, TypeVar

from testbed.faults.loop import PROCESS, Period, Process, VirtualLoop

Answer = TypeVar("Answer")

# Most calls are idle polls, and a fault there shows little.
READ_RISK = 0.15
LONGEST_DELAY_S = 60


@dataclass(frozen=True)
class Weather:
    """The chance of each fault, for one write."""

    slow_request: float = 0
    slow_reply: float = 0
    lost_request: float = 0
    lost_reply: float = 0
    late_landing: float = 0
    """The caller gives up, and the call takes effect afterwards."""
    strike: float = 0
    """The caller is killed or frozen, just before it sends or just after."""


class Call(NamedTuple):
    process: Process | None
    sent_at: float


class Server:
    """Whether it can be reached, and who waits for its news."""

    def __init__(self) -> None:
        self.cuts = Counter[Process | None]()
        """The processes that cannot reach it. None stands for all of them."""
        self.restarts = 0
        """A restart ends every watch, and loses the calls that are on their way."""
        self.serving: Call | None = None
        self._waiting: dict[Hashable, list[asyncio.Future]] = {}

    def is_cut_off(self, process: Process | None) -> bool:
        return bool(self.cuts.get(None) or self.cuts.get(process))

    def news(self, topic: Hashable) -> asyncio.Future:
        future = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(topic, []).append(future)
        return future

    def announce(self, topic: Hashable) -> None:
        for future in self._waiting.pop(topic, ()):
            _settle(future, None)

    def cut(self, process: Process | None = None) -> None:
        self.cuts[process] += 1
        self._wake_all()

    def mend(self, process: Process | None = None) -> None:
        self.cuts[process] -= 1

    def restart(self) -> None:
        self.restarts += 1
        self._wake_all()

    def serve(self, call: Call, act: Callable[[], Answer]) -> Answer:
        self.serving = call
        try:
            return act()
        finally:
            self.serving = None

    def _wake_all(self) -> None:
        for topic in list(self._waiting):
            self.announce(topic)


class Network:
    def __init__(self, loop: VirtualLoop, chance: Random, note: Callable[[str], None]) -> None:
        self._loop, self._chance, self._note = loop, chance, note
        self.strike: Callable[[Process], None] = lambda _: None
        self.weather: Weather | None = None
        self.quiet_at = 0.0
        """When the last call that a fault has delayed will have ended."""
        self._last_landings: dict[Hashable, float] = {}

    async def call(
        self,
        server: Server,
        act: Callable[[], Answer],
        *,
        write: bool = False,
        line: Hashable | None = None,
    ) -> Answer:
        """Raises `ConnectionError` if no answer comes. Calls of one `line` land in order."""
        loop, process = self._loop, PROCESS.get()
        fault = self._fault(write) if self.weather else None
        if fault == "strike" and self._chance.random() < 0.5:
            self.strike(process)
            await asyncio.sleep(0)
            fault = None
        reply = loop.create_future()
        call, restarts, delay_s = Call(process, loop.time()), server.restarts, self._delay_s(fault)
        if process and fault not in (None, "lost_reply"):
            process.delays.append(Period(call.sent_at, call.sent_at + delay_s))
        landing = loop.time() + self._chance.uniform(0.001, 0.01)
        landing += delay_s if fault in ("slow_request", "late_landing", "strike") else 0
        if line:
            landing = max(landing, self._last_landings.get(line, 0) + 1e-6)
            self._last_landings[line] = landing

        def land() -> None:
            lost = fault == "lost_request" or server.is_cut_off(process)
            if lost or server.restarts != restarts:
                answer = ConnectionError("the server cannot be reached")
            else:
                answer = server.serve(call, act)
            if fault in ("slow_reply", "lost_request"):
                loop.after(delay_s, _settle, reply, answer)
            else:
                _settle(reply, ConnectionError("no reply") if fault == "lost_reply" else answer)

        loop.after(landing - loop.time(), land)
        if fault == "late_landing":
            loop.after(delay_s * self._chance.random() / 2, _settle, reply, ConnectionError("late"))
        elif fault == "strike":
            self.strike(process)
        if isinstance(answer := await reply, ConnectionError):
            raise answer
        return answer

    def _fault(self, write: bool) -> str | None:
        draw = self._chance.random() / (1 if write else READ_RISK)
        for fault, risk in vars(self.weather).items():
            if (draw := draw - risk) < 0:
                self._note(fault.replace("_", " "))
                return fault
        return None

    def _delay_s(self, fault: str | None) -> float:
        if fault is None:
            return 0
        delay_s = spread(self._chance, 0.02, LONGEST_DELAY_S)
        self.quiet_at = max(self.quiet_at, self._loop.time() + delay_s + 1)
        return delay_s


def spread(chance: Random, shortest: float, longest: float) -> float:
    """Each order of magnitude is as likely as the next."""
    return shortest * (longest / shortest) ** chance.random()


def _settle(future: asyncio.Future, result: object) -> None:
    if not future.done():
        future.set_result(result)
