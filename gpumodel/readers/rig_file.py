"""rig.json: a Rig as a small file that people can read and edit. docs/rig.md describes the format."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Collection, Mapping
from typing import Any

from gpumodel.core.errors import InputError, shown, suggestion
from gpumodel.core.hardware.cluster import Cluster, link_name
from gpumodel.core.hardware.gpu import GPU, listed_gpus
from gpumodel.core.hardware.rig import Bus, Factors, Rig
from gpumodel.core.settings import Setting, settings_of
from gpumodel.readers.text import FilePath, label, read_json, write_atomic

FORMAT, VERSION = "gpumodel-rig", 1
_LINE = 110
_HARDWARE = settings_of(Cluster)
_FACTORS = tuple(Factors.__dataclass_fields__)
_SIZES = ("measured_gpus_per_node", "measured_nodes", "bus_gpus_per_node", "bus_nodes")
_KEYS = ("format", "version", *Rig.__dataclass_fields__)

_COUNT, _AMOUNT = Setting(int, "", most=1e18), Setting(float, "", least=1e-12)
_READINGS: dict[str, dict[str, Any]] = {
    "nccl-tests": {
        "collective": str,
        "ranks": _COUNT,
        "bus_gb_s": _AMOUNT,
        "nodes": (_COUNT, None),
        "gpu": (str, None),
        "largest_bytes": _COUNT,
        "latency_s": (_AMOUNT, None),
        "fitted_bus_gb_s": _AMOUNT,
        "reached_plateau": bool,
        "wrong_values": bool,
        "warnings": [str],
    },
    "topology": {
        "gpus": _COUNT,
        "worst_link": (str, None),
        "numa_nodes": (_COUNT, None),
        "nics": [str],
        "settings": dict,
        "numa_groups": [[int]],
        "switch_groups": [[int]],
        "nvlink_groups": [[int]],
        "slowest_kind": str,
        "slowest_link": str,
        "unknowns": [str],
    },
    "runs": {"count": _COUNT, "refused": int, "shared": dict, "runs": [dict], "warnings": [str]},
}
"""What each kind of reading holds: a type, a number's limits, [a list of these], or (this, or else None)."""


def gpu_to_json(gpu: str | GPU) -> Any:
    """A listed card's name, or all the figures of a user's own."""
    if not isinstance(gpu, GPU):
        return gpu
    figures = {name: value for name, value in dataclasses.asdict(gpu).items() if value not in (None, "")}
    return gpu.name if gpu in listed_gpus() else figures


def gpu_from_json(value: Any) -> str | GPU:
    if not isinstance(value, dict):
        return GPU.named(value).name
    return GPU(**{name: single(name, figure) for name, figure in value.items()})


def single(name: str, value: Any) -> Any:
    """`value`, unless it is several values."""
    if isinstance(value, list | tuple | range | dict) or getattr(value, "ndim", 0) != 0:
        raise InputError(f"{name}: {shown(value)} is not allowed here. Give a single value.")
    return value


def hardware_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings of a Cluster, each checked and in standard form. A listed card is its name; another is a GPU."""
    checked: dict[str, Any] = {}
    for name, value in _known("settings", settings, _HARDWARE).items():
        if name == "gpu":
            checked[name] = gpu_from_json(gpu_to_json(value))
        else:
            checked[name] = (
                link_name(value) if name == "intra_link" else _HARDWARE[name].check(name, single(name, value))
            )
    return {name: checked[name] for name in _HARDWARE if name in checked}


def rig_to_dict(rig: Rig) -> dict[str, Any]:
    """The content of a rig.json."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "settings": {name: gpu_to_json(value) if name == "gpu" else value for name, value in rig.settings.items()},
        "factors": dataclasses.asdict(rig.factors),
        "doubts": dataclasses.asdict(rig.doubts),
        **{name: getattr(rig, name) for name in ("measured_gpu", *_SIZES)},
        "smaller_buses": [bus._asdict() for bus in rig.smaller_buses],
        "warnings": list(rig.warnings),
        "readings": list(rig.readings),
    }


def rig_from_dict(data: Any, name: str = "rig") -> Rig:
    """The Rig that the content of a rig.json describes. `name` starts the message if it is refused."""
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise InputError(f'{label(name)}: not a rig: it lacks "format": "{FORMAT}". Make one with `gpumodel rig`.')
    version = data.get("version")
    if type(version) is not int or version != VERSION:
        remedy = "Upgrade gpumodel." if type(version) is int and version > VERSION else f"Set it to {VERSION}."
        raise InputError(f"{label(name)}: version {shown(version)} is not the one read here ({VERSION}). {remedy}")
    try:
        return _rig(_known("the file", data, _KEYS))
    except InputError as refusal:
        raise InputError(f"{label(name)}: {refusal}") from None


