"""The 80% ranges, from the errors on runs whose source was left out of the fit."""

from __future__ import annotations

from gpumodel.analysis.uncertainty import rate_range
from gpumodel.calibration.fit.solver import UNSEEN, names_of, pinball, solve
from gpumodel.calibration.published import (
    Folds,
    TrainingRuns,
    by_row,
    grouped_weights,
    peak_runs,
    source_weights,
    timed_runs,
)
from gpumodel.core.arrays import Array
from gpumodel.core.constants import Constants
from gpumodel.heterogeneous.step import step_of


def fit_ranges(constants: Constants, folds: Folds, without: str | None) -> Constants:
    constants = _fit_time(constants, folds, without, timed_runs(), names_of("ranges"))
    constants = _fit_time(constants, folds, without, timed_runs("current"), names_of("experts ranges"))
    return _fit_memory(constants, folds, without)


def _fit_memory(constants: Constants, folds: Folds, without: str | None) -> Constants:
    runs, names = peak_runs(), names_of("memory ranges")
    weights, left_out = source_weights(runs.rows, without), by_row(runs.rows, folds)

    def residuals(trial: Constants) -> Array:
        spreads = {name: getattr(trial, name) for name in names}
        found = runs.predicted_memory(lambda rows: left_out(rows).replace(**spreads))
        return pinball(found["low"] / runs.memory_gib, found["high"] / runs.memory_gib, weights, UNSEEN / 2)

    return solve(constants, names, residuals).constants


def _fit_time(
    constants: Constants, folds: Folds, without: str | None, runs: TrainingRuns, names: list[str]
) -> Constants:
    """The spreads of GPU time and of link time, carried through each run's schedule."""
    left_out, spreads = by_row(runs.rows, folds), names_of("ranges") + names_of("experts ranges")
    # One GPU, one node and several nodes: the range is to hold in each
    sizes = [(inputs.dims.gpus > 1, inputs.fabric.nodes > 1) for inputs in runs.all_inputs]
    weights = grouped_weights(runs.rows, sizes, without)

    def residuals(trial: Constants) -> Array:
        def ends(inputs: Array, rows: Array) -> dict[str, Array]:
            step = step_of(inputs, left_out(rows).replace(**{name: getattr(trial, name) for name in spreads}))
            rate = step.samples_per_gpu / step.schedule.step_s
            return dict(zip(("low", "high"), (rate * end for end in rate_range(step)), strict=True))

        low, high = (end / runs.samples_per_s for end in runs.batch.map(ends).values())
        return pinball(low, high, weights)

    return solve(constants, names, residuals).constants
