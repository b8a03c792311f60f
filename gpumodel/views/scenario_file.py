"""The scenario file that the explorer saves, and the link that holds one: settings by name, the rig and the pin.

A preset, a size or a listed GPU is stored by its name, and any other model or GPU by its figures. So the file stands
alone: reading it opens no other file.
"""

from __future__ import annotations

import base64
import json
import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpumodel.analysis.scenario import WORK
from gpumodel.calibration.rigs.rig_file import machines_from_json, machines_to_json, rig_from_dict, rig_to_dict
from gpumodel.errors import InputError, refused_in, shown
from gpumodel.inputs.cluster import SIZE, Cluster
from gpumodel.inputs.frameworks import FRAMEWORKS
from gpumodel.inputs.gpu import GPU, listed_gpus
from gpumodel.inputs.machines import read_machines
from gpumodel.inputs.model import Model
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.settings import parse_count, refuse_unknown, settings_of, stated
from gpumodel.inputs.training import Training
from gpumodel.readers.models import model_from_dict, model_to_dict, preset_names, read_model
from gpumodel.readers.saved import FileKind, check_version, non_default, plain_fields
from gpumodel.readers.text import MAX_JSON_BYTES, FilePath, check_size, decode, label, parse_json, read_bytes

SCENARIO_FILE = FileKind("scenario", 3, "Choose one that the explorer saved.")
_SINCE = {"settings": 1, "rig": 1, "use_rig": 2, "bus_nodes": 2, "pinned": 2, "work": 3}
"""The version that brought each key. A file has the lowest that holds it, so that earlier releases open it too."""

DEFAULTS = {name: getattr(kind, name) for kind in (Cluster, Training) for name in settings_of(kind) if name != "gpu"}
"""Every setting but the model and the GPU, which have no default."""


class Saved(NamedTuple):
    """All that the explorer holds."""

    settings: dict[str, Any]
    rig: Rig | None = None
    use_rig: bool = True
    bus_nodes: int | None = None  # the machines on which bus_gb_s was stated, if not those of the settings
    pinned: Saved | None = None
    work: Mapping[str, float] = {}  # global_batch_tokens and tokens, for the figure of added GPUs


def defaults_under(framework: str) -> dict[str, Any]:
    """Each setting's value if it is left out."""
    return DEFAULTS | dict(FRAMEWORKS[framework].defaults)


