"""A user's timed runs: from a table, or a config and its log, to the reading that a rig keeps, and back."""

from __future__ import annotations

import dataclasses
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpumodel.analysis.predict import Batch
from gpumodel.analysis.scenario import SETTINGS, Scenario, model_from
from gpumodel.analysis.uncertainty import ABOVE_RATED
from gpumodel.calibration.rigs.rig_file import gpu_from_json, gpu_to_json
from gpumodel.errors import InputError, refused_in
from gpumodel.heterogeneous.step import step_of
from gpumodel.inputs.cluster import with_counts
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.model import presets
from gpumodel.inputs.rig import Reading, Rig
from gpumodel.inputs.settings import Setting, refuse_unknown
from gpumodel.jobs import Job
from gpumodel.jobs.notes import job_warnings
from gpumodel.readers.models import model_from_dict, model_to_dict
from gpumodel.readers.saved import rounded, single
from gpumodel.readers.tables import read_table
from gpumodel.reports.words import with_progress

Cells = dict[str, Any]  # the settings of one run, and what was measured

MEASURES = {
    "measured_step_time_s": Setting(float, "Seconds for one optimizer step", least=1e-6, most=1e7),
    "measured_tokens_per_s_per_gpu": Setting(float, "Tokens per second per GPU", least=1e-6, most=1e12),
    "measured_samples_per_s_per_gpu": Setting(float, "Samples per second per GPU", least=1e-9, most=1e12),
}
_STORED = {"row": Setting(int, ""), **SETTINGS, **MEASURES}  # the keys of a run in a rig
MOST_RUNS = 200  # that a rig keeps of one table: plenty for its few factors, and the file stays small
REPEAT_RATIO = 1.3  # times further apart than this are not repeats of one job, if a column went unread
_MOST_MESSAGES = 5
_CHUNK_ROWS = 2000


class Run(NamedTuple):
    row: int
    scenario: Scenario
    step_time_s: float

    def modelled_s(self, rig: Rig) -> float:
        return float(step_of(dataclasses.replace(self.scenario, rig=rig).step_inputs()).schedule.step_s)


def step_time_of(scenario: Scenario, measured: Mapping[str, Any]) -> float:
    """The step time that a measured time or rate means. If there are several, they must agree."""
    run = scenario.training
    samples = run.micro_batch * run.grad_accum / scenario.dims.gpus_per_sample
    work = dict(zip(MEASURES, (None, samples * scenario.tokens_per_sample, samples), strict=True))
    given = {name: single(name, measured[name]) for name in MEASURES if measured.get(name) is not None}
    values = {name: MEASURES[name].check(name, value) for name, value in given.items()}
    times = {name: value if work[name] is None else work[name] / value for name, value in values.items()}
    if not times:
        raise InputError(f"No measurement. Give {' or '.join(MEASURES)}, or a log that times some steps.")
    if max(times.values()) > 1.1 * min(times.values()):
        steps = " and ".join(f"{name} a step of {seconds:.3g} s" for name, seconds in times.items())
        raise InputError(f"The measurements disagree: they give {steps}. Check the batch settings, or keep one.")
    return float(next(iter(times.values())))


def scenario_of(cells: Mapping[str, Any], rig: Rig, gpus: Sequence[GPU] = ()) -> Scenario:
    return Scenario.of(rig=rig, gpus=gpus, **{name: value for name, value in cells.items() if name in SETTINGS})


def stored_runs(reading: Reading) -> list[Cells]:
    """Each run of a reading with all its stated settings, checked, since a file may have been edited."""
    runs = [{**reading["shared"], **run} for run in reading["runs"]]
    for run in runs:
        refuse_unknown(run, _STORED)
        for name, value in run.items():
            if name in ("gpu", "model") and isinstance(value, dict):
                run[name] = gpu_from_json(value) if name == "gpu" else model_from_dict(value)
            else:
                run[name] = _STORED[name].check(name, single(name, value))
    return runs


