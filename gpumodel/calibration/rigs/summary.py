"""A rig in words: what was read, whether the runs were normal, what they determined, and where it all holds."""

from __future__ import annotations

import dataclasses
import math
import shlex
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpumodel.calibration.rigs.causes import Discrepancy, causes_of
from gpumodel.calibration.rigs.diagnose import RunCheck, as_it_ran, checks
from gpumodel.calibration.rigs.factors import UNCERTAIN
from gpumodel.calibration.rigs.probe_reading import (
    expected_rates,
    factors_of,
    link_gb_s,
    measured_rates,
    stands_for_nccl,
)
from gpumodel.calibration.rigs.topology import topology_text, topology_url
from gpumodel.core.constants import Factors
from gpumodel.errors import printable
from gpumodel.inputs.cluster import SIZE
from gpumodel.inputs.rig import Reading, Rig
from gpumodel.readers.text import label
from gpumodel.reports import palette
from gpumodel.reports.notes import value_words
from gpumodel.reports.render import render
from gpumodel.reports.words import duration, listed, number, wrapped

STRAGGLER = 0.85  # of the fastest card's rate
_LISTED_RUNS = 30
_PATHS = {"P2P": "P2P", "SHM": "host memory (SHM)", "NET/Socket": "TCP (NET/Socket)", "NET/IB": "RDMA (NET/IB)"}


class Section(NamedTuple):
    title: str
    lines: list[str]
    topology: Reading | None = None  # to be drawn above the lines
    color: str = "transparent"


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
        sections.append(Section(title, list(_LINES[reading["kind"]](rig, reading)), host))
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
    dropped = f", and drops its readings: {listed(lost)}. To add to a rig, name it among the files" if lost else ""
    replaced = "" if earlier is None else "\n" + wrapped(f"It replaces an earlier rig{dropped}.")
    return f"Saved. Give other commands --rig {printable(shlex.quote(path))}{replaced}"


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
    on_pcie = any(len(reading["nvlink_groups"]) > 1 for reading in rig.readings if reading["kind"] == "topology")
    if on_pcie and "p2p" not in rig.settings and all(reading.get("p2p") is None for reading in rig.readings):
        lines.append("To show whether the driver allows P2P, add the output of `nvidia-smi topo -p2p r`.")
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


def _machines_words(machines: Sequence[Sequence[str]]) -> str:
    """'1 x RTX 4090 + 1 x RTX 3090; 2 x RTX 3090' is two machines."""
    return "; ".join(" + ".join(f"{count} x {card}" for card, count in Counter(cards).items()) for cards in machines)


def _path_lines(reading: Reading) -> Iterator[str]:
    if used := reading.get("transports"):
        yield printable(f"NCCL's log shows that it used {listed(_PATHS.get(path, path) for path in used)}.")
        if reading.get("p2p") and "SHM" in used:
            yield "The driver allows P2P between all GPUs. To use it, set NCCL_P2P_LEVEL=SYS, and probe again."


def _test_lines(_: Rig, test: Reading) -> Iterator[str]:
    groups = f"each of {test['groups']} groups of " if "groups" in test else ""
    nodes = f" in {test['nodes']} nodes" if (test["nodes"] or 1) > 1 else ""
    line = f"{test['collective']} on {groups}{test['ranks']} GPUs{nodes}: {test['bus_gb_s']:g} GB/s"
    line += f" at {number(test['largest_bytes'] / 2**20)} MiB"
    if test["latency_s"]:
        line += f"; fitted, {duration(test['latency_s'])} of latency and {number(test['fitted_bus_gb_s'])} GB/s"
    yield line + (" (wrong values: not used)." if test["wrong_values"] else ".")
    yield from _path_lines(test)


