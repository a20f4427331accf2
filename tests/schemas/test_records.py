import json
from typing import get_args

import pytest
from pydantic import ValidationError

import headrace_schemas as schemas
from headrace_schemas.objects import AnyObject
from tests.schemas.samples import COMMANDS, EVENTS, OBJECTS, RECORDS, STEPS, with_added_fields

every_message = pytest.mark.parametrize(
    ("message", "decode"),
    [pytest.param(each, schemas.decode_record, id=each.type) for each in RECORDS]
    + [pytest.param(each, schemas.decode_command, id=each.type) for each in COMMANDS],
)


def test_samples_cover_every_type():
    assert set(map(type, RECORDS)) == set(get_args(schemas.Record))
    assert set(map(type, COMMANDS)) == set(get_args(schemas.Command))
    assert set(map(type, EVENTS)) == set(get_args(get_args(schemas.Event)[0]))
    assert set(map(type, OBJECTS)) == set(get_args(AnyObject))
    assert set(map(type, STEPS)) == set(get_args(get_args(schemas.Step)[0]))


@every_message
def test_round_trip_keeps_values_and_bytes(message, decode):
    decoded = decode(message.encode())

    assert (decoded, decoded.encode()) == (message, message.encode())


@pytest.mark.parametrize("field", ["stale_gang_grace_ms", "starvation_ms"])
def test_policy_that_says_never_still_does_when_read_back(field):
    changed = schemas.PolicyChanged(policy=schemas.Policy(**{field: schemas.NEVER}))
    batch = schemas.EventBatch(time_ms=0, events=(changed,))

    assert schemas.decode_record(batch.encode()) == batch


@every_message
def test_added_fields_are_tolerated_at_every_depth(message, decode):
    later = with_added_fields(json.loads(message.encode()))

    assert decode(json.dumps(later).encode()) == message


@pytest.mark.parametrize("kind", ["Claimed", "EventBatch", "Decision", "DecisionPart"])
def test_newer_format_is_told_from_damage(kind):
    value = {"type": kind, "version": schemas.FORMAT_VERSION + 1, "role": "informer", "owner": "x"}

    with pytest.raises(schemas.NewerFormatError):
        schemas.decode_record(json.dumps(value).encode())


@pytest.mark.parametrize("events", [[], [{"type": "ClaimAllocated"}]])
def test_a_reader_stops_at_a_record_that_requires_what_it_lacks(events):
    value = {
        "type": "EventBatch",
        "version": 2,
        "time_ms": 1,
        "events": events,
        "requires": ["dra"],
    }

    with pytest.raises(schemas.NewerFormatError, match="requires 'dra', which this release lacks"):
        schemas.decode_record(json.dumps(value).encode())


def test_a_reader_goes_on_if_it_has_what_a_record_requires(monkeypatch):
    monkeypatch.setattr("headrace_schemas.records.FEATURES", {"dra"})
    batch = schemas.EventBatch(version=2, time_ms=1, events=(), requires=("dra",))

    assert schemas.decode_record(batch.encode()) == batch


@pytest.mark.parametrize(
    "value",
    [b"", b"null", b"{}", b'{"type":"Claimed","version":1}', b'{"type":"order","version":9}'],
)
def test_damage_is_a_validation_error(value):
    with pytest.raises(ValidationError):
        schemas.decode_record(value)
