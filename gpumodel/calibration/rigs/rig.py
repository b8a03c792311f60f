"""A rig from any mix of nccl-tests output, topology matrices, timed runs, jobs' files and earlier rigs."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from gpumodel.analysis.scenario import SETTINGS
from gpumodel.calibration.rigs.factors import up_to_date, with_edits, with_factors
from gpumodel.calibration.rigs.hardware import hardware_of
from gpumodel.calibration.rigs.nccl import read_nccl
from gpumodel.calibration.rigs.nccl_output import TYPE_BYTES, json_as_lines, looks_like_nccl
from gpumodel.calibration.rigs.probe_reading import stands_for_nccl
from gpumodel.calibration.rigs.rig_file import hardware_settings, rig_from_dict, write_rig
from gpumodel.calibration.rigs.runs import MEASURES, read_run, read_runs, runs_on, stored_runs
from gpumodel.calibration.rigs.summary import rig_html, rig_summary
from gpumodel.calibration.rigs.topology import P2P_STATES, read_topo
from gpumodel.errors import InputError, refused_in
from gpumodel.inputs.cluster import COUNTS, SIZE, Cluster, fabric, with_counts
from gpumodel.inputs.gpu import FIGURES, GPU
from gpumodel.inputs.rig import Reading, Rig
from gpumodel.inputs.settings import refuse_unknown, settings_of
from gpumodel.jobs import Job, JobLike, as_job, files_in, jobs_of
from gpumodel.jobs.facts import JobFile
from gpumodel.jobs.logs import MAX_LOG_BYTES
from gpumodel.readers.cells import Headers
from gpumodel.readers.saved import single
from gpumodel.readers.tables import own_gpus
from gpumodel.readers.text import FilePath, Named, as_text, decode, named, parse_json, terminal_lines
from gpumodel.reports.words import listed

KINDS = "nccl-tests output, `nvidia-smi` output, a training config and its log, a table of runs or a rig.json"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class MeasuredRig(Rig):
    """A Rig that can be saved, and that shows itself as a summary."""

    def save(self, path: FilePath = "rig.json") -> None:
        """Write it atomically. An earlier rig is replaced; any other file is refused."""
        write_rig(self, path)

    def without(self, index: int) -> MeasuredRig:
        """The rig that its readings give without readings[index]."""
        if not 0 <= index < len(self.readings):
            raise InputError(f"The rig has {len(self.readings)} readings. `gpumodel rig rig.json` numbers them.")
        rest = [reading for place, reading in enumerate(self.readings) if place != index]
        runs = [run for reading in rest if reading["kind"] == "runs" for run in stored_runs(reading)]
        needed = [name for name in (*SIZE, "machines") if any(name not in run for run in runs)]
        given = {name: value for name, value in self.settings.items() if name in needed} | _own_settings(self, ())
        return _fitted(hardware_of(rest, given), rest, [self])

    def __repr__(self) -> str:
        return rig_summary(self)

    def _repr_html_(self) -> str:
        return rig_html(self)


def rig(*sources: Any, gpus: Any = None, job: JobLike = None, **settings: Any) -> MeasuredRig:
    """Make a rig from what you measured, for the `rig` argument of the other functions.

    A source is a path, pasted text, bytes, a DataFrame of runs, or an earlier rig to add to. A training config and its
    log are one run, among the sources or as `job`. `settings` fill what the files omit, such as `gpu` or `model`.
    `gpus` is a table of your own cards.
    """
    refuse_unknown(settings, SETTINGS)
    own = own_gpus(gpus)
    settings = {name: single(name, value) for name, value in with_counts(settings, own).items() if value is not None}
    if not sources and not settings and job is None:
        raise InputError(f"rig: nothing to read. Give {KINDS}.")
    found = list(_read([*sources, *filter(None, [as_job(job)])]))
    earlier = [item for item in found if isinstance(item, Rig)]
    if len(found) == len(earlier) == 1 and not settings:  # as it stands, with any edits
        runs_on(earlier[0], earlier[0].readings)  # a run that was edited into nonsense is refused now
        return MeasuredRig(**vars(up_to_date(earlier[0])))

    readings = _once([one for old in earlier for one in old.readings] + [one for one in found if type(one) is dict])
    given = {name: value for old in earlier for name, value in _own_settings(old, own).items()}
    if any(type(one) is dict and one["kind"] == "nccl-tests" for one in found):
        given.pop("bus_gb_s", None)  # a measurement replaces a typed figure
    if not settings.keys().isdisjoint(SIZE):  # they take the place of an earlier rig's machines
        given.pop("machines", None)
    figures = {name: settings[name] for name in FIGURES if name in settings}
    given |= hardware_settings({name: settings[name] for name in settings_of(Cluster) if name in settings})
    hardware = hardware_of(readings, given, own)
    if figures and "gpu" in hardware.settings and "machines" not in hardware.settings:
        settings["gpu"] = GPU.named(hardware.settings["gpu"], **figures)
        given |= hardware_settings({"gpu": settings["gpu"]})
        hardware = hardware_of(readings, given, own)

    sizes = {name: old.settings[name] for old in earlier for name in COUNTS if name in old.settings}
    sizes = {} if "machines" in hardware.settings else sizes
    fill = {name: value for name, value in settings.items() if name != "bus_gb_s"}  # the rig knows where that holds
    tables = [read_runs(one.content, one.name, sizes | fill, hardware, own) for one in found if isinstance(one, Named)]
    jobs = [*(one for one in found if isinstance(one, Job)), *jobs_of(one for one in found if isinstance(one, JobFile))]
    readings = _once([*readings, *tables, *(read_run(one, fill, hardware, own) for one in jobs if one.is_timed)])
    warnings = [
        f"{one.files[0].name} is not a run yet: add a log that times some steps after the warm-up."
        for one in jobs
        if not one.is_timed
    ]
    unused = [name for name in settings if name not in given and not (name in figures and "gpu" in settings)]
    if unused and all(reading["kind"] != "runs" for reading in readings):
        warnings.append(f"Not used without a run: {listed(unused)}.")
    return _fitted(hardware_of(readings, given, own), readings, earlier, warnings)


def with_probe(earlier: Rig, probe: Reading) -> MeasuredRig:
    """The rig with this probe in place of any earlier one. What it measures replaces what was typed."""
    readings = [*(reading for reading in earlier.readings if reading["kind"] != "probe"), probe]
    measured = ("bus_gb_s", "p2p") if stands_for_nccl(probe) else ()
    given = {name: value for name, value in _own_settings(earlier, ()).items() if name not in measured}
    return _fitted(hardware_of(readings, given), readings)


def is_table(source: Named) -> bool:
    """Whether it is a workbook, or text in which some line names a measured column."""
    headers = Headers(MEASURES, {})
    text = as_text(source.content[:1_000_000])
    lines = (line[:50_000] for line in text.splitlines() if "measured" in line.lower())
    named_column = any(headers.count(line.split(separator)) for line in lines for separator in ",;\t|")
    return named_column or source.content.startswith(_WORKBOOKS)


def _read(source: Any) -> Iterator[Rig | Reading | Named | JobFile]:
    """What a source holds. Runs stay unread until the other sources have told of the hardware."""
    if isinstance(source, Rig | Job):
        yield source
    elif isinstance(source, list | tuple) and not isinstance(source, Named):
        for one in source:
            yield from _read(one)
    elif hasattr(source, "columns"):
        yield Named("The table", source)
    elif (file := named(source, "rig", MAX_LOG_BYTES)).content.startswith(_WORKBOOKS):
        yield file
    else:
        has_header = is_table(file)
        yield from (not has_header and files_in(file)) or _read_text(file.name, file.content, has_header)


def _read_text(name: str, content: bytes, has_header: bool) -> Sequence[Rig | Reading | Named]:
    text = decode(content, name)
    with refused_in(name):
        readings = machine_readings(text[:1_000_000] if has_header else text)
    if not readings and text.lstrip().startswith("{"):
        return [rig_from_dict(parse_json(text, name), name)]
    if has_header:
        if readings:
            raise InputError(f"{name}: holds a table of runs among other output. Give the table on its own.")
        return [Named(name, content)]
    if not readings:
        raise InputError(f"{name}: not {KINDS}. A table needs a column {' or '.join(MEASURES)}.")
    return readings


def _once(readings: Sequence[Reading]) -> list[Reading]:
    """A file that is given again counts once."""
    return list({repr(reading): reading for reading in readings}.values())


def _own_settings(old: Rig, own: Sequence[GPU]) -> dict[str, Any]:
    """An earlier rig's settings that do not follow from its readings: the user gave or edited them."""
    derived = hardware_of(old.readings, {}, own).settings
    typed = {name: value for name, value in old.settings.items() if name != "bus_gb_s" and derived.get(name) != value}
    bus = old.settings.get("bus_gb_s")
    if bus not in (None, hardware_of(old.readings, typed, own).settings.get("bus_gb_s")):
        typed["bus_gb_s"] = bus
    return typed