def runs_on(rig: Rig, readings: Iterable[Reading]) -> list[Run]:
    """The runs of these readings, with the rig filled in."""
    found = []
    for cells in (cells for reading in readings if reading["kind"] == "runs" for cells in stored_runs(reading)):
        with refused_in(f"The rig's run of row {cells.get('row', 1)}"):
            if cells.get("model"):  # a rig may come from anyone, so it names no path and nothing on the hub
                cells["model"] = model_from(cells, files=False)
            scenario = scenario_of(cells, rig)
            scenario.step_inputs()
            found.append(Run(cells.get("row", 1), scenario, step_time_of(scenario, cells)))
    return found


def read_runs(source: Any, name: str, fill: Mapping[str, Any], hardware: Rig, gpus: Sequence[GPU]) -> Reading:
    """A table as a reading. `fill`, then the rig's `hardware`, give what it omits. A bad row spoils no other."""
    table = read_table(source, {key: declared.kind for key, declared in (SETTINGS | MEASURES).items()}, name=name)
    problems = {number: error for number, error in zip(table.row_numbers, table.errors, strict=True) if error}
    sound, reasons = {}, dict[int, str]()
    for number, cells in zip(table.row_numbers, table.rows, strict=True):
        try:
            if number not in problems:
                sound[number] = with_counts(cells, gpus)
        except InputError as refusal:
            reasons[number] = str(refusal)
    timed = [(number, {**fill, **row}) for number, row in sound.items() if _is_timed(row)]
    repeats: dict[object, list[tuple[int, Cells, float]]] = {}  # runs with the same settings
    for start in with_progress(range(0, len(timed), _CHUNK_ROWS), "Checking the runs"):
        rows = dict(timed[start : start + _CHUNK_ROWS])
        for run in _possible_runs(rows, hardware, gpus, reasons):
            key = tuple(item for item in sound[run.row].items() if item[0] in SETTINGS)
            repeats.setdefault(key, []).append((run.row, rows[run.row], run.step_time_s))
    problems |= {number: f"Row {number}: {reason}" for number, reason in reasons.items()}
    refusals = [problems[number] for number in sorted(problems)]
    if not repeats:
        no_times = f"no row has a measurement. Name the column that holds it {' or '.join(MEASURES)}."
        raise InputError(" ".join([f"{name}:", refusals[0] if refusals else no_times, *table.warnings[:1]]))

    for (row, _, first), *others in repeats.values():
        for other, _, seconds in others:
            if table.doubtful and not 1 / REPEAT_RATIO < seconds / first < REPEAT_RATIO:
                differ = f"rows {row} and {other} read as the same job, but their times differ."
                raise InputError(" ".join([f"{name}: {differ}", *table.warnings]))

    warnings = [f"Left out: {refusal}" for refusal in refusals[:_MOST_MESSAGES]]
    if len(refusals) > _MOST_MESSAGES:
        warnings.append(f"{len(refusals) - _MOST_MESSAGES:,} more rows were refused.")
    if len(timed) < len(sound):
        warnings.append(f"Rows without a measured time or rate are left out: {len(sound) - len(timed):,}.")
    kept = [_stored(same, hardware, gpus) for same in _spread(list(repeats.values()))]
    return _reading(kept, sum(map(len, repeats.values())), len(refusals), [*table.warnings, *warnings])


def measurement(scenario: Scenario) -> dict[str, float]:
    """What the log of the scenario's job measured: a time if it has one, since tools' rates count different things."""
    measured = scenario.job.measured if scenario.job else {}
    figures = {
        "measured_step_time_s": measured.get("step_time_s"),
        "measured_samples_per_s_per_gpu": measured.get("samples_per_s", 0) / scenario.cluster.gpus,
        "measured_tokens_per_s_per_gpu": measured.get("tokens_per_s_per_gpu"),
    }
    return next(({name: figure} for name, figure in figures.items() if figure), {})