def _cards_lines(_: Rig, cards: Reading) -> Iterator[str]:
    capped = f", capped at {cards['power_limit_w']:g} W" if "power_limit_w" in cards else ""
    yield printable(f"{_machines_words(cards.get('machines', [])) or _size(1, cards['gpus'])}{capped}.")
    if "p2p" in cards:
        yield f"The driver {'allows' if cards['p2p'] else 'does not allow'} P2P between all GPUs."
    if "copy_gb_s" in cards:
        yield f"The slowest pair copies at {cards['copy_gb_s']:g} GB/s. An all-reduce gets less."


def _probe_lines(rig: Rig, probe: Reading) -> Iterator[str]:
    cpus = f" on {listed(dict.fromkeys(probe['cpus']))}" if probe.get("cpus") else ""
    yield printable(f"{_machines_words(probe['machines'])}{cpus}, under PyTorch {probe['torch']}.")
    yield from _link_lines(probe.get("links", []))
    yield from _path_lines(probe)
    if probe["bus_gb_s"] is not None:
        inside = f", and {number(probe['node_bus_gb_s'])} inside a machine" if probe["node_bus_gb_s"] else ""
        yield f"All-reduce: {number(probe['bus_gb_s'])} GB/s of bus bandwidth{inside}."
        if not stands_for_nccl(probe):
            yield "This PyTorch has no NCCL, so that figure is gloo's. If you train with gloo, give it as bus_gb_s."
    elif sum(map(len, probe["machines"])) > 1:
        yield "An all-reduce gave wrong sums, and so would training. Try NCCL_P2P_DISABLE=1, or a newer driver."
    measured, expected = measured_rates(probe), expected_rates(rig, probe)
    subjects = ((f"{probe['number_format']} matmuls", "TFLOP/s"), ("Memory", "GB/s"), ("A kernel launch", "us"))
    for index, (subject, unit) in enumerate(subjects):
        usual = f" (expected {number(expected[index])})" if expected else ""
        yield f"{subject}: {number(measured[index])} {unit}{usual}."
    rates = probe["matmul_tflops"]
    if probe["device"] != "cuda":
        yield "These are CPU processes with gloo, so the figures say nothing of any GPU, or of NCCL."
    elif min(rates) < STRAGGLER * max(rates):
        yield f"GPU {rates.index(min(rates))} is the slowest: the fastest reaches {number(max(rates))} TFLOP/s."
    if expected and (odd := factors_of(measured, expected).odd()):
        yield f"{odd} is far from 1, so the rates are not used. Was another job running?"


def _link_lines(links: Sequence[str | None]) -> Iterator[str]:
    known = sorted({link for link in links if link}, key=link_gb_s)
    if len(known) == 1:
        yield f"PCIe link under load: {known[0]}."
    elif known:
        narrow = listed(f"GPU {gpu}" for gpu, link in enumerate(links) if link == known[0])
        yield f"PCIe link under load: {known[0]} for {narrow}, and up to {known[-1]} for the others."
        yield "A ring is no faster than its narrowest link. Check the slot, its riser and the BIOS's bifurcation."


_LINES: dict[str, Callable[[Rig, Reading], Iterable[str]]] = {
    "nccl-tests": _test_lines,
    "topology": _host_lines,
    "cards": _cards_lines,
    "runs": _runs_lines,
    "probe": _probe_lines,
}


def _miss(step_s: float, check: RunCheck) -> float:
    return abs(math.log(step_s / check.run.step_time_s))


def _run_line(check: RunCheck) -> str:
    (_, scenario, measured_s), expected_s = check.run, check.before.schedule.step_s
    size = scenario.cluster.machines or _size(scenario.cluster.nodes, scenario.cluster.gpus_per_node)
    line = f"{size}, micro_batch={scenario.training.micro_batch}: {check.status}. {duration(measured_s)}"
    line += f", expected {duration(expected_s)}"
    line += f", fitted {duration(check.fitted_s)}."
    if not (ran := as_it_ran(scenario, check.before)).fits:
        line += f" But as described it does not fit: it needs {number(ran.results()['device_gib'])} GiB."
    causes = [] if check.status == "normal" else causes_of(Discrepancy(scenario, check.before, measured_s)).whole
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
