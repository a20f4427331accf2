from headrace.history.export import lines_of
from headrace.log.interface import Entry
from headrace_schemas import EventBatch, SyncStarted, Ticked


def lines(value):
    return list(lines_of(Entry(7, "", value)))


def test_each_event_has_its_batchs_offset_time_and_epoch():
    batch = EventBatch(epoch=2, time_ms=5, events=(Ticked(), SyncStarted(kind="Pod")))

    assert lines(batch.encode()) == [
        {"offset": 7, "type": "Ticked", "time_ms": 5, "epoch": 2},
        {"offset": 7, "type": "SyncStarted", "kind": "Pod", "time_ms": 5, "epoch": 2},
    ]


def test_added_fields_are_shown_but_never_replace_the_offset():
    (line,) = lines(b'{"type":"Claimed","role":"informer","owner":"x","offset":1,"load":NaN}')

    assert (line["offset"], line["load"]) == (7, "NaN")


def test_unreadable_record_has_a_line_of_its_own():
    assert lines(b"\xff{") == [{"offset": 7, "type": "Unreadable", "bytes": 2}]
