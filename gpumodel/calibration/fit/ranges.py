"""The 80% ranges, from the errors on runs whose source was left out of the fit."""

from __future__ import annotations

from itertools import compress

import numpy as np

from gpumodel.analysis.uncertainty import rate_range
from gpumodel.calibration.fit.solver import solve, source_weights
from gpumodel.calibration.published import Folds, by_row, inference_runs, training_runs
from gpumodel.core.arrays import Array
from gpumodel.core.timing.constants import Constants
from gpumodel.core.timing.step import Step

_TRAINING = (
    "gpu_slow",
    "gpu_fast",
    "parallel_slow",
    "launch_spread",
    "bus_slow",
    "bus_fast",
    "wire_spread",
    "fabric_spread",
    "tcp_spread",
)
# The share of runs left beyond each end. It is under a tenth, since leaving a source out tests the constants but not
# the formulas, which were chosen with every source in view.
BEYOND = 0.08


def _pinball(low: Array, high: Array, weights: Array) -> Array:
    """Residuals whose squares are least when BEYOND of the runs lie beyond each end.

    `low` and `high` are the ends over the measurement. The loss is rounded off near zero, for the solver.
    """
    beyond = np.log(np.hstack([low, 1 / high]))
    return np.sqrt(np.tile(weights, 2) * (np.hypot(beyond, 0.02) / 2 + (0.5 - BEYOND) * beyond))


def fit_ranges(constants: Constants, folds: Folds, without: str | None) -> Constants:
    return _fit_inference(_fit_training(constants, folds, without), folds, without)


def _fit_training(constants: Constants, folds: Folds, without: str | None) -> Constants:
    """The spreads of GPU time and of link time, carried through each run's schedule."""
    runs = training_runs()
    timed = ~np.isnan(runs.samples_per_s)
    # The range is promised for runs, not for sources, so a large source weighs more here than in the other layers
    weights = np.sqrt(source_weights(list(compress(runs.rows, timed)), without))
    left_out = by_row(runs.rows, folds)

    def residuals(trial: Constants, _: Array) -> Array:
        def ends(inputs: Array, rows: Array) -> dict[str, Array]:
            step = Step(inputs, left_out(rows).replace(**{name: getattr(trial, name) for name in _TRAINING}))
            rate = step.samples_per_gpu / step.schedule.step_s
            return dict(zip(("low", "high"), (rate * end for end in rate_range(step)), strict=True))

        low, high = ((end / runs.samples_per_s)[:, timed] for end in runs.batch.map(ends).values())
        return _pinball(low, high, weights)

    return solve(constants, _TRAINING, residuals).constants


def _fit_inference(constants: Constants, folds: Folds, without: str | None) -> Constants:
    runs = inference_runs()
    found = runs.predicted(by_row(runs.rows, folds))
    for phase, measured in runs.tokens_per_s.items():
        timed = ~np.isnan(measured)
        weights = source_weights(list(compress(runs.rows, timed)), without)
        ratios, name = (found[f"{phase}_tokens_per_s"] / measured)[timed], f"{phase}_spread"

        def residuals(
            trial: Constants, _: Array, ratios: Array = ratios, name: str = name, weights: Array = weights
        ) -> Array:
            return _pinball(ratios / getattr(trial, name), ratios * getattr(trial, name), weights)

        constants = solve(constants, [name], residuals).constants
    return constants