def read_run(job: Job, settings: Mapping[str, Any], hardware: Rig, gpus: Sequence[GPU]) -> Reading:
    """A config and its log, as a table of one run."""
    reasons: dict[int, str] = {}
    try:
        scenario = Scenario.of(rig=hardware, gpus=gpus, job=job, **settings)
    except InputError as refusal:
        reasons[1] = str(refusal)
    else:
        model = scenario.model.name if presets().get(scenario.model.name) == scenario.model else scenario.model
        size = {"gpus_per_node": scenario.cluster.gpus_per_node}
        cells = {"model": model, **scenario.stated, **size, **measurement(scenario)}
        for run in _possible_runs({1: cells}, hardware, gpus, reasons):
            return _reading([_stored([(1, cells, run.step_time_s)], hardware, gpus)], 1, 0, job_warnings(scenario))
    raise InputError(f"{', '.join(file.name for file in job.files)}: {reasons[1]}")


def _reading(kept: list[Cells], count: int, refused: int, warnings: list[str]) -> Reading:
    shared = {key: value for key, value in kept[0].items() if key in SETTINGS and all(key in run for run in kept)}
    shared = {key: value for key, value in shared.items() if all(run[key] == value for run in kept)}
    runs = [{key: value for key, value in run.items() if key not in shared} for run in kept]
    return {"kind": "runs", "count": count, "refused": refused, "shared": shared, "runs": runs, "warnings": warnings}


def _is_timed(row: Mapping[str, Any]) -> bool:
    """People write OOM where a run has no time."""
    return any(str(row[name]).upper() != "OOM" for name in row.keys() & MEASURES.keys())


def _possible_runs(rows: dict[int, Cells], hardware: Rig, gpus: Sequence[GPU], reasons: dict[int, str]) -> list[Run]:
    """The rows that describe a run that can have happened. Why each other cannot is added to `reasons`."""
    runs, all_inputs = [], []
    for number, cells in rows.items():
        try:
            scenario = scenario_of(cells, hardware, gpus)
            inputs, seconds = scenario.step_inputs(), step_time_of(scenario, cells)
        except InputError as refusal:
            reasons[number] = str(refusal)
        else:
            runs.append(Run(number, scenario, seconds))
            all_inputs.append(inputs)
    if not runs:
        return []
    # Half, because the model's FLOPs include the part of causal attention that fused kernels skip
    rated = Batch(all_inputs).map(
        lambda inputs, _: {"s": step_of(inputs).model_flops / step_of(inputs).rated_flops_per_s}
    )
    for run, least_s in zip(runs, rated["s"] / ABOVE_RATED / 2, strict=True):
        if run.step_time_s < least_s:
            reasons[run.row] = (
                f"a step of {run.step_time_s:.3g} s is faster than the card's rated arithmetic allows. "
                "Give a rate for one GPU, the time of a whole optimizer step, or unpacked samples' mean_seq_len."
            )
    return [run for run in runs if run.row not in reasons]


def _spread(groups: list[list[tuple[int, Cells, float]]]) -> list[list[tuple[int, Cells, float]]]:
    """At most MOST_RUNS of them, taken in turn from each size of cluster, and within a size from all over the table."""
    sizes: dict[object, list[int]] = {}
    for index in np.random.default_rng(0).permutation(len(groups)):
        cells = groups[index][0][1]
        sizes.setdefault((cells.get("gpus_per_node"), cells.get("nodes")), []).append(index)
    turns = sorted((turn, index) for indices in sizes.values() for turn, index in enumerate(indices))
    return [groups[index] for index in sorted(index for _, index in turns[:MOST_RUNS])]


def _stored(repeats: list[tuple[int, Cells, float]], hardware: Rig, gpus: Sequence[GPU]) -> Cells:
    """A run as JSON that needs no other file: its stated settings, and the median time of its repeats."""
    row, cells, _ = repeats[0]
    scenario = scenario_of(cells, hardware, gpus)
    stored = {name: SETTINGS[name].check(name, cells[name]) for name in SETTINGS if name in cells}
    if "gpu" in stored:
        stored["gpu"] = gpu_to_json(scenario.given.gpu)
    if "intra_link" in stored:
        stored["intra_link"] = scenario.given.intra_link
    model = stored.get("model", "")
    if not isinstance(model, str) or "/" in model or os.path.exists(model):  # noqa: PTH110  (it takes any text)
        stored["model"] = model_to_dict(scenario.model)
    seconds = statistics.median(seconds for _, _, seconds in repeats)
    return {"row": row, **stored, "measured_step_time_s": rounded(seconds, 6)}
