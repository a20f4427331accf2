from typing import get_args

import headrace_schemas  # noqa: F401 (defines every model)
from headrace_schemas.base import Model


def models(base=Model):
    for model in base.__subclasses__():
        if model.__module__.startswith("headrace_schemas"):
            yield model
        yield from models(model)


def test_null_reads_back_as_null_though_it_is_left_out():
    nullable = {
        f"{model.__name__}.{name}": field.default
        for model in models()
        for name, field in model.model_fields.items()
        if type(None) in get_args(field.annotation)
    }

    assert "Pod.node" in nullable
    assert {name for name, default in nullable.items() if default is not None} == set()
