import json

import pytest
import yaml
from jsonschema import Draft7Validator

from headrace.core.ledger.fold import fold
from headrace.core.state import ClusterState
from headrace.core.table_rows import job_row, node_rows, queue_rows
from headrace.log.interface import TABLES
from headrace.log.runs import RunRecorder, published
from headrace.simulation.cluster import Simulation
from headrace.simulation.demo import play_demo
from headrace_schemas import Policy
from schemas.generate import FOLDER, documents
from tests.schemas.samples import COMMANDS, RECORDS, with_added_fields


@pytest.fixture(scope="module")
def channels():
    return yaml.safe_load((FOLDER / "asyncapi.yaml").read_bytes())["channels"]


@pytest.fixture(scope="module")
def validators(channels):
    """By topic and message, reached the way that a consumer would: from the AsyncAPI document."""
    return {
        (topic, name): Draft7Validator(
            json.loads((FOLDER / message["payload"]["schema"]["$ref"]).read_bytes())
        )
        for topic, channel in channels.items()
        for name, message in channel["messages"].items()
    }


def demo_messages():
    simulation, state = Simulation(Policy(), keep_log=True), ClusterState()
    play_demo(simulation)
    recorder = RunRecorder(state)
    for offset, message in enumerate(simulation.log):
        yield "log", message.type, message.value
        for command in fold(state, offset, message.value).commands:
            yield "commands", command.type, command.encode()
        runs = (published(run, labels, state) for run, labels in recorder.observe())
        yield from (("runs", "Run", run.encode()) for run in runs if run)
    tables = {
        "nodes": node_rows(state).values(),
        "jobs": map(job_row, state.job_index.jobs.values()),
        "queues": queue_rows(state).values(),
    }
    for table in TABLES:
        yield from ((table, type(row).__name__, row.encode()) for row in tables[table])


def test_files_are_as_the_models_generate_them():
    paths = [*FOLDER.glob("json/*"), FOLDER / "asyncapi.yaml"]
    stored = {path.relative_to(FOLDER).as_posix(): path.read_text("utf-8") for path in paths}
    fresh = documents()

    stale = sorted(name for name in stored | fresh if stored.get(name) != fresh.get(name))
    assert not stale, "run `uv run schemas/generate.py`"


def test_schemas_are_valid_draft_7(validators):
    for validator in validators.values():
        Draft7Validator.check_schema(validator.schema)


def test_everything_that_the_demo_writes_is_valid(validators, channels):
    topics = set()
    for topic, name, value in demo_messages():
        validators[topic, name].validate(json.loads(value))
        topics.add(topic)

    assert topics == channels.keys()


def test_every_type_is_valid_with_added_fields(validators):
    for topic, messages in (("log", RECORDS), ("commands", COMMANDS)):
        for message in messages:
            later = with_added_fields(json.loads(message.encode()))
            validators[topic, message.type].validate(later)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ('"version":1', '"version":3'),
        ('"version":1,', ""),
        ('"type":"Ticked"', '"type":"Tocked"'),
        ('"kind":"Namespace",', ""),
        ('"memory_mib":3000', '"memory_mib":"3000"'),
        ('"weights_milli":[1,0,2]', '"weights_milli":[1,0,-2]'),
    ],
)
def test_a_wrong_value_is_invalid(validators, right, wrong):
    text = RECORDS[1].encode().decode()
    assert right in text

    assert not validators["log", "EventBatch"].is_valid(json.loads(text.replace(right, wrong)))


def test_fields_carry_their_descriptions_even_when_inherited(validators):
    assert validators["commands", "BindPod"].schema["properties"]["pod"] == {
        "type": "string",
        "description": "`namespace/name`",
    }
