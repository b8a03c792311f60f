"""rig.json: a Rig as a small file that people can read and edit. docs/rig.md describes the format."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from gpumodel.core.factors import Factors
from gpumodel.errors import InputError, refused_in, shown
from gpumodel.inputs.cluster import Cluster, link_name
from gpumodel.inputs.gpu import GPU, listed_gpus
from gpumodel.inputs.machines import Machines, read_machines
from gpumodel.inputs.rig import Bus, Rig
from gpumodel.inputs.settings import refuse_unknown, settings_of
from gpumodel.readers.saved import write_atomic
from gpumodel.readers.text import FilePath, label, read_json
from gpumodel.readers.values import single

FORMAT, VERSION = "gpumodel-rig", 1
_LINE = 110
_HARDWARE = settings_of(Cluster)
_SIZES = ("measured_gpus_per_node", "measured_nodes", "bus_gpus_per_node", "bus_nodes")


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


def machines_to_json(machines: Machines) -> Any:
    """Their text if all cards are listed, or else each machine's cards one by one."""
    cards = [[gpu_to_json(gpu) for gpu, count in box for _ in range(count)] for box in machines.boxes]
    return str(machines) if machines.listed else cards


def machines_from_json(value: Any) -> Machines:
    if isinstance(value, list) and all(isinstance(cards, list) for cards in value):
        value = [list(map(gpu_from_json, cards)) for cards in value]
    return read_machines(value)


def hardware_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings of a Cluster, each checked and in standard form. A listed card is its name; another is a GPU."""
    checked: dict[str, Any] = {}
    refuse_unknown(settings, _HARDWARE)
    if settings.get("machines") is not None:  # they give the card and the counts, even if a file's were edited
        settings = {**settings, **machines_from_json(settings["machines"]).settings}
    for name, value in settings.items():
        if value is None:
            continue
        if name == "gpu":
            checked[name] = gpu_from_json(gpu_to_json(value))
        elif name == "machines":
            checked[name] = value
        else:
            checked[name] = (
                link_name(value) if name == "intra_link" else _HARDWARE[name].check(name, single(name, value))
            )
    return {name: checked[name] for name in _HARDWARE if name in checked}


def rig_to_dict(rig: Rig) -> dict[str, Any]:
    """The content of a rig.json."""
    forms: dict[str, Any] = {"gpu": gpu_to_json, "machines": machines_to_json}
    return {
        "format": FORMAT,
        "version": VERSION,
        "settings": {name: forms[name](value) if name in forms else value for name, value in rig.settings.items()},
        "factors": dataclasses.asdict(rig.factors),
        "doubts": dataclasses.asdict(rig.doubts),
        **{name: getattr(rig, name) for name in ("measured_gpu", *_SIZES)},
        **({"fitted_with": rig.fitted_with} if rig.fitted_with else {}),
        "smaller_buses": [bus._asdict() for bus in rig.smaller_buses],
        "warnings": list(rig.warnings),
        "readings": list(rig.readings),
    }


def rig_from_dict(data: Any, name: str = "rig") -> Rig:
    """The Rig that the content of a rig.json describes. `name` starts the message if it is refused."""
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise InputError(f'{label(name)}: not a rig: it lacks "format": "{FORMAT}". Make one with `gpumodel rig`.')
    version = data.get("version")
    if version != VERSION:
        remedy = (
            "Upgrade gpumodel." if isinstance(version, int | float) and version > VERSION else f"Set it to {VERSION}."
        )
        raise InputError(f"{label(name)}: version {shown(version)} is not the one read here ({VERSION}). {remedy}")
    with refused_in(label(name)):
        return _rig(data)


def _rig(data: dict[str, Any]) -> Rig:
    from gpumodel.calibration.rigs.rig_schema import RigFile
    from gpumodel.readers.schema import checked

    file = checked(RigFile, data).model_dump(exclude={"format", "version"})
    settings = hardware_settings(file["settings"])
    file.update(
        {size: file[size] or settings.get(size.partition("_")[2], 1) for size in _SIZES},
        settings=settings,
        factors=Factors(**file["factors"]),
        doubts=Factors(**file["doubts"]),
        smaller_buses=tuple(Bus(**bus) for bus in file["smaller_buses"]),
        warnings=tuple(file["warnings"]),
        readings=tuple(map(_reading, file["readings"])),
    )
    return Rig(**file)


def _reading(entry: dict[str, Any]) -> dict[str, Any]:
    from gpumodel.calibration.rigs.rig_schema import READINGS
    from gpumodel.readers.schema import checked

    kind = str(entry.get("kind"))
    if kind not in READINGS:
        raise InputError(f"readings.kind: {shown(kind)} is not known. Use {', '.join(READINGS)}.")
    reading = checked(READINGS[kind], entry, "readings").model_dump(exclude_defaults=True)
    return {**reading, "settings": hardware_settings(reading["settings"])} if kind == "topology" else reading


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
