"""The scenario file that the app saves: settings by name, and the rig if there is one.

A preset, a size or a listed GPU is stored by its name, and any other model or GPU by its figures. So the file stands
alone: reading it opens no other file.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from gpumodel.core.errors import InputError, shown
from gpumodel.core.hardware.cluster import Cluster
from gpumodel.core.hardware.gpu import GPU, listed_gpus
from gpumodel.core.hardware.rig import Rig
from gpumodel.core.settings import parse_count, refuse_unknown, settings_of
from gpumodel.core.workload.model import Model, Operator, presets
from gpumodel.core.workload.training import Training
from gpumodel.readers.rig_file import rig_from_dict, rig_to_dict, single
from gpumodel.readers.text import MAX_JSON_BYTES, FilePath, check_size, decode, label, parse_json, read_bytes

FORMAT = "gpumodel-scenario"
VERSION = 1

DEFAULTS = {name: getattr(kind, name) for kind in (Cluster, Training) for name in settings_of(kind) if name != "gpu"}
"""Every setting but the model and the GPU, which have no default."""

Saved = tuple[dict[str, Any], Rig | None]


def stated(record: Any) -> dict[str, Any]:
    """The fields of a dataclass that differ from their defaults."""
    values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {name: value for name, value in values.items() if value != getattr(type(record), name)}


def _named_model(name: str) -> Model | None:
    params = parse_count(name)
    return presets().get(name) if params is None else Model(name, params=params)


def model_setting(model: Model) -> str | Model:
    """The model's name, if that says everything."""
    by_name = model.shape_assumed or model.name in presets()
    return model.name if by_name and _named_model(model.name) == model else model


def gpu_setting(gpu: GPU) -> str | GPU:
    """The card's name, if that says everything."""
    return gpu.name if gpu in listed_gpus() else gpu


def scenario_text(settings: Mapping[str, Any], rig: Rig | None = None) -> str:
    content: dict[str, Any] = {"format": FORMAT, "version": VERSION, "settings": dict(settings)}
    if rig is not None:
        content["rig"] = rig_to_dict(rig)
    return json.dumps(content, indent=2, default=stated) + "\n"


def read_scenario(path: FilePath) -> Saved:
    return parse_scenario(read_bytes(path, MAX_JSON_BYTES), str(path))


def parse_scenario(data: bytes, name: str) -> Saved:
    """The settings and the rig of a scenario file, checked."""
    check_size(len(data), MAX_JSON_BYTES, name)
    content = parse_json(decode(data, name), name)
    try:
        _check_format(content)
        rig = None if content.get("rig") is None else rig_from_dict(content["rig"])
        return _settings(content.get("settings")), rig
    except InputError as error:
        raise InputError(f"{label(name)}: {error}") from None


def _check_format(content: dict[str, Any]) -> None:
    version = content.get("version")
    if content.get("format") != FORMAT:
        raise InputError("not a scenario file. Choose one that `gpumodel app` saved.")
    if type(version) is not int or version < 1:
        raise InputError(f"version: {shown(version)} is not allowed. Use {VERSION}.")
    if version > VERSION:
        raise InputError(f"its format is version {version}, and this gpumodel reads {VERSION}. Upgrade gpumodel.")
    for key in content.keys() - {"format", "version", "settings", "rig"}:
        raise InputError(f"{shown(key)} is not part of a scenario file. Put settings under 'settings'.")


def _fields(name: str, fields: Any, nested: tuple[str, ...] = ()) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise InputError(f'{name}: {shown(fields)} is not allowed. Use {{"name": value, ...}}.')
    if not isinstance(fields.get("name", ""), str):
        raise InputError(f"name: {shown(fields['name'])} is not allowed. Use text.")
    return {key: value if key in nested else single(label(key), value) for key, value in fields.items()}


def _settings(fields: Any) -> dict[str, Any]:
    settings = _fields("settings", fields, nested=("model", "gpu"))
    refuse_unknown(settings, ["model", "gpu", *DEFAULTS])
    if isinstance(settings.get("gpu"), dict):
        settings["gpu"] = GPU(**_fields("gpu", settings["gpu"]))
    cluster = Cluster(**{name: settings[name] for name in settings_of(Cluster) if name in settings})
    training = Training(**{name: settings[name] for name in settings_of(Training) if name in settings})
    model = model_setting(_model(settings.get("model")))
    return {"model": model, **stated(cluster), "gpu": gpu_setting(cluster.gpu), **stated(training)}


def _model(value: Any) -> Model:
    if isinstance(value, dict):
        shape = _fields("model", value, nested=("operators",))
        if isinstance(shape.get("operators"), list):
            shape["operators"] = [Operator(**_fields("operators", op)) for op in shape["operators"]]
        return Model(**shape)
    model = _named_model(value) if isinstance(value, str) else None
    if model is None:
        raise InputError(f"model: {shown(value)} is not known. Use a preset's name, a size such as 8B, or a shape.")
    return model
