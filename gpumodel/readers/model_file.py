"""A Model as JSON: inside rigs and scenarios, and on its own as a saved trace. Reading one needs no PyTorch."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpumodel.core.errors import InputError, shown
from gpumodel.core.workload.model import Model, Operator
from gpumodel.readers.text import FilePath, label

FORMAT = "gpumodel-trace"
VERSION = 1


def model_to_dict(record: Any) -> Any:
    """The fields that differ from their defaults, of a Model and of all that it holds."""
    if isinstance(record, tuple):
        return [model_to_dict(item) for item in record]
    if not dataclasses.is_dataclass(record):
        return record
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: model_to_dict(value) for field, value in values if value != field.default}


def model_from_dict(fields: Any) -> Model:
    plain = _plain("model", fields, nested=("operators", "trace"))
    if isinstance(plain.get("operators"), list):
        plain["operators"] = [Operator(**_plain("operators", op)) for op in plain["operators"]]
    if "trace" in plain:
        from gpumodel.readers.trace_schema import checked_trace

        plain["trace"] = checked_trace(plain["trace"])
    return Model(**plain)


def _plain(name: str, fields: Any, nested: tuple[str, ...] = ()) -> dict[str, Any]:
    if not isinstance(fields, Mapping):
        raise InputError(f'{name}: {shown(fields)} is not allowed. Use {{"name": value, ...}}.')
    if not isinstance(fields.get("name", ""), str):
        raise InputError(f"name: {shown(fields['name'])} is not allowed. Use text.")
    for key, value in fields.items():
        if key not in nested and isinstance(value, list | dict):
            raise InputError(f"{label(key)}: {shown(value)} is not allowed here. Give a single value.")
    return dict(fields)


def save_trace(model: Model, path: FilePath) -> None:
    """Write a traced model as JSON. The file works wherever a model is named, without PyTorch."""
    if not isinstance(model, Model) or model.trace is None:
        raise InputError(
            "model: it is not traced, so there is no trace to save. A shape needs no PyTorch."
        )
    text = json.dumps({"format": FORMAT, "version": VERSION, "model": model_to_dict(model)}, separators=(",", ":"))
    try:
        Path(path).write_text(re.sub(r'(?={"(name|precision|kind)":)', "\n", text) + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"{label(path)}: cannot be written ({error.strerror}). Choose another place.") from None


def saved_model(content: Mapping[str, Any]) -> Model:
    """The model in a saved trace."""
    version = content.get("version")
    if type(version) is not int or not 1 <= version <= VERSION:
        raise InputError(f"version: {shown(version)} is not read here. Upgrade gpumodel, or trace the model again.")
    model = model_from_dict(content.get("model"))
    if model.trace is None:
        raise InputError("trace: missing. Trace the model again.")
    return model
