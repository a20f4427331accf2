"""The connections to one Kafka cluster, and what to do when it does not answer."""

import asyncio
import math
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import structlog
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, errors
from aiokafka.conn import collect_hosts, create_conn

from headrace.backoff import Backoff
from headrace.errors import HeadraceError
from headrace.log.address import KafkaAddress
from headrace.log.interface import Appends, UnreachableLogError
from headrace.log.kafka_security import in_use

# The others go on naming a dead broker to their clients until its session ends, by default in 9 s.
DEAD_BROKER_TIMEOUT_S = 30
READER_TIMEOUT_S = 30
CONNECT_TIMEOUT_S = 15
CLOSE_TIMEOUT_S = 2
# A consumer that has met a partition's end cannot turn to another until its fetch has waited.
FETCH_WAIT_MS = 50
# One that only follows a partition is woken by the next record, however long it waits.
FOLLOWER_FETCH_WAIT_MS = 5_000
# aiokafka's fetcher is woken whenever it has work, and by default five times a second besides.
FETCHER_POLL_MS = 5_000
PROBE_TIMEOUT_MS = 2_000

_LOGIN_ERRORS = (
    errors.SaslAuthenticationFailed,
    errors.UnsupportedSaslMechanismError,
    errors.IllegalSaslStateError,
)
_ACL_ERRORS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
)

Result = TypeVar("Result")
logger = structlog.get_logger()


class Clients:
    def __init__(self, address: KafkaAddress, *, retries: bool) -> None:
        """With `retries`, a call waits out an outage."""
        self.address, self._retries = address, retries
        self.appends = Appends()
        self._started: list[Any] = []
        self._idle_readers: list[AIOKafkaConsumer] = []

    async def start(self, kind: Callable[..., Any], **options: Any) -> Any:
        options |= in_use().client_options()
        client = kind(bootstrap_servers=list(self.address.servers), client_id="headrace", **options)
        try:
            await client.start()
        except BaseException as error:
            await _stop(client)
            if isinstance(error, errors.KafkaConnectionError):
                await _accepts_login(self.address)
            raise
        self._started.append(client)
        return client

    async def producer(self) -> AIOKafkaProducer:
        producer = await self.start(AIOKafkaProducer, enable_idempotence=True)
        # A batch that expires for want of a leader uses up its sequence numbers, and the broker
        # then refuses every later one. The client has no setting for this alone.
        producer._message_accumulator._batch_ttl = math.inf
        return producer

    async def consumer(
        self, group: str | None = None, wait_ms: int = FETCH_WAIT_MS
    ) -> AIOKafkaConsumer:
        return await self.start(
            AIOKafkaConsumer,
            group_id=group,
            enable_auto_commit=False,
            fetch_max_wait_ms=wait_ms,
            consumer_timeout_ms=FETCHER_POLL_MS,
            # Any other choice would skip trimmed records silently.
            auto_offset_reset="none",
        )

    @asynccontextmanager
    async def reader(self) -> AsyncIterator[AIOKafkaConsumer]:
        """Lend a consumer for a read that has an end. Between loans it fetches nothing."""
        idle = self._idle_readers
        reader = idle.pop() if idle else await self.call(self.consumer)
        try:
            reader.resume(*reader.assignment())
            yield reader
        finally:
            reader.pause(*reader.assignment())
            idle.append(reader)

    @asynccontextmanager
    async def follower(self) -> AsyncIterator[AIOKafkaConsumer]:
        follower = await self.call(partial(self.consumer, wait_ms=FOLLOWER_FETCH_WAIT_MS))
        try:
            yield follower
        finally:
            self._started.remove(follower)
            await _stop(follower)

    async def call(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        backoff = Backoff()
        while True:
            try:
                async with asyncio.timeout(None if self._retries else READER_TIMEOUT_S):
                    return await attempt()
            except (errors.KafkaError, OSError) as error:
                if not (self._retries and is_retriable(error)):
                    raise unusable(self.address, error) from None
                logger.warning("Kafka is not answering; retrying", cause=repr(error))
            await backoff.pause()

    async def aclose(self) -> None:
        await asyncio.gather(*map(_stop, self._started))


async def first_contact(address: KafkaAddress, attempt: Callable[[], Awaitable[Result]]) -> Result:
    """Fails at once if no broker is there, but not for one of several that has just died."""
    backoff, deadline = Backoff(), time.monotonic() + DEAD_BROKER_TIMEOUT_S
    while True:
        try:
            return await attempt()
        except (errors.KafkaError, OSError) as error:
            in_time = time.monotonic() < deadline
            if not (in_time and is_retriable(error) and await _accepts_login(address)):
                raise unusable(address, error) from None
        await backoff.pause()


def is_retriable(error: Exception) -> bool:
    if isinstance(error, errors.KafkaError):
        return isinstance(error, errors.KafkaTimeoutError) or bool(error.retriable)
    return isinstance(error, OSError)


async def _stop(client: Any) -> None:
    # A producer would otherwise wait for a dead broker for ever. A consumer that is retrying a
    # fetch raises a CancelledError of its own, which only `gather` can tell from ours.
    await asyncio.gather(asyncio.wait_for(client.stop(), CLOSE_TIMEOUT_S), return_exceptions=True)


async def _accepts_login(address: KafkaAddress) -> bool:
    """Raises for a wrong password or certificate, which aiokafka reports as it does an outage."""
    for host, port, _ in collect_hosts(list(address.servers)):
        try:
            connection = await create_conn(
                host, port, request_timeout_ms=PROBE_TIMEOUT_MS, **in_use().client_options()
            )
        except (ssl.SSLError, *_LOGIN_ERRORS) as error:
            raise HeadraceError(
                f"cannot log in to the Kafka broker at {host}:{port}: {error}",
                "Check --kafka-config against the broker's listener.",
            ) from None
        except (errors.KafkaError, OSError):
            continue
        connection.close()
        return True
    return False


def unusable(address: KafkaAddress, error: Exception) -> HeadraceError:
    cause = "it did not answer" if isinstance(error, TimeoutError) else str(error)
    remedy = (
        "Grant the ACLs in docs/security.md."
        if isinstance(error, _ACL_ERRORS)
        else "Check the address, that the broker is running and advertises a reachable listener, "
        "and whether it needs --kafka-config."
    )
    if isinstance(error, errors.InvalidTimestampError):
        cause = "it refuses our records, since this host's clock is too far from its own"
        remedy = "Set the clock, or message.timestamp.type=LogAppendTime on the log's topics."
    kind = UnreachableLogError if is_retriable(error) else HeadraceError
    return kind(f"cannot use the Kafka broker at {','.join(address.servers)}: {cause}", remedy)
