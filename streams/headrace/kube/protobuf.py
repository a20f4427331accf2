"""Changing a few fields of an object, and leaving every other byte of it alone.

A claim's opaque parameters may never change, and the API server compares them byte for byte. JSON
drops their spaces, so if they were sent with any, only protobuf can write that claim again.
"""

from collections.abc import Iterable, Iterator, Sequence
from http import HTTPStatus

from headrace.kube.api import PROTOBUF, Api, Json, Reply

_MAGIC = b"k8s\0"
_LENGTH_DELIMITED = 2
# Field numbers. The object is the second field of an envelope.
_OBJECT, _METADATA, _STATUS = 2, 1, 3
_RESOURCE_VERSION, _ANNOTATIONS, _FINALIZERS = 6, 12, 14
_RESERVED_FOR = 2
_CONSUMER = {"apiGroup": 1, "resource": 3, "name": 4, "uid": 5}


async def put_metadata(api: Api, path: str, wanted: Json) -> Reply:
    """Give the object the annotations and finalizers of `wanted`, if it has that version."""
    metadata = wanted["metadata"]
    annotations = [
        _field(1, key.encode()) + _field(2, value.encode())
        for key, value in metadata.get("annotations", {}).items()
    ]
    finalizers = [each.encode() for each in metadata.get("finalizers", ())]
    changes = {(_METADATA, _ANNOTATIONS): annotations, (_METADATA, _FINALIZERS): finalizers}
    return await _put(api, path, "", wanted, changes)


async def put_consumers(api: Api, path: str, wanted: Json) -> Reply:
    """Give the claim the `reservedFor` of `wanted`, if it has that version."""
    consumers = [
        b"".join(_field(number, each.get(key, "").encode()) for key, number in _CONSUMER.items())
        for each in wanted["status"].get("reservedFor", ())
    ]
    return await _put(api, path, "/status", wanted, {(_STATUS, _RESERVED_FOR): consumers})


async def _put(
    api: Api, path: str, part: str, wanted: Json, changes: dict[tuple[int, int], list[bytes]]
) -> Reply:
    stored = await api.call("GET", path, content=PROTOBUF)
    if stored.status == HTTPStatus.NOT_FOUND:
        return stored
    stored.raise_for_status()
    envelope = stored.body.removeprefix(_MAGIC)
    version = [wanted["metadata"]["resourceVersion"].encode()]
    for numbers, values in (changes | {(_METADATA, _RESOURCE_VERSION): version}).items():
        envelope = _replaced(envelope, (_OBJECT, *numbers), values)
    return await api.call("PUT", path + part, _MAGIC + envelope, PROTOBUF)


def _replaced(message: bytes, numbers: Sequence[int], values: Iterable[bytes]) -> bytes:
    """With `values` in the place of the field that `numbers` lead to."""
    number, fields = numbers[0], list(_fields(message))
    if numbers[1:]:
        inner = b"".join(value for its, value, _ in fields if its == number)
        values = [_replaced(inner, numbers[1:], values)]
    others = b"".join(whole for its, _, whole in fields if its != number)
    return others + b"".join(_field(number, value) for value in values)


def _fields(message: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each one's number, value and whole bytes. Kubernetes' have a length, or are a varint."""
    end = 0
    while (start := end) < len(message):
        key, at = _read_varint(message, start)
        length, at = _read_varint(message, at)
        end = at + length if key & 7 == _LENGTH_DELIMITED else at
        yield key >> 3, message[at:end], message[start:end]


def _read_varint(message: bytes, start: int) -> tuple[int, int]:
    end = next(at for at in range(start, len(message)) if message[at] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(message[start:end])), end


def _field(number: int, value: bytes) -> bytes:
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(len(value)) + value


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
