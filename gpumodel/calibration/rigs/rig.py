"""A rig from any mix of nccl-tests output, topology matrices, timed runs and earlier rigs."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpumodel.analysis.predict import own_gpus
from gpumodel.analysis.scenario import SETTINGS
from gpumodel.calibration.rigs.calibrate import fit_factors
from gpumodel.calibration.rigs.hardware import hardware_of, modelled_speed
from gpumodel.calibration.rigs.runs import MEASURES, Run, read_runs, runs_on
from gpumodel.calibration.rigs.summary import UNCERTAIN, Section, as_text, summary
from gpumodel.core.arrays import GB
from gpumodel.core.errors import InputError, shown
from gpumodel.core.hardware.cluster import Cluster, fabric
from gpumodel.core.hardware.gpu import FIGURES, GPU, find_gpu, listed_gpus
from gpumodel.core.hardware.rig import Factors, Rig
from gpumodel.core.settings import refuse_unknown, settings_of
from gpumodel.core.timing.constants import fitted
from gpumodel.core.timing.step import Step
from gpumodel.readers.machine import Reading, machine_readings, rounded
from gpumodel.readers.rig_file import hardware_settings, rig_from_dict, single, write_rig
from gpumodel.readers.text import FilePath, decode, label, parse_json, read_bytes

KINDS = "nccl-tests output, `nvidia-smi topo -m` output, a table of timed runs or a rig.json"
POOR_FIT = 0.2  # a median error above this, on the very runs that were fitted, keeps the default ranges
NO_FIT = 1.0  # and above this, the default factors too
_CHECK = "Check the runs' settings and units, or ask `gpumodel diagnose` about one."
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Named(NamedTuple):
    """A file's content, and what messages call it."""

    name: str
    content: Any  # bytes, or a DataFrame


class MeasuredRig(Rig):
    """A Rig that can be saved, and that shows itself as a summary."""

    def save(self, path: FilePath = "rig.json") -> None:
        """Write it atomically. An earlier rig is replaced; any other file is refused."""
        write_rig(self, path)

    @functools.cached_property
    def _sections(self) -> list[Section]:
        return summary(self)

    def __repr__(self) -> str:
        from gpumodel.views.topology import topology_text

        return as_text(self._sections, topology_text)

    def _repr_html_(self) -> str:
        from gpumodel.views.topology import summary_html

        return summary_html(self._sections)


def rig(*sources: Any, gpus: Any = None, **settings: Any) -> MeasuredRig:
    """Make a rig from what you measured, for the `rig` argument of the other functions.

    A source is a path, pasted text, bytes, a DataFrame of runs, or an earlier rig to add to. `settings` fill what the
    files omit, such as `gpu` or `model`. `gpus` is a table of your own cards.
    """
    refuse_unknown(settings, SETTINGS)
    own = own_gpus(gpus)
    settings = {name: single(name, value) for name, value in settings.items() if value is not None}
    if not sources and not settings:
        raise InputError(f"rig: nothing to read. Give {KINDS}.")
    found = [item for source in sources for item in _read(source)]
    earlier = [item for item in found if isinstance(item, Rig)]
    if len(found) == len(earlier) == 1 and not settings:  # as it stands, with any edits
        return _finished(earlier[0])

    readings = _once([one for old in earlier for one in old.readings] + [one for one in found if isinstance(one, dict)])
    given = {name: value for old in earlier for name, value in _own_settings(old, own).items()}
    if any(isinstance(one, dict) and one["kind"] == "nccl-tests" for one in found):
        given.pop("bus_gb_s", None)  # a measurement replaces a typed figure
    if "gpu" in settings:
        settings["gpu"] = _card(settings, own)
    given |= hardware_settings({name: settings[name] for name in settings_of(Cluster) if name in settings})

    hardware = hardware_of(readings, given, own)
    sizes = {name: old.settings[name] for old in earlier for name in ("gpus_per_node", "nodes") if name in old.settings}
    fill: dict[str, Any] = sizes | settings
    fill.pop("bus_gb_s", None)  # the rig knows on how many GPUs that holds
    tables = [read_runs(one.content, one.name, fill, hardware, own) for one in found if isinstance(one, Named)]
    readings = _once([*readings, *tables])
    hardware = hardware_of(readings, given, own)
    unused = [name for name in settings if name not in given and not (name in FIGURES and "gpu" in settings)]
    if unused and all(reading["kind"] != "runs" for reading in readings):
        note = f"Not used without a table of runs: {', '.join(unused)}."
        hardware = dataclasses.replace(hardware, warnings=(*hardware.warnings, note))
    return _finished(_fitted(hardware, readings, earlier))