def _fitted(
    hardware: Rig, readings: Sequence[Reading], earlier: Sequence[Rig] = (), warnings: Sequence[str] = ()
) -> MeasuredRig:
    """The hardware, with the factors that its readings give. Those that the user set stay, unless there are runs."""
    warnings = [*(text for one in readings for text in one.get("warnings", ())), *hardware.warnings, *warnings]
    made = dataclasses.replace(hardware, readings=tuple(readings))
    if "gpu" in made.settings:
        fabric(Cluster(**made.settings))  # refuses a link that the card lacks
        made = dataclasses.replace(made, measured_gpu=GPU.named(made.settings["gpu"]).name)
    if runs := runs_on(hardware, readings):
        clusters = [run.scenario.cluster for run in runs]
        cards = Counter(cluster.gpu.name for cluster in clusters)
        if len(cards) > 1:
            warnings.append(f"The runs use {len(cards)} kinds of GPU, and share their factors. Make a rig for each.")
        made = dataclasses.replace(
            made,
            measured_gpu=cards.most_common(1)[0][0],
            measured_gpus_per_node=max(made.measured_gpus_per_node, *(one.gpus_per_node for one in clusters)),
            measured_nodes=max(made.measured_nodes, *(one.nodes for one in clusters)),
        )
    made = with_factors(dataclasses.replace(made, warnings=tuple(dict.fromkeys(warnings))), runs)
    if earlier and not runs:
        made = with_edits(made, earlier[-1])
    return MeasuredRig(**vars(made))


