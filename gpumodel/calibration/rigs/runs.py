"""A user's own timed runs: from a table to the reading that a rig keeps, and from there to scenarios."""

from __future__ import annotations

import dataclasses
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpumodel.analysis.batch import Batch
from gpumodel.analysis.scenario import SETTINGS, Scenario
from gpumodel.analysis.uncertainty import ABOVE_RATED
from gpumodel.core.errors import InputError, shown
from gpumodel.core.hardware.gpu import GPU
from gpumodel.core.hardware.rig import Rig
from gpumodel.core.settings import Setting, refuse_unknown
from gpumodel.core.timing.step import Step
from gpumodel.core.workload.model import Model, Operator
from gpumodel.readers.machine import Reading, rounded
from gpumodel.readers.rig_file import gpu_from_json, gpu_to_json, single
from gpumodel.reports.words import duration

MEASURES = {
    "measured_step_time_s": Setting(float, "Seconds for one optimizer step", least=1e-6, most=1e7),
    "measured_tokens_per_s_per_gpu": Setting(float, "The job's tokens a second, over its GPUs", least=1e-6, most=1e12),
    "measured_samples_per_s_per_gpu": Setting(float, "The same in samples", least=1e-9, most=1e12),
}
MOST_RUNS = 200  # that a rig keeps of one table: plenty for its few factors, and the file stays small
UNLIKE = 1.3  # times further apart than this are not repeats of one job, if a column went unread
_MOST_MESSAGES = 5
_CHUNK_ROWS = 2000
Cells = dict[str, Any]


class Run(NamedTuple):
    row: int
    scenario: Scenario
    step_time_s: float


def step_time_of(scenario: Scenario, measured: Mapping[str, Any]) -> float:
    """The step time that a measured time or rate means. If there are several, they must agree."""
    run = scenario.training
    samples = run.micro_batch * run.grad_accum / run.tp / run.pp
    work = dict(zip(MEASURES, (None, samples * scenario.seq_len, samples), strict=True))
    given = {name: single(name, measured[name]) for name in MEASURES if measured.get(name) is not None}
    values = {name: MEASURES[name].check(name, value) for name, value in given.items()}
    times = {name: value if work[name] is None else work[name] / value for name, value in values.items()}
    if not times:
        raise InputError(f"No measurement. Give {' or '.join(MEASURES)}.")
    if max(times.values()) > 1.1 * min(times.values()):
        steps = " and ".join(f"{name} a step of {duration(seconds)}" for name, seconds in times.items())
        raise InputError(f"The measurements disagree: they give {steps}. Check the batch settings, or keep one.")
    return float(next(iter(times.values())))


def read_runs(source: Any, name: str, fill: Mapping[str, Any], hardware: Rig, gpus: Sequence[GPU]) -> Reading:
    """A table as a reading. `fill`, then the rig's `hardware`, give what it omits. A bad row spoils no other."""
    from tqdm import tqdm

    from gpumodel.readers.tables import read_table

    table = read_table(source, {key: declared.kind for key, declared in (SETTINGS | MEASURES).items()}, name=name)
    problems = {number: error for number, error in zip(table.row_numbers, table.errors, strict=True) if error}
    sound = {number: row for number, row in zip(table.row_numbers, table.rows, strict=True) if number not in problems}
    timed = [(number, {**fill, **row}) for number, row in sound.items() if _is_timed(row)]
    repeats: dict[object, list[tuple[int, Cells, float]]] = {}  # runs with the same settings
    with tqdm(total=len(timed), unit="run", delay=2, leave=False) as progress:
        for start in range(0, len(timed), _CHUNK_ROWS):
            rows = dict(timed[start : start + _CHUNK_ROWS])
            for run in _possible_runs(rows, hardware, gpus, problems):
                key = tuple(item for item in sound[run.row].items() if item[0] in SETTINGS)
                repeats.setdefault(key, []).append((run.row, rows[run.row], run.step_time_s))
            progress.update(len(rows))
    refusals = [problems[number] for number in sorted(problems)]
    if not repeats:
        no_times = f"no row has a measurement. Name the column that holds it {' or '.join(MEASURES)}."
        raise InputError(" ".join([f"{name}:", refusals[0] if refusals else no_times, *table.warnings[:1]]))

    for (row, _, first), *others in repeats.values():
        for other, _, seconds in others:
            if table.warnings and not 1 / UNLIKE < seconds / first < UNLIKE:
                differ = f"rows {row} and {other} read as the same job, but their times differ."
                raise InputError(" ".join([f"{name}: {differ}", *table.warnings]))

    notes = [*table.warnings, *(f"Left out: {refusal}" for refusal in refusals[:_MOST_MESSAGES])]
    if len(refusals) > _MOST_MESSAGES:
        notes.append(f"{len(refusals) - _MOST_MESSAGES:,} more rows were refused.")
    if len(timed) < len(sound):
        notes.append(f"Rows without a measured time or rate are left out: {len(sound) - len(timed):,}.")
    kept = [_stored(same, hardware, gpus) for same in _spread(list(repeats.values()))]
    shared = {key: value for key, value in kept[0].items() if key in SETTINGS and all(key in run for run in kept)}
    shared = {key: value for key, value in shared.items() if all(run[key] == value for run in kept)}
    runs = [{key: value for key, value in run.items() if key not in shared} for run in kept]
    count = sum(map(len, repeats.values()))
    return {"kind": "runs", "count": count, "refused": len(refusals), "shared": shared, "runs": runs, "warnings": notes}


