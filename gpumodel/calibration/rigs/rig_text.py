"""A rig in words: what was read, whether the runs were normal, what they determined, and where it all holds."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpumodel.analysis.note_text import sentences
from gpumodel.analysis.notes import Note
from gpumodel.calibration.rigs.causes import causes_of
from gpumodel.calibration.rigs.diagnose import Check, as_it_ran, checks
from gpumodel.calibration.rigs.hardware_text import cards_line, p2p_hint, test_line
from gpumodel.calibration.rigs.probe_text import probe_lines
from gpumodel.calibration.rigs.readings import Reading
from gpumodel.calibration.rigs.rig import UNCERTAIN
from gpumodel.calibration.rigs.topology import topology_text, topology_url
from gpumodel.core.factors import Factors
from gpumodel.inputs.cluster import SIZE
from gpumodel.inputs.rig import Rig
from gpumodel.readers.text import label
from gpumodel.reports import palette
from gpumodel.reports.naming import value_words
from gpumodel.reports.render import render
from gpumodel.reports.words import duration, listed, number, wrapped

_LISTED_RUNS = 30
_CHECK = " Check the runs' settings and units, or ask `gpumodel diagnose` about one."
_WARNINGS = {
    "left_out": "Left out: {reason}",
    "more_refused": "{rows} more rows were refused.",
    "untimed": "Rows without a measured time or rate are left out: {rows}.",
    "untimed_job": "{file} is no run yet: add a log that times some steps after the warm-up.",
    "needs_runs": "Not used without a run: {names:names}.",
    "several_cards": "The runs use {kinds} kinds of GPU, and share one set of factors. Make a rig for each.",
    "no_fit": "No plausible machine matches the runs, so they are not used." + _CHECK,
    "poor_fit": "The factors leave {error:percent} of error on the runs, so the ranges stay wide." + _CHECK,
    "odd_factor": "{factor} is far from 1, so the ranges stay wide." + _CHECK,
    "refitted": "The rig was saved by another version of gpumodel, so its factors were fitted again to its runs. "
    "`gpumodel rig rig.json --out rig.json` saves them.",
    "not_refitted": "The rig's factors are of another version of gpumodel, and could not be fitted again. {reason}",
}


class Section(NamedTuple):
    title: str
    lines: list[str]
    topology: Reading | None = None  # to be drawn above the lines
    color: str = "transparent"


def worded(notes: Iterable[Note]) -> list[str]:
    """The warnings that a rig keeps in its file."""
    return sentences(notes, own=_WARNINGS)


def reading_title(reading: Reading) -> str:
    if reading["kind"] == "nccl-tests":
        return f"nccl-tests' {reading['collective']} on {reading['ranks']} GPUs"
    if reading["kind"] == "topology":
        return f"Topology of {_size(1, reading['gpus'])}"
    if reading["kind"] != "runs":
        return str(reading["kind"]).capitalize()
    model = reading["shared"].get("model", "")
    name = label(model.get("name", "") if isinstance(model, dict) else model)
    runs = f"Timed runs ({reading['count']:,})" if reading["count"] > 1 else "A timed run"
    return f"{runs} of {name}" if name else runs


def _sections(rig: Rig) -> list[Section]:
    """Readings are numbered, for --remove."""
    sections = [Section("Your rig", _hardware_lines(rig))]
    for place, reading in enumerate(rig.readings, 1):
        title, host = f"{place}. {reading_title(reading)}", reading if reading["kind"] == "topology" else None
        sections.append(Section(title, _LINES.get(reading["kind"], lambda *_: ["Read."])(rig, reading), host))
    sections.append(Section("Factors (1 is the default machine)", _factor_lines(rig)))
    sections.append(Section("Warnings", list(rig.warnings), color=palette.ORANGE))
    return [section for section in sections if section.lines]


def rig_summary(rig: Rig) -> str:
    blocks = (
        [title, *(wrapped(f"  {line}", "    ") for line in [*(topology_text(host) if host else []), *lines])]
        for title, lines, host, _ in _sections(rig)
    )
    return "\n\n".join("\n".join(block) for block in blocks)


def rig_html(rig: Rig) -> str:
    return render("rig.html", sections=_sections(rig), picture=topology_url)


def saved_words(rig: Rig, earlier: Rig | None, path: str | None) -> str:
    if path is None:
        return "Nothing was saved. Add --out rig.json, then give other commands --rig rig.json."
    lost = [reading_title(reading) for reading in (earlier.readings if earlier else ()) if reading not in rig.readings]
    replaced = f" It replaces an earlier rig{f', and drops its readings: {listed(lost)}' if lost else ''}."
    advice = " To add to a rig, name it among the files." * bool(lost)
    return wrapped(f"Saved. Give other commands --rig {label(path)}.{replaced * (earlier is not None)}{advice}")


def _size(nodes: int, gpus_per_node: int) -> str:
    gpus = f"{gpus_per_node} GPU{'s' * (gpus_per_node > 1)}"
    return f"{nodes} nodes of {gpus}" if nodes > 1 else gpus


def _hardware_lines(rig: Rig) -> list[str]:
    shown = {name: value for name, value in rig.settings.items() if name not in SIZE or "machines" not in rig.settings}
    settings = (f"{name}={value_words(getattr(value, 'name', value))}" for name, value in shown.items())
    lines = [", ".join(settings) or "No hardware settings."]
    lines += [f"On up to {_size(*bus[:2])} the bus is {bus.bus_gb_s:g} GB/s." for bus in rig.smaller_buses]
    timed, tested = any(reading["kind"] == "runs" for reading in rig.readings), "bus_gb_s" in rig.settings
    if timed or tested:
        card = f" ({rig.measured_gpu})" if rig.measured_gpu and "machines" not in rig.settings else ""
        size = _size(rig.measured_nodes, rig.measured_gpus_per_node)
        lines.append(f"Measured on up to {size}{card}. Beyond that, or on another card, the range widens again.")
    if not tested and rig.settings.get("gpus_per_node", 2) > 1:
        lines.append("Add the output of `gpumodel probe` or nccl-tests to measure the bus.")
    lines += p2p_hint(rig)
    if not timed:
        lines.append("Add a timed run to narrow the GPU's part of the range.")
    return lines


def _host_lines(_: Rig, host: Reading) -> list[str]:
    nics = [f"NICs: {', '.join(host['nics'])}."] if host["nics"] else []
    return [f"Slowest shared link: {host['slowest_link']}.", *nics, *host["unknowns"]]


def _runs_lines(rig: Rig, table: Reading) -> list[str]:
    found = checks(rig, table)
    if len(found) <= 1:
        return [_run_line(check) for check in found]
    normal = sum(check.status == "normal" for check in found)
    misses = sorted(math.exp(_miss(check.fitted_s, check)) - 1 for check in found)
    lines = [
        f"{normal} of {len(found)} inside the expected range. With the fitted factors, the median error on these runs "
        f"is {statistics.median(misses):.0%} and the largest {misses[-1]:.0%}."
    ]
    if len(found) < table["count"]:
        lines.append(f"Of the table's {table['count']:,} runs, repeats are merged and {len(found)} are kept.")
    if len(found) > _LISTED_RUNS:
        lines.append(f"The {_LISTED_RUNS} furthest from the expected time:")
    ranked = sorted(found, key=lambda check: (check.status == "normal", -_miss(check.before.schedule.step_s, check)))
    worst = sorted(ranked[:_LISTED_RUNS], key=lambda check: check.run.row)
    return lines + [f"Row {check.run.row}: {_run_line(check)}" for check in worst]


_LINES: dict[str, Callable[[Rig, Reading], list[str]]] = {
    "nccl-tests": lambda _, test: [test_line(test)],
    "topology": _host_lines,
    "cards": lambda _, cards: [cards_line(cards)],
    "runs": _runs_lines,
    "probe": probe_lines,
}


def _miss(step_s: float, check: Check) -> float:
    return abs(math.log(step_s / check.run.step_time_s))


def _run_line(check: Check) -> str:
    (_, scenario, measured_s), expected_s = check.run, check.before.schedule.step_s
    size = scenario.cluster.machines or _size(scenario.cluster.nodes, scenario.cluster.gpus_per_node)
    line = f"{size}, micro_batch={scenario.training.micro_batch}: {check.status}. {duration(measured_s)}"
    line += f", expected {duration(expected_s)}"
    line += f", fitted {duration(check.fitted_s)}."
    if not (ran := as_it_ran(scenario, check.before)).fits:
        line += f" But as described it does not fit: it needs {number(ran.results()['device_gib'])} GiB."
    causes = [] if check.status == "normal" else causes_of(scenario, check.before, measured_s)
    return line + (f" Possible cause: {causes[0].words[0].lower()}{causes[0].words[1:]}." if causes else "")


def _factor_lines(rig: Rig) -> list[str]:
    if rig.factors == rig.doubts == Factors():
        return []
    values, doubts = dataclasses.asdict(rig.factors), dataclasses.asdict(rig.doubts)
    known = [f"{name} {values[name]:.2f}" for name in values if doubts[name] < UNCERTAIN]
    partly = [f"{name} {values[name]:.2f}" for name in values if UNCERTAIN <= doubts[name] < 1]
    open_ = [f"{name} {values[name]:.2f}" for name in values if doubts[name] == 1]
    groups = {"Determined": known, "Narrowed a little": partly, "Still uncertain": open_}
    return [f"{title}: {', '.join(names)}." for title, names in groups.items() if names]
