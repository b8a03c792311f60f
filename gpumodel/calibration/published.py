"""The published runs as stacked inputs, and the constants that were fitted without each source."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpumodel.analysis.predict import Batch
from gpumodel.analysis.uncertainty import memory_ends
from gpumodel.calibration.measurements import Row, column, family_of, measured_rows, scenario_of, settings_in
from gpumodel.core.arrays import GIB, Array
from gpumodel.core.constants import Constants
from gpumodel.core.memory import memory_of, shown_bytes
from gpumodel.core.step_inputs import StepInputs
from gpumodel.core.tables import stack
from gpumodel.inference.infer import INFERENCE_SETTINGS, parsed, serving_inputs, serving_results
from gpumodel.inputs.constants import fitted
from gpumodel.paths import data_rows

Folds = dict[str, Constants]
"""For each family of sources, the constants fitted without it. Only validation reads them."""

ConstantsFor = Callable[[Array], Constants]
"""The constants to use for some rows, given by their numbers."""


class Files(NamedTuple):
    constants: str
    left_out: str


FILES = {
    "training": Files("constants.csv", "left_out.csv"),
    "inference": Files("inference_constants.csv", "inference_left_out.csv"),
}


@functools.cache
def stored_folds(subject: str = "training") -> Folds:
    """Inference's stand on training's, which leave the family out too if it has training runs."""
    below = stored_folds("training") if subject == "inference" else {}
    folds = {}
    for row in data_rows(FILES[subject].left_out):
        family = row.pop("without")
        folds[family] = below.get(family, fitted()).replace(**{name: float(value) for name, value in row.items()})
    return folds


def by_row(rows: Sequence[Row], folds: Folds) -> ConstantsFor:
    """For each row, constants that never saw its source."""
    own = [vars(folds[family_of(row["source"])]) for row in rows]
    columns = {name: np.array([values[name] for values in own]) for name in own[0]}
    return lambda chosen: Constants(**{name: values[chosen] for name, values in columns.items()})


class TrainingRuns:
    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.all_inputs = [scenario_of(row).step_inputs() for row in rows]
        self.batch = Batch(self.all_inputs)
        from_tokens = column(rows, "measured_tokens_per_s_per_gpu") / np.array(
            [inputs.recipe.seq_len for inputs in self.all_inputs]
        )
        self.samples_per_s = np.where(
            np.isnan(from_tokens), column(rows, "measured_samples_per_s_per_gpu"), from_tokens
        )
        self.memory_gib = column(rows, "measured_memory_gib")
        self.out_of_memory = np.array([row["measured_oom"] == "yes" for row in rows])
        self._kinds = np.array([row["measured_memory_kind"] for row in rows])

    def predicted_memory(self, constants: ConstantsFor) -> dict[str, Array]:
        """Peak memory of the kind that each row reports (allocated, if it does not say), and fit."""

        def peak(inputs: StepInputs, rows: Array) -> dict[str, Array]:
            own, kinds, capacity = constants(rows), self._kinds[rows], inputs.device.capacity_bytes
            memory = memory_of(inputs.at_longest, own)

            def reported_gib(needed: Array, cached: Array) -> Array:
                device = shown_bytes(needed, cached, capacity)
                allocated = memory.allocated_bytes * needed / memory.needed_bytes
                in_torch = np.where(kinds == "reserved", device - own.context_gib * GIB, allocated)
                return np.where(kinds == "nvidia-smi", device, in_torch) / GIB

            low, high = (reported_gib(*end) for end in memory_ends(memory, own))
            middle = reported_gib(memory.needed_bytes, memory.cached_bytes)
            return {"gib": middle, "low": low, "high": high, "fullness": memory.needed_bytes / capacity}

        return self.batch.map(peak)


class InferenceRuns:
    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self._inputs = stack([serving_inputs(*parsed(settings_in(row, INFERENCE_SETTINGS))) for row in rows])
        self.tokens_per_s = {phase: column(rows, f"measured_{phase}_tokens_per_s") for phase in ("prefill", "decode")}

    def predicted(self, constants: ConstantsFor) -> dict[str, Array]:
        return serving_results(self._inputs, constants(np.arange(len(self.rows))))


@functools.cache
def training_runs(table: str = "training") -> TrainingRuns:
    return TrainingRuns(measured_rows(table))


@functools.cache
def timed_runs(table: str = "training") -> TrainingRuns:
    rates = ("measured_tokens_per_s_per_gpu", "measured_samples_per_s_per_gpu")
    return TrainingRuns([row for row in measured_rows(table) if any(row[rate] for rate in rates)])


@functools.cache
def peak_runs() -> TrainingRuns:
    return TrainingRuns([row for row in measured_rows("training") if row["measured_memory_gib"]])


@functools.cache
def inference_runs() -> InferenceRuns:
    return InferenceRuns(measured_rows("inference"))