def _is_timed(row: Mapping[str, Any]) -> bool:
    """People write OOM where a run has no time."""
    return any(str(row[name]).upper() != "OOM" for name in row.keys() & MEASURES.keys())


def _scenario(cells: Mapping[str, Any], rig: Rig, gpus: Sequence[GPU] = ()) -> Scenario:
    return Scenario.of(rig=rig, gpus=gpus, **{name: value for name, value in cells.items() if name in SETTINGS})


def _possible_runs(rows: dict[int, Cells], hardware: Rig, gpus: Sequence[GPU], problems: dict[int, str]) -> list[Run]:
    """The rows that describe a run that can have happened. The others are added to `problems`."""
    runs, all_inputs = [], []
    for number, cells in rows.items():
        try:
            scenario = _scenario(cells, hardware, gpus)
            inputs, seconds = scenario.step_inputs(), step_time_of(scenario, cells)
        except InputError as refusal:
            problems[number] = f"Row {number}: {refusal}"
        else:
            runs.append(Run(number, scenario, seconds))
            all_inputs.append(inputs)
    if not runs:
        return []
    # Half, because the model's FLOPs include the part of causal attention that fused kernels skip
    flops_s = Batch(all_inputs).map(
        lambda inputs, _: {"s": Step(inputs).model_flops / inputs.device.linear.flops_per_s}
    )["s"]
    for run, least_s in zip(runs, flops_s / ABOVE_RATED / 2, strict=True):
        if run.step_time_s < least_s:
            problems[run.row] = (
                f"Row {run.row}: a step of {duration(run.step_time_s)} is faster than the card's rated arithmetic "
                "allows. Give a rate for one GPU, not the whole job, or the time of a whole optimizer step."
            )
    return [run for run in runs if run.row not in problems]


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
    scenario = _scenario(cells, hardware, gpus)
    stored = {name: SETTINGS[name].check(name, cells[name]) for name in SETTINGS if name in cells}
    if "gpu" in stored:
        stored["gpu"] = gpu_to_json(scenario.given.gpu)
    if "intra_link" in stored:
        stored["intra_link"] = scenario.given.intra_link
    model = stored.get("model", "")
    if not isinstance(model, str) or "/" in model or os.path.exists(model):  # noqa: PTH110  (it takes any text)
        fields = dataclasses.asdict(scenario.model) | {"operators": [vars(op) for op in scenario.model.operators]}
        stored["model"] = {name: value for name, value in fields.items() if value not in ([], getattr(Model, name))}
    seconds = statistics.median(seconds for _, _, seconds in repeats)
    return {"row": row, **stored, "measured_step_time_s": rounded(seconds, 6)}


def stored_runs(reading: Reading) -> list[Cells]:
    """Each run of a reading with all its stated settings, checked, since a file may have been edited."""
    runs = [{**reading["shared"], **run} for run in reading["runs"]]
    for run in runs:
        refuse_unknown(run, {"row", *SETTINGS, *MEASURES})
        for name, value in run.items():
            if name in ("gpu", "model") and isinstance(value, dict):
                run[name] = gpu_from_json(value) if name == "gpu" else _model_from_json(value)
            else:
                run[name] = (SETTINGS.get(name) or MEASURES.get(name) or Setting(int, "")).check(
                    name, single(name, value)
                )
    return runs


def _model_from_json(fields: dict[str, Any]) -> Model:
    operators = fields.get("operators", [])
    if not isinstance(operators, list) or not all(isinstance(op, dict) for op in operators):
        raise InputError(f"operators: {shown(operators)} is not allowed. Use a list of objects in braces.")
    shape = {name: single(name, value) for name, value in fields.items() if name != "operators"}
    return Model(**shape, operators=tuple(Operator(**{key: single(key, op[key]) for key in op}) for op in operators))


def runs_on(rig: Rig, readings: Iterable[Reading]) -> list[Run]:
    """The runs of these readings, with the rig filled in."""
    found = []
    for cells in (cells for reading in readings if reading["kind"] == "runs" for cells in stored_runs(reading)):
        try:
            scenario = _scenario(cells, rig)
            scenario.step_inputs()
            found.append(Run(cells.get("row", 1), scenario, step_time_of(scenario, cells)))
        except InputError as refusal:
            raise InputError(f"The rig's run of row {cells.get('row', 1)}: {refusal}") from None
    return found