def _read(source: Any) -> Iterator[Rig | Reading | Named]:
    """What a source holds. A table stays unread until the other sources have told of the hardware."""
    if isinstance(source, Rig):
        yield source
    elif isinstance(source, list | tuple) and not isinstance(source, Named):
        for one in source:
            yield from _read(one)
    elif hasattr(source, "columns"):
        yield Named("The table", source)
    else:
        name, content = _content(source)
        yield from [Named(name, content)] if content.startswith(_WORKBOOKS) else _read_text(name, content)


def _content(source: Any) -> Named:
    if isinstance(source, Named):
        return Named(label(source.name), source.content)
    if isinstance(source, bytes | bytearray | memoryview):
        return Named("The file", bytes(source))
    if isinstance(source, str) and (len(source.splitlines()) != 1 or source.lstrip().startswith("{")):
        return Named("The text", source.encode("utf-8", errors="replace"))
    if isinstance(source, str | os.PathLike):
        return Named(label(source), read_bytes(source))
    raise InputError(f"rig: cannot read {shown(source)}. Give a path, text, bytes or a DataFrame.")


def _read_text(name: str, content: bytes) -> Sequence[Rig | Reading | Named]:
    text = decode(content, name)
    if text.lstrip().startswith("{"):
        return [rig_from_dict(parse_json(text, name), name)]
    try:
        readings = machine_readings(text)
    except InputError as refusal:
        raise InputError(f"{name}: {refusal}") from None
    if _has_header(text):
        if readings:
            raise InputError(f"{name}: holds a table of runs among other output. Give the table on its own.")
        return [Named(name, content)]
    if not readings:
        raise InputError(f"{name}: not {KINDS}. A table needs a column {' or '.join(MEASURES)}.")
    return readings


def _has_header(text: str) -> bool:
    """Whether some line names a measured column."""
    from gpumodel.readers.headers import Headers

    headers = Headers(MEASURES, {})
    lines = (line[:50_000] for line in text.splitlines() if "measured" in line.lower())
    return any(headers.count(line.split(separator)) for line in lines for separator in ",;\t|")


def _once(readings: Sequence[Reading]) -> list[Reading]:
    """A file that is given again counts once."""
    return list({repr(reading): reading for reading in readings}.values())


def _card(settings: Mapping[str, Any], own: Sequence[GPU]) -> GPU:
    name = settings["gpu"]
    card = find_gpu(name, [*own, *listed_gpus()]) if own and isinstance(name, str) else name
    return GPU.named(card, **{figure: settings[figure] for figure in FIGURES if figure in settings})


def _own_settings(old: Rig, own: Sequence[GPU]) -> dict[str, Any]:
    """An earlier rig's settings that do not follow from its readings: the user gave or edited them."""
    derived = hardware_of(old.readings, {}, own).settings
    typed = {name: value for name, value in old.settings.items() if name != "bus_gb_s" and derived.get(name) != value}
    bus = old.settings.get("bus_gb_s")
    return (
        typed
        if bus in (None, hardware_of(old.readings, typed, own).settings.get("bus_gb_s"))
        else {**typed, "bus_gb_s": bus}
    )


