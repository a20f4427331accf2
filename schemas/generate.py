"""Writes json/ and asyncapi.yaml from the models. Run `uv run schemas/generate.py`."""

import ast
import inspect
import json
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, get_args

import yaml
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from headrace_schemas import FORMAT_VERSION, Command, JobRow, NodeRow, QueueRow, Record, Run
from headrace_schemas.base import Model

FOLDER = Path(__file__).parent
DESCRIPTIONS: dict[str, dict[str, str]] = yaml.safe_load(
    (FOLDER / "descriptions.yaml").read_bytes()
)


class Topic(NamedTuple):
    models: tuple[type[Model], ...]
    key: str | None
    about: str
    settings: dict[str, object]


_TABLE = (
    "A view of the log. The last value of a key is its row, and a null value deletes it. "
    "Changes within about a second are written as one, and a row may be written again."
)
_COMPACTED: dict[str, object] = {"cleanup.policy": ["compact"]}

TOPICS = {
    "log": Topic(
        get_args(Record),
        None,
        "The whole history, in one order. A record may be repeated or fenced, and a group of a "
        "decision refused, so not everything here took effect.",
        {"cleanup.policy": ["delete"], "retention.ms": -1, "retention.bytes": -1},
    ),
    "commands": Topic(
        get_args(Command),
        "The pod's namespace/name, or the node's name for PartitionNode.",
        "What the binder is told to do. Delivery is at least once; repeats have the same id.",
        {},
    ),
    "nodes": Topic((NodeRow,), "The node's name.", _TABLE, _COMPACTED),
    "jobs": Topic((JobRow,), "The job's namespace/name.", _TABLE, _COMPACTED),
    "queues": Topic((QueueRow,), "The queue's name.", _TABLE, _COMPACTED),
    "runs": Topic(
        (Run,),
        "The run's id.",
        "Each pod's time on a node, once it has ended. Delivery is at least once.",
        {"cleanup.policy": ["delete"], "retention.ms": -1, "retention.bytes": -1},
    ),
}


class _Draft7(GenerateJsonSchema):
    """The one draft that every AsyncAPI tool has to understand."""

    schema_dialect = "http://json-schema.org/draft-07/schema#"

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        # pydantic's `discriminator` is OpenAPI's, and AsyncAPI has another of the same name.
        return {"oneOf": super().tagged_union_schema(schema)["oneOf"]}

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        made = super().tuple_schema(schema)
        return {"items" if key == "prefixItems" else key: value for key, value in made.items()}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        made, docs = super().model_schema(schema), _field_docs(schema["cls"])
        for name, field in made["properties"].items():
            field["description"] = docs.get(name) or _description(schema["cls"], name)
            # A tag has a default only so that writers need not repeat it.
            if ("const" in field or name == "version") and "default" in field:
                del field["default"]
                made.setdefault("required", []).append(name)
        return made


def _description(model: type, field: str) -> str:
    for name in (*(each.__name__ for each in model.__mro__), "any"):
        if text := DESCRIPTIONS.get(name, {}).get(field):
            return text
    raise LookupError(f"give {model.__name__}.{field} a docstring, or a line in descriptions.yaml")


def _field_docs(model: type) -> dict[str, str]:
    """pydantic can read these too, but would do so at every import."""
    if model is Model:
        return {}
    (definition,) = ast.parse(inspect.getsource(model)).body
    assert isinstance(definition, ast.ClassDef)
    docs = _field_docs(model.__mro__[1])
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docs[name] = inspect.cleandoc(text)
    return docs


def json_schema(model: type[Model]) -> dict[str, Any]:
    made = model.model_json_schema(ref_template="#/definitions/{model}", schema_generator=_Draft7)
    definitions = made.pop("$defs", {})
    return {"$schema": _Draft7.schema_dialect, **made, "definitions": definitions}


def asyncapi() -> dict[str, Any]:
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "Headrace",
            "version": str(FORMAT_VERSION),
            "description": "The topics of a Headrace log. Null fields are left out of a value, "
            "and readers must ignore fields that they do not know. Generated from "
            "headrace_schemas.",
        },
        "defaultContentType": "application/json",
        "channels": {name: _channel(name, topic) for name, topic in TOPICS.items()},
        "operations": {
            f"write_{name}": {"action": "send", "channel": {"$ref": f"#/channels/{name}"}}
            for name in TOPICS
        },
    }


def _channel(name: str, topic: Topic) -> dict[str, Any]:
    binding = {"partitions": 1, "topicConfiguration": dict(topic.settings)}
    return {
        "address": f"{{prefix}}.{name}",
        "description": topic.about,
        "parameters": {"prefix": {"description": "The prefix in --log.", "default": "headrace"}},
        "bindings": {"kafka": binding},
        "messages": {model.__name__: _message(model, topic) for model in topic.models},
    }


def _message(model: type[Model], topic: Topic) -> dict[str, Any]:
    name = model.__name__
    message: dict[str, Any] = {
        "name": name,
        "payload": {
            "schemaFormat": "application/schema+json;version=draft-07",
            "schema": {"$ref": f"./json/{name}.json"},
        },
    }
    header = {"type": {"type": "string", "const": name}}
    message["headers"] = {"type": "object", "properties": header, "required": ["type"]}
    if topic.key:
        message["bindings"] = {"kafka": {"key": {"type": "string", "description": topic.key}}}
    return message


def documents() -> dict[str, str]:
    """The text of each file, by its path in this folder."""
    files = {
        f"json/{model.__name__}.json": json.dumps(json_schema(model), indent=2) + "\n"
        for topic in TOPICS.values()
        for model in topic.models
    }
    # Through JSON, or a list that two topics share would become a YAML alias.
    plain = json.loads(json.dumps(asyncapi()))
    return files | {"asyncapi.yaml": yaml.safe_dump(plain, sort_keys=False)}


if __name__ == "__main__":
    files = documents()
    for stale in FOLDER.glob("json/*.json"):
        stale.unlink()
    for path, text in files.items():
        (FOLDER / path).parent.mkdir(exist_ok=True)
        (FOLDER / path).write_text(text, encoding="utf-8")