# Output of NVIDIA's tools, as the readings that a rig keeps.
#
# nccl-tests and `nvidia-smi topo -m` have modules of their own. The cards are read here: from the plain `nvidia-smi`
# table, `nvidia-smi -L`, `topo -p2p` and p2pBandwidthLatencyTest.

_LONGEST_LINE = 10_000
_SIGNS = ("busbw", "nThread", "GPU0", "GPU 0", "MiB |", "P2P", *(f" {name}" for name in TYPE_BYTES))
MOST_CARDS = 1024

# These patterns see lines whose white space is single blanks
_NAMED = re.compile(
    r"\| (\d{1,4}) ([^|]{1,60}?) (?:On|Off|WDDM|TCC|MCDM) \| ?[\dA-Fa-f]+:"  # nvidia-smi
    r"|\bGPU (\d{1,4}): (.{1,80}?) \(UUID"  # nvidia-smi -L
    r"|\bDevice: (\d{1,4}), ([^,]{1,80}), pciBusID"  # p2pBandwidthLatencyTest
)
_POWER_CAP = re.compile(r"\bP\d{1,2} \S+ / ([1-9]\d{1,3})W \|")
_MEMORY = re.compile(r"\dMiB / ([1-9]\d{2,6})MiB \|")
_RATES = re.compile(r"\d{1,4}((?: \d{1,6}\.\d{1,6})+)")


