from headrace.log.records import MAX_BATCH_BYTES, batches
from headrace_schemas import ObjectsConfirmed, Ticked, WatchLost, decode_record


def test_one_large_event_does_not_make_a_large_record():
    keys = tuple(f"namespace/{'x' * 200}-{number}" for number in range(10_000))
    lost = WatchLost(kind="Queue", cause="the webhook said " + "no " * 10**6)

    messages = list(batches([ObjectsConfirmed(kind="Pod", keys=keys), lost, Ticked()], 0, 1, 7))

    assert max(len(each.value) for each in messages) <= MAX_BATCH_BYTES
    records = [decode_record(each.value) for each in messages]
    *confirmed, shortened, last = (event for record in records for event in record.events)
    assert sum((each.keys for each in confirmed), ()) == keys
    assert (shortened.cause[:19], last) == ("the webhook said no", Ticked())
    assert [each.seq for each in records] == list(range(7, 7 + len(records)))
