"""The published runs as stacked inputs, and the constants that were fitted without each source."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpumodel.analysis.predict import Batch
from gpumodel.analysis.scenario import SETTINGS, Scenario
from gpumodel.analysis.uncertainty import memory_ends
from gpumodel.core.constants import Constants
from gpumodel.core.memory import memory_of, shown_bytes
from gpumodel.core.step_inputs import StepInputs
from gpumodel.inference.infer import INFERENCE_SETTINGS, parsed, serving_inputs, serving_results
from gpumodel.inputs.constants import fitted
from gpumodel.paths import data_rows
from gpumodel.vectorized.arrays import GIB, Array
from gpumodel.vectorized.tables import stack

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
def timed_runs(*tables: str) -> TrainingRuns:
    rates = ("measured_tokens_per_s_per_gpu", "measured_samples_per_s_per_gpu")
    return TrainingRuns([row for table in tables for row in measured_rows(table) if any(row[rate] for rate in rates)])


@functools.cache
def peak_runs() -> TrainingRuns:
    return TrainingRuns([row for row in measured_rows("training") if row["measured_memory_gib"]])


@functools.cache
def inference_runs() -> InferenceRuns:
    return InferenceRuns(measured_rows("inference"))


# The published measurements of data/measurements, as rows of text.

Row = dict[str, str]


@functools.cache
def measured_rows(table: str) -> list[Row]:
    """The rows of training, current, kernels, collectives, inference or related."""
    return data_rows(f"measurements/{table}.csv")


@functools.cache
def _families() -> dict[str, str]:
    return {row["source"]: row["family"] for row in measured_rows("related")}


def family_of(source: str) -> str:
    """Sources that share authors, code or a machine are one family: weighed and left out together."""
    return _families().get(source, source)


def families_in(table: str) -> list[str]:
    """Training has two tables: its own, and that of current models and lengths."""
    rows = measured_rows(table) + (measured_rows("current") if table == "training" else [])
    return sorted({family_of(row["source"]) for row in rows})


def equal_weights(sources: Iterable[str]) -> Array:
    """A weight for each row, such that each family of sources weighs 1, however many rows it has."""
    families = [family_of(source) for source in sources]
    sizes = Counter(families)
    return np.array([1 / sizes[family] for family in families])


def source_weights(rows: Sequence[Row], without: str | None = None) -> Array:
    """Equal weights for a fit, in which the family `without` weighs nothing."""
    return grouped_weights(rows, [None] * len(rows), without)


def grouped_weights(rows: Sequence[Row], groups: Iterable[Hashable], without: str | None = None) -> Array:
    """Weights for a fit in which each family weighs 1 in each of the groups that its rows fall into."""
    keys = [(family_of(row["source"]), group) for row, group in zip(rows, groups, strict=True)]
    sizes = Counter(keys)
    return np.array([(family != without) / sizes[family, group] for family, group in keys])


def quantile(values: Array, weights: Array, share: float) -> float:
    """The value below which `share` of the weight lies."""
    order = np.argsort(np.asarray(values))
    values, weights = np.asarray(values)[order], weights[order]
    return float(np.interp(share, (np.cumsum(weights) - weights / 2) / weights.sum(), values))


def column(rows: Sequence[Row], name: str) -> Array:
    """A numeric column, with NaN for an empty or missing cell."""
    return np.array([float(row.get(name) or "nan") for row in rows])


def settings_in(row: Row, names: Collection[str]) -> dict[str, Any]:
    """The cells that are settings, and are filled in."""
    return {name: cell for name, cell in row.items() if cell and name in names}


def scenario_of(row: Row) -> Scenario:
    """A published run, from its settings alone."""
    return Scenario.of(**settings_in(row, SETTINGS))
