"""What is known of a stored snapshot without reading it."""

from contextlib import suppress
from typing import Annotated

from pydantic import Field, ValidationError

from headrace.log.snapshot_store import SnapshotStore
from headrace_schemas.base import Amount, Model

Hash = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Label(Model):
    """It is stored after its chunks, so a snapshot that was cut short has none."""

    format: int
    release: str
    log: str
    began_at: Amount = 0
    """The offset of the record that `log` is the id of: zero, or a fresh start's."""
    offset: Amount
    """The last record that was folded into it."""
    time_ms: int
    log_hash: Hash
    span_start: Amount
    span_hash: Hash
    """The log's hash before `span_start`. The records from there must lead on to `log_hash`."""
    state_hash: Hash
    """Of its lines, which the chunks hold as one zlib stream."""
    chunks: tuple[Amount, ...]
    stored_bytes: Amount


def label_in(text: bytes) -> Label | None:
    with suppress(ValidationError):
        return Label.model_validate_json(text)
    return None


async def labels_on(snapshot_store: SnapshotStore) -> list[Label]:
    """Those that can be read, newest in the log first."""
    labels = filter(None, map(label_in, await snapshot_store.labels()))
    return sorted(labels, key=lambda label: label.offset)[::-1]
