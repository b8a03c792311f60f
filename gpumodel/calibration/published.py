"""The published runs as stacked cases, and the constants that were fitted without each source."""

from __future__ import annotations

import csv
import functools
from collections.abc import Callable, Sequence

import numpy as np

from gpumodel.analysis.batch import Batch
from gpumodel.analysis.infer import INFERENCE_SETTINGS, serving_case
from gpumodel.calibration.measurements import Row, column, family_of, measured_rows, scenario_of
from gpumodel.core.arrays import GIB, Array, stack
from gpumodel.core.paths import DATA
from gpumodel.core.timing.constants import Constants
from gpumodel.core.timing.inference import serving_results
from gpumodel.core.timing.inputs import StepInputs
from gpumodel.core.timing.memory import memory_of

Folds = dict[str, Constants]
"""For each family of sources, the constants fitted without it. Only validation reads them."""

ConstantsFor = Callable[[Array], Constants]
"""The constants to use for some rows, given by their numbers."""


@functools.cache
def stored_folds() -> Folds:
    with (DATA / "left_out.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return {row["without"]: Constants(**{name: float(row[name]) for name in list(row)[1:]}) for row in rows}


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
            memory, kinds = memory_of(inputs, constants(rows)), self._kinds[rows]
            reported: Array = np.where(kinds == "reserved", memory.reserved_bytes, memory.allocated_bytes)
            reported = np.where(kinds == "nvidia-smi", memory.device_bytes, reported)
            return {"gib": reported / GIB, "fullness": memory.needed_bytes / inputs.device.capacity_bytes}

        return self.batch.map(peak)


class InferenceRuns:
    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        settings = ({name: cell for name, cell in row.items() if cell and name in INFERENCE_SETTINGS} for row in rows)
        self._case = stack([serving_case(one) for one in settings])
        self.tokens_per_s = {phase: column(rows, f"measured_{phase}_tokens_per_s") for phase in ("prefill", "decode")}

    def predicted(self, constants: ConstantsFor) -> dict[str, Array]:
        return serving_results(self._case, constants(np.arange(len(self.rows))))


@functools.cache
def training_runs() -> TrainingRuns:
    return TrainingRuns(measured_rows("training"))


@functools.cache
def inference_runs() -> InferenceRuns:
    return InferenceRuns(measured_rows("inference"))
