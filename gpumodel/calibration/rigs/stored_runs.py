"""The timed runs that a rig keeps, and the factors that they give under this version's model."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import statistics
import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gpumodel.analysis.notes import Note, note
from gpumodel.analysis.scenario import SETTINGS, Scenario, model_from
from gpumodel.calibration.rigs.factors import fit_factors
from gpumodel.calibration.rigs.probe_factors import probed
from gpumodel.calibration.rigs.readings import Reading
from gpumodel.calibration.rigs.rig_file import gpu_from_json, read_rig, rig_from_dict, rig_text
from gpumodel.core.constants import fitted
from gpumodel.core.factors import Factors
from gpumodel.core.step import Step
from gpumodel.errors import InputError, refused_in
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.settings import Setting, refuse_unknown
from gpumodel.readers.model_file import model_from_dict
from gpumodel.readers.values import single

Cells = dict[str, Any]
RigLike = Rig | str | os.PathLike[str] | None

MEASURES = {
    "measured_step_time_s": Setting(float, "Seconds for one optimizer step", least=1e-6, most=1e7),
    "measured_tokens_per_s_per_gpu": Setting(float, "The job's tokens a second, over its GPUs", least=1e-6, most=1e12),
    "measured_samples_per_s_per_gpu": Setting(float, "The same in samples", least=1e-9, most=1e12),
}
_STORED = {"row": Setting(int, ""), **SETTINGS, **MEASURES}  # the keys of a run in a rig
POOR_FIT = 0.2  # a median error above this, on the very runs that were fitted, keeps the default ranges
NO_FIT = 1.0  # and above this, the default factors too
_REFERENCE_JOBS: tuple[Cells, ...] = (  # their times move with most changes to the model's formulas
    {"model": "gpt2", "gpu": "4090", "gpus_per_node": 4, "kernels": "compiled"},
    {"model": "llama-3-8b", "gpu": "4090", "finetune": "qlora", "checkpointing": "full", "framework": "hf-trainer"},
    {"model": "llama-3-8b", "gpu": "H100 SXM", "gpus_per_node": 8, "nodes": 2, "strategy": "fsdp", "offload": "both"},
)


class Run(NamedTuple):
    row: int
    scenario: Scenario
    step_time_s: float


def step_time_of(scenario: Scenario, measured: Mapping[str, Any]) -> float:
    """The step time that a measured time or rate means. If there are several, they must agree."""
    run = scenario.training
    samples = run.micro_batch * run.grad_accum / scenario.dims.model_parallel
    length = (scenario.seq_len if run.mean_seq_len is None else run.mean_seq_len) * (1 + (run.objective == "dpo"))
    work = dict(zip(MEASURES, (None, samples * length, samples), strict=True))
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


def median_error(rig: Rig, runs: Sequence[Run]) -> float:
    times = [Step(dataclasses.replace(run.scenario, rig=rig).step_inputs()).schedule.step_s for run in runs]
    ratios = [step_s / run.step_time_s for step_s, run in zip(times, runs, strict=True)]
    return float(statistics.median(max(ratio, 1 / ratio) for ratio in ratios)) - 1


def fitted_to(rig: Rig, runs: Sequence[Run]) -> tuple[Rig, list[Note]]:
    """The rig with the factors that these runs give, as far as they are plausible, and why not if they are not."""
    # A table that has grown and is given again repeats its earlier runs. They count once
    runs = list({repr((one.model, one.cluster, one.training, s)): Run(row, one, s) for row, one, s in runs}.values())
    all_inputs, prior = [run.scenario.step_inputs() for run in runs], probed(rig)
    factors, doubts = fit_factors(all_inputs, [run.step_time_s for run in runs], prior=prior)
    rig = dataclasses.replace(rig, factors=factors, doubts=doubts, fitted_with=fingerprint())
    error, wide = median_error(rig, runs), dataclasses.replace(rig, doubts=Factors())
    if error > NO_FIT:
        return dataclasses.replace(wide, factors=prior[0]), [note("detail", "no_fit")]
    if error > POOR_FIT:
        return wide, [note("detail", "poor_fit", error=error)]
    return (wide, [note("detail", "odd_factor", factor=factors.odd())]) if factors.odd() else (rig, [])


@functools.cache
def fingerprint() -> str:
    """Stands for the model that factors are relative to: its constants, and its times for a few jobs."""
    steps = (Step(Scenario.of(**job).step_inputs()) for job in _REFERENCE_JOBS)
    figures = [*vars(fitted()).values(), *(step.schedule.step_s for step in steps)]
    return f"{zlib.crc32(' '.join(f'{figure:.4g}' for figure in figures).encode()):08x}"


def as_rig(rig: RigLike) -> Rig | None:
    """Every rig comes through here, so one that another version saved is brought up to date."""
    return None if rig is None else up_to_date(rig if isinstance(rig, Rig) else read_rig(rig))


def up_to_date(rig: Rig) -> Rig:
    """Factors that were fitted against another version of the model are fitted again, to the rig's own runs."""
    if all(reading["kind"] != "runs" for reading in rig.readings) or rig.fitted_with == fingerprint():
        return rig
    # A fit gives three decimals, so factors that all have fewer are the user's own
    if rig.factors != Factors() and all(round(value, 2) == value for value in vars(rig.factors).values()):
        return rig
    return _refitted(rig_text(rig))


@functools.lru_cache(maxsize=8)
def _refitted(text: str) -> Rig:
    from gpumodel.calibration.rigs.rig_text import worded

    old = dataclasses.replace(rig_from_dict(json.loads(text)), fitted_with=fingerprint())
    try:
        runs = runs_on(old, old.readings)
    except InputError as refusal:
        new, notes = old, [note("detail", "not_refitted", reason=str(refusal))]
    else:
        new, notes = fitted_to(old, runs) if runs else (old, [])
        # What the runs say nothing of came from other readings, and stays
        kept = [name for name, value in vars(new.factors).items() if value == getattr(new.doubts, name) == 1]
        for part in ("factors", "doubts") if not notes else ():
            values = {name: getattr(getattr(old, part), name) for name in kept}
            new = dataclasses.replace(new, **{part: dataclasses.replace(getattr(new, part), **values)})
        notes.insert(0, note("detail", "refitted"))
    warnings.warn(worded(notes)[0], stacklevel=1)
    return dataclasses.replace(new, warnings=tuple(dict.fromkeys([*old.warnings, *worded(notes[1:])])))
