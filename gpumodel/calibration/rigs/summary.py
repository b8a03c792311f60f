"""A rig in words: what was read, whether the runs were normal, what they determined, and where it all holds."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from gpumodel.calibration.rigs.causes import causes_of
from gpumodel.calibration.rigs.diagnose import status_of
from gpumodel.calibration.rigs.runs import Run, runs_on
from gpumodel.core.hardware.rig import Factors, Rig
from gpumodel.core.timing.step import Step
from gpumodel.readers.machine import Reading
from gpumodel.reports.words import duration, number

UNCERTAIN = 0.8  # a factor that keeps this much of its default range was not determined
_LISTED_RUNS = 30


class Section(NamedTuple):
    title: str
    lines: list[str]
    topology: Reading | None = None  # to be drawn above the lines


class Check(NamedTuple):
    """One run, against the rig before and after its factors were fitted."""

    run: Run
    before: Step
    status: str
    fitted_s: float

    def to_dict(self) -> dict[str, Any]:
        times = {"step_time_s": float(self.before.schedule.step_s), "fitted_step_time_s": self.fitted_s}
        return {"row": self.run.row, "measured_step_time_s": self.run.step_time_s, **times, "status": self.status}


def checks(rig: Rig, reading: Reading) -> list[Check]:
    """A run would always look normal to factors that were fitted to it, so it is judged without them."""
    found = []
    for run in runs_on(dataclasses.replace(rig, factors=Factors(), doubts=Factors()), [reading]):
        before, after = Step(run.scenario.step_inputs()), Step(dataclasses.replace(run.scenario, rig=rig).step_inputs())
        found.append(Check(run, before, status_of(before, run.step_time_s), float(after.schedule.step_s)))
    return found


def summary(rig: Rig) -> list[Section]:
    tests = [_test_line(reading) for reading in rig.readings if reading["kind"] == "nccl-tests"]
    sections = [
        Section("Your rig", _hardware_lines(rig)),
        Section("nccl-tests", tests),
        *(_host_section(reading) for reading in rig.readings if reading["kind"] == "topology"),
        *(_runs_section(rig, reading) for reading in rig.readings if reading["kind"] == "runs"),
        Section("Factors (1 is the default machine)", _factor_lines(rig)),
        Section("Warnings", list(rig.warnings)),
    ]
    return [section for section in sections if section.lines]


def as_text(sections: list[Section], draw: Callable[[Reading], list[str]]) -> str:
    blocks = (
        [title, *(f"  {line}" for line in [*(draw(host) if host else []), *lines])] for title, lines, host in sections
    )
    return "\n\n".join("\n".join(block) for block in blocks)


def _size(nodes: int, gpus_per_node: int) -> str:
    gpus = f"{gpus_per_node} GPU{'s' * (gpus_per_node > 1)}"
    return f"{nodes} nodes of {gpus}" if nodes > 1 else gpus


def _hardware_lines(rig: Rig) -> list[str]:
    def typed(value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return f"{value:g}" if type(value) is float else str(getattr(value, "name", value))

    lines = [", ".join(f"{name}={typed(value)}" for name, value in rig.settings.items()) or "No hardware settings."]
    lines += [f"On up to {_size(*bus[:2])} the bus is {bus.bus_gb_s:g} GB/s." for bus in rig.smaller_buses]
    timed, tested = any(reading["kind"] == "runs" for reading in rig.readings), "bus_gb_s" in rig.settings
    if timed or tested:
        card = f" ({rig.measured_gpu})" if rig.measured_gpu else ""
        size = _size(rig.measured_nodes, rig.measured_gpus_per_node)
        lines.append(f"Measured on up to {size}{card}. Beyond that, or on another card, the range widens again.")
    if not tested and rig.settings.get("gpus_per_node", 2) > 1:
        lines.append("Add nccl-tests output to measure the bus.")
    if not timed:
        lines.append("Add a timed run to narrow the GPU's part of the range.")
    return lines


def _test_line(test: Reading) -> str:
    nodes = f" in {test['nodes']} nodes" if (test["nodes"] or 1) > 1 else ""
    line = f"{test['collective']} on {test['ranks']} GPUs{nodes}: {test['bus_gb_s']:g} GB/s"
    line += f" at {number(test['largest_bytes'] / 2**20)} MiB"
    if test["latency_s"]:
        line += f"; fitted, {duration(test['latency_s'])} of latency and {number(test['fitted_bus_gb_s'])} GB/s"
    return line + (" (wrong values: not used)." if test["wrong_values"] else ".")


def _host_section(host: Reading) -> Section:
    nics = [f"NICs: {', '.join(host['nics'])}."] if host["nics"] else []
    lines = [f"Slowest shared link: {host['slowest_link']}.", *nics, *host["unknowns"]]
    return Section(f"Topology of {_size(1, host['gpus'])}", lines, host)


def _runs_section(rig: Rig, table: Reading) -> Section:
    found = checks(rig, table)
    if not found:
        return Section("Runs", [])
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
    return Section(
        "Runs", lines + [_run_line(check) for check in sorted(ranked[:_LISTED_RUNS], key=lambda one: one.run.row)]
    )


def _miss(step_s: float, check: Check) -> float:
    return abs(math.log(step_s / check.run.step_time_s))


def _run_line(check: Check) -> str:
    (row, scenario, measured_s), expected_s = check.run, check.before.schedule.step_s
    job = (
        f"{_size(scenario.cluster.nodes, scenario.cluster.gpus_per_node)}, micro_batch={scenario.training.micro_batch}"
    )
    line = f"Row {row} ({job}): {check.status}. {duration(measured_s)}, expected {duration(expected_s)}"
    line += f", fitted {duration(check.fitted_s)}."
    causes = [] if check.status == "normal" else causes_of(scenario, check.before, measured_s)
    return line + (f" Possible cause: {causes[0].words[0].lower()}{causes[0].words[1:]}." if causes else "")


def _factor_lines(rig: Rig) -> list[str]:
    if rig.factors == rig.doubts == Factors():
        return []
    values, doubts = dataclasses.asdict(rig.factors), dataclasses.asdict(rig.doubts)
    known = [f"{name} {values[name]:.2f}" for name in values if doubts[name] < UNCERTAIN]
    open_ = [f"{name} {values[name]:.2f}" for name in values if doubts[name] >= UNCERTAIN]
    return [f"Determined: {', '.join(known) or 'none'}.", f"Still uncertain: {', '.join(open_) or 'none'}."]
