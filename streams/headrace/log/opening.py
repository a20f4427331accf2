"""Opening the log that `--log` names."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from headrace.errors import HeadraceError
from headrace.log.address import Address, KafkaAddress, check_pool_names
from headrace.log.interface import Log


def open_log(
    address: Address, *, write: bool = False, trim: bool = False, pools: Sequence[str] | None = None
) -> AbstractAsyncContextManager[Log]:
    """A writer creates what is missing and waits out outages. A reader does neither.

    With `trim`, a reader may also delete.
    A writer's `pools` must start with those that the log has, and the rest are added.
    """
    pools = tuple(pools or ())
    check_pool_names(pools)
    # Imported here so that a command on a file does not pay for Kafka's client.
    if isinstance(address, KafkaAddress):
        from headrace.log.kafka import open_kafka

        return open_kafka(address, write=write, pools=pools)
    from headrace.log.sqlite import SqliteLog, open_sqlite

    if pools and pools != SqliteLog.pools:
        raise HeadraceError(
            f"an SQLite log has the one pool {SqliteLog.name}", "Use a kafka:// log for others."
        )
    return open_sqlite(address, write=write, trim=trim)
