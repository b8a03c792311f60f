"""Inference's own constants and ranges, from inference.csv, on top of training's."""

from __future__ import annotations

from itertools import compress

import numpy as np

from gpumodel.calibration.fit.solver import names_of, pinball, robust, solve
from gpumodel.calibration.published import Folds, by_row, inference_runs, source_weights
from gpumodel.core.arrays import Array
from gpumodel.core.constants import Constants


def fit_inference(constants: Constants, without: str | None) -> Constants:
    runs = inference_runs()
    timed = {phase: ~np.isnan(rates) for phase, rates in runs.tokens_per_s.items()}
    weights = {phase: source_weights(list(compress(runs.rows, timed[phase])), without) for phase in timed}

    def residuals(trial: Constants) -> Array:
        found = runs.predicted(lambda _: trial)
        ratios = {phase: found[f"{phase}_tokens_per_s"] / runs.tokens_per_s[phase] for phase in timed}
        return np.hstack([robust(np.log(ratios[phase][:, timed[phase]]), weights[phase]) for phase in timed])

    return solve(constants, names_of("inference"), residuals).constants


def fit_inference_ranges(constants: Constants, folds: Folds, without: str | None) -> Constants:
    runs = inference_runs()
    found = runs.predicted(by_row(runs.rows, folds))
    for phase, measured in runs.tokens_per_s.items():
        timed = ~np.isnan(measured)
        weights = source_weights(list(compress(runs.rows, timed)), without)
        ratios, name = (found[f"{phase}_tokens_per_s"] / measured)[timed], f"{phase}_spread"

        def residuals(trial: Constants, ratios: Array = ratios, name: str = name, weights: Array = weights) -> Array:
            return pinball(ratios / getattr(trial, name), ratios * getattr(trial, name), weights)

        constants = solve(constants, [name], residuals).constants
    return constants