def _fitted(hardware: Rig, readings: Sequence[Reading], earlier: Sequence[Rig]) -> Rig:
    """The hardware, with the factors that its runs give."""
    notes = [*(note for reading in readings for note in reading.get("warnings", ())), *hardware.warnings]
    made = dataclasses.replace(hardware, readings=tuple(readings))
    if "gpu" in made.settings:
        fabric(Cluster(**made.settings))  # refuses a link that the card lacks
        made = dataclasses.replace(made, measured_gpu=GPU.named(made.settings["gpu"]).name)
    if runs := _distinct(runs_on(hardware, readings)):
        clusters = [run.scenario.cluster for run in runs]
        cards = Counter(cluster.gpu.name for cluster in clusters)
        if len(cards) > 1:
            notes.append(f"The runs use {len(cards)} kinds of GPU, and share one set of factors. Make a rig for each.")
        factors, doubts = fit_factors([run.scenario.step_inputs() for run in runs], [run.step_time_s for run in runs])
        made = dataclasses.replace(
            made,
            factors=factors,
            doubts=doubts,
            measured_gpu=cards.most_common(1)[0][0],
            measured_gpus_per_node=max(made.measured_gpus_per_node, *(one.gpus_per_node for one in clusters)),
            measured_nodes=max(made.measured_nodes, *(one.nodes for one in clusters)),
        )
        error = _median_error(made, runs)
        if error > NO_FIT:
            made = dataclasses.replace(made, factors=Factors(), doubts=Factors())
            notes.append(f"No plausible machine matches the runs, so they are not used. {_CHECK}")
        elif error > POOR_FIT:
            made = dataclasses.replace(made, doubts=Factors())
            notes.append(f"The factors leave {error:.0%} of error on the runs, so the ranges stay wide. {_CHECK}")
        elif odd := made.factors.odd():
            made = dataclasses.replace(made, doubts=Factors())
            notes.append(f"{odd} is far from 1, so the ranges stay wide. {_CHECK}")
    elif typed := [old for old in earlier if not old.readings]:
        made = dataclasses.replace(made, factors=typed[-1].factors, doubts=typed[-1].doubts)
    return dataclasses.replace(_with_node_link(made), warnings=tuple(dict.fromkeys(notes)))


def _distinct(runs: Sequence[Run]) -> list[Run]:
    """A table that has grown and is given again repeats its earlier runs. They count once."""
    return list({repr((one.model, one.cluster, one.training, s)): Run(row, one, s) for row, one, s in runs}.values())


def _median_error(made: Rig, runs: Sequence[Run]) -> float:
    ratios = [
        Step(dataclasses.replace(run.scenario, rig=made).step_inputs()).schedule.step_s / run.step_time_s
        for run in runs
    ]
    return float(statistics.median(max(ratio, 1 / ratio) for ratio in ratios)) - 1


def _with_node_link(made: Rig) -> Rig:
    """Where bus_gb_s crosses the network, groups inside a node use the modelled link: scale that to its own test."""
    inside = [bus for bus in made.smaller_buses if bus.nodes == 1]
    if made.bus_nodes == 1 or not inside or "gpu" not in made.settings or made.doubts.link_speed < UNCERTAIN:
        return made
    bus = max(inside)
    modelled = modelled_speed(made.settings, bus.gpus_per_node)
    speed = rounded(made.factors.bus_speed * bus.bus_gb_s * GB / modelled.middle, 3)
    doubt = math.log(fitted().bus_slow) / math.log(modelled.middle / modelled.low)
    return dataclasses.replace(
        made,
        factors=dataclasses.replace(made.factors, link_speed=speed),
        doubts=dataclasses.replace(made.doubts, link_speed=min(1.0, round(doubt, 2))),
    )


def _finished(made: Rig) -> MeasuredRig:
    runs_on(made, made.readings)  # a run that was edited into nonsense is refused now, not when it is shown
    return MeasuredRig(**{name: getattr(made, name) for name in Rig.__dataclass_fields__})