def machine_readings(text: str) -> list[Reading]:
    """Every reading in the text, in order of kind: none if it holds no such output."""
    if text.lstrip().startswith("{"):
        return read_nccl(json_as_lines(text)) if re.search(r'"(out_of_place|minimum_bytes)"', text) else []
    if not any(sign in text for sign in _SIGNS):  # spares a huge table the search of each line
        return []
    lines = [" ".join(words) for line in terminal_lines(text) if (words := line[:_LONGEST_LINE].split())]
    return [*(read_nccl(lines) if looks_like_nccl(lines) else []), *read_topo(lines), *read_cards(lines)]


def read_cards(lines: Sequence[str]) -> list[Reading]:
    """One reading, or none if the lines show nothing of this."""
    names: dict[int, str] = {}
    for found in filter(None, map(_NAMED.search, lines)):
        number, name = filter(None, found.groups())
        earlier = names.setdefault(int(number), name)
        if earlier.endswith("..."):  # nvidia-smi's table cuts long names short
            names[int(number)] = name
        elif earlier != name and not name.endswith("..."):
            raise InputError(f"GPU {number} has two names. Give each machine's output as a file of its own.")
    p2p, peers = _p2p(lines)
    if not names and not peers:
        return []
    caps, sizes = ([int(found[1]) for found in map(form.search, lines) if found] for form in (_POWER_CAP, _MEMORY))
    shown = {
        "machines": [[names[number] for number in sorted(names)]] if names else None,
        "p2p": p2p,
        "power_limit_w": min(caps, default=None),
        "memory_gib": round(min(sizes) / 1024, 1) if sizes else None,
        "copy_gb_s": _copy_rate(lines, bool(p2p)),
    }
    gpus = min(len(names) or peers, MOST_CARDS)
    return [{"kind": "cards", "gpus": gpus, **{key: value for key, value in shown.items() if value is not None}}]


def _p2p(lines: Sequence[str]) -> tuple[bool | None, int]:
    """Whether the driver allows P2P between every pair of cards, and how many cards a matrix shows."""
    if access := [line for line in lines if " Access Peer Device" in line]:
        return not any("CANNOT" in line for line in access), 0
    if connected := [row.split()[1:] for row in _rows_under(lines, "P2P Connectivity Matrix")][1:]:
        return all(cell == "1" for row in connected for cell in row), len(connected) + 1
    rows, about_p2p = [], True
    for line in lines:
        if asked := re.search(r"-p2p ([a-z])\b", line):
            about_p2p = asked[1] not in "na"  # NVLink and atomics may be lacking where P2P works
        row = re.search(r"\bGPU\d+ (.+)", line.replace("|", " "))
        cells = row[1].split() if row else []
        if about_p2p and "X" in cells and set(cells) - {"X"} and set(cells) - {"X"} <= P2P_STATES:
            rows.append(cells)
    return (all(set(row) == {"X", "OK"} for row in rows), len(rows[0])) if rows else (None, 0)


def _rows_under(lines: Sequence[str], title: str) -> list[str]:
    """The rows of the first matrix with this title. A line of column numbers comes between."""
    start = next((at for at, line in enumerate(lines) if title in line), len(lines))
    return list(takewhile(lambda line: line[:1].isdigit(), lines[start + 2 : start + 2 + MOST_CARDS]))


def _copy_rate(lines: Sequence[str], p2p: bool) -> float | None:
    """GB/s one way between the slowest pair. The diagonal, a card's own memory, is always faster."""
    rows = _rows_under(lines, f"Unidirectional P2P={'Enabled' if p2p else 'Disabled'} Bandwidth")
    rates = [float(rate) for row in map(_RATES.fullmatch, rows) if row for rate in row[1].split()]
    return (min(rates) or None) if len(rates) > 1 else None