def chosen(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that are at their default, unless the framework has another."""
    defaults = defaults_under(settings.get("framework") or DEFAULTS["framework"])
    return {name: value for name, value in settings.items() if not value == DEFAULTS.get(name) == defaults.get(name)}


def _named_model(name: str) -> Model | None:
    """A preset or a size. Never a path: a scenario may come from a stranger."""
    params = parse_count(name)
    if params is None:
        return read_model(name) if name in preset_names() else None
    return Model(name, params=params)


def model_setting(model: Model) -> str | Model:
    """The model's name, if that says everything."""
    by_name = model.shape_assumed or model.name in preset_names()
    return model.name if by_name and _named_model(model.name) == model else model


def gpu_setting(gpu: GPU) -> str | GPU:
    """The card's name, if that says everything."""
    return gpu.name if gpu in listed_gpus() else gpu


def _content(saved: Saved) -> dict[str, Any]:
    content = {name: value for name, value in saved._asdict().items() if value != Saved._field_defaults.get(name)}
    nested = {"rig": saved.rig and rig_to_dict(saved.rig), "pinned": saved.pinned and _content(saved.pinned)}
    if machines := saved.settings.get("machines"):  # they name the cards and the counts
        others = {name: value for name, value in saved.settings.items() if name not in SIZE}
        content["settings"] = others | {"machines": machines_to_json(read_machines(machines))}
    return content | {name: value for name, value in nested.items() if value}


def scenario_text(saved: Saved) -> str:
    content = _content(saved)
    version = max(_SINCE[key] for key in content)
    return json.dumps(SCENARIO_FILE.stamped(content, version), indent=2, default=model_to_dict) + "\n"


def read_scenario(path: FilePath) -> Saved:
    return parse_scenario(read_bytes(path, MAX_JSON_BYTES), str(path))


def parse_scenario(data: bytes, name: str) -> Saved:
    """What a scenario file holds, checked."""
    check_size(len(data), MAX_JSON_BYTES, name)
    content = parse_json(decode(data, name), name)
    with refused_in(label(name)):
        return _saved(SCENARIO_FILE.fields(content))


def _saved(content: Any, within: str = "") -> Saved:
    from pydantic import Field

    from gpumodel.readers.schema import Form, checked

    class Content(Form):
        settings: Any
        rig: Any = None
        use_rig: bool = True
        bus_nodes: int | None = Field(None, ge=1, le=settings_of(Cluster)["nodes"].most)
        pinned: Any = None
        work: dict[str, float] = Field(default_factory=dict)

    form = checked(Content, content, within)
    rig = None if form.rig is None else rig_from_dict(form.rig)
    pinned = None if form.pinned is None else _saved(form.pinned, "pinned")
    refuse_unknown(form.work, WORK)
    work = {name: WORK[name].check(name, value) for name, value in form.work.items()}
    return Saved(_settings(form.settings), rig, form.use_rig, form.bus_nodes, pinned, work)


def _settings(fields: Any) -> dict[str, Any]:
    settings = plain_fields("settings", fields, nested=("model", "gpu", "machines"))
    refuse_unknown(settings, ["model", "gpu", *DEFAULTS])
    if isinstance(settings.get("gpu"), dict):
        settings["gpu"] = GPU(**plain_fields("gpu", settings["gpu"]))
    if settings.get("machines") is not None:
        settings["machines"] = machines_from_json(settings["machines"])
    cluster = Cluster(**{name: settings[name] for name in settings_of(Cluster) if name in settings})
    training = Training(**{name: settings[name] for name in settings_of(Training) if name in settings})
    model = model_setting(_model(settings.get("model")))
    return chosen({"model": model, **non_default(cluster), "gpu": gpu_setting(cluster.gpu), **stated(training)})


def _model(value: Any) -> Model:
    if isinstance(value, dict):
        return model_from_dict(value)
    model = _named_model(value) if isinstance(value, str) else None
    if model is None:
        raise InputError(f"model: {shown(value)} is not known. Use a preset's name, a size such as 8B, or a shape.")
    return model


# A link's fragment is `v1.`, then a scenario file's JSON under zlib, in URL-safe base64
LINK_VERSION = 1
MAX_CHARACTERS = 100_000
MAX_BYTES = 1_000_000  # unpacked

_TOO_LARGE = "Send the scenario as a file instead: Share saves one."


def fragment_of(state: dict[str, Any]) -> str:
    """What follows the # in a link to this content of a scenario file."""
    content = json.dumps(state, separators=(",", ":")).encode()
    fragment = f"v{LINK_VERSION}." + base64.urlsafe_b64encode(zlib.compress(content, 9)).decode().rstrip("=")
    if len(content) > MAX_BYTES or len(fragment) > MAX_CHARACTERS:
        raise InputError(f"This scenario is too large for a link. {_TOO_LARGE}")
    return fragment


def content_of(fragment: str) -> bytes:
    """The scenario file in a link. zlib's checksum tells if a character was lost or changed."""
    too_large = InputError(f"The link is too large to open. {_TOO_LARGE}")
    damaged = InputError("The link is damaged or cut short. Ask for it again, and copy all of it.")
    if len(fragment) > MAX_CHARACTERS:
        raise too_large
    if not (parts := re.fullmatch(r"v([1-9][0-9]{0,5})\.(.*)", fragment)):
        raise damaged
    with refused_in("The link"):
        check_version(int(parts[1]), LINK_VERSION)
    unpacker = zlib.decompressobj()
    try:
        content = unpacker.decompress(base64.urlsafe_b64decode(parts[2] + "=="), MAX_BYTES + 1)
    except (ValueError, zlib.error):
        raise damaged from None
    if len(content) > MAX_BYTES:
        raise too_large
    if not unpacker.eof:
        raise damaged
    return content
