"""A Model as JSON: inside rigs and scenarios, and on its own as a saved trace. Reading one needs no PyTorch."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from gpumodel.errors import InputError
from gpumodel.inputs.model import Model, Operator
from gpumodel.readers.saved import FileKind
from gpumodel.readers.text import FilePath
from gpumodel.readers.values import non_default, plain_fields

TRACE_FILE = FileKind("trace", 1, "Make one with `gpumodel model CONFIG --save FILE`.")


def model_to_dict(record: Any) -> Any:
    """The fields that differ from their defaults, of a Model and of all that it holds."""
    if isinstance(record, tuple):
        return [model_to_dict(item) for item in record]
    if not dataclasses.is_dataclass(record):
        return record
    return {name: model_to_dict(value) for name, value in non_default(record).items()}


def model_from_dict(fields: Any) -> Model:
    plain = plain_fields("model", fields, nested=("operators", "trace"))
    if isinstance(plain.get("operators"), list):
        plain["operators"] = [Operator(**plain_fields("operators", op)) for op in plain["operators"]]
    if "trace" in plain:
        from gpumodel.readers.trace_schema import checked_trace

        plain["trace"] = checked_trace(plain["trace"])
    return Model(**plain)


def save_trace(model: Model, path: FilePath) -> None:
    """Write a traced model as JSON. The file works wherever a model is named, without PyTorch."""
    if not isinstance(model, Model) or model.trace is None:
        raise InputError("model: it is not traced, so there is no trace to save. A shape needs no PyTorch.")
    text = json.dumps(TRACE_FILE.stamped({"model": model_to_dict(model)}), separators=(",", ":"))
    TRACE_FILE.write(path, re.sub(r'(?={"(name|precision|kind)":)', "\n", text) + "\n")


def saved_model(content: Mapping[str, Any]) -> Model:
    """The model in a saved trace."""
    model = model_from_dict(TRACE_FILE.fields(content).get("model"))
    if model.trace is None:
        raise InputError("trace: missing. Trace the model again.")
    return model