def _rig(data: dict[str, Any]) -> Rig:
    settings = hardware_settings(data.get("settings", {}))
    return Rig(
        settings=settings,
        factors=_factors("factors", data, Setting(float, "", least=1e-4, most=1e4)),
        doubts=_factors("doubts", data, Setting(float, "", least=0, most=1)),
        measured_gpu=_checked("measured_gpu", data.get("measured_gpu"), (str, None)),
        **{size: _checked(size, data.get(size, settings.get(size.partition("_")[2], 1)), _COUNT) for size in _SIZES},
        smaller_buses=tuple(map(_bus, _checked("smaller_buses", data.get("smaller_buses", []), [dict]))),
        warnings=tuple(_checked("warnings", data.get("warnings", []), [str])),
        readings=tuple(map(_reading, _checked("readings", data.get("readings", []), [dict]))),
    )


def _known(where: str, values: Any, names: Collection[str]) -> dict[str, Any]:
    """An object's entries without the nulls, refused if one has an unknown name."""
    for name in _checked(where, values, dict):
        if name not in names:
            remedy = suggestion(str(name), names) or f" Use {', '.join(names)}."
            raise InputError(f"{shown(name)} in {where} is not known.{remedy}")
    return {name: value for name, value in values.items() if value is not None}


def _checked(name: str, value: Any, form: Any) -> Any:
    """`value`, if it has the form that _READINGS explains."""
    if isinstance(form, tuple):
        return None if value is None else _checked(name, value, form[0])
    if isinstance(form, Setting):
        return form.check(name, single(name, value))
    if isinstance(form, list):
        return [_checked(name, item, form[0]) for item in _checked(name, value, list)]
    if not isinstance(value, form):
        wanted = {dict: "an object in braces", list: "a list", str: "text", int: "a count", bool: "true or false"}
        raise InputError(f"{name}: {shown(value)} is not allowed. Use {wanted[form]}.")
    return value


def _factors(key: str, data: dict[str, Any], limits: Setting) -> Factors:
    given = _known(key, data.get(key, {}), _FACTORS)
    return Factors(**{name: _checked(f"{key}.{name}", value, limits) for name, value in given.items()})


def _bus(entry: dict[str, Any]) -> Bus:
    _known("smaller_buses", entry, Bus._fields)
    return Bus(*(_checked(f"smaller_buses.{name}", entry.get(name), _HARDWARE[name]) for name in Bus._fields))


def _reading(entry: dict[str, Any]) -> dict[str, Any]:
    kind = _checked("readings.kind", entry.get("kind"), str)
    if kind not in _READINGS:
        raise InputError(f"readings.kind: {shown(kind)} is not known. Use {', '.join(_READINGS)}.")
    forms = _READINGS[kind]
    _known("readings", entry, ("kind", *forms))
    reading = {"kind": kind, **{name: _checked(f"readings.{name}", entry.get(name), forms[name]) for name in forms}}
    if kind == "topology":
        reading["settings"] = hardware_settings(reading["settings"])
        for name in ("numa_groups", "switch_groups", "nvlink_groups"):
            gpus = sorted(gpu for group in reading[name] for gpu in group)
            if len(gpus) != reading["gpus"] or gpus != list(range(len(gpus))) or not all(reading[name]):
                raise InputError(f"readings.{name}: {shown(reading[name])} is not allowed. List each GPU once.")
    return reading


def rig_text(rig: Rig) -> str:
    """The text of a rig.json."""
    return _laid_out(rig_to_dict(rig), "") + "\n"


def _laid_out(value: Any, indent: str) -> str:
    """JSON in which whatever is short, and each run, keeps to one line."""
    line, inner = json.dumps(value, allow_nan=False), indent + "  "
    if not isinstance(value, dict | list) or len(line) <= _LINE or "measured_step_time_s" in value:
        return line
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _laid_out(item, inner) for item in value) + f"\n{indent}]"
    entries = (f"{inner}{json.dumps(key)}: {_laid_out(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(entries) + f"\n{indent}}}"


def _path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"rig: {shown(path)} is not allowed. Use the path of a rig.json, or what gpumodel.rig gave.")
    return os.path.expanduser(path)  # noqa: PTH111  (unlike Path, os.path takes any text)


def read_rig(path: FilePath) -> Rig:
    _path(path)
    try:
        data = read_json(path)
    except InputError as refusal:
        raise InputError(f"{refusal} A rig is the file that `gpumodel rig FILE... --out rig.json` writes.") from None
    return rig_from_dict(data, str(path))


def write_rig(rig: Rig, path: FilePath) -> None:
    """Write a rig.json atomically. It may replace an earlier rig, but no other file."""
    file = _path(path)
    if os.path.isfile(file) and os.path.getsize(file) and not _holds_a_rig(file):  # noqa: PTH113, PTH202
        raise InputError(f"{label(path)}: exists, and is no rig of version {VERSION}. Choose another name, or move it.")
    write_atomic(path, rig_text(rig))


def _holds_a_rig(path: str) -> bool:
    try:
        data = read_json(path)
    except InputError:
        return False
    return (data.get("format"), data.get("version")) == (FORMAT, VERSION)
