"""The connections to one Kafka cluster, and what to do when it does not answer."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import structlog
from aiokafka import AIOKafkaConsumer
from aiokafka.errors import KafkaError, KafkaTimeoutError

from headrace.backoff import Backoff
from headrace.errors import HeadraceError
from headrace.log.address import KafkaAddress

READER_PATIENCE_S = 30
CLOSE_TIMEOUT_S = 2
# A consumer that has met a partition's end cannot turn to another until its fetch has waited.
FETCH_WAIT_MS = 500
READER_FETCH_WAIT_MS = 50

Result = TypeVar("Result")
logger = structlog.get_logger()


class Clients:
    def __init__(self, address: KafkaAddress, *, patient: bool) -> None:
        self.address, self._patient = address, patient
        self._started: list[Any] = []
        self.idle_readers: list[AIOKafkaConsumer] = []

    async def start(self, kind: Callable[..., Any], **options: Any) -> Any:
        client = kind(bootstrap_servers=list(self.address.servers), client_id="headrace", **options)
        try:
            await client.start()
        except BaseException:
            await _stop(client)
            raise
        self._started.append(client)
        return client

    async def consumer(self, group: str | None = None) -> AIOKafkaConsumer:
        return await self.start(
            AIOKafkaConsumer,
            group_id=group,
            enable_auto_commit=False,
            fetch_max_wait_ms=FETCH_WAIT_MS if self._patient else READER_FETCH_WAIT_MS,
            # Any other choice would skip trimmed records silently.
            auto_offset_reset="none",
        )

    async def call(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        backoff = Backoff()
        while True:
            try:
                async with asyncio.timeout(None if self._patient else READER_PATIENCE_S):
                    return await attempt()
            except (KafkaError, OSError) as error:
                passing = isinstance(error, KafkaTimeoutError | OSError) or error.retriable
                if not (self._patient and passing):
                    raise unusable(self.address, error) from None
                logger.warning("Kafka is not answering; retrying", cause=repr(error))
            await backoff.pause()

    async def close(self) -> None:
        await asyncio.gather(*map(_stop, self._started))


async def _stop(client: Any) -> None:
    # A producer would otherwise wait for a dead broker for ever. A consumer that is retrying a
    # fetch raises a CancelledError of its own, which only `gather` can tell from ours.
    await asyncio.gather(asyncio.wait_for(client.stop(), CLOSE_TIMEOUT_S), return_exceptions=True)


def unusable(address: KafkaAddress, error: Exception) -> HeadraceError:
    cause = "it did not answer" if isinstance(error, TimeoutError) else str(error)
    return HeadraceError(
        f"cannot use the Kafka broker at {','.join(address.servers)}: {cause}",
        "Check the address, and that the broker is running and advertises a reachable listener.",
    )
