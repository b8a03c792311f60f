"""rig.json: a Rig as a small file that people can read and edit. docs/rig.md describes the format."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from gpumodel.core.constants import Factors
from gpumodel.errors import InputError, refused_in, shown
from gpumodel.inputs.cluster import Cluster, link_name
from gpumodel.inputs.gpu import GPU, listed_gpus
from gpumodel.inputs.hosts import host_name, read_cpu
from gpumodel.inputs.machines import Machines, read_machines
from gpumodel.inputs.rig import Bus, Rig
from gpumodel.inputs.settings import refuse_unknown, settings_of
from gpumodel.readers.saved import FileKind, single
from gpumodel.readers.text import FilePath, label, read_json

RIG_FILE = FileKind("rig", 1, "Make one with `gpumodel rig FILE... --out rig.json`.")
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
    cards = [[gpu_to_json(gpu) for gpu, count in node for _ in range(count)] for node in machines.nodes]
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
        elif name == "host":
            checked[name] = host_name(str(single(name, value)))
        else:
            checked[name] = (
                link_name(value) if name == "intra_link" else _HARDWARE[name].check(name, single(name, value))
            )
    if "cpu" in checked:
        read_cpu(checked["cpu"])  # refuses one that is not known
    return {name: checked[name] for name in _HARDWARE if name in checked}


def rig_to_dict(rig: Rig) -> dict[str, Any]:
    """The content of a rig.json."""
    forms: dict[str, Any] = {"gpu": gpu_to_json, "machines": machines_to_json}
    fields = dataclasses.asdict(rig) | {
        "settings": {name: forms[name](value) if name in forms else value for name, value in rig.settings.items()},
        "smaller_buses": [bus._asdict() for bus in rig.smaller_buses],
    }
    unfitted = {"fitted_factors", "fitted_with"} if rig.fitted_factors is None else set()
    return RIG_FILE.stamped(_validated(fields).model_dump(mode="json", exclude=unfitted))


def rig_from_dict(data: Any, name: str = "rig") -> Rig:
    """The Rig that the content of a rig.json describes. `name` starts the message if it is refused."""
    with refused_in(label(name)):
        file = _validated(RIG_FILE.fields(data)).model_dump()
        for holder in (file, *(reading for reading in file["readings"] if reading["kind"] == "topology")):
            holder["settings"] = hardware_settings(holder["settings"])
    for size in _SIZES:
        file[size] = file[size] or file["settings"].get(size.partition("_")[2], 1)
    for part in ("factors", "doubts", "fitted_factors"):
        file[part] = file[part] and Factors(**file[part])
    return Rig(**file | {"smaller_buses": tuple(Bus(**bus) for bus in file["smaller_buses"])})


def _validated(fields: Mapping[str, Any]) -> Any:
    from gpumodel.calibration.rigs.rig_schema import RigFile  # pydantic is slow to import
    from gpumodel.readers.schema import checked

    return checked(RigFile, fields)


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


def read_rig(path: FilePath) -> Rig:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"rig: {shown(path)} is not allowed. Use the path of a rig.json, or what gpumodel.rig gave.")
    try:
        data = read_json(path)
    except InputError as refusal:
        raise InputError(f"{refusal} {RIG_FILE.remedy}") from None
    return rig_from_dict(data, str(path))


def write_rig(rig: Rig, path: FilePath) -> None:
    RIG_FILE.write(path, rig_text(rig))
